//! From a kernel to WGSL: its expressions become the function bodies that a template calls.
//! No name from the model enters a shader, so identical layers give identical text.

use naga::valid::{Capabilities, ValidationFlags, Validator};
use tenure_core::plan::TensorId;
use tenure_core::{DType, Encoding, Size, Target};
use tenure_graph::ir::Reduction;
use tenure_shaders::{Shader, Stage, Structure};

use super::bindings::{self, Bindings};
use super::scalar::{self, Helpers};
use super::statements::Statements;
use crate::CompileError;
use crate::kernel::{Anchor, Expr, ExprId, Home, Kernel, Kernels, Store};

/// Mesa 22.3 ends all of an invocation's loops after this many iterations, with no error.
const LOOP_LIMIT: usize = 65_535;

/// All that [`write`] reads of a kernel. Most kernels repeat an earlier one's, and need not be written again.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Identity<'a> {
    exprs: Vec<(Expr, DType)>,
    anchor: &'a Anchor,
    stores: &'a [Store],
    /// Each binding's encoding, and whether it is read-only.
    bindings: Vec<(Encoding, bool)>,
}

impl<'a> Identity<'a> {
    pub fn of(kernels: &Kernels, kernel: &'a Kernel, reads: &[TensorId]) -> Self {
        let bound = [&kernel.output].into_iter().chain(reads).map(|id| &kernels.tensors[id.0]);
        Self {
            exprs: kernel.exprs.renamed(|tensor| TensorId(bindings::number(reads, tensor))),
            anchor: &kernel.anchor,
            stores: &kernel.stores,
            bindings: bound.map(|tensor| (tensor.encoding, matches!(tensor.home, Home::Weights(_)))).collect(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Grid {
    pub workgroups: [u32; 2],
    pub present: Size,
}

/// The shader and its grid. An operand that is not in `reads` is read through the output's binding.
pub(super) fn write(
    kernels: &Kernels,
    kernel: &Kernel,
    reads: &[TensorId],
    target: &Target,
) -> Result<(String, Grid), CompileError> {
    let (bindings, mut helpers) = (Bindings::new(kernels, kernel, reads, target), Helpers::new());
    let finish = Statements::new(kernel, &bindings, &mut helpers).storing(&kernel.stores);
    let structure = structure(kernel, &bindings, &mut helpers, target)?;
    if structure.loop_iterations() > LOOP_LIMIT {
        return Err(CompileError::Internal(format!("the kernel of `{}` loops too long", kernel.layer)));
    }
    let height = structure.workgroups().div_ceil(target.max_workgroups_per_dimension as usize);
    let grid_width = structure.workgroups().div_ceil(height);
    let grid = Grid { workgroups: [grid_width as u32, height as u32], present: structure.present_workgroups() };
    let shader = Shader {
        reads_dims: kernel.reads_dims(),
        bindings: bindings.declarations(),
        helpers: Vec::from_iter(helpers),
        grid_width,
        finish,
        structure,
    };
    let wgsl = shader.render().map_err(|error| CompileError::Internal(format!("{error:#}")))?;
    Ok((wgsl, grid))
}

/// The kernel's loops, with the bodies of the functions that load its operands.
fn structure(
    kernel: &Kernel,
    bindings: &Bindings<'_>,
    helpers: &mut Helpers,
    target: &Target,
) -> Result<Structure, CompileError> {
    let mut returning = |values: &[ExprId]| Statements::new(kernel, bindings, helpers).returning(values);
    Ok(match kernel.anchor.clone() {
        Anchor::Map { items } => Structure::Map { items },
        Anchor::Transfer { .. } => return Err(CompileError::Internal("a transfer has no shader".into())),
        Anchor::Product { shape, loops, tile, transposed, ref lhs, ref rhs } => {
            let (lhs, rhs, has_array_totals) = (returning(lhs), returning(rhs), target.tuning.has_array_totals);
            Structure::Product { shape, loops, tile, transposed, has_array_totals, lhs, rhs }
        }
        Anchor::RowWise { items, steps, ref stages, team } => {
            let terms = Vec::from_iter(stages.iter().map(|&(_, term)| returning(&[term])));
            let stage = |(&(kind, _), term)| {
                let (combine, identity) = spelled(kind, DType::F32, helpers);
                Stage { identity, combine, term }
            };
            Structure::RowWise { items, steps, team, stages: stages.iter().zip(terms).map(stage).collect() }
        }
        Anchor::Reduce { items, steps, kind, ref terms, team } => {
            let (term, dtype, lanes) = (returning(terms), kernel.exprs.dtype(terms[0]), terms.len());
            let (combine, identity) = spelled(kind, dtype, helpers);
            Structure::Reduce { items, steps, team, lanes, element: scalar::name(dtype), identity, combine, term }
        }
    })
}

/// The expression that combines `a` and `b`, and the value to start from.
fn spelled(kind: Reduction, dtype: DType, helpers: &mut Helpers) -> (String, String) {
    let combine = scalar::apply(kind.func(), &["a".into(), "b".into()], dtype, dtype, helpers);
    (combine, scalar::literal(kind.identity(dtype), dtype, helpers))
}

pub(super) fn validate(wgsl: &str, target: &Target) -> Result<(), CompileError> {
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| CompileError::Internal(error.emit_to_string(wgsl)))?;
    let mut capabilities = Capabilities::default();
    capabilities.set(Capabilities::SUBGROUP, target.subgroup_size.is_some());
    capabilities.set(Capabilities::SHADER_INT64, target.has_wide_loads);
    let checked = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    checked.map(drop).map_err(|error| CompileError::Internal(error.emit_to_string(wgsl)))
}
