//! An array in the first corner of a tensor that has room for the greatest sizes.

use std::borrow::Cow;

use tenure_core::Bytes;
use tenure_core::plan::{Location, PlacedTensor, Window};

/// Shorter stretches are moved together with the padding between them, since each copy has a cost of its own.
const SHORTEST_STRETCH: usize = 1024;

pub(crate) struct Corner<'a> {
    tensor: &'a PlacedTensor,
    array: Vec<usize>,
    /// The box that is moved: the array, with the padding of its inner axes.
    moved: Vec<usize>,
    origin: Window,
}

impl<'a> Corner<'a> {
    pub fn new(tensor: &'a PlacedTensor, array: &[usize]) -> Self {
        let whole = &tensor.ty.shape;
        let is_long = |&axis: &usize| array[axis] * whole[axis + 1..].iter().product::<usize>() >= SHORTEST_STRETCH;
        let cropped = (0..whole.len()).rfind(is_long).map_or(whole.len().min(1), |axis| axis + 1);
        let moved = [&array[..cropped], &whole[cropped..]].concat();
        Self { tensor, array: array.to_vec(), moved, origin: Window::at_origin(whole.len()) }
    }

    /// The bytes of the device that hold the moved box, in order.
    pub fn stretches(&self) -> Vec<(Location, Bytes)> {
        let location = self.tensor.location;
        let runs = self.origin.runs(&self.tensor.ty.shape, &self.moved, 0).into_iter();
        runs.map(|run| {
            (Location { offset: location.offset + 4 * run.start as u64, ..location }, Bytes(4 * run.len() as u64))
        })
        .collect()
    }

    /// The words of the moved box, from those of the array.
    pub fn padded<'w>(&self, words: Cow<'w, [u32]>) -> Cow<'w, [u32]> {
        if self.moved == self.array {
            return words;
        }
        let mut padded = vec![0; self.moved.iter().product()];
        self.origin.write(&mut padded, &self.moved, &words, &self.array, 0);
        padded.into()
    }

    /// The words of the array, from those of its [`stretches`](Self::stretches), which are the next ones.
    pub fn cropped(&self, stretches: &mut impl Iterator<Item = Vec<u32>>) -> Vec<u32> {
        let own = stretches.take(self.stretches().len());
        let words = own
            .reduce(|mut all, next| {
                all.extend(next);
                all
            })
            .unwrap_or_default();
        if self.moved == self.array {
            words
        } else {
            self.origin.read(&words, &self.moved, &self.array, 0).into_owned()
        }
    }
}
