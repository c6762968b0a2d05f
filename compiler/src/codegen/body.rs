//! Writes expressions as straight-line WGSL. Arithmetic stays scalar, which is how GPUs execute it anyway; loads and
//! stores of four aligned neighbours become one `vec4` access.

use rustc_hash::FxHashMap;

use super::scalar::{self, Helpers};
use crate::fuse::{Atom, Expr, ExprId, Index, Kernel, Kernels, Store, TensorId};
use crate::{DType, Target};

const COMPONENTS: [&str; 4] = ["x", "y", "z", "w"];

/// A kernel's bindings. Slot 0 is the output.
pub(super) struct Bound<'a> {
    reads: &'a [TensorId],
    pub is_vector: Vec<bool>,
    pub is_wide: Vec<bool>,
    is_half: Vec<bool>,
}

impl<'a> Bound<'a> {
    pub fn new(kernels: &Kernels, kernel: &Kernel, reads: &'a [TensorId], target: &Target) -> Self {
        let tensors = || [&kernel.output].into_iter().chain(reads).map(|id| &kernels.tensors[id.0]);
        let mut is_vector = vec![true; reads.len() + 1];
        // Writing one component of a vector may write all four, so a vector is stored whole or not at all.
        is_vector[0] = kernel.stores_whole_vectors();
        let mut has_neighbours = vec![false; reads.len() + 1];
        has_neighbours[0] = true;
        for (tensor, index) in kernel.exprs.loads(kernel.roots()) {
            let (slot, component) = (slot(reads, tensor), index.as_component());
            is_vector[slot] &= component.is_some();
            has_neighbours[slot] |= component.is_some_and(|(_, component)| component > 0);
        }
        is_vector.iter_mut().zip(has_neighbours).for_each(|(is_vector, helps)| *is_vector &= helps);
        let can_be_wide = tensors().map(|it| target.has_wide_loads && it.ty.dtype.is_float() && !it.is_half);
        let is_wide = can_be_wide.zip(&is_vector).map(|(can_be, &is_vector)| can_be && is_vector).collect();
        Self { reads, is_vector, is_wide, is_half: tensors().map(|it| it.is_half).collect() }
    }

    pub fn name(slot: usize) -> String {
        if slot == 0 { "output".into() } else { format!("input{slot}") }
    }
}

pub(super) fn slot(reads: &[TensorId], tensor: TensorId) -> usize {
    reads.iter().position(|&read| read == tensor).map_or(0, |position| position + 1)
}

pub(super) struct Body<'a> {
    kernel: &'a Kernel,
    bound: &'a Bound<'a>,
    helpers: &'a mut Helpers,
    lines: Vec<String>,
    /// The name of each right-hand side that has one.
    names: FxHashMap<String, String>,
    values: FxHashMap<ExprId, String>,
}

impl<'a> Body<'a> {
    pub fn new(kernel: &'a Kernel, bound: &'a Bound<'a>, helpers: &'a mut Helpers) -> Self {
        Self { kernel, bound, helpers, lines: Vec::new(), names: FxHashMap::default(), values: FxHashMap::default() }
    }

    pub fn returning(mut self, roots: &[ExprId]) -> Vec<String> {
        self.define(roots.iter().copied());
        let values: Vec<_> = roots.iter().map(|root| self.values[root].as_str()).collect();
        self.lines.push(match values[..] {
            [value] => format!("return {value};"),
            _ => format!("return vec4({});", values.join(", ")),
        });
        self.lines
    }

    /// Every load comes before the first store, as working in place needs.
    pub fn storing(mut self, stores: &[Store]) -> Vec<String> {
        self.define(stores.iter().flat_map(Store::roots));
        for group in stores.chunks(if self.bound.is_vector[0] { 4 } else { 1 }) {
            let word = |store: &Store| match self.kernel.exprs.dtype(store.value) {
                DType::Bool => format!("i32({})", self.values[&store.value]),
                _ => self.values[&store.value].clone(),
            };
            let words = group.iter().map(word).collect::<Vec<_>>().join(", ");
            let store = match group[0].index.as_component() {
                Some((vector, _)) if self.bound.is_half[0] => {
                    self.helpers.insert("to_halves");
                    format!("output[{}] = to_halves(vec4({words}));", self.index(&vector))
                }
                Some((vector, _)) if self.bound.is_wide[0] => {
                    self.helpers.insert("to_wide");
                    format!("output[{}] = to_wide(vec4({words}));", self.index(&vector))
                }
                Some((vector, _)) if self.bound.is_vector[0] => {
                    format!("output[{}] = vec4({words});", self.index(&vector))
                }
                _ => format!("output[{}] = {words};", self.index(&group[0].index)),
            };
            self.lines.push(match group[0].condition {
                Some(condition) => format!("if {} {{ {store} }}", self.values[&condition]),
                None => store,
            });
        }
        self.lines
    }

