//! The options that choose a device and what to compile for.

use clap::{Args, ValueEnum};

use super::terminal::Terminal;
use crate::{Bytes, Choices, Precision, TargetChoice};

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionKind {
    F32,
    /// Half the memory for weights and activations; arithmetic stays in f32
    F16,
    /// Frozen weights in 8 bits each, with a scale for each 32; all else stays in f32
    Q8,
    /// The same in 4 bits
    Q4,
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// The adapter, by a part of its name or its index in `tenure devices` [default: the best]
    #[arg(long, value_name = "NAME|INDEX")]
    device: Option<String>,
    /// What to compile for: WebGPU's default limits on a GPU or on a software driver, the adapter, or what
    /// `tenure devices --describe` wrote [default: portable for `plan` and `compile`, else device]
    #[arg(long, value_name = "portable|portable-cpu|device|FILE.json", value_parser = target)]
    target: Option<TargetChoice>,
    /// The most device memory to take, such as 512MiB or 8GB; the model is rewritten until it fits
    #[arg(long, value_name = "BYTES", value_parser = budget)]
    budget: Option<Bytes>,
    /// How weights and activations are stored
    #[arg(long, default_value = "f32")]
    precision: PrecisionKind,
    /// Time the variants of each kernel on the device and take the fastest; the choices are cached
    #[arg(long)]
    tune: bool,
}

impl DeviceArgs {
    pub fn choices(self) -> Choices {
        let mut choices = Choices::default().monitor(Terminal::default());
        (choices.device, choices.target, choices.tune) = (self.device, self.target, self.tune);
        choices.options.budget = self.budget;
        choices.options.precision = match self.precision {
            PrecisionKind::F32 => Precision::F32,
            PrecisionKind::F16 => Precision::F16,
            PrecisionKind::Q8 => Precision::Q8,
            PrecisionKind::Q4 => Precision::Q4,
        };
        choices
    }
}

fn target(text: &str) -> Result<TargetChoice, &'static str> {
    TargetChoice::named(text)
        .ok_or("give portable, portable-cpu, device, or the file that `tenure devices --describe` wrote")
}

fn budget(text: &str) -> Result<Bytes, &'static str> {
    text.trim().parse().map_err(|_| "write it as 512MiB, 8GB or a number of bytes")
}
