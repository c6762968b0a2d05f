//! From a kernel to WGSL: its expressions become the function bodies that a template calls.
//! No name from the model enters a shader, so identical layers give identical text.

mod body;
mod scalar;

use std::collections::BTreeSet;

use naga::valid::{Capabilities, ValidationFlags, Validator};
use tenure_shaders::{Binding, Shader, Stage, Structure};

use self::body::{Body, Bound};
use crate::fuse::{Anchor, Expr, ExprId, Home, Kernel, Kernels, Store, TensorId};
use crate::ir::Reduction;
use crate::{CompileError, DType, Target};

/// Mesa 22.3 ends all of an invocation's loops after this many iterations, with no error.
const LOOP_LIMIT: usize = 65_535;

/// All that [`emit`] reads of a kernel. Most kernels repeat an earlier one's, and need not be written again.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Identity<'a> {
    exprs: Vec<(Expr, DType)>,
    anchor: &'a Anchor,
    stores: &'a [Store],
    /// Each binding's element type, whether it is stored in halves, and whether it is read-only.
    bindings: Vec<(DType, bool, bool)>,
}

impl<'a> Identity<'a> {
    pub fn of(kernels: &Kernels, kernel: &'a Kernel, reads: &[TensorId]) -> Self {
        let bound = [&kernel.output].into_iter().chain(reads).map(|id| &kernels.tensors[id.0]);
        Self {
            exprs: kernel.exprs.renamed(|tensor| TensorId(body::slot(reads, tensor))),
            anchor: &kernel.anchor,
            stores: &kernel.stores,
            bindings: bound
                .map(|tensor| (tensor.ty.dtype, tensor.is_half, matches!(tensor.home, Home::Weights(_))))
                .collect(),
        }
    }
}

/// The shader and its grid. An operand that is not in `reads` is read through the output's binding.
pub(crate) fn emit(
    kernels: &Kernels,
    kernel: &Kernel,
    reads: &[TensorId],
    target: &Target,
) -> Result<(String, [u32; 2]), CompileError> {
    let bound = Bound::new(kernels, kernel, reads, target);
    let mut helpers = BTreeSet::new();
    let finish = Body::new(kernel, &bound, &mut helpers).storing(&kernel.stores);
    let mut returning = |values: &[ExprId]| Body::new(kernel, &bound, &mut helpers).returning(values);
    let structure = match &kernel.anchor {
        &Anchor::Map { items } => Structure::Map { items },
        Anchor::Transfer { .. } => return Err(CompileError::Internal("a transfer has no shader".into())),
        &Anchor::Product { shape, tile, transposed, ref lhs, ref rhs } => {
            let (lhs, rhs) = (returning(lhs), returning(rhs));
            Structure::Product { shape, tile, transposed, has_array_totals: target.has_array_totals, lhs, rhs }
        }
        &Anchor::Rows { items, steps, ref stages, team } => {
            let terms = Vec::from_iter(stages.iter().map(|stage| returning(&[stage.1])));
            let stage = |(&(kind, _), term)| {
                let (combine, identity) = spelled(kind, DType::F32, &mut helpers);
                Stage { identity, combine, term }
            };
            Structure::Rows { items, steps, team, stages: stages.iter().zip(terms).map(stage).collect() }
        }
        &Anchor::Reduce { items, steps, kind, ref terms, team } => {
            let (term, dtype) = (returning(terms), kernel.exprs.dtype(terms[0]));
            let (combine, identity) = spelled(kind, dtype, &mut helpers);
            Structure::Reduce {
                items,
                steps,
                team,
                lanes: terms.len(),
                element: scalar::name(dtype),
                identity,
                combine,
                term,
            }
        }
    };
    if structure.loop_iterations() > LOOP_LIMIT {
        return Err(CompileError::Internal(format!("the kernel of `{}` loops too long", kernel.layer)));
    }

    let binding = |(slot, id): (usize, &TensorId)| {
        let tensor = &kernels.tensors[id.0];
        Binding {
            name: Bound::name(slot),
            element: if tensor.is_half {
                "u32"
            } else if tensor.ty.dtype.is_float() {
                "f32"
            } else {
                "i32"
            },
            is_half: tensor.is_half,
            is_vector: bound.is_vector[slot],
            is_wide: bound.is_wide[slot],
            is_writable: !matches!(tensor.home, Home::Weights(_)),
        }
    };
    let bindings = [&kernel.output].into_iter().chain(reads).enumerate().map(binding).collect();
    let workgroups = structure.workgroups();
    let height = workgroups.div_ceil(target.max_workgroups_per_dimension as usize);
    let grid_width = workgroups.div_ceil(height);
    let shader = Shader { bindings, helpers: helpers.into_iter().collect(), grid_width, finish, structure };
    let wgsl = shader.render().map_err(|error| CompileError::Internal(format!("{error:#}")))?;
    Ok((wgsl, [grid_width as u32, height as u32]))
}

/// The expression that combines `a` and `b`, and the value to start from.
fn spelled(kind: Reduction, dtype: DType, helpers: &mut scalar::Helpers) -> (String, String) {
    let combine = scalar::apply(kind.func(), &["a".into(), "b".into()], dtype, dtype, helpers);
    (combine, scalar::literal(kind.identity(dtype), dtype, helpers))
}

pub(crate) fn validate(wgsl: &str, target: &Target) -> Result<(), CompileError> {
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| CompileError::Internal(error.emit_to_string(wgsl)))?;
    let mut capabilities = Capabilities::default();
    capabilities.set(Capabilities::SUBGROUP, target.subgroup_size.is_some());
    capabilities.set(Capabilities::SHADER_INT64, target.has_wide_loads);
    let checked = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    checked.map(drop).map_err(|error| CompileError::Internal(error.emit_to_string(wgsl)))
}
