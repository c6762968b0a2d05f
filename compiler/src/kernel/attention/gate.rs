//! Finds a comparison of positions, as a causal mask is, by which a kernel can skip whole blocks of keys.

use rustc_hash::FxHashMap;
use tenure_core::{DType, Scalar};
use tenure_graph::ir::Func;

use crate::kernel::expr::{Expr, ExprId, Exprs};
use crate::kernel::index::Atom;

#[derive(Clone, Copy, PartialEq)]
enum Known {
    Zero,
    MinusInfinity,
}

/// A comparison, and the outcome at which `weight` is zero and `score` is minus infinity. Its sides are linear in the row
/// and the key, so it has that outcome throughout a block if it has it at the corners.
pub(super) fn closing_comparison(exprs: &Exprs, weight: ExprId, score: Option<ExprId>) -> Option<(ExprId, bool)> {
    let is_linear = |id: ExprId| match &exprs[id] {
        Expr::Position(index) => index.terms.iter().all(|(atom, _)| matches!(atom, Atom::Variable { .. })),
        Expr::Apply(Func::Add | Func::Sub | Func::Detach | Func::Cast(_), _) | Expr::Literal(_) | Expr::Size(_) => {
            matches!(exprs.dtype(id), DType::I32 | DType::I64)
        }
        _ => false,
    };
    let compares_positions = |&id: &ExprId| match &exprs[id] {
        Expr::Apply(Func::Less | Func::LessEqual, sides) => {
            exprs.needed(sides.iter().copied()).into_iter().all(is_linear)
        }
        _ => false,
    };
    let outcomes =
        exprs.needed([weight]).into_iter().filter(compares_positions).flat_map(|id| [(id, false), (id, true)]);
    let is_of_both = |id: ExprId| {
        let varies_with = |wanted: &str| {
            let has = |atom: &Atom| matches!(atom, Atom::Variable { name, .. } if *name == wanted);
            exprs
                .needed([id])
                .into_iter()
                .any(|it| matches!(&exprs[it], Expr::Position(at) if at.terms.iter().any(|term| has(&term.0))))
        };
        varies_with("row") && varies_with("key")
    };
    outcomes.filter(|it| is_of_both(it.0)).find(|&outcome| {
        known_given(exprs, weight, outcome) == Some(Known::Zero)
            && score.is_none_or(|score| known_given(exprs, score, outcome) == Some(Known::MinusInfinity))
    })
}

/// What `root` is where the comparison has this outcome, and all else is finite.
fn known_given(exprs: &Exprs, root: ExprId, (comparison, holds): (ExprId, bool)) -> Option<Known> {
    use Known::{MinusInfinity, Zero};
    let mut known = FxHashMap::default();
    for id in exprs.needed([root]) {
        let value = match &exprs[id] {
            Expr::Literal(Scalar::Float(0.0)) => Some(Zero),
            Expr::Literal(Scalar::Float(f32::NEG_INFINITY)) => Some(MinusInfinity),
            Expr::Apply(func, operands) => match (func, &Vec::from_iter(operands.iter().map(|it| known[it]))[..]) {
                (Func::Select | Func::Mask, &[_, a, b]) if operands[0] == comparison => {
                    if holds {
                        a
                    } else {
                        b
                    }
                }
                (Func::Select | Func::Mask, &[_, a, b]) if a == b => a,
                (Func::Add | Func::Sub, [Some(MinusInfinity), _]) | (Func::Add, [_, Some(MinusInfinity)]) => {
                    Some(MinusInfinity)
                }
                (Func::Mul | Func::Div, [Some(Zero), _]) | (Func::Mul, [_, Some(Zero)]) => Some(Zero),
                (Func::Exp, [Some(MinusInfinity)])
                | (Func::Neg, [Some(Zero)])
                | (Func::Add, [Some(Zero), Some(Zero)]) => Some(Zero),
                _ => None,
            },
            _ => None,
        };
        known.insert(id, value);
    }
    known[&root]
}
