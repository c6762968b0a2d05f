//! The plans of one executor, with its state and the batches that it serves.

use crate::movement::permute;
use crate::plan::{Location, Window};
use crate::shape::{checked_elements, inverse, permuted};
use crate::{Array, ArrayError, Bytes, Encoding, Kind, Plan, Type};

/// All that an executor needs besides the elements of the resident tensors.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// At least one. All have the same buffers, so the memory of one is that of all.
    pub plans: Vec<Plan>,
    pub slots: Vec<Slot>,
    pub rows: Rows,
}

/// Whether a batch that no plan has may be run in parts.
#[derive(Clone, Debug)]
pub enum Rows {
    /// Along the first axis of these inputs, and of all outputs.
    Independent {
        inputs: Vec<String>,
        /// The positions of the plans whose rows interact all the same.
        whole_only: Vec<usize>,
    },
    Fixed {
        reason: String,
    },
}

/// Where a state slot lies, and how.
#[derive(Clone, Debug)]
pub struct Slot {
    pub name: String,
    pub kind: Kind,
    pub ty: Type,
    /// Of all of it, or of its first piece.
    pub location: Location,
    /// The axes as they are stored, from outermost to innermost.
    pub order: Vec<usize>,
    /// Empty unless it is too large for one binding.
    pub pieces: Vec<SlotPiece>,
}

/// Its starts and sizes are in the order in which the axes are stored.
#[derive(Clone, Debug)]
pub struct SlotPiece {
    pub location: Location,
    pub starts: Vec<usize>,
    pub shape: Vec<usize>,
}

impl Manifest {
    /// All that an executor takes for granted, for one that was read from a file.
    pub(crate) fn check(&self) -> Result<(), String> {
        let first = self.plans.first().ok_or("it has no plan")?;
        self.plans.iter().try_for_each(Plan::check).map_err(|error| error.to_string())?;
        if self.plans.iter().any(|plan| (&plan.buffers, &plan.target) != (&first.buffers, &first.target)) {
            return Err("its plans differ in their buffers".into());
        }
        if let Some(slot) = self.slots.iter().find(|slot| !slot.lies_in(first)) {
            return Err(format!("the slot `{}` does not fit its plans", slot.name));
        }
        let Rows::Independent { inputs, whole_only } = &self.rows else { return Ok(()) };
        let has_rows = |plan: &Plan| {
            let mut ports = plan.inputs.iter().filter(|port| inputs.contains(&port.name)).chain(&plan.outputs);
            ports.all(|port| !plan[port.tensor].ty.shape.is_empty())
        };
        let mut in_parts = self.plans.iter().enumerate().filter(|(position, _)| !whole_only.contains(position));
        in_parts.all(|(_, plan)| has_rows(plan)).then_some(()).ok_or("a tensor with rows has none".into())
    }
}

impl Slot {
    fn lies_in(&self, plan: &Plan) -> bool {
        let rank = self.ty.shape.len();
        let is_inside = |piece: &SlotPiece| {
            let window = Window { starts: piece.starts.clone(), advance: None };
            window.lies_within(&permuted(&self.ty.shape, &self.order), &piece.shape, 0)
        };
        checked_elements(&self.ty.shape).is_ok()
            && self.order.len() == rank
            && (0..rank).all(|axis| self.order.contains(&axis))
            && self.pieces.iter().all(is_inside)
            && self.stretches().iter().all(|&(location, bytes)| plan.holds(location, bytes.0))
            && self.is_whole()
            && (self.pieces.is_empty() || self.kind != Kind::Cache)
    }

    fn encoding(&self) -> Encoding {
        self.kind.encoding_of_slot(self.ty.dtype)
    }

    pub fn is_whole(&self) -> bool {
        self.stretches().iter().map(|it| it.1.0).sum::<u64>() == self.encoding().bytes(self.ty.elements()).0
    }

    /// The bytes of the device that hold it.
    pub fn stretches(&self) -> Vec<(Location, Bytes)> {
        let bytes = |piece: &SlotPiece| Type::new(self.ty.dtype, &*piece.shape).device_bytes();
        match &self.pieces[..] {
            [] => vec![(self.location, self.encoding().bytes(self.ty.elements()))],
            pieces => pieces.iter().map(|piece| (piece.location, bytes(piece))).collect(),
        }
    }

    /// The slot's value, from the words of its [`stretches`](Self::stretches).
    pub fn decode(&self, mut stretches: Vec<Vec<u32>>) -> Result<Array, ArrayError> {
        let stored = Type::new(self.ty.dtype, permuted(&self.ty.shape, &self.order));
        let mut words = if self.pieces.is_empty() { stretches.remove(0) } else { vec![0; stored.elements()] };
        for (piece, part) in self.pieces.iter().zip(stretches) {
            Window { starts: piece.starts.clone(), advance: None }.write(
                &mut words,
                &stored.shape,
                &part,
                &piece.shape,
                0,
            );
        }
        Ok(permute(&self.encoding().decode(stored, words)?, &inverse(&self.order)))
    }
}
