//! The `MODEL` argument, and the options that go with it.

use clap::Args;

use super::shapes::size;
use crate::{BUILTINS, ModelSource};

#[derive(Args)]
pub struct ModelArgs {
    #[arg(help = format!("An .onnx file, a .tenure artifact, a language model as hf:OWNER/REPO or a folder, or one of {}", BUILTINS.each_ref().map(|it| it.name).join(", ")))]
    model: String,
    /// FILE.safetensors or the index or folder of its shards, or for a built-in also hf:OWNER/REPO or random
    #[arg(long, value_name = "SOURCE")]
    weights: Option<String>,
    /// The width of a built-in's last layer [default: that of the weights]
    #[arg(long, value_name = "N", value_parser = size)]
    classes: Option<usize>,
    /// Return this inner tensor, and drop all that follows it; `tenure inspect` lists the names
    #[arg(long = "output", value_name = "LAYER")]
    outputs: Vec<String>,
    /// The most tokens that a language model holds, of prompts and replies together [default: up to 2048]
    #[arg(long, value_name = "TOKENS", value_parser = size)]
    context: Option<usize>,
}

impl From<ModelArgs> for ModelSource {
    fn from(ModelArgs { model, weights, classes, outputs, context }: ModelArgs) -> Self {
        Self { name: model, weights, classes, outputs, context }
    }
}
