//! From a kernel to WGSL: its expressions become the function bodies that a template calls.
//! No name from the model enters a shader, so identical layers give identical text.

use naga::valid::{Capabilities, ValidationFlags, Validator};
use tenure_core::plan::TensorId;
use tenure_core::{DType, Encoding, Scalar, Size, Target, Tile};
use tenure_graph::ir::{Func, Reduction};
use tenure_shaders::{ColumnSums, Gate, InnerProduct, Operand, Shader, Softmax, Stage, Structure};

use super::bindings::{Bindings, Tensors};
use super::read_ahead;
use super::scalar::{self, Helpers};
use super::statements::Statements;
use crate::CompileError;
use crate::kernel::{Anchor, Expr, ExprId, Exprs, Home, Kernel, Kernels, Store};

/// Mesa 22.3 ends all of an invocation's loops after this many iterations, with no error.
const LOOP_LIMIT: usize = 65_535;
/// A launch cannot be interrupted, and a system resets a GPU that works on one for seconds. A slow one takes this in
/// a few tenths.
const FLOPS_PER_LAUNCH: u64 = 40_000_000_000;

/// All that [`write`] reads of a kernel. Most kernels repeat an earlier one's, and need not be written again.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Identity<'a> {
    exprs: Vec<(Expr, DType)>,
    anchor: &'a Anchor,
    stores: Vec<&'a Store>,
    slices: usize,
    /// Each binding's encoding, and whether it is read-only.
    bindings: Vec<(Encoding, bool)>,
}

