//! The scalar expressions of a kernel. Equal ones are merged, so neighbouring results share their loads.

use std::collections::BTreeSet;
use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};
use tenure_core::plan::TensorId;
use tenure_core::{DType, Scalar, Size};
use tenure_graph::ir::Func;

use super::index::Index;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ExprId(usize);

impl fmt::Display for ExprId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "e{}", self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expr {
    Literal(Scalar),
    /// Its present value, as an `i32`.
    Size(Size),
    /// May lie outside the tensor where a `Select` discards it; WebGPU makes such a load harmless.
    Load(TensorId, Index),
    /// Whether `0 <= index < bound`.
    Inside(Index, usize),
    /// The index as an `i32`.
    Position(Index),
    Apply(Func, Vec<ExprId>),
    /// One of the anchor's results.
    Total(usize),
    /// For one of four columns, the first of a product's sums over the rows of its tile. In a reduction, a stage's total.
    EarlySum(usize),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Exprs {
    list: Vec<(Expr, DType)>,
    ids: FxHashMap<(Expr, DType), ExprId>,
}

impl Exprs {
    pub fn push(&mut self, expr: Expr, dtype: DType) -> ExprId {
        *self.ids.entry((expr, dtype)).or_insert_with_key(|key| {
            self.list.push(key.clone());
            ExprId(self.list.len() - 1)
        })
    }

    pub fn dtype(&self, id: ExprId) -> DType {
        self.list[id.0].1
    }

    /// All that `roots` need, themselves included, each after its operands.
    pub fn needed(&self, roots: impl IntoIterator<Item = ExprId>) -> BTreeSet<ExprId> {
        let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(roots));
        while let Some(id) = pending.pop() {
            match &self[id] {
                _ if !found.insert(id) => {}
                Expr::Load(_, index) | Expr::Inside(index, _) | Expr::Position(index) => {
                    index.for_each_value(&mut |id| pending.push(id))
                }
                Expr::Apply(_, operands) => pending.extend(operands),
                Expr::Literal(_) | Expr::Size(_) | Expr::Total(_) | Expr::EarlySum(_) => {}
            }
        }
        found
    }

    /// All expressions, with each load's tensor replaced.
    pub fn renamed(&self, rename: impl Fn(TensorId) -> TensorId) -> Vec<(Expr, DType)> {
        let renamed = |(expr, dtype): &(Expr, DType)| match expr {
            Expr::Load(tensor, index) => (Expr::Load(rename(*tensor), index.clone()), *dtype),
            _ => (expr.clone(), *dtype),
        };
        self.list.iter().map(renamed).collect()
    }

    /// Makes every load of `old` one of `new`.
    pub fn redirect(&mut self, old: TensorId, new: TensorId) {
        for (expr, _) in &mut self.list {
            match expr {
                Expr::Load(tensor, _) if *tensor == old => *tensor = new,
                _ => {}
            }
        }
    }

    pub fn loads(&self, roots: impl IntoIterator<Item = ExprId>) -> impl Iterator<Item = (TensorId, &Index)> {
        self.needed(roots).into_iter().filter_map(|id| match &self[id] {
            Expr::Load(tensor, index) => Some((*tensor, index)),
            _ => None,
        })
    }

    /// How many loads `roots` take, where the components of one aligned vector count as one.
    pub fn vector_loads(&self, roots: impl IntoIterator<Item = ExprId>) -> usize {
        let place = |index: &Index| index.as_component().map_or_else(|| index.clone(), |(vector, _)| vector * 4);
        FxHashSet::from_iter(self.loads(roots).map(|(tensor, index)| (tensor, place(index)))).len()
    }
}

impl std::ops::Index<ExprId> for Exprs {
    type Output = Expr;

    fn index(&self, id: ExprId) -> &Expr {
        &self.list[id.0].0
    }
}
