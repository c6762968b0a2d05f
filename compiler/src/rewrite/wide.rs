//! Makes a run fail where a 64-bit or unsigned integer leaves the 32 signed bits that the device holds it in.

use tenure_core::{DType, Scalar};
use tenure_graph::ir::{Func, Graph, Op, Reduction};
use tenure_graph::rebuild::rewrite;
use tenure_graph::{Tensor, TraceError};

/// A little below 2^31, since the size is judged in `f32`.
const LIMIT: f32 = 2.147e9;

pub(super) fn check_wide_integers(graph: &Graph) -> Result<Graph, TraceError> {
    let is_known = super::pad::known_once_padded(graph);
    rewrite(graph, |id, operands| {
        let (node, first) = (&graph[id], *operands.first()?);
        if is_known[id.0] || !node.ty.dtype.is_wide_integer() {
            return None;
        }
        let floats = || Vec::from_iter(operands.iter().map(|operand| operand.cast(DType::F32)));
        let is_unsigned = node.ty.dtype != DType::I64;
        let fits = match node.op {
            Op::Map(func @ (Func::Max | Func::Min)) => {
                return Some(reachable(func, first).map(func, &[reachable(func, operands[1])]));
            }
            Op::Map(Func::Sub) if is_unsigned => operands[1].less_equal(first),
            Op::Map(Func::Cast(_)) if is_unsigned && first.dtype().is_float() => {
                first.greater(-1.0).minimum(first.less(LIMIT))
            }
            Op::Map(Func::Cast(_)) if is_unsigned => first.greater_equal(0.0),
            Op::Map(Func::Cast(_)) if first.dtype().is_float() => first.abs().less(LIMIT),
            Op::Map(Func::Add | Func::Sub | Func::Mul | Func::Neg | Func::Abs) => {
                first.tracer().push(node.op.clone(), &floats()).abs().less(LIMIT)
            }
            Op::Map(Func::Div) if !is_unsigned && operands[1].only_number().is_none_or(|it| it == Scalar::Int(-1)) => {
                !first.equal(i32::MIN as f32).minimum(operands[1].equal(-1.0))
            }
            Op::Reduce { kind: Reduction::Sum | Reduction::Product, .. } => {
                floats()[0].abs().apply(node.op.clone()).less(LIMIT)
            }
            _ => return None,
        };
        first.tracer().require(fits, &format!("a value of {} does not fit the device's 32 bits", node.ty.dtype));
        None
    })
}

/// Exporters write "no bound" as a number at the end of its type. The device's last number does the same.
fn reachable(func: Func, bound: Tensor<'_>) -> Tensor<'_> {
    let Some(Scalar::Int(number)) = bound.only_number() else { return bound };
    let nearest = if func == Func::Max { number.max(i32::MIN.into()) } else { number.min(i32::MAX.into()) };
    bound.tracer().scalar(bound.dtype(), Scalar::Int(nearest)).broadcast_to(bound.sizes())
}
