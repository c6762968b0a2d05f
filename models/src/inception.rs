//! A regressor around one Inception-C block: a 3x40x48 image in, values in (-3, 3) out.

use tenure_graph::Tensor;
use tenure_graph::trace::Pool;

use crate::layers::{BatchNorm, Conv2d, Layer, Linear, Through};

const BRANCH_WIDTH: usize = 32;
const ROW: [usize; 2] = [1, 7];
const COLUMN: [usize; 2] = [7, 1];

pub(crate) fn regressor<'t>(image: Tensor<'t>, outputs: usize) -> Tensor<'t> {
    let pointwise = || unit(Conv2d::new(BRANCH_WIDTH, 1));
    let chain = |kernels: &'static [[usize; 2]]| {
        move |x: Tensor<'t>| {
            (1..).zip(kernels).fold(x.through(0, pointwise()), |x, (number, &kernel)| {
                x.through(number, unit(Conv2d::rectangular(BRANCH_WIDTH, kernel).half_padding()))
            })
        }
    };
    let smoothed = |x: Tensor<'t>| x.avg_pool(&Pool::new([3, 3]).stride(1).padding(1), true);
    let branches = [
        image.through("branches.0", pointwise()),
        image.through("branches.1", chain(&[ROW, COLUMN])),
        image.through("branches.2", chain(&[COLUMN, ROW, COLUMN, ROW])),
        image.through("branches.3", |x: Tensor<'t>| x.through(0, smoothed).through(1, pointwise())),
    ];
    let joined = image.tracer().layer("branches", || image.tracer().concat(&branches, 1));
    let features = joined.through("trunk", |x: Tensor<'t>| {
        x.through(0, unit(Conv2d::new(128, 1)))
            .through(1, |x: Tensor<'t>| x.max_pool(&Pool::new([2, 2])))
            .through(2, unit(Conv2d::new(256, 2).stride(2)))
            .through(3, unit(Conv2d::new(512, 2).stride(2)))
            .through(4, |x: Tensor<'t>| x.avg_pool(&Pool::new([5, 6]), true))
    });
    let head = |x: Tensor<'t>| x.through(1, Linear::new(128)).relu().through(3, Linear::new(outputs)).tanh();
    3.0 * features.flatten(1).named("head.0").through("head", head)
}

fn unit<'t>(conv: Conv2d) -> impl Layer<'t> {
    move |x: Tensor<'t>| x.through(0, conv.without_bias()).through(1, BatchNorm::new().epsilon(1e-3)).relu()
}
