//! What must hold of kernels before memory is planned for them.

use std::collections::HashSet;

use tenure_core::Target;

use super::fused::{Home, Kernels};
use crate::CompileError;

impl Kernels {
    pub fn verify(&self, target: &Target) -> Result<(), CompileError> {
        let limit = target.largest_tensor();
        let largest = self
            .tensors
            .iter()
            .filter(|tensor| !matches!(tensor.home, Home::Host))
            .rev()
            .max_by_key(|tensor| tensor.bytes());
        if let Some(tensor) = largest.filter(|tensor| tensor.bytes() > limit) {
            let (name, ty) = (tensor.name.clone(), tensor.ty.clone());
            return Err(CompileError::TooLarge { name, ty, bytes: tensor.bytes(), limit });
        }
        let residents = self.tensors().filter(|(_, tensor)| matches!(tensor.home, Home::Weights(_) | Home::State(_)));
        let mut defined: HashSet<_> = residents.map(|(id, _)| id).collect();
        defined.extend(self.inputs.iter().map(|input| input.tensor));
        for kernel in &self.kernels {
            let reads = kernel.reads();
            let fault = if reads.len() + kernel.writes().count() > target.max_bindings {
                "binds too many tensors"
            } else if !reads.iter().all(|read| defined.contains(read)) {
                "reads a tensor that no earlier kernel writes"
            } else if !defined.insert(kernel.output) && kernel.slab.is_none() && !kernel.is_transfer() {
                "writes a tensor a second time"
            } else {
                defined.extend(kernel.writes());
                continue;
            };
            return Err(CompileError::Internal(format!("the kernel of `{}` {fault}", kernel.layer)));
        }
        Ok(())
    }
}
