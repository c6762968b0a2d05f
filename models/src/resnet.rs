//! Residual networks, with the stride in the 3x3 convolution as torchvision and timm have it.

use tenure_graph::Tensor;
use tenure_graph::trace::Pool;

use crate::layers::{BatchNorm, Conv2d, Linear, Through};

#[derive(Clone, Copy)]
pub(crate) enum ResNet {
    Basic([usize; 4]),
    Bottleneck([usize; 4]),
}

pub(crate) const RESNET50: ResNet = ResNet::Bottleneck([3, 4, 6, 3]);

impl ResNet {
    pub fn classify<'t>(self, image: Tensor<'t>, classes: usize) -> Tensor<'t> {
        let [.., last] = self.stages(image);
        let pooled = last.through("avgpool", |x: Tensor<'t>| x.mean(&[2, 3], true));
        pooled.flatten(1).named("global_pool").through("fc", Linear::new(classes))
    }

    /// The results of `layer1` to `layer4`.
    pub fn stages<'t>(self, image: Tensor<'t>) -> [Tensor<'t>; 4] {
        let (Self::Basic(depths) | Self::Bottleneck(depths)) = self;
        let stem =
            image.through("conv1", conv(64, 7, 2)).through("bn1", BatchNorm::new()).through("relu", Tensor::relu);
        let mut x = stem.through("maxpool", |x: Tensor<'t>| x.max_pool(&Pool::new([3, 3]).stride(2).padding(1)));
        std::array::from_fn(|stage| {
            let block = |x: Tensor<'t>, index: usize| {
                x.through(index, |x| self.block(x, 64 << stage, if stage > 0 && index == 0 { 2 } else { 1 }))
            };
            x = x.through(format!("layer{}", stage + 1), |x| (0..depths[stage]).fold(x, block));
            x
        })
    }

    fn block(self, x: Tensor<'_>, width: usize, stride: usize) -> Tensor<'_> {
        let convs = match self {
            Self::Basic(_) => vec![conv(width, 3, stride), conv(width, 3, 1)],
            Self::Bottleneck(_) => vec![conv(width, 1, 1), conv(width, 3, stride), conv(4 * width, 1, 1)],
        };
        let residual = (1..).zip(convs).fold(x, |x, (number, conv)| {
            let x = if number > 1 { x.through(format!("act{}", number - 1), Tensor::relu) } else { x };
            x.through(format!("conv{number}"), conv).through(format!("bn{number}"), BatchNorm::new())
        });
        let shortcut = if stride == 1 && x.dim(1) == residual.dim(1) {
            x
        } else {
            x.through("downsample.0", conv(residual.dim(1), 1, stride)).through("downsample.1", BatchNorm::new())
        };
        (residual + shortcut).relu()
    }
}

fn conv(outputs: usize, kernel: usize, stride: usize) -> Conv2d {
    Conv2d::new(outputs, kernel).stride(stride).half_padding().without_bias()
}