impl<'a> Identity<'a> {
    pub fn of(kernels: &Kernels, kernel: &'a Kernel, tensors: &Tensors) -> Self {
        let bound = tensors.bound().map(|id| &kernels.tensors[id.0]);
        Self {
            exprs: kernel.exprs.renamed(|tensor| TensorId(tensors.number(tensor))),
            anchor: &kernel.anchor,
            stores: kernel.all_stores().collect(),
            slices: slices(kernel),
            bindings: bound.map(|tensor| (tensor.encoding, matches!(tensor.home, Home::Weights(_)))).collect(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Grid {
    pub workgroups: [u32; 2],
    pub present: Size,
    pub is_sliced: bool,
}

fn slices(kernel: &Kernel) -> usize {
    kernel.flops.max(kernel.performed_flops).div_ceil(FLOPS_PER_LAUNCH) as usize
}

/// The shader and its grid.
pub(super) fn write(
    kernels: &Kernels,
    kernel: &Kernel,
    tensors: &Tensors,
    target: &Target,
) -> Result<(String, Grid), CompileError> {
    let (bindings, mut helpers) = (Bindings::new(kernels, kernel, tensors, target), Helpers::new());
    let finish = Statements::new(kernel, &bindings, &mut helpers).storing(kernel.anchor.late_terms());
    let structure = structure(kernel, &bindings, &mut helpers, target)?;
    if structure.loop_iterations() > LOOP_LIMIT {
        return Err(CompileError::Internal(format!("the kernel of `{}` loops too long", kernel.layer)));
    }
    let (workgroups, most) = (structure.workgroups(), target.max_workgroups_per_dimension as usize);
    let slices = slices(kernel).min(workgroups).min(most);
    let height = workgroups.div_ceil(most).max(slices);
    let (grid_width, is_sliced) = (workgroups.div_ceil(height), slices > 1);
    let grid =
        Grid { workgroups: [grid_width as u32, height as u32], present: structure.present_workgroups(), is_sliced };
    let shader = Shader {
        reads_dims: kernel.reads_dims(),
        bindings: bindings.declarations(),
        helpers: Vec::from_iter(helpers),
        grid_width,
        idle_number: is_sliced.then_some(workgroups),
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
        Anchor::Product { shape, loops, tile, transposed, sharing, lhs, rhs, sums } => {
            let (early, late) = (sums.early.map(|terms| returning(&terms)), sums.late.len());
            let [lhs, rhs] = [lhs, rhs].map(|quad| operand(quad, tile, kernel, bindings, helpers));
            let (sums, has_array_totals) =
                ((late > 0).then_some(ColumnSums { early, late }), target.tuning.has_array_totals);
            Structure::Product { shape, loops, tile, transposed, has_array_totals, sharing, lhs, rhs, sums }
        }
        Anchor::Attention { attending, inner_products, weight, value, softmax, gate } => {
            let inner = |(quads, [by_row, by_key]): (usize, [[ExprId; 4]; 2])| InnerProduct {
                quads,
                by_row: returning(&by_row),
                by_key: returning(&by_key),
            };
            let inner_products = inner_products.into_iter().map(inner).collect();
            let (weight, value) = (returning(&[weight]), value.map(|quad| returning(&quad)));
            let gate = gate.map(|(comparison, closes_if)| Gate { comparison: returning(&[comparison]), closes_if });
            let softmax = softmax.map(|(roots, may_drop_rows)| {
                let [score, shift, power, divisor] = roots.map(|root| returning(&[root]));
                Softmax { score, shift, power, divisor, may_drop_rows, stores_statistics: kernel.statistics.is_some() }
            });
            helpers.extend(softmax.iter().flat_map(|_| ["from_bits", "exponential"]));
            Structure::Attention { attending, inner_products, weight, value, softmax, gate }
        }
        Anchor::RowWise { items, steps, ref stages, team } => {
            Structure::RowWise { items, steps, team, stages: spelled_stages(stages, kernel, bindings, helpers) }
        }
        Anchor::Reduce { items, steps, kind, ref terms, ref stages, team, reads_ahead } => {
            let (term, dtype, lanes) = (returning(terms), kernel.exprs.dtype(terms[0]), terms.len());
            let (combine, identity) = spelled(kind, dtype, helpers);
            let (element, stages) = (scalar::name(dtype), spelled_stages(stages, kernel, bindings, helpers));
            let ahead = reads_ahead.then(|| read_ahead::of(&kernel.exprs, terms, [&items, &steps], bindings)).flatten();
            helpers.extend(ahead.iter().map(|_| "from_bits"));
            Structure::Reduce { items, steps, team, lanes, element, identity, combine, term, stages, ahead }
        }
    })
}

fn spelled_stages(
    stages: &[(Reduction, ExprId)],
    kernel: &Kernel,
    bindings: &Bindings<'_>,
    helpers: &mut Helpers,
) -> Vec<Stage> {
    let stage = |&(kind, term): &(Reduction, ExprId)| {
        let (combine, identity) = spelled(kind, DType::F32, helpers);
        Stage { identity, combine, term: Statements::new(kernel, bindings, helpers).returning(&[term]) }
    };
    stages.iter().map(stage).collect()
}

/// A workgroup tile loads ahead, and must not wait for a value just to replace it by zeros. So it gets those guards apart.
fn operand(
    mut quad: [ExprId; 4],
    tile: Tile,
    kernel: &Kernel,
    bindings: &Bindings<'_>,
    helpers: &mut Helpers,
) -> Operand {
    let mut guards = Vec::new();
    while let Some((guard, inside)) = unguarded(quad, &kernel.exprs).filter(|_| matches!(tile, Tile::Workgroup { .. }))
    {
        guards.push(guard);
        quad = inside;
    }
    let guard = (!guards.is_empty()).then(|| Statements::new(kernel, bindings, helpers).returning_all(&guards));
    Operand { load: Statements::new(kernel, bindings, helpers).returning(&quad), guard }
}

/// Where one flag selects between all four values and zero: the flag, and the values.
fn unguarded(quad: [ExprId; 4], exprs: &Exprs) -> Option<(ExprId, [ExprId; 4])> {
    let parts = quad.map(|id| match &exprs[id] {
        Expr::Apply(Func::Select | Func::Mask, it) if exprs[it[2]] == Expr::Literal(Scalar::Float(0.0)) => {
            Some((it[0], it[1]))
        }
        _ => None,
    });
    let guard = parts[0]?.0;
    let [a, b, c, d] = parts.map(|part| part.filter(|it| it.0 == guard).map(|it| it.1));
    Some((guard, [a?, b?, c?, d?]))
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
    capabilities.set(Capabilities::SUBGROUP, target.subgroup_size.is_some() || target.matrices.is_some());
    capabilities.set(Capabilities::SHADER_INT64, target.has_wide_loads);
    capabilities.set(Capabilities::COOPERATIVE_MATRIX | Capabilities::SHADER_FLOAT16, target.matrices.is_some());
    let checked = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    checked.map(drop).map_err(|error| CompileError::Internal(error.emit_to_string(wgsl)))
}
