//! A plan at one value of each of its dimensions, and the proof that it has room for all.

use std::time::Duration;

use super::{Dispatch, Plan, Port, Staging, Step};
use crate::{Bytes, Condition, Dim, InputSpec, Size, Type, Work};

impl Plan {
    /// The type of the port's array where the dimensions have these values.
    pub fn type_at(&self, port: &Port, dims: &[usize]) -> Type {
        let ty = &self[port.tensor].ty;
        port.present.as_ref().map_or_else(|| ty.clone(), |sizes| Type::new(ty.dtype, Size::shape_at(sizes, dims)))
    }

    pub fn sizes_of(&self, port: &Port) -> Vec<Size> {
        port.present.clone().unwrap_or_else(|| Size::all(&self[port.tensor].ty.shape))
    }

    /// What the port takes or gives. A size that varies has its formula for a name.
    pub fn spec_of(&self, port: &Port) -> InputSpec {
        let dim = |size: &Size| match size.fixed() {
            Some(_) => Dim::Fixed(size.length_at(&[])),
            None => Dim::Named { name: size.spell(&self.ranges), default: None },
        };
        InputSpec {
            name: port.name.clone(),
            dtype: self[port.tensor].ty.dtype,
            dims: self.sizes_of(port).iter().map(dim).collect(),
        }
    }

    /// The position of the first input that has the dimension as the size of an axis, and that axis.
    pub fn source_of(&self, dim: usize) -> Option<(usize, usize)> {
        let axis = |port: &Port| port.present.as_ref()?.iter().position(|size| size.as_dim() == Some(dim));
        self.inputs.iter().enumerate().find_map(|(position, port)| Some((position, axis(port)?)))
    }

    /// For each of the [`dispatches`](Self::dispatches), its FLOPs and about the bytes that it moves in one run.
    pub fn work_at(&self, dims: &[usize]) -> Vec<(u64, Bytes)> {
        let work = |(step, times): (&Step, u64)| {
            let Step::Dispatch(it) = step else { return None };
            let flops = it.present.as_ref().map_or(it.flops, |present| present.flops.length_at(dims) as u64);
            let [present, all] =
                [it.workgroups_at(dims), it.workgroups].map(|[width, height]| f64::from(width) * f64::from(height));
            let bytes = self.bytes_moved_by(it).0 as f64 * present / all.max(1.0);
            Some((flops.saturating_mul(times), Bytes((bytes as u64).saturating_mul(times))))
        };
        self.flat_steps_at(Some(dims)).into_iter().filter_map(work).collect()
    }

    /// The [estimate](Self::estimated_time) for the greatest sizes, in proportion to the work at these.
    pub fn estimated_time_at(&self, dims: &[usize]) -> Duration {
        let seconds = |dims: &[usize]| -> f64 {
            self.work_at(dims)
                .into_iter()
                .map(|(flops, bytes)| self.target.speed.seconds(Work::Dispatch { flops, bytes }))
                .sum()
        };
        let share = seconds(dims) / seconds(&Vec::from_iter(self.ranges.dims.iter().map(|range| range.greatest)));
        Duration::try_from_secs_f64(self.estimated_time().as_secs_f64() * share).unwrap_or(self.estimated_time())
    }

    /// For all values within the ranges, each array fits its tensor, each grid its workgroups, and each repeat its count.
    pub(super) fn check_range(&self) -> Result<(), String> {
        if !self.ranges.is_well_formed() || ![0, Staging::DIMS.0].contains(&self.staging.dims.0) {
            return Err("its dimensions are above the limits".into());
        }
        if let Some(dim) = (0..self.ranges.dims.len()).find(|&dim| self.source_of(dim).is_none()) {
            return Err(format!("no input gives `{}`", self.ranges.dims[dim].name));
        }
        for port in self.inputs.iter().chain(&self.outputs).chain(&self.requirements) {
            let (sizes, shape) = (self.sizes_of(port), &self[port.tensor].ty.shape);
            if sizes.len() != shape.len()
                || !sizes.iter().zip(shape).all(|(size, &length)| self.stays_within(size, length))
            {
                return Err(format!("`{}` may outgrow its tensor", port.name));
            }
        }
        self.check_counts(&self.steps)
    }

    fn check_counts(&self, steps: &[Step]) -> Result<(), String> {
        steps.iter().try_for_each(|step| match step {
            Step::Dispatch(Dispatch { present: Some(present), workgroups: [width, height], layer, .. }) => {
                let fits = self.staging.dims.0 > 0
                    && self.ranges.defines(&present.flops)
                    && self.stays_within(&present.workgroups, (*width as usize).saturating_mul(*height as usize));
                fits.then_some(()).ok_or_else(|| format!("the kernel of `{layer}` may outgrow its grid"))
            }
            Step::Repeat { count, present: Some(present), .. }
                if !(self.stays_within(present, *count) && self.ranges.proves(&Condition::at_most(1, present))) =>
            {
                Err("a repeat may run too often, or never".into())
            }
            Step::Repeat { body, .. } => self.check_counts(body),
            Step::Dispatch(_) | Step::Transfer(_) => Ok(()),
        })
    }

    fn stays_within(&self, size: &Size, limit: usize) -> bool {
        self.ranges.defines(size) && self.ranges.proves(&Condition::at_most(size, limit))
    }
}

impl Dispatch {
    /// The first rows of its grid, as many as have work where the dimensions have these values.
    pub fn workgroups_at(&self, dims: &[usize]) -> [u32; 2] {
        let Some(present) = &self.present else { return self.workgroups };
        let (count, width) = (present.workgroups.length_at(dims) as u64, u64::from(self.workgroups[0].max(1)));
        [count.min(width) as u32, count.div_ceil(width) as u32]
    }

    /// The grids to launch. WebGPU cannot offset a grid, so each slice takes one more row, and only the last works.
    pub fn launches_at(&self, dims: &[usize]) -> impl Iterator<Item = [u32; 2]> + use<> {
        let [width, height] = self.workgroups_at(dims);
        let first = if self.is_sliced { 1 } else { height.max(1) };
        (first..=height).map(move |rows| [width, rows])
    }
}
