//! The adjoints of convolution and gathering. They are written with the forward primitives, so they run on the same
//! tuned kernels and have gradients of their own.

use tenure_core::shape::{checked_elements, with};
use tenure_core::{Array, DType, Size, Type};

use super::Tensor;
use crate::ir::{Conv, Op, Reduction, Shape};

/// With more positions and places than this, sorting the positions is faster than a product with their matches.
const LONGEST_PRODUCT: usize = 1024;

impl Tensor<'_> {
    /// The gradient of `conv`'s input, whose spatial axes have the sizes `image`, from that of its result.
    ///
    /// A stride of `s` splits the pixels into `s` phases, each of which meets only every `s`th tap. One convolution
    /// with a stride of 1 computes the phases as further channels, so no product is spent on inserted zeros.
    pub fn conv_transpose(self, weight: Self, conv: &Conv, image: impl Into<Shape>) -> Self {
        let image = image.into().0;
        let (shape, filters, rank, groups) = (self.sizes(), weight.shape(), image.len(), conv.groups);
        let ranks = [conv.strides.len(), conv.dilations.len(), conv.padding.len(), rank];
        let is_consistent = ranks.map(|rank| rank + 2) == [shape.len(); 4] && filters.len() == shape.len();
        let steps = || conv.strides.iter().chain(&conv.dilations).chain(&filters).chain([&groups]);
        if !is_consistent || steps().any(|&step| step == 0) || filters[0] % groups != 0 {
            return self.tracer.fail(format!("cannot transpose {conv:?} of {} by {}", self.ty(), weight.ty()));
        }
        let (outputs, inputs) = (filters[0] / groups, filters[1]);
        // Becomes [group, output, input, (tap, phase) for each axis].
        let mut weight = weight.reshape([&[groups, outputs, inputs], &filters[2..]].concat());
        let (mut source, mut phases) = (self, Vec::new());
        let mut plain = Conv { strides: vec![1; rank], padding: Vec::new(), ..conv.clone() };
        for (axis, length) in image.iter().enumerate() {
            let (stride, before, at) = (conv.strides[axis], conv.padding[axis].0, 3 + 2 * axis);
            if stride > 1 {
                weight = weight.spread(at, std::mem::replace(&mut plain.dilations[axis], 1));
            }
            let (split, [taps, phase_count]) = weight.in_phases(at, stride, before);
            weight = split;
            phases.push(phase_count);

            let shift = before.div_ceil(stride) as isize;
            let ahead = ((taps - 1) * plain.dilations[axis]) as isize - shift;
            // Where it varies, the most that any size needs. The result is narrowed below.
            let behind = length.div_ceil(stride as i64) + shift - &shape[2 + axis];
            let behind = self.tracer.ranges().greatest(&behind) as isize;
            if ahead >= 0 && behind >= 0 {
                plain.padding.push((ahead as usize, behind as usize));
            } else {
                source = source.padded_or_cropped(2 + axis, ahead, behind);
                plain.padding.push((0, 0));
            }
        }
        let (tap_axes, phase_axes) = ((0..rank).map(|axis| 3 + 2 * axis), (0..rank).map(|axis| 4 + 2 * axis));
        let weight = weight.permute(Vec::from_iter([0].into_iter().chain(phase_axes).chain([2, 1]).chain(tap_axes)));
        let channels = groups * phases.iter().product::<usize>() * inputs;
        let weight = weight.reshape([&[channels], weight.shape().get(rank + 2..).unwrap_or_default()].concat());
        source.conv(weight, plain).interleaved([groups, inputs], &phases, &conv.strides, &image)
    }

    /// Splits the taps along `axis` by the phase of the stride that they meet, and reverses them. Gives the sizes of the
    /// two new axes: the taps of one phase, and the phases that any tap meets.
    fn in_phases(self, axis: usize, stride: usize, padding: usize) -> (Self, [usize; 2]) {
        let lead = padding.next_multiple_of(stride) - padding;
        let reach = lead + self.shape()[axis];
        let (taps, phases) = (reach.div_ceil(stride), stride.min(reach));
        let split = self.pad_axis(axis, lead, taps * phases - reach).split_axis(axis, [taps, phases]);
        (split.slice(axis as isize, taps - 1, taps, -1), [taps, phases])
    }

    /// A negative amount crops.
    fn padded_or_cropped(self, axis: usize, ahead: isize, behind: isize) -> Self {
        let length = self.size(axis as isize) + ahead + behind;
        let padded = self.pad_axis(axis, ahead.max(0) as usize, behind.max(0) as usize);
        padded.narrow(axis as isize, (-ahead).max(0) as usize, length)
    }

    /// From channels that hold `[group, phase for each axis, channel]` to an image in which the phases alternate.
    fn interleaved(self, [groups, channels]: [usize; 2], phases: &[usize], strides: &[usize], image: &[Size]) -> Self {
        let (rank, batch) = (image.len(), self.size(0));
        let coarse = Vec::from_iter(image.iter().zip(strides).map(|(length, &stride)| length.div_ceil(stride as i64)));
        let needed = (2..).zip(&coarse).fold(self, |x, (axis, length)| x.narrow(axis, 0, length));
        let sorts = Size::all(&[&[groups], phases, &[channels]].concat());
        let mut apart = needed.reshape([vec![batch.clone()], sorts, coarse.clone()].concat());
        for (axis, (phases, stride)) in phases.iter().zip(strides).enumerate() {
            apart = apart.pad_axis(2 + axis, 0, stride - phases);
        }
        let pairs = (0..rank).flat_map(|axis| [3 + rank + axis, 2 + axis]);
        let paired = apart.permute(Vec::from_iter([0, 1, 2 + rank].into_iter().chain(pairs)));
        let fine = coarse.iter().zip(strides).map(|(length, stride)| length * stride);
        let whole = paired.reshape(Vec::from_iter([batch, (groups * channels).into()].into_iter().chain(fine)));
        (2..).zip(image).fold(whole, |whole, (axis, length)| whole.narrow(axis, 0, length))
    }

    /// The gradient of the filters of `x.conv(filters, conv)`, from that of its result: for each group, the product of
    /// `[tap and input channel, pixel]` and `[pixel, output channel]`. Neither matrix is ever stored.
    pub(crate) fn conv_filter_gradient(self, x: Self, conv: &Conv, filters: &[usize]) -> Self {
        let (shape, rank, groups) = (self.sizes(), filters.len() - 2, conv.groups);
        let (outputs, inputs, pixels) =
            (filters[0] / groups, filters[1], with(&shape, 1, 1.into()).iter().product::<Size>());
        let unfold = |x: Self, axis: usize| {
            x.unfold(2 + axis as isize, filters[2 + axis], conv.strides[axis], conv.dilations[axis])
        };
        let windows = (0..rank).fold(x.pad(&conv.padding, 0.0), unfold).split_axis(1, [groups, inputs]);
        let (places, taps) = (3..3 + rank, 3 + rank..3 + 2 * rank);
        let windows = windows.permute(Vec::from_iter([1].into_iter().chain(taps).chain([2, 0]).chain(places.clone())));
        let results = self.split_axis(1, [groups, outputs]);
        let results = results.permute(Vec::from_iter([1, 0].into_iter().chain(places).chain([2])));
        let rows = filters[1..].iter().product();
        let windows = windows.reshape(vec![groups.into(), rows, pixels.clone()]);
        let product = windows.matmul(results.reshape(vec![groups.into(), pixels, outputs.into()]));
        let product = product.reshape([&[groups], &filters[2..], &[inputs, outputs]].concat());
        product.permute(Vec::from_iter([0, rank + 2, rank + 1].into_iter().chain(1..=rank))).reshape(filters)
    }

    /// The adjoint of gathering `positions` along `axis` from a tensor of `shape`. Every sum has a fixed order.
    pub fn scatter_add(self, axis: usize, positions: Self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into().0;
        let (count, length) = (&positions.elements(), &shape[axis]);
        let (source, positions) =
            (self.reshape(with(&shape, axis, count.clone())), positions.reshape(vec![count.clone()]).cast(DType::I32));
        let pick = |x: Self, places: Self| self.tracer.push(Op::Gather { axis }, &[x.pad_axis(axis, 0, 1), places]);
        if let Some(table) =
            positions.value().and_then(|known| sources_table(known.as_ints()?, length.fixed()? as usize))
        {
            return pick(source, self.tracer.constant(table)).sum(&[axis as isize + 1], false);
        }
        if self.tracer.greatest(length) > LONGEST_PRODUCT && self.tracer.bounded(count) > LONGEST_PRODUCT {
            let columns = source.transpose(0, axis as isize);
            let rest = &Vec::from_iter(columns.sizes().into_iter().skip(1))[..];
            let updates = columns.reshape(vec![1.into(), count.clone(), rest.iter().product()]);
            let [is_hit, sums] =
                updates.combined_by_place(positions.unsqueeze(0), length.clone(), Some(Reduction::Sum));
            return is_hit.select(sums, 0.0).reshape([&shape[axis..=axis], rest].concat()).transpose(0, axis as isize);
        }
        let matches = |places: Self| positions.unsqueeze(1).equal(places);
        let sums_at = |places: Self| {
            let columns = source.transpose(axis as isize, -1);
            columns.matmul(matches(places).cast(self.dtype())).transpose(axis as isize, -1)
        };
        if self.tracer.greatest(length) <= self.tracer.greatest(count) {
            return sums_at(self.tracer.iota(length));
        }
        // A large table is mostly untouched: each position sums its equals, and each row takes its first position's.
        let order = self.tracer.iota(count).unsqueeze(1);
        let none = self.tracer.size(count);
        pick(sums_at(positions), matches(self.tracer.iota(length)).select(order, none).min_over(&[0], false))
    }

    /// Puts `step - 1` zeros between neighbours.
    pub fn spread(self, axis: usize, step: usize) -> Self {
        let (shape, length) = (self.sizes(), self.size(axis as isize) * step);
        let spaced = self.unsqueeze(axis as isize + 1).pad_axis(axis + 1, 0, step - 1);
        spaced.reshape(with(&shape, axis, length.clone())).narrow(
            axis as isize,
            0,
            self.tracer.most(length - (step - 1), 0),
        )
    }

    pub fn pad_axis(self, axis: usize, before: impl Into<Size>, after: impl Into<Size>) -> Self {
        let none = vec![Default::default(); self.rank()];
        self.along(axis as isize, |axis| self.pad_by(&with(&none, axis, (before.into(), after.into())), 0.0))
    }

    fn split_axis(self, axis: usize, sizes: [usize; 2]) -> Self {
        let shape = self.sizes();
        self.along(axis as isize, |axis| {
            self.reshape([&shape[..axis], &Size::all(&sizes), &shape[axis + 1..]].concat())
        })
    }
}

/// For each place, the positions that name it, filled up with `positions.len()`. None if one place has so many that
/// the table would be mostly filling.
fn sources_table(positions: &[i64], length: usize) -> Option<Array> {
    let mut sources = vec![Vec::new(); length];
    for (position, &place) in positions.iter().enumerate() {
        sources.get_mut(place as usize)?.push(position as i64);
    }
    let width = sources.iter().map(Vec::len).max()?;
    checked_elements(&[length, width]).ok().filter(|&size| size <= 16 * (length + positions.len()))?;
    sources.iter_mut().for_each(|row| row.resize(width, positions.len() as i64));
    Some(Array::from_data(Type::new(DType::I32, [length, width]), sources.concat()))
}
