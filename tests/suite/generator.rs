//! Random graphs. A recipe is a list of numbers, each of which seeds one operation on the tensors so far, so every
//! recipe gives a valid graph and a shorter one gives a smaller graph.

use fastrand::Rng;
use tenure::ir::{Conv, Reduction};
use tenure::trace::Pool;
use tenure::{Init, Tensor, Tracer};

const MOST_ELEMENTS: usize = 6000;

/// Traces the recipe over `input`, and gives every tensor in order.
pub fn tensors<'t>(input: Tensor<'t>, recipe: &[u64]) -> Vec<Tensor<'t>> {
    let mut pool = vec![input];
    for (number, &seed) in recipe.iter().enumerate() {
        let mut step = Step { random: Rng::with_seed(seed), tracer: input.tracer(), pool: &pool };
        let result = input.tracer().scope(&format!("op{number}"), || step.any());
        pool.extend(Some(result).filter(|result| result.ty().elements() <= MOST_ELEMENTS && result.rank() <= 6));
    }
    pool
}

pub fn input_shape(seed: u64) -> Vec<usize> {
    let mut random = Rng::with_seed(seed);
    let channels = *random.choice(&[1, 3, 4, 5, 8, 12]).unwrap();
    vec![random.usize(1..=2), channels, random.usize(1..=7), random.usize(1..=8)]
}

struct Step<'a, 't> {
    random: Rng,
    tracer: &'t Tracer,
    pool: &'a [Tensor<'t>],
}

