//! Plans, together with how to compute the tensors that they keep on the device.

use std::collections::HashMap;
use std::sync::Arc;

use crate::budget::Fitted;
use crate::fuse::Form;
use crate::interp::{Evaluator, InterpretError};
use crate::ir::Op;
use crate::lower::Shaping;
use crate::manifest::SlotPiece;
use crate::memory::Resident;
use crate::plan::{Location, PlacedTensor};
use crate::shape::permuted;
use crate::{Graph, Manifest, Options, Plan, Rows, Slot, Weights};

/// What [`compile`](crate::compile) makes. No weight has been read yet, so it is cheap to make and to keep.
pub struct Program {
    pub(crate) manifest: Manifest,
    pub(crate) graphs: Vec<Arc<Graph>>,
    pub(crate) residents: Vec<Resident>,
    pub(crate) options: Options,
    pub(crate) shaping: Shaping,
}

impl Program {
    pub(crate) fn new(plans: Vec<Plan>, rows: Rows, fitted: Fitted, options: &Options) -> Self {
        let mut program = Self {
            manifest: Manifest { plans, slots: Vec::new(), rows },
            graphs: fitted.lowered.into_iter().map(|lowered| lowered.graph).collect(),
            residents: fitted.placement.residents,
            options: options.clone(),
            shaping: fitted.shaping,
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

    /// The first graph, after folding and splitting.
    pub fn graph(&self) -> &Graph {
        &self.graphs[0]
    }

    fn slots(&self) -> Vec<Slot> {
        let mut slots: Vec<Slot> = Vec::new();
        for Resident { plan, tensor, recipe } in &self.residents {
            let (graph, location) = (&self.graphs[*plan], self.manifest.plans[*plan][*tensor].location);
            let (Form::Plain(layout), Some(parameter)) = (&recipe.form, graph.slot_at(recipe.node)) else { continue };
            let (name, ty) = (parameter.name.clone(), parameter.ty.clone());
            let order = layout.order(ty.shape.len());
            let piece = match &graph[recipe.node].op {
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

    /// Where each of the [`residents`](Self::residents) goes.
    pub(crate) fn resident_tensors(&self) -> impl Iterator<Item = &PlacedTensor> {
        self.residents.iter().map(|resident| &self.manifest.plans[resident.plan][resident.tensor])
    }

    /// The weights and the first state that the plans from `first_plan` on bring, as the device's words. They are
    /// folded and laid out one at a time, so the host never holds a second copy of the model.
    #[doc(hidden)]
    pub fn residents<'a>(
        &'a self,
        weights: &'a dyn Weights,
        first_plan: usize,
    ) -> impl ExactSizeIterator<Item = Result<(Location, Vec<u32>), InterpretError>> {
        self.computed(self.residents.iter().filter(|resident| resident.plan >= first_plan).collect(), weights)
    }

    /// Those of the [`residents`](Self::residents) that are computed from a parameter for which `is_wanted` holds.
    #[doc(hidden)]
    pub fn residents_from<'a>(
        &'a self,
        weights: &'a dyn Weights,
        is_wanted: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = Result<(Location, Vec<u32>), InterpretError>> {
        let reads_wanted = |resident: &&Resident| {
            let graph = &self.graphs[resident.plan];
            let mut sources = graph.ancestors([resident.recipe.node]).into_iter();
            sources.any(|node| graph.parameter_at(node).is_some_and(|parameter| is_wanted(&parameter.name)))
        };
        self.computed(self.residents.iter().filter(reads_wanted).collect(), weights)
    }

    fn computed<'a>(
        &'a self,
        residents: Vec<&'a Resident>,
        weights: &'a dyn Weights,
    ) -> impl ExactSizeIterator<Item = Result<(Location, Vec<u32>), InterpretError>> {
        let mut last_need = HashMap::new();
        for (position, Resident { plan, recipe, .. }) in residents.iter().enumerate() {
            let needed = self.graphs[*plan].ancestors([recipe.node]);
            last_need.extend(needed.into_iter().map(|node| ((*plan, node), position)));
        }
        let mut evaluators = Vec::from_iter(self.graphs.iter().map(|graph| Evaluator::new(graph, weights)));
        residents.into_iter().enumerate().map(move |(position, Resident { plan, tensor, recipe })| {
            let (value, tensor) = (evaluators[*plan].strided(recipe.node)?, &self.manifest.plans[*plan][*tensor]);
            evaluators[*plan].values.retain(|&node, _| last_need[&(*plan, node)] > position);
            let words = recipe.form.arrange(value).into_stored_words(tensor.is_half);
            Ok((tensor.location, words.map_err(|cause| InterpretError::Value(format!("`{}`: {cause}", tensor.name)))?))
        })
    }
}
