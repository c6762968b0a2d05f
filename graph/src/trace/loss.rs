//! Losses, as means over the batch.

use tenure_core::{DType, Size};

use super::Tensor;

impl Tensor<'_> {
    /// The sum of all elements.
    pub fn total(self) -> Self {
        self.sum(&Vec::from_iter(0..self.rank() as isize), false)
    }

    /// Of scores `[N, C, ...]` and integer labels `[N, ...]`.
    pub fn cross_entropy(self, labels: Self) -> Self {
        (-self.log_softmax(1).at_labels(labels).total()).per_element_of(&labels.sizes())
    }

    pub fn mse(self, target: Self) -> Self {
        // Broadcasting `[N, 1]` against `[N]` would give a wrong loss without a word.
        if !self.tracer.same(&target.sizes(), &self.sizes()) {
            return self.tracer.fail(format!("mse needs a target like {}, not {}", self.ty(), target.ty()));
        }
        (self - target).pow(2.0).total().per_element_of(&self.sizes())
    }

    /// Each row of the first half must pick its partner among the rows of the second, by their cosine.
    pub fn info_nce(self, temperature: f32) -> Self {
        let pairs = &self.size(0).div_floor(2);
        if !self.tracer.same(&[pairs * 2], &[self.size(0)]) || pairs.fixed() == Some(0) {
            return self.tracer.fail(format!("info-nce needs an even batch, not {}", self.dim(0)));
        }
        let rows = self.unsqueeze(-1).flatten(1);
        let norms = (rows * rows).sum(&[1], true).maximum(1e-24).sqrt();
        let half = |x: Self, start: &Size| x.narrow(0, start, pairs);
        // Dividing the products, and not the rows, saves a copy of the rows.
        let products = half(rows, &0.into()).matmul(half(rows, pairs).transpose(0, 1));
        let cosines = products / half(norms, &0.into()) / half(norms, pairs).transpose(0, 1);
        (cosines / temperature).cross_entropy(self.tracer.iota(pairs))
    }

    /// Of `[N, C, ...]`, the element of each label's class. A label that is no class fails the run.
    pub fn at_labels(self, labels: Self) -> Self {
        let (classes, mut shape) = (self.size(1), self.sizes());
        shape.splice(1.min(shape.len())..2.min(shape.len()), []);
        if labels.dtype().is_float() || !self.tracer.same(&labels.sizes(), &shape) {
            return self.tracer.fail(format!("{} needs integer labels of {shape:?}, not {}", self.ty(), labels.ty()));
        }
        let wide = labels.cast(DType::I64);
        let is_class = wide.greater_equal(0.0).minimum(wide.less(self.tracer.size(&classes).cast(DType::I64)));
        let last = self.tracer.most(&classes - 1, 0).spell(&self.tracer.ranges());
        self.tracer.require(is_class, &format!("a label is not one of the classes from 0 to {last}"));
        let is_picked = self.tracer.iota(classes).per_channel_of(self).equal(labels.cast(DType::I32).unsqueeze(1));
        is_picked.select(self, 0.0).sum(&[1], false)
    }
}
