//! Plans, together with how to compute the tensors that they keep on the device.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenure_core::plan::{PlacedTensor, Role, SlotPiece, Space, Window};
use tenure_core::shape::permuted;
use tenure_core::{Bytes, DType, Loadable, Manifest, Plan, Residents, Rows, SharedBytes, Slot, Type, Wanted, Weights};
use tenure_graph::Graph;
use tenure_graph::interp::Evaluator;
use tenure_graph::ir::{Func, Op};

use crate::Options;
use crate::budget::Fitted;
use crate::kernel::{Arrangement, Derivation, Layout, Speedups};
use crate::memory::Resident;
use crate::rewrite::Ceilings;

/// What [`compile`](crate::compile) makes. No weight has been read yet, so it is cheap to make and to keep.
///
/// Only the same build can read what it is serialised to. An [`Artifact`](tenure_core::Artifact) lasts.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub(crate) manifest: Manifest,
    pub(crate) graphs: Vec<Arc<Graph>>,
    pub(crate) residents: Vec<Resident>,
    pub(crate) options: Options,
    pub(crate) ceilings: Ceilings,
    pub(crate) speedups: Speedups,
}

impl Program {
    pub(crate) fn new(plans: Vec<Plan>, rows: Rows, fitted: Fitted, options: &Options) -> Self {
        let mut program = Self {
            manifest: Manifest { plans, slots: Vec::new(), rows },
            graphs: fitted.schedules.into_iter().map(|schedule| schedule.graph).collect(),
            residents: fitted.placement.residents,
            options: options.clone(),
            ceilings: fitted.ceilings,
            speedups: fitted.speedups,
        };
        program.manifest.slots = program.slots();
        program
    }

    /// The first graph's. All plans have the same buffers, so its memory is the whole program's.
    pub fn plan(&self) -> &Plan {
        &self.manifest.plans[0]
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The first graph, after folding and splitting.
    pub fn graph(&self) -> &Graph {
        &self.graphs[0]
    }

    fn slots(&self) -> Vec<Slot> {
        let mut slots: Vec<Slot> = Vec::new();
        for Resident { plan, tensor, derivation } in &self.residents {
            let (graph, location) = (&self.graphs[*plan], self.manifest.plans[*plan][*tensor].location);
            let (Arrangement::Plain(layout), Some(parameter)) =
                (&derivation.arrangement, graph.slot_at(derivation.node))
            else {
                continue;
            };
            let (name, ty) = (parameter.name.clone(), parameter.ty.clone());
            let order = layout.order(ty.shape.len());
            let piece = match &graph[derivation.node].op {
                Op::Slice { starts, shape, .. } => {
                    Some(SlotPiece { location, starts: permuted(starts, &order), shape: permuted(shape, &order) })
                }
                _ => None,
            };
            match piece.as_ref().and_then(|_| slots.iter_mut().find(|slot| slot.name == name)) {
                Some(slot) => slot.pieces.extend(piece),
                None => {
                    slots.push(Slot { name, kind: parameter.kind, ty, location, order, pieces: Vec::from_iter(piece) })
                }
            }
        }
        // Only a slot that no run changes can have pieces that no kernel reads.
        slots.retain(Slot::is_whole);
        slots
    }

    fn tensor_of(&self, resident: &Resident) -> &PlacedTensor {
        &self.manifest.plans[resident.plan][resident.tensor]
    }

    /// Those of one parameter come together, so that what they are computed from is soon dropped.
    fn wanted(&self, wanted: Wanted<'_>) -> Vec<&Resident> {
        let mut ranks = HashMap::new();
        let ranked =
            self.residents.iter().filter(|resident| self.is_wanted(resident, wanted)).enumerate().map(|(at, it)| {
                let graph = &self.graphs[it.plan];
                let source = graph.ancestors([it.derivation.node]).into_iter().find_map(|id| graph.parameter_at(id));
                (source.map_or(at, |source| *ranks.entry(&source.name).or_insert(at)), it)
            });
        let mut ranked = Vec::from_iter(ranked);
        ranked.sort_by_key(|it| it.0);
        ranked.into_iter().map(|it| it.1).collect()
    }

    /// Where the tensor is a box of a parameter, stored just as `weights` has it.
    fn lent(&self, resident: &Resident, weights: &dyn Weights) -> Option<SharedBytes> {
        let (graph, Derivation { node, arrangement }) = (&self.graphs[resident.plan], &resident.derivation);
        let (mut source, shape) = (*node, &graph[*node].ty.shape);
        let mut window = Window::at_origin(shape.len());
        let parameter = loop {
            match &graph[source].op {
                Op::Slice { starts, steps, .. } if steps.iter().all(|&step| step == 1) => {
                    window.starts.iter_mut().zip(starts).for_each(|(start, more)| *start += more);
                }
                Op::Map(Func::Cast(DType::F32)) => {}
                _ => break graph.parameter_at(source)?,
            }
            source = graph[source].inputs[0];
        };
        let Type { dtype, shape: whole } = &parameter.ty;
        let is_plain = *arrangement == Arrangement::Plain(Layout::default());
        let bytes = weights
            .lend(parameter)
            .filter(|_| is_plain && self.tensor_of(resident).encoding.stores_bytes_of(*dtype))?;
        bytes.runs_of(window.runs(whole, shape, 0), dtype.size())
    }

    fn is_wanted(&self, resident: &Resident, wanted: Wanted<'_>) -> bool {
        let graph = &self.graphs[resident.plan];
        match wanted {
            // New memory holds zeros.
            _ if self.tensor_of(resident).role == Role::Cache => false,
            Wanted::FromPlan(first) => resident.plan >= first,
            Wanted::ComputedFrom(is_named) => {
                let sources = graph.ancestors([resident.derivation.node]).into_iter();
                sources.filter_map(|node| graph.parameter_at(node)).any(|parameter| is_named(&parameter.name))
            }
        }
    }
}

impl Loadable for Program {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn resident_tensors(&self) -> Vec<&PlacedTensor> {
        self.wanted(Wanted::FromPlan(0)).into_iter().map(|resident| self.tensor_of(resident)).collect()
    }

