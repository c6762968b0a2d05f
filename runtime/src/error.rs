use tenure_compiler::interp::InterpretError;
use tenure_compiler::{Bytes, InputError};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "no GPU adapter was found\n  install your GPU's driver, or on Linux Mesa's software one \
         (Debian and Ubuntu: apt-get install mesa-vulkan-drivers libvulkan1)"
    )]
    NoAdapter,
    #[error("no adapter matches `{wanted}`; there are:\n  {}", available.join("\n  "))]
    UnknownAdapter { wanted: String, available: Vec<String> },
    #[error("cannot open {adapter}: {cause}\n  free some of its memory, or choose another with --device")]
    Unavailable { adapter: String, cause: String },
    #[error("{device} lacks {lacking}; {advice}")]
    MissingFeature { device: String, lacking: String, advice: &'static str },
    #[error(
        "{device} is out of memory: the plan needs {planned}\n  \
         free some of its memory, or give a --budget that it has room for"
    )]
    OutOfMemory { device: String, planned: Bytes },
    #[error("the host has no room for {0} of inputs, outputs and streamed weights; use a smaller batch")]
    OutOfHostMemory(Bytes),
    #[error("{0} was lost, by a driver reset or for lack of memory; open it again and rerun")]
    DeviceLost(String),
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Weights(#[from] InterpretError),
    /// The values of a run are outside what the model allows, such as an index beyond its axis.
    #[error("{0}")]
    Value(String),
    #[error("the run was stopped")]
    Stopped,
    #[error("the driver refused the plan, please report it: {0}")]
    Driver(String),
}
