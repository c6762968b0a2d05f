//! Reductions, products, pooling and normalisation.

use tenure_core::{Array, Condition, Scalar, Size, Type};

use super::{Tensor, Tracer};
use crate::ir::{Conv, Op, Reduction};

/// A pooling window, with one entry per spatial axis in each list.
#[derive(Clone, Debug)]
pub struct Pool {
    pub size: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub padding: Vec<(usize, usize)>,
    /// Keep a last window that overhangs the padded input, unless it starts in the padding.
    pub ceil_mode: bool,
}

impl Pool {
    /// Windows of `size` that neither overlap nor pad.
    pub fn new(size: impl Into<Vec<usize>>) -> Self {
        let size = size.into();
        let rank = size.len();
        Self { strides: size.clone(), size, dilations: vec![1; rank], padding: vec![(0, 0); rank], ceil_mode: false }
    }

    pub fn stride(self, stride: usize) -> Self {
        Self { strides: vec![stride; self.size.len()], ..self }
    }

    pub fn padding(self, padding: usize) -> Self {
        Self { padding: vec![(padding, padding); self.size.len()], ..self }
    }

    /// How far the last window along `axis` reaches beyond the padding.
    fn overhang(&self, tracer: &Tracer, axis: usize, length: &Size) -> Option<Size> {
        let ((before, after), stride) =
            (self.padding[axis], i64::try_from(self.strides[axis]).ok().filter(|&it| it > 0)?);
        let reach = self.size[axis].checked_sub(1)?.checked_mul(self.dilations[axis])?.checked_add(1)?;
        let padded = length + before + after;
        let last_start = tracer.most(&padded - reach, 0).div_ceil(stride) * stride;
        let is_kept = self.ceil_mode
            && tracer.ask(Condition::at_most(&last_start + 1, length + before))
            && tracer.ask(Condition::at_most(reach, &padded + stride - 1));
        Some(if is_kept { last_start + reach - padded } else { 0.into() })
    }
}

impl<'t> Tensor<'t> {
    /// The first of equal extremes takes the whole gradient, as in PyTorch's `max` along an axis.
    pub fn reduce(self, kind: Reduction, axes: &[isize], keep_axes: bool) -> Self {
        let Some(mut axes) = axes.iter().map(|&axis| self.axis(axis)).collect::<Option<Vec<_>>>() else { return self };
        axes.sort_unstable();
        axes.dedup();
        let kept = self.sizes().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        let kept: Vec<_> = kept.map(|(_, size)| size).collect();
        let reduced = self.apply(Op::Reduce { kind, axes });
        if keep_axes { reduced } else { reduced.reshape(kept) }
    }

    pub fn sum(self, axes: &[isize], keep_axes: bool) -> Self {
        self.reduce(Reduction::Sum, axes, keep_axes)
    }

    /// Elements that tie share the gradient, as in PyTorch's `amax`.
    pub fn max_over(self, axes: &[isize], keep_axes: bool) -> Self {
        self.extreme_over(Reduction::Max, axes, keep_axes)
    }

    /// Ties are as in [`max_over`](Self::max_over).
    pub fn min_over(self, axes: &[isize], keep_axes: bool) -> Self {
        self.extreme_over(Reduction::Min, axes, keep_axes)
    }

    pub fn extreme_over(self, kind: Reduction, axes: &[isize], keep_axes: bool) -> Self {
        let value = self.reduce(kind, axes, keep_axes);
        if !self.dtype().is_float() {
            return value;
        }
        let ties = self.equal(self.reduce(kind, axes, true)).cast(self.dtype());
        value.with_slope(self.with_slope(self, ties / ties.sum(axes, true)).sum(axes, keep_axes), 1.0)
    }

    /// The maximum, whose subtraction keeps exp finite and changes no softmax.
    pub fn softmax_shift(self, axes: &[isize]) -> Self {
        self.reduce(Reduction::Max, axes, true).detach()
    }

    pub fn mean(self, axes: &[isize], keep_axes: bool) -> Self {
        let axes_once = std::collections::BTreeSet::from_iter(axes.iter().filter_map(|&axis| self.axis(axis)));
        self.sum(axes, keep_axes)
            .per_element_of(&Vec::from_iter(axes_once.into_iter().map(|axis| self.size(axis as isize))))
    }

    pub fn softmax(self, axis: isize) -> Self {
        let powers = (self - self.softmax_shift(&[axis])).exp();
        powers / powers.sum(&[axis], true)
    }

    pub fn log_softmax(self, axis: isize) -> Self {
        let shifted = self - self.softmax_shift(&[axis]);
        shifted - shifted.exp().sum(&[axis], true).log()
    }

    /// Zero mean and unit variance over `axes`.
    pub fn standardize(self, axes: &[isize], epsilon: f32) -> Self {
        let centred = self - self.mean(axes, true);
        centred / ((centred * centred).mean(axes, true) + epsilon).sqrt()
    }

    /// Batch normalisation with stored statistics; each of the four has one value per channel.
    pub fn batch_norm(self, [weight, bias, mean, variance]: [Self; 4], epsilon: f32) -> Self {
        let scale = weight / (variance + epsilon).sqrt();
        self * scale.per_channel_of(self) + (bias - mean * scale).per_channel_of(self)
    }

    /// Batch normalisation by the batch's own statistics. Also gives its mean and biased variance, without gradients.
    pub fn batch_norm_training(self, [weight, bias]: [Self; 2], epsilon: f32) -> (Self, [Self; 2]) {
        let axes = Vec::from_iter((0..self.rank() as isize).filter(|&axis| axis != 1));
        let mean = self.mean(&axes, false);
        let centred = self - mean.per_channel_of(self);
        let variance = (centred * centred).mean(&axes, false);
        let scale = weight / (variance + epsilon).sqrt();
        (centred * scale.per_channel_of(self) + bias.per_channel_of(self), [mean.detach(), variance.detach()])
    }

