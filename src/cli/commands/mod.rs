mod bench;
mod check;
mod compile;
mod completions;
mod devices;
mod embed;
mod generate;
mod inspect;
mod plan;
mod run;
mod train;

use crate::cli::report::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a model on photos or .npy files
    #[command(after_help = examples(&["tenure run resnet18 cat.jpg dog.jpg", "tenure run model.onnx input_ids=ids.npy attention_mask=mask.npy -o out", "tenure run model.onnx cat.jpg --preprocess config.json"]))]
    Run(run::Args),
    /// Store the features of every photo in a folder; a rerun continues where it stopped
    #[command(after_help = examples(&["tenure embed resnet101 photos -o features --budget 192MiB", "tenure embed resnet50 photos -o features --shard 0/4"]))]
    Embed(embed::Args),
    /// Generate text with a language model, or chat with it
    #[command(after_help = examples(&["tenure generate hf:HuggingFaceTB/SmolLM2-135M-Instruct Hello", "tenure generate hf:HuggingFaceTB/SmolLM2-135M-Instruct --precision q4 --budget 144MiB"]))]
    Generate(generate::Args),
    /// Train a model, with evaluations and checkpoints
    #[command(after_help = examples(&["tenure train resnet18 --data cifar-10-batches-py --augment crop,flip --epochs 10 -o run", "tenure train resnet18 --data cifar-10-batches-py --augment crop,flip --epochs 10 -o run --resume"]))]
    Train(train::Args),
    /// Show the memory that a model will take; needs no device and no download
    #[command(after_help = examples(&["tenure plan resnet50 --batch 32 --curve --html plan.html", "tenure plan resnet50 --loss cross-entropy --optimizer sgd --batch max --budget 8GB"]))]
    Plan(plan::Args),
    /// Write a model with its plans and weights into one file; needs no device
    #[command(after_help = examples(&["tenure compile resnet18 --batch 32 -o resnet18.tenure", "tenure compile model.onnx --dim seq=32,128,512 -o model.tenure"]))]
    Compile(compile::Args),
    /// List a model's inputs, layers and unsupported operators
    #[command(after_help = examples(&["tenure inspect model.onnx"]))]
    Inspect(inspect::Args),
    /// Run ONNX test directories, and compare the results
    #[command(after_help = examples(&["tenure check cases/test_conv cases/test_relu"]))]
    Check(check::Args),
    /// Time a model, from host array in to host array out
    #[command(after_help = examples(&["tenure bench resnet50 --batch 8", "tenure bench model.onnx --profile"]))]
    Bench(bench::Args),
    /// List the adapters with their limits, or describe one for --target
    #[command(after_help = examples(&["tenure devices --json", "tenure devices --describe > card.json"]))]
    Devices(devices::Args),
    /// Print a shell's completion script
    #[command(after_help = examples(&["tenure completions bash > ~/.local/share/bash-completion/completions/tenure", "tenure completions zsh > ~/.zfunc/_tenure", "tenure completions fish > ~/.config/fish/completions/tenure.fish"]))]
    Completions(completions::Args),
}

impl Command {
    pub fn execute(self, as_json: bool) -> Outcome {
        match self {
            Self::Run(args) => run::execute(args),
            Self::Embed(args) => embed::execute(args),
            Self::Generate(args) => generate::execute(args, as_json),
            Self::Train(args) => train::execute(args),
            Self::Plan(args) => plan::execute(args),
            Self::Compile(args) => compile::execute(args),
            Self::Inspect(args) => inspect::execute(args),
            Self::Check(args) => check::execute(args),
            Self::Bench(args) => bench::execute(args),
            Self::Devices(args) => devices::execute(args),
            Self::Completions(args) => completions::execute(args),
        }
    }
}

pub fn examples(commands: &[&str]) -> String {
    format!("Examples:\n  {}", commands.join("\n  "))
}
