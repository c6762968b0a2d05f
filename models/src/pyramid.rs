//! ResNet-50 with a feature pyramid.

use tenure_graph::Tensor;

use crate::layers::{Conv2d, Through};
use crate::resnet::RESNET50;

/// Level p3, flattened: 256 channels at an eighth of the image's size.
pub(crate) fn level_p3<'t>(image: Tensor<'t>) -> Tensor<'t> {
    let [_, c3, c4, c5] = image.tracer().scope("body", || RESNET50.stages(image));
    let lateral = |number: usize, x: Tensor<'t>| x.through(format!("lateral.{number}"), Conv2d::new(256, 1));
    let merged = |fine: Tensor<'t>, coarse: Tensor<'t>| fine + coarse.resize_nearest(&fine.sizes()[2..]);
    let p5 = lateral(2, c5);
    let p4 = merged(lateral(1, c4), p5);
    merged(lateral(0, c3), p4).through("smooth", Conv2d::new(256, 3).padding(1)).flatten(1)
}