    /// This vector, shaped to broadcast along axis 1 of `x`.
    pub fn per_channel_of(self, x: Self) -> Self {
        self.reshape([vec![x.size(1)], vec![1.into(); x.rank().saturating_sub(2)]].concat())
    }

    /// The matrix product, with NumPy's rules for vectors and leading axes.
    pub fn matmul(self, other: Self) -> Self {
        let (left, right) = (self.sizes(), other.sizes());
        let mismatch = || self.tracer.fail(format!("matmul cannot multiply {} by {}", self.ty(), other.ty()));
        match (left.last(), right.get(right.len().saturating_sub(2))) {
            (Some(depth), Some(inner)) if self.tracer.ask(Condition::equal(depth, inner)) => {}
            _ => return mismatch(),
        }
        match (&left[..], &right[..]) {
            ([leading @ .., _], [_]) => self.matmul(other.unsqueeze(1)).reshape(leading),
            _ if !self.dtype().is_float() && left.len() > 1 => {
                (self.unsqueeze(-1) * other.unsqueeze(-3)).sum(&[-2], false)
            }
            // One matrix for all rows is a single tall product.
            ([leading @ .., depth], [_, columns]) => {
                let rows = self.reshape(vec![leading.iter().product(), depth.clone()]);
                self.tracer.push(Op::MatMul, &[rows, other]).reshape([leading, std::slice::from_ref(columns)].concat())
            }
            ([_], [batch @ .., _, columns]) => {
                self.unsqueeze(0).matmul(other).reshape([batch, std::slice::from_ref(columns)].concat())
            }
            ([a @ .., _, _], [b @ .., _, _]) => {
                let Some(batch) = self.tracer.broadcast(a, b) else { return mismatch() };
                let spread = |x: Self| x.broadcast_to([&batch[..], &[x.size(-2), x.size(-1)]].concat());
                self.tracer.push(Op::MatMul, &[spread(self), spread(other)])
            }
            _ => mismatch(),
        }
    }

    pub fn conv(self, weight: Self, conv: Conv) -> Self {
        self.tracer.push(Op::Conv(conv), &[self, weight])
    }

    pub fn max_pool(self, pool: &Pool) -> Self {
        self.pooled(Reduction::Max, pool, Reduction::Max.identity(self.dtype()))
    }

    /// With `count_padding`, as is PyTorch's default, the padding counts as zeros in each mean.
    pub fn avg_pool(self, pool: &Pool, count_padding: bool) -> Self {
        let zero = Scalar::Float(0.0);
        let sums = self.pooled(Reduction::Sum, pool, zero);
        if !pool.ceil_mode && (count_padding || pool.padding.iter().all(|&padding| padding == (0, 0))) {
            return sums / pool.size.iter().map(|&size| size as f32).product::<f32>();
        }
        let image = self.sizes().split_off(self.rank().saturating_sub(pool.size.len()));
        let ones = self.tracer.scalar(self.dtype(), Scalar::Float(1.0)).broadcast_to(image);
        sums / ones.pooled(Reduction::Sum, pool, Scalar::Int(count_padding.into()))
    }

    /// The means over the windows that PyTorch's `adaptive_avg_pool` uses, for the last `sizes.len()` axes.
    pub fn adaptive_avg_pool(self, sizes: &[usize]) -> Self {
        sizes.iter().zip(-(sizes.len() as isize)..).fold(self, |x, (&size, axis)| {
            let length = x.size(axis);
            if length == size.into() {
                return x;
            }
            let window = |position: usize| {
                let start = (&length * position).div_floor(size as i64);
                x.narrow(axis, &start, (&length * (position + 1)).div_ceil(size as i64) - &start).mean(&[axis], true)
            };
            self.tracer.concat(&(0..size).map(window).collect::<Vec<_>>(), axis)
        })
    }

    pub fn pooled(self, kind: Reduction, pool: &Pool, padding: Scalar) -> Self {
        self.windows(kind, pool, padding).reduce(kind, &Vec::from_iter(-(pool.size.len() as isize)..0), false)
    }

    /// With an axis through the window at the end for each that is pooled. An overhang holds the identity of `kind`.
    pub fn windows(self, kind: Reduction, pool: &Pool, padding: Scalar) -> Self {
        let spatial = pool.size.len();
        let is_consistent = [pool.strides.len(), pool.dilations.len(), pool.padding.len()] == [spatial; 3];
        let overhangs = self.rank().checked_sub(spatial).filter(|_| is_consistent).and_then(|first| {
            (0..spatial)
                .map(|axis| Some((0.into(), pool.overhang(self.tracer, axis, &self.sizes()[first + axis])?)))
                .collect()
        });
        let Some::<Vec<_>>(overhangs) = overhangs else {
            return self.tracer.fail(format!("cannot pool {} with {pool:?}", self.ty()));
        };
        let number = |value| self.tracer.constant(Array::from_scalars(Type::new(self.dtype(), []), [value]));
        let padded = self.pad(&pool.padding, number(padding)).pad_by(&overhangs, number(kind.identity(self.dtype())));
        // Each unfold adds an axis at the end, so the next spatial axis is always as far from it.
        let first = -(spatial as isize);
        let unfold = |x: Self, axis: usize| x.unfold(first, pool.size[axis], pool.strides[axis], pool.dilations[axis]);
        (0..spatial).fold(padded, unfold)
    }
}
