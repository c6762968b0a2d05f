//! The way out of an error, as data. A library cannot know how its user sets a budget, so each face words a remedy in
//! its own terms: the command as an option, Python as an argument.

use std::fmt;

/// Something that the user of a face chooses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setting {
    Batch,
    Budget,
    Classes,
    /// The most tokens that a language model holds.
    Context,
    Crop,
    /// Planning for several budgets.
    Curve,
    /// Writing the file of a target.
    Describe,
    /// Where a job writes its results.
    Destination,
    Device,
    /// The size of the named dimension.
    Dim(String),
    FreezeNorm,
    Interpolation,
    LearningRate,
    Loss,
    Mean,
    Optimizer,
    /// The layer to return.
    Output,
    Precision,
    /// A file with all settings for photos.
    Preprocess,
    Profile,
    Resize,
    Resume,
    Shape,
    Std,
    Target,
    Tune,
    Weights,
    /// The tensors to differentiate by.
    Wrt,
}

/// One thing to try.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Use the setting, with a value of the user's choice.
    Give(Setting),
    /// Use it with this value.
    Set(Setting, String),
    Lower(Setting),
    Raise(Setting),
    Change(Setting),
    Omit(Setting),
    /// All of these at once.
    Together(Vec<Remedy>),
    /// With what it is for, in words that can follow it.
    For(Box<Remedy>, String),
    /// It takes effect only when the artifact is compiled again.
    Recompiled(Box<Remedy>),
    /// Something that is no setting, in words that can follow "try".
    Other(String),
}

impl Remedy {
    pub fn set(setting: Setting, value: impl ToString) -> Self {
        Self::Set(setting, value.to_string())
    }

    pub fn other(words: impl Into<String>) -> Self {
        Self::Other(words.into())
    }

    pub fn to(self, purpose: &str) -> Self {
        Self::For(self.into(), format!("to {purpose}"))
    }

    pub fn recompiled(self) -> Self {
        Self::Recompiled(self.into())
    }

    pub fn worded(&self, words: &dyn Words) -> String {
        match self {
            Self::Recompiled(remedy) => format!("{} with {}", words.compiling(), remedy.worded(words)),
            Self::For(remedy, purpose) => format!("{} {purpose}", remedy.worded(words)),
            Self::Give(setting) => words.name(setting),
            Self::Set(setting, value) => words.with_value(setting, value),
            Self::Lower(setting) => format!("a smaller {}", words.name(setting)),
            Self::Raise(setting) => format!("a larger {}", words.name(setting)),
            Self::Change(setting) => format!("another {}", words.name(setting)),
            Self::Omit(setting) => format!("without {}", words.name(setting)),
            Self::Together(all) => Vec::from_iter(all.iter().map(|it| it.worded(words))).join(words.separator()),
            Self::Other(text) => text.clone(),
        }
    }
}

/// How a face spells the settings.
pub trait Words {
    fn name(&self, setting: &Setting) -> String;

    fn with_value(&self, setting: &Setting, value: &str) -> String {
        format!("{} {value}", self.name(setting))
    }

    /// The making of an artifact.
    fn compiling(&self) -> &'static str {
        "compiling it again"
    }

    /// What stands between settings that go together.
    fn separator(&self) -> &'static str {
        " and "
    }
}

/// The words in which errors display themselves.
pub struct PlainWords;

impl Words for PlainWords {
    fn name(&self, setting: &Setting) -> String {
        let name = match setting {
            Setting::Batch => "batch",
            Setting::Budget => "budget",
            Setting::Classes => "classes",
            Setting::Context => "context",
            Setting::Crop => "crop",
            Setting::Curve => "curve",
            Setting::Describe => "`Target::to_json`",
            Setting::Destination => "destination",
            Setting::Device => "device",
            Setting::Dim(name) => return format!("dimension `{name}`"),
            Setting::FreezeNorm => "batch norms in evaluation mode",
            Setting::Interpolation => "interpolation",
            Setting::LearningRate => "learning rate",
            Setting::Loss => "loss",
            Setting::Mean => "mean",
            Setting::Optimizer => "optimiser",
            Setting::Output => "output",
            Setting::Precision => "precision",
            Setting::Preprocess => "photo settings from",
            Setting::Profile => "profiling",
            Setting::Resize => "resize",
            Setting::Resume => "resuming",
            Setting::Shape => "the input's whole shape",
            Setting::Std => "std",
            Setting::Target => "target",
            Setting::Tune => "tuning",
            Setting::Weights => "weights",
            Setting::Wrt => "gradients for",
        };
        name.into()
    }
}

/// What went wrong, and what to try, the likeliest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnosis {
    /// It may end in advice that holds for every face.
    pub problem: String,
    pub remedies: Vec<Remedy>,
}

impl Diagnosis {
    pub fn new(problem: impl ToString) -> Self {
        Self { problem: problem.to_string(), remedies: Vec::new() }
    }

    pub fn trying(mut self, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        self.remedies.extend(remedies);
        self
    }

    /// With `place` before the problem.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { problem: format!("{place}: {}", self.problem), ..self }
    }

    pub fn worded(&self, words: &dyn Words) -> String {
        let remedies = Vec::from_iter(self.remedies.iter().map(|remedy| remedy.worded(words)));
        match &remedies[..] {
            [] => self.problem.clone(),
            [only] => format!("{}\n  try {only}", self.problem),
            [earlier @ .., last] => format!("{}\n  try {}, or {last}", self.problem, earlier.join(", ")),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.worded(&PlainWords))
    }
}

impl std::error::Error for Diagnosis {}

impl From<String> for Diagnosis {
    fn from(problem: String) -> Self {
        Self::new(problem)
    }
}

impl From<&str> for Diagnosis {
    fn from(problem: &str) -> Self {
        Self::new(problem)
    }
}

/// An error that keeps its remedies apart from its problem.
pub trait Explain {
    fn diagnosis(&self) -> Diagnosis;
}
