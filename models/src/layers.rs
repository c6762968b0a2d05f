//! Layers with PyTorch's parameter names, shapes and defaults. Each takes its input width from the tensor it meets.
//!
//! ```
//! use tenure_graph::Tracer;
//! use tenure_models::layers::{BatchNorm, Conv2d, Linear, Through};
//!
//! let tracer = Tracer::new();
//! let image = tracer.input("image", [1, 3, 32, 32]);
//! let features = image.through("conv", Conv2d::new(8, 3).padding(1)).through("norm", BatchNorm::new()).relu();
//! tracer.output("logits", features.mean(&[2, 3], false).through("fc", Linear::new(10)));
//! assert_eq!(tracer.finish()?.parameters()[0].name, "conv.weight");
//! # Ok::<(), tenure_graph::TraceError>(())
//! ```

use tenure_core::{Condition, Diagnosis, Init, Remedy, Setting, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::Conv;

pub trait Layer<'t> {
    fn forward(self, x: Tensor<'t>) -> Tensor<'t>;
}

impl<'t, F: FnOnce(Tensor<'t>) -> Tensor<'t>> Layer<'t> for F {
    fn forward(self, x: Tensor<'t>) -> Tensor<'t> {
        self(x)
    }
}

pub trait Through<'t> {
    /// Applies `layer`. Its parameters are named under `name`, and its result can be an output by that name.
    fn through(self, name: impl ToString, layer: impl Layer<'t>) -> Tensor<'t>;
}

impl<'t> Through<'t> for Tensor<'t> {
    fn through(self, name: impl ToString, layer: impl Layer<'t>) -> Self {
        self.tracer().layer(&name.to_string(), || layer.forward(self))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Conv2d {
    outputs: usize,
    kernel: [usize; 2],
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
    groups: usize,
    has_bias: bool,
}

impl Conv2d {
    pub fn new(outputs: usize, kernel: usize) -> Self {
        Self::rectangular(outputs, [kernel; 2])
    }

    pub fn rectangular(outputs: usize, kernel: [usize; 2]) -> Self {
        Self { outputs, kernel, stride: 1, dilation: 1, padding: [0; 2], groups: 1, has_bias: true }
    }

    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    pub fn padding(self, padding: usize) -> Self {
        Self { padding: [padding; 2], ..self }
    }

    /// Pads by half the kernel, which keeps the size where the kernel is odd and the stride and dilation are 1.
    pub fn half_padding(self) -> Self {
        Self { padding: self.kernel.map(|size| size / 2), ..self }
    }

    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }
}

impl<'t> Layer<'t> for Conv2d {
    fn forward(self, x: Tensor<'t>) -> Tensor<'t> {
        let (tracer, [height, width], per_group) = (x.tracer(), self.kernel, x.dim(1) / self.groups.max(1));
        let bound = (per_group as f32 * height as f32 * width as f32).sqrt().recip();
        // He's initialisation, under which activations keep their size through ReLUs.
        let weight =
            tracer.weight("weight", [self.outputs, per_group, height, width], Init::Uniform(6f32.sqrt() * bound));
        let (strides, dilations) = (vec![self.stride; 2], vec![self.dilation; 2]);
        let padding = self.padding.map(|size| (size, size)).into();
        let y = x.conv(weight, Conv { strides, dilations, padding, groups: self.groups });
        if self.has_bias {
            y + tracer.weight("bias", [self.outputs], Init::Uniform(bound)).per_channel_of(y)
        } else {
            y
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    outputs: usize,
    has_bias: bool,
}

impl Linear {
    pub fn new(outputs: usize) -> Self {
        Self { outputs, has_bias: true }
    }

    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }
}

impl<'t> Layer<'t> for Linear {
    fn forward(self, x: Tensor<'t>) -> Tensor<'t> {
        let (tracer, init) = (x.tracer(), Init::Uniform((x.dim(-1) as f32).sqrt().recip()));
        let y = x.matmul(tracer.weight("weight", [self.outputs, x.dim(-1)], init.clone()).transpose(0, 1));
        if self.has_bias { y + tracer.weight("bias", [self.outputs], init) } else { y }
    }
}

/// Batch normalisation by the stored statistics or, where the tracer's mode says so, by the batch's.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    epsilon: f32,
    momentum: f32,
}

impl BatchNorm {
    pub fn new() -> Self {
        Self { epsilon: 1e-5, momentum: 0.1 }
    }

    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl<'t> Layer<'t> for BatchNorm {
    fn forward(self, x: Tensor<'t>) -> Tensor<'t> {
        let (tracer, channels) = (x.tracer(), x.dim(1));
        let [weight, bias] =
            [("weight", 1.0), ("bias", 0.0)].map(|(name, first)| tracer.weight(name, [channels], Init::Fill(first)));
        let statistics = [("running_mean", Init::Fill(0.0)), ("running_var", Init::Fill(1.0))];
        if !tracer.mode().batch_statistics {
            let [mean, variance] = statistics.map(|(name, init)| tracer.buffer(name, [channels], init));
            return x.batch_norm([weight, bias, mean, variance], self.epsilon);
        }
        let others = Vec::from_iter((0..x.rank() as isize).filter(|&axis| axis != 1).map(|axis| x.size(axis)));
        if !tracer.ask(Condition::at_most(2, others.iter().product::<Size>())) {
            let problem = Diagnosis::new(format!("{} has one value per channel, and so no variance", x.ty()));
            return tracer
                .fail_with(problem.trying([Remedy::other("a larger batch"), Remedy::Give(Setting::FreezeNorm)]));
        }
        let (y, [mean, variance]) = x.batch_norm_training([weight, bias], self.epsilon);
        let unbiased = variance * (tracer.count(&others) / (tracer.count(&others) - 1.0));
        for ((name, init), value) in statistics.into_iter().zip([mean, unbiased]) {
            let running = tracer.state(name, [channels], init);
            tracer.commit(running, running + (value - running) * self.momentum);
        }
        y
    }
}
