//! VGG16, with its layers numbered as torchvision's two `Sequential`s number them.

use tenure_graph::Tensor;
use tenure_graph::trace::Pool;

use crate::layers::{Conv2d, Linear, Through};

/// timm's name for each linear layer. It stores the first two as convolutions, with the same elements.
pub(crate) const TIMM_NAMES: &[(&str, &str)] =
    &[("pre_logits.fc1.", "classifier.0."), ("pre_logits.fc2.", "classifier.3."), ("head.fc.", "classifier.6.")];

pub(crate) fn vgg16<'t>(image: Tensor<'t>, classes: usize) -> Tensor<'t> {
    let features = image.through("features", features);
    let pooled = features.through("avgpool", |x: Tensor<'t>| x.adaptive_avg_pool(&[7, 7])).flatten(1);
    let hidden = pooled.through("classifier.0", Linear::new(4096)).through("classifier.1", Tensor::relu);
    let hidden = hidden.dropout(0.5).through("classifier.3", Linear::new(4096)).through("classifier.4", Tensor::relu);
    hidden.named("pre_logits").dropout(0.5).through("classifier.6", Linear::new(classes))
}

fn features<'t>(mut x: Tensor<'t>) -> Tensor<'t> {
    let mut number = 0;
    for (width, depth) in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)] {
        for _ in 0..depth {
            x = x.through(number, Conv2d::new(width, 3).padding(1)).through(number + 1, Tensor::relu);
            number += 2;
        }
        x = x.through(number, |x: Tensor<'t>| x.max_pool(&Pool::new([2, 2])));
        number += 1;
    }
    x
}