    /// Each is folded and laid out when it is asked for, and a value is dropped after the last that needs it.
    fn residents<'a>(&'a self, weights: &'a dyn Weights, wanted: Wanted<'_>) -> Residents<'a> {
        let residents = self.wanted(wanted);
        let mut last_need = HashMap::new();
        for (position, Resident { plan, derivation, .. }) in residents.iter().enumerate() {
            let needed = self.graphs[*plan].ancestors([derivation.node]);
            last_need.extend(needed.into_iter().map(|node| ((*plan, node), position)));
        }
        let mut evaluators = Vec::from_iter(self.graphs.iter().map(|graph| Evaluator::new(graph, weights)));
        Box::new(residents.into_iter().enumerate().map(move |(position, resident)| {
            let Resident { plan, derivation, .. } = resident;
            let (tensor, evaluator) = (self.tensor_of(resident), &mut evaluators[*plan]);
            let words = match self.lent(resident, weights) {
                Some(lent) => lent,
                None => tensor.encode(&derivation.arrangement.arrange(evaluator.strided(derivation.node)?))?,
            };
            evaluator.values.retain(|&node, _| last_need[&(*plan, node)] > position);
            Ok((tensor, words))
        }))
    }

    fn bytes_to_copy(&self, weights: &dyn Weights, wanted: Wanted<'_>) -> Bytes {
        let is_streamed = |it: &&Resident| self.manifest.plans[it.plan].space_of(it.tensor) == Space::Streamed;
        let streamed = self.residents.iter().filter(|it| is_streamed(it) && self.is_wanted(it, wanted));
        Bytes(streamed.filter(|it| self.lent(it, weights).is_none()).map(|it| self.tensor_of(it).bytes.0).sum())
    }
}
