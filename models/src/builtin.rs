//! The networks that have a name on the command line.

use tenure_core::{DType, Dim, InputSpec, Shapes, WeightError};
use tenure_graph::ir::Shape;
use tenure_graph::{Graph, Mode, Tensor, TraceError, Tracer};

use crate::resnet::{RESNET50, ResNet};
use crate::{Checkpoint, inception, pyramid, vgg};

pub struct Builtin {
    pub name: &'static str,
    /// The height and width that it was made for.
    pub image: [usize; 2],
    /// The repository of timm's pretrained weights on the Hugging Face Hub.
    pub pretrained: Option<&'static str>,
    network: Family,
}

#[derive(Clone, Copy)]
enum Family {
    ResNet(ResNet),
    Vgg16,
    Inception,
    Pyramid,
}

const fn imagenet(name: &'static str, repository: &'static str, network: Family) -> Builtin {
    Builtin { name, image: [224, 224], pretrained: Some(repository), network }
}

pub static BUILTINS: [Builtin; 8] = [
    imagenet("resnet18", "timm/resnet18.a1_in1k", Family::ResNet(ResNet::Basic([2, 2, 2, 2]))),
    imagenet("resnet34", "timm/resnet34.a1_in1k", Family::ResNet(ResNet::Basic([3, 4, 6, 3]))),
    imagenet("resnet50", "timm/resnet50.a1_in1k", Family::ResNet(RESNET50)),
    imagenet("resnet101", "timm/resnet101.a1h_in1k", Family::ResNet(ResNet::Bottleneck([3, 4, 23, 3]))),
    imagenet("resnet152", "timm/resnet152.a1h_in1k", Family::ResNet(ResNet::Bottleneck([3, 8, 36, 3]))),
    imagenet("vgg16", "timm/vgg16.tv_in1k", Family::Vgg16),
    Builtin { name: "inception-regressor", image: [40, 48], pretrained: None, network: Family::Inception },
    Builtin { name: "fpn-p3", image: [400, 400], pretrained: None, network: Family::Pyramid },
];

impl Builtin {
    pub fn named(name: &str) -> Option<&'static Self> {
        BUILTINS.iter().find(|builtin| builtin.name == name)
    }

    /// `input`, of `batch x 3 x height x width`.
    pub fn input(&self) -> InputSpec {
        let named = |name: &str, default| Dim::Named { name: name.into(), default: Some(default) };
        let dims =
            vec![named("batch", 1), Dim::Fixed(3), named("height", self.image[0]), named("width", self.image[1])];
        InputSpec { name: "input".into(), dtype: DType::F32, dims }
    }

    pub fn is_classifier(&self) -> bool {
        matches!(self.network, Family::ResNet(_) | Family::Vgg16)
    }

    /// The layer that holds its pooled features, if it has one.
    pub fn features(&self) -> Option<&'static str> {
        match self.network {
            Family::ResNet(_) => Some("global_pool"),
            Family::Vgg16 => Some("pre_logits"),
            Family::Inception => Some("head.0"),
            Family::Pyramid => None,
        }
    }

    /// The share of a photo's shorter side that it was evaluated on; none where it takes the whole image.
    pub fn crop_share(&self) -> Option<f64> {
        match self.network {
            Family::ResNet(_) => Some(0.95),
            Family::Vgg16 => Some(0.875),
            Family::Inception | Family::Pyramid => None,
        }
    }

    /// Whether it was evaluated on photos resized by bicubic interpolation, and not by bilinear.
    pub fn wants_bicubic(&self) -> bool {
        matches!(self.network, Family::ResNet(_))
    }

    /// The width of the last layer where none is asked for; none if there is no such layer.
    pub fn default_classes(&self) -> Option<usize> {
        self.head().map(|(_, classes)| classes)
    }

    /// What the names of the last layer's weights start with.
    pub fn head_prefix(&self) -> Option<&'static str> {
        self.head().map(|(prefix, _)| prefix)
    }

    /// The width of the last layer in a checkpoint from [`open_checkpoint`](Self::open_checkpoint).
    pub fn classes_in(&self, checkpoint: &Checkpoint) -> Option<usize> {
        checkpoint.shape(&format!("{}weight", self.head_prefix()?))?.first().copied()
    }

    /// Opens weights that are under torchvision's or timm's names, and refuses another network's.
    pub fn open_checkpoint(&self, path: impl AsRef<std::path::Path>) -> Result<Checkpoint, WeightError> {
        let checkpoint = Checkpoint::open(path)?;
        let checkpoint = checkpoint.renamed(if matches!(self.network, Family::Vgg16) { vgg::TIMM_NAMES } else { &[] });
        let graph = self.graph([1, 3, self.image[0], self.image[1]], 1).expect("a built-in takes its own image size");
        checkpoint
            .check_all_among(graph.parameters().iter().map(|parameter| parameter.name.as_str()))
            .map(|()| checkpoint)
    }

    /// The network as a part of a larger trace.
    pub fn forward<'t>(&self, image: Tensor<'t>, classes: usize) -> Tensor<'t> {
        match self.network {
            Family::ResNet(resnet) => resnet.classify(image, classes),
            Family::Vgg16 => vgg::vgg16(image, classes),
            Family::Inception => inception::regressor(image, classes),
            Family::Pyramid => pyramid::level_p3(image),
        }
    }

    /// The network alone, from `input` of this shape to `output`.
    pub fn graph(&self, shape: impl Into<Vec<usize>>, classes: usize) -> Result<Graph, TraceError> {
        self.graph_in(Mode::EVALUATION, shape, classes)
    }

    pub fn graph_in(&self, mode: Mode, shape: impl Into<Vec<usize>>, classes: usize) -> Result<Graph, TraceError> {
        self.traced(Tracer::with_mode(mode), shape.into().into(), classes)
    }

    /// As [`graph_in`](Self::graph_in), for shapes in which `batch`, `height` or `width` may have a range.
    pub fn graph_for(&self, mode: Mode, shapes: &Shapes, classes: usize) -> Result<Graph, TraceError> {
        let tracer = Tracer::with_mode(mode);
        let mut sizes = tracer.sizes_for(&[self.input()], shapes)?;
        self.traced(tracer, sizes.remove(0).into(), classes)
    }

    fn traced(&self, tracer: Tracer, shape: Shape, classes: usize) -> Result<Graph, TraceError> {
        tracer.output("output", self.forward(tracer.input("input", shape), classes));
        tracer.finish()
    }

    fn head(&self) -> Option<(&'static str, usize)> {
        match self.network {
            Family::ResNet(_) => Some(("fc.", 1000)),
            Family::Vgg16 => Some(("classifier.6.", 1000)),
            Family::Inception => Some(("head.3.", 1)),
            Family::Pyramid => None,
        }
    }
}