    fn define(&mut self, roots: impl Iterator<Item = ExprId>) {
        let exprs = &self.kernel.exprs;
        for id in exprs.needed(roots) {
            let dtype = exprs.dtype(id);
            let value = match &exprs[id] {
                // A literal gets a name too: WGSL rejects a constant expression that overflows, such as 1.0 / 0.0.
                Expr::Literal(value) => {
                    let literal = scalar::literal(*value, dtype, self.helpers);
                    self.named(literal)
                }
                Expr::Load(tensor, index) if dtype == DType::Bool => {
                    let word = self.load(*tensor, index);
                    self.named(format!("{word} != 0"))
                }
                Expr::Load(tensor, index) => self.load(*tensor, index),
                // A negative index has wrapped around to a large one.
                Expr::Inside(index, bound) => {
                    let index = self.index(index);
                    self.named(format!("{index} < {bound}u"))
                }
                Expr::Position(index) => {
                    let index = self.index(index);
                    self.named(format!("i32({index})"))
                }
                Expr::Apply(func, operands) => {
                    let names: Vec<_> = operands.iter().map(|operand| self.values[operand].clone()).collect();
                    let result = scalar::apply(*func, &names, exprs.dtype(operands[0]), dtype, self.helpers);
                    self.named(result)
                }
                Expr::Total(_) if matches!(&self.kernel.anchor, crate::fuse::Anchor::Reduce { terms, .. } if terms.len() == 1) => {
                    "total".into()
                }
                Expr::Total(lane) => format!("total.{}", COMPONENTS[*lane]),
            };
            self.values.insert(id, value);
        }
    }

    fn load(&mut self, tensor: TensorId, index: &Index) -> String {
        let slot = slot(self.bound.reads, tensor);
        let (position, component) = match index.as_component().filter(|_| self.bound.is_vector[slot]) {
            Some((vector, component)) => (self.index(&vector), format!(".{}", COMPONENTS[component])),
            None => (self.index(index), String::new()),
        };
        let name = Bound::name(slot);
        let value = match (self.bound.is_half[slot], self.bound.is_vector[slot]) {
            _ if self.bound.is_wide[slot] => {
                self.helpers.insert("from_wide");
                format!("from_wide({name}[{position}])")
            }
            (false, _) => format!("{name}[{position}]"),
            (true, true) => {
                self.helpers.insert("from_halves");
                format!("from_halves({name}[{position}])")
            }
            (true, false) => {
                self.helpers.insert("from_half");
                let position = self.named(position);
                format!("from_half({name}[{position} / 2u], {position})")
            }
        };
        self.named(value) + &component
    }

    fn index(&mut self, index: &Index) -> String {
        if index.terms.is_empty() {
            return format!("{}u", index.constant as u32);
        }
        let (mut added, mut subtracted) = (Vec::new(), String::new());
        let mut push =
            |term: String, sign: i64| if sign < 0 { subtracted += &format!(" - {term}") } else { added.push(term) };
        for (atom, factor) in &index.terms {
            let atom = self.atom(atom);
            push(if factor.abs() == 1 { atom } else { format!("{atom} * {}u", factor.unsigned_abs() as u32) }, *factor);
        }
        if index.constant != 0 {
            push(format!("{}u", index.constant.unsigned_abs() as u32), index.constant);
        }
        (if added.is_empty() { "0u".into() } else { added.join(" + ") }) + &subtracted
    }

    fn atom(&mut self, atom: &Atom) -> String {
        let (inner, operator, divisor) = match atom {
            Atom::Variable { name, .. } => return name.to_string(),
            Atom::Value { expr, .. } => return format!("u32({})", self.values[expr]),
            Atom::Quotient(inner, divisor) => (inner, '/', divisor),
            Atom::Remainder(inner, divisor) => (inner, '%', divisor),
        };
        let inner = self.index(inner);
        let inner = if inner.contains(' ') { format!("({inner})") } else { inner };
        self.named(format!("{inner} {operator} {divisor}u"))
    }

    fn named(&mut self, value: String) -> String {
        let name = format!("v{}", self.names.len());
        let define = |value: &String| {
            self.lines.push(format!("let {name} = {value};"));
            name
        };
        self.names.entry(value).or_insert_with_key(define).clone()
    }
}
