//! The values that a [`Runner`](super::Runner) was last given.

use std::collections::HashMap;

use twox_hash::XxHash3_128;

use crate::ir::Parameter;
use crate::{Array, Encoding, OwnWeights, SharedBytes, Type, WeightError, Weights};

/// A parameter's elements.
#[derive(Clone)]
pub enum Value {
    Own(Array),
    Lent(Loan),
}

/// Elements that stay in their owner's memory, who must write them again after any change.
#[derive(Clone)]
pub struct Loan {
    ty: Type,
    bytes: SharedBytes,
    /// Of the address and the elements as they were when it was made.
    fingerprint: (usize, u128),
}

impl Loan {
    /// The bytes are as [`Weights::lend`] gives them.
    pub fn new(ty: Type, bytes: SharedBytes) -> Self {
        let words = bytes.in_words();
        let fingerprint = (words.as_ptr() as usize, XxHash3_128::oneshot(&words));
        Self { ty, bytes, fingerprint }
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Own(array)
    }
}

impl Value {
    pub(super) fn has_the_bits_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Own(a), Self::Own(b)) => {
                let encoding = Encoding::plain(a.dtype());
                a.ty() == b.ty()
                    && matches!((encoding.encode(a), encoding.encode(b)), (Ok(a), Ok(b)) if std::ptr::eq(&*a, &*b) || a == b)
            }
            (Self::Lent(a), Self::Lent(b)) => (&a.ty, a.fingerprint) == (&b.ty, b.fingerprint),
            _ => false,
        }
    }
}

#[derive(Default)]
pub(super) struct Values(pub HashMap<String, Value>);

impl Weights for Values {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        match self.0.get(&parameter.name) {
            Some(Value::Own(array)) => Ok(array.clone()),
            Some(Value::Lent(Loan { ty, bytes, .. })) => {
                let array = Array::from_le_bytes(ty.clone(), &bytes.in_words()[..bytes.length().0 as usize]);
                array.map_err(|cause| WeightError::Unreadable {
                    origin: parameter.name.clone(),
                    cause: cause.to_string(),
                })
            }
            None => OwnWeights.get(parameter),
        }
    }

    fn lend(&self, parameter: &Parameter) -> Option<SharedBytes> {
        match self.0.get(&parameter.name)? {
            Value::Own(array) => parameter.lent_by(array),
            Value::Lent(loan) => (loan.ty == parameter.ty).then(|| loan.bytes.clone()),
        }
    }
}
