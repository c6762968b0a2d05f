//! Plans, together with how to compute the tensors that they keep on the device.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::fuse::{Form, Kernels};
use crate::interp::{Evaluator, InterpretError, permute};
use crate::ir::Kind;
use crate::memory::{Lifetimes, Resident, Unit};
use crate::plan::{Location, PlacedTensor};
use crate::shape::inverse;
use crate::{Array, Graph, Plan, Type, Weights};

/// One graph, up to where it is placed beside the others.
pub(crate) struct Lowered {
    pub graph: Graph,
    pub kernels: Kernels,
    pub schedule: Vec<Unit>,
    pub lifetimes: Lifetimes,
}

/// What [`compile`](crate::compile) makes. No weight has been read yet, so it is cheap to make and to keep.
pub struct Program {
    manifest: Manifest,
    graphs: Vec<Graph>,
    residents: Vec<Resident>,
}

/// All that an executor needs besides the elements of the resident tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// At least one. All have the same buffers, so the memory of one is that of all.
    pub plans: Vec<Plan>,
    pub slots: Vec<Slot>,
    pub rows: Rows,
}

/// Whether a batch that no plan has may be run in parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rows {
    /// Along the first axis of these inputs, and of all outputs.
    Independent {
        inputs: Vec<String>,
    },
    Fixed {
        reason: String,
    },
}

/// Where a state slot lies, and how.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub name: String,
    pub kind: Kind,
    pub ty: Type,
    pub location: Location,
    /// The axes as they are stored, from outermost to innermost.
    order: Vec<usize>,
}

impl Slot {
    /// The slot's value, from the words that the device holds.
    pub fn decode(&self, words: Vec<u32>) -> Result<Array, crate::ArrayError> {
        let stored = Type::new(self.ty.dtype, crate::shape::permuted(&self.ty.shape, &self.order));
        Ok(permute(&Array::from_device_words(stored, words)?, &inverse(&self.order)))
    }
}

impl Program {
    pub(crate) fn new(plans: Vec<Plan>, rows: Rows, lowered: Vec<Lowered>, residents: Vec<Resident>) -> Self {
        let graphs = lowered.into_iter().map(|lowered| lowered.graph).collect();
        let mut program = Self { manifest: Manifest { plans, slots: Vec::new(), rows }, graphs, residents };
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
        let slot = |resident: &Resident| {
            let (graph, node) = (&self.graphs[resident.plan], resident.recipe.node);
            let (Form::Plain(layout), false) = (&resident.recipe.form, graph[node].is_known) else { return None };
            let (parameter, location) =
                (graph.parameter_at(node)?, self.manifest.plans[resident.plan][resident.tensor].location);
            let (name, ty) = (parameter.name.clone(), parameter.ty.clone());
            Some(Slot { name, kind: parameter.kind, order: layout.order(ty.shape.len()), ty, location })
        };
        self.residents.iter().filter_map(slot).collect()
    }

    /// Where each of the [`residents`](Self::residents) goes.
    pub(crate) fn resident_tensors(&self) -> impl Iterator<Item = &PlacedTensor> {
        self.residents.iter().map(|resident| &self.manifest.plans[resident.plan][resident.tensor])
    }

    /// The weights and the first state, folded and laid out as the kernels read them. They are computed one at a
    /// time, so the host never holds a second copy of the model.
    pub fn residents<'a>(
        &'a self,
        weights: &'a dyn Weights,
    ) -> impl ExactSizeIterator<Item = Result<(&'a PlacedTensor, Array), InterpretError>> {
        let mut last_need = HashMap::new();
        for (position, Resident { plan, recipe, .. }) in self.residents.iter().enumerate() {
            let needed = self.graphs[*plan].ancestors([recipe.node]);
            last_need.extend(needed.into_iter().map(|node| ((*plan, node), position)));
        }
        let mut evaluators = Vec::from_iter(self.graphs.iter().map(|graph| Evaluator::new(graph, weights)));
        self.residents.iter().enumerate().map(move |(position, Resident { plan, tensor, recipe })| {
            let value = evaluators[*plan].value(recipe.node)?;
            evaluators[*plan].values.retain(|&node, _| last_need[&(*plan, node)] > position);
            Ok((&self.manifest.plans[*plan][*tensor], recipe.form.arrange(&value)))
        })
    }
}