impl<'t> Step<'_, 't> {
    fn any(&mut self) -> Tensor<'t> {
        let x = self.pool[self.pool.len() - 1 - self.random.usize(..self.pool.len().min(3))];
        let x = if x.rank() == 0 { x.unsqueeze(0) } else { x };
        let axis = self.random.usize(..x.rank()) as isize;
        match self.random.u8(..15) {
            0 | 1 => self.unary(x),
            2..=4 => self.binary(x, axis),
            5..=7 => self.movement(x, axis),
            8 => self.reduction(x, axis),
            9 => self.matmul(x),
            10..=12 if x.rank() > 2 => self.conv(x),
            13 if x.rank() > 2 => self.pooling(x),
            _ => self.tracer.concat(&[x, self.unary(x), self.like(x)][self.random.usize(..2)..], axis),
        }
    }

    fn weight(&mut self, name: &str, shape: Vec<usize>, terms: usize) -> Tensor<'t> {
        let weight = self.tracer.weight(name, shape, Init::Uniform(1.5 / (terms as f32).sqrt()));
        // Some depend on the input, so that they cannot be arranged ahead of time.
        if self.random.u8(..4) == 0 { weight * (self.pool[0].mean(&[0, 1, 2, 3], false) + 1.0) } else { weight }
    }

    /// The earliest tensor of the same shape, which makes long lifetimes, or a new weight.
    fn like(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let earlier = self.pool.iter().copied().find(|other| other.shape() == x.shape());
        earlier.filter(|_| self.random.u8(..4) > 0).unwrap_or_else(|| self.weight("other", x.shape(), 1))
    }

    fn unary(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        match self.random.u8(..9) {
            0 => x.relu(),
            1 => x.tanh(),
            2 => x.sigmoid(),
            3 => x.gelu(),
            4 => (x * x + 0.5).sqrt(),
            5 => x.leaky_relu(0.1),
            6 => x.softplus(),
            7 => x.tanh().sin() - x.tanh().cos(),
            _ => 0.25 - x,
        }
    }

    fn binary(&mut self, x: Tensor<'t>, axis: isize) -> Tensor<'t> {
        let other = match self.random.u8(..5) {
            0 => x.narrow(axis, 0, 1),
            1 if x.rank() > 1 => self.weight("channels", vec![x.dim(1)], 1).per_channel_of(x),
            2 => x.slice(axis, x.dim(axis) - 1, x.dim(axis), -1),
            _ => self.like(x),
        };
        match self.random.u8(..5) {
            0 | 1 => x + other,
            2 => x * other.tanh(),
            3 => x.maximum(other * 0.9 + 0.01),
            _ => x / (other * other + 1.0),
        }
    }

    fn movement(&mut self, x: Tensor<'t>, axis: isize) -> Tensor<'t> {
        let (mut shape, length) = (x.shape(), x.dim(axis));
        match self.random.u8(..8) {
            0 => {
                let mut order = Vec::from_iter(0..shape.len());
                self.random.shuffle(&mut order);
                x.permute(order)
            }
            1 => {
                self.random.shuffle(&mut shape);
                x.reshape(shape)
            }
            2 => x.flatten(axis),
            3 => {
                let (start, step) = (self.random.usize(..length), self.random.usize(1..=2));
                x.slice(axis, start, self.random.usize(1..=(length - start).div_ceil(step)), step as isize)
            }
            4 => {
                let padding = (0..shape.len().min(3)).map(|_| (self.random.usize(..2), self.random.usize(..3)));
                x.pad(&Vec::from_iter(padding), 0.3)
            }
            5 => {
                let indices = (0..self.random.usize(1..6)).map(|_| self.random.i64(-(length as i64)..length as i64));
                x.gather(axis, self.tracer.ints(Vec::from_iter(indices)))
            }
            6 => x.unfold(
                axis,
                self.random.usize(1..=length.div_ceil(2)),
                self.random.usize(1..=3),
                self.random.usize(1..=2),
            ),
            _ => {
                shape.insert(axis as usize, 3);
                x.unsqueeze(axis).broadcast_to(shape)
            }
        }
    }

    fn reduction(&mut self, x: Tensor<'t>, axis: isize) -> Tensor<'t> {
        let axes = Vec::from_iter((0..x.rank() as isize).filter(|&other| other == axis || self.random.bool()));
        match self.random.u8(..6) {
            0 => x.softmax(axis),
            1 => x.standardize(&axes, 0.1),
            2 => x.max_over(&axes, self.random.bool()),
            3 => (x.tanh() * 0.1 + 1.0).reduce(Reduction::Product, &[axis], true).tanh(),
            _ => x.mean(&axes, self.random.bool()),
        }
    }

    fn matmul(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let (depth, columns) = (x.dim(-1), self.random.usize(1..=20));
        match self.random.u8(..3) {
            0 if x.rank() > 1 => x.tanh().matmul(x.transpose(-1, -2)) / depth as f32,
            1 => self.weight("left", vec![columns, x.dim(0)], x.dim(0)).matmul(x.unsqueeze(-1).flatten(1)),
            _ => x.matmul(self.weight("right", vec![depth, columns], depth)),
        }
    }

    fn window(&mut self, x: Tensor<'t>) -> Pool {
        let mut pool = Pool { ceil_mode: self.random.bool(), ..Pool::new(vec![1; x.rank() - 2]) };
        for (axis, &length) in x.shape()[2..].iter().enumerate().take(3) {
            let size = self.random.usize(1..=length.min(3));
            pool.size[axis] = size;
            pool.strides[axis] = self.random.usize(1..=2);
            pool.dilations[axis] = if 2 * size <= length { self.random.usize(1..=2) } else { 1 };
            pool.padding[axis] = (self.random.usize(..=size / 2), self.random.usize(..=size / 2));
        }
        pool
    }

    fn pooling(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let pool = self.window(x);
        if self.random.bool() { x.max_pool(&pool) } else { x.avg_pool(&pool, self.random.bool()) }
    }

    fn conv(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let (Pool { size, strides, dilations, padding, .. }, channels) = (self.window(x), x.dim(1));
        let groups = *self.random.choice(&[1, 1, channels, 2 - channels % 2]).unwrap();
        let outputs = groups * if groups > 2 { self.random.usize(1..=2) } else { self.random.usize(1..=12) };
        let terms = channels / groups * size.iter().product::<usize>();
        let weight = self.weight("filters", [vec![outputs, channels / groups], size].concat(), terms);
        x.conv(weight, Conv { strides, dilations, padding, groups })
    }
}
