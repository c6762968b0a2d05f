use tenure_core::{ArtifactError, Bytes, Diagnosis, Explain, InputError, InterpretError, Remedy, Setting};

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub enum Error {
    NoAdapter,
    UnknownAdapter {
        wanted: String,
        available: Vec<String>,
    },
    Unavailable {
        adapter: String,
        cause: String,
    },
    MissingFeature {
        device: String,
        lacking: String,
        remedies: Vec<Remedy>,
    },
    OutOfMemory {
        device: String,
        planned: Bytes,
    },
    OutOfHostMemory(Bytes),
    DeviceLost(String),
    /// Of a file that is read while it arrives.
    #[error(transparent)]
    Artifact(#[from] ArtifactError),
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Weights(#[from] InterpretError),
    /// The values of a run are outside what the model allows, such as an index beyond its axis.
    Value(String),
    /// One of these layers gave a value that a half cannot hold.
    Overflow {
        layers: Vec<String>,
    },
    Stopped,
    Driver(String),
}

impl Explain for Error {
    fn diagnosis(&self) -> Diagnosis {
        let freeing = || Remedy::other("freeing some of its memory");
        match self {
            Self::NoAdapter => {
                "no GPU adapter was found\n  install your GPU's driver, or on Linux Mesa's software one \
                                (Debian and Ubuntu: apt-get install mesa-vulkan-drivers libvulkan1)"
                    .into()
            }
            Self::UnknownAdapter { wanted, available } => {
                format!("no adapter matches `{wanted}`; there are:\n  {}", available.join("\n  ")).into()
            }
            Self::Unavailable { adapter, cause } => Diagnosis::new(format!("cannot open {adapter}: {cause}"))
                .trying([freeing(), Remedy::Change(Setting::Device)]),
            Self::MissingFeature { device, lacking, remedies } => {
                Diagnosis::new(format!("{device} lacks {lacking}")).trying(remedies.clone())
            }
            Self::OutOfMemory { device, planned } => {
                Diagnosis::new(format!("{device} is out of memory: the plan needs {planned}"))
                    .trying([Remedy::Give(Setting::Budget).to("take less"), freeing()])
            }
            Self::OutOfHostMemory(bytes) => {
                Diagnosis::new(format!("the host has no room for {bytes} that the plan keeps there")).trying([
                    Remedy::Lower(Setting::Batch),
                    Remedy::other("a larger budget"),
                    freeing(),
                ])
            }
            Self::DeviceLost(device) => {
                format!("{device} was lost, by a driver reset or for lack of memory; open it again and rerun").into()
            }
            Self::Artifact(error) => error.diagnosis(),
            Self::Input(error) => error.diagnosis(),
            Self::Weights(error) => error.diagnosis(),
            Self::Value(cause) => Diagnosis::new(cause),
            Self::Overflow { layers } => Diagnosis::new(format!(
                "`{}` gives a value above 65,504 in size, which does not fit f16",
                layers.join("` or `")
            ))
            .trying([Remedy::set(Setting::Precision, "f32")]),
            Self::Stopped => "the run was stopped".into(),
            Self::Driver(cause) => Diagnosis::new(cause).within("the driver refused the plan, please report it"),
        }
    }
}
