//! Where parameters get their values. Planning needs none; they are read when an executor is built.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{Array, ArrayError, DType, Diagnosis, Encoding, Explain, Remedy, Scalar, Setting, SharedBytes, Type};

/// A named tensor that the model owns: a frozen weight, or a state slot's first value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parameter {
    pub name: String,
    pub ty: Type,
    pub init: Init,
    pub kind: Kind,
    /// For a state slot, the axis that is stored innermost if it is not the last.
    pub innermost: Option<usize>,
    /// For a state slot, whether it is too large for one binding, so that each slice of it is a slot of its own.
    pub is_in_pieces: bool,
    /// For a frozen weight, whether results depend on it so much that it keeps 8 bits where others get 4.
    pub is_sensitive: bool,
}

impl Parameter {
    pub fn new(name: impl Into<String>, ty: Type, init: Init, kind: Kind) -> Self {
        Self { name: name.into(), ty, init, kind, innermost: None, is_in_pieces: false, is_sensitive: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Gets a gradient unless others are asked for.
    Trainable,
    /// Part of the model but not trained, as a running mean is.
    Buffer,
    /// No part of the model: an optimiser's moment, or the count of random draws.
    Training,
    /// State that starts as zeros, and of which a run writes some rows. No weights or artifact hold it.
    Cache,
}

impl Kind {
    /// How a slot of this kind and type is stored.
    pub fn encoding_of_slot(self, dtype: DType) -> Encoding {
        if (self, dtype) == (Self::Cache, DType::F16) { Encoding::F16 } else { Encoding::plain(dtype) }
    }
}

/// Where a parameter's values come from when no checkpoint gives them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Init {
    /// The model file holds them.
    Given(Array),
    Fill(f32),
    /// Uniform in `(-bound, bound)`.
    Uniform(f32),
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WeightError {
    #[error("the model has no place for `{name}` of {origin}; are these weights for another architecture?")]
    Unused { name: String, origin: String },
    #[error("no values for `{name}` in {origin}; are these weights for another architecture?")]
    Missing { name: String, origin: String },
    #[error("`{name}` is {found} in the weights, but the model needs {expected}; check the model and its classes")]
    Mismatch { name: String, expected: Type, found: Type },
    #[error("cannot read {origin}: {cause}")]
    Unreadable { origin: String, cause: String },
}

/// Why a value could not be computed on the host.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub enum InterpretError {
    #[error(transparent)]
    Weight(#[from] WeightError),
    Value(String),
    /// A weight has a value that the chosen precision cannot hold.
    Overflow {
        name: String,
        cause: ArrayError,
    },
}

impl Explain for InterpretError {
    fn diagnosis(&self) -> Diagnosis {
        match self {
            Self::Weight(error) => Diagnosis::new(error),
            Self::Value(cause) => Diagnosis::new(cause),
            Self::Overflow { name, cause } => {
                Diagnosis::new(format!("`{name}`: {cause}")).trying([Remedy::set(Setting::Precision, "f32")])
            }
        }
    }
}

/// A source of values for a model's parameters.
pub trait Weights {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError>;

    /// The same values as they lie in memory or in a mapped file: row-major, little-endian and in the parameter's own
    /// type. An executor may stream from there, and so needs no copy.
    fn lend(&self, _parameter: &Parameter) -> Option<SharedBytes> {
        None
    }
}

/// The values that the graph itself holds: an ONNX file's initialisers, and constant fills.
#[derive(Clone, Copy, Debug)]
pub struct OwnWeights;

impl Weights for OwnWeights {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        match &parameter.init {
            Init::Given(array) => Ok(array.clone()),
            &Init::Fill(value) => {
                let values = std::iter::repeat_n(Scalar::Float(value), parameter.ty.elements());
                Ok(Array::from_scalars(parameter.ty.clone(), values))
            }
            Init::Uniform(_) => Err(WeightError::Missing { name: parameter.name.clone(), origin: "the graph".into() }),
        }
    }
}

/// Arrays by name; a parameter that is not among them has the graph's own values.
impl Weights for HashMap<String, Array> {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        HashMap::get(self, &parameter.name).map_or_else(|| OwnWeights.get(parameter), |array| Ok(array.clone()))
    }

    fn lend(&self, parameter: &Parameter) -> Option<SharedBytes> {
        HashMap::get(self, &parameter.name).and_then(|array| parameter.lent_by(array))
    }
}

impl Parameter {
    /// What [`Weights::lend`] gives where the values are this array.
    pub fn lent_by(&self, array: &Array) -> Option<SharedBytes> {
        let is_held_so = *array.ty() == self.ty && self.ty.dtype == DType::F32;
        is_held_so.then(|| SharedBytes::encoded(array, Encoding::F32).ok())?
    }

    /// The value of a scalar that the model's file holds. Stored weights and fingerprints may leave it out.
    pub fn own_scalar(&self) -> Option<&Array> {
        if let (Init::Given(array), []) = (&self.init, &self.ty.shape[..]) { Some(array) } else { None }
    }

    /// The parameter's values, in its own type. Any float type converts to any other. Where the weights hold
    /// nothing of it, training starts afresh, and a scalar is the model file's own.
    pub fn load(&self, weights: &dyn Weights) -> Result<Array, WeightError> {
        let is_optional = matches!(self.kind, Kind::Training | Kind::Cache) || self.own_scalar().is_some();
        let array = match weights.get(self) {
            Err(WeightError::Missing { .. }) if is_optional => OwnWeights.get(self)?,
            other => other?,
        };
        let is_convertible = array.dtype() == self.ty.dtype || array.dtype().is_float() && self.ty.dtype.is_float();
        if is_convertible && array.shape() == self.ty.shape {
            return Ok(array.cast(self.ty.dtype));
        }
        Err(WeightError::Mismatch { name: self.name.clone(), expected: self.ty.clone(), found: array.ty().clone() })
    }
}
