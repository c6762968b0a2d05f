//! The library's settings, as the options that set them.

use crate::{Setting, Words};

pub struct Flags;

impl Words for Flags {
    fn name(&self, setting: &Setting) -> String {
        let flag = match setting {
            Setting::Batch => "--batch",
            Setting::Budget => "--budget",
            Setting::Classes => "--classes",
            Setting::Context => "--context",
            Setting::Crop => "--crop",
            Setting::Curve => "--curve",
            Setting::Describe => "`tenure devices --describe`",
            Setting::Destination => "-o",
            Setting::Device => "--device",
            Setting::Dim(_) => "--dim",
            Setting::FreezeNorm => "--freeze-norm",
            Setting::Interpolation => "--interpolation",
            Setting::LearningRate => "--lr",
            Setting::Loss => "--loss",
            Setting::Mean => "--mean",
            Setting::Optimizer => "--optimizer",
            Setting::Output => "--output",
            Setting::Precision => "--precision",
            Setting::Preprocess => "--preprocess",
            Setting::Profile => "--profile",
            Setting::Resize => "--resize",
            Setting::Resume => "--resume",
            Setting::Shape => "--shape",
            Setting::Std => "--std",
            Setting::Target => "--target",
            Setting::Tune => "--tune",
            Setting::Weights => "--weights",
            Setting::Wrt => "--wrt",
        };
        flag.into()
    }

    fn with_value(&self, setting: &Setting, value: &str) -> String {
        match setting {
            Setting::Dim(name) => format!("--dim {name}={value}"),
            _ => format!("{} {value}", self.name(setting)),
        }
    }

    fn compiling(&self) -> &'static str {
        "`tenure compile`"
    }

    fn separator(&self) -> &'static str {
        " "
    }
}
