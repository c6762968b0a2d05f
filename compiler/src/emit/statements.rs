//! Writes expressions as straight-line WGSL. Arithmetic stays scalar, which is how GPUs execute it anyway; loads and
//! stores of four aligned neighbours become one `vec4` access.

use rustc_hash::FxHashMap;
use tenure_core::DType;
use tenure_core::plan::TensorId;

use super::bindings::{Bindings, Bound};
use super::scalar::{self, Helpers};
use crate::kernel::{Atom, Expr, ExprId, Index, Kernel, Store};

const COMPONENTS: [&str; 4] = ["x", "y", "z", "w"];

pub(super) struct Statements<'a> {
    kernel: &'a Kernel,
    bindings: &'a Bindings<'a>,
    helpers: &'a mut Helpers,
    lines: Vec<String>,
    /// The name of each right-hand side that has one.
    names: FxHashMap<String, String>,
    values: FxHashMap<ExprId, String>,
}

impl<'a> Statements<'a> {
    pub fn new(kernel: &'a Kernel, bindings: &'a Bindings<'a>, helpers: &'a mut Helpers) -> Self {
        Self { kernel, bindings, helpers, lines: Vec::new(), names: FxHashMap::default(), values: FxHashMap::default() }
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

    /// Whether all the flags hold.
    pub fn returning_all(mut self, flags: &[ExprId]) -> Vec<String> {
        self.define(flags.iter().copied());
        let flags: Vec<_> = flags.iter().map(|flag| self.values[flag].as_str()).collect();
        self.lines.push(format!("return {};", flags.join(" & ")));
        self.lines
    }

    /// Makes the kernel's stores, and returns these vectors if there are any. Every load comes before the first store,
    /// as working in place needs.
    pub fn storing(mut self, returned: &[[ExprId; 4]]) -> Vec<String> {
        let kernel = self.kernel;
        self.define(kernel.all_stores().flat_map(Store::roots).chain(returned.concat()));
        let stores = [&kernel.stores].into_iter().chain(kernel.joined.iter().map(|it| &it.1));
        stores.zip(&self.bindings.bound).for_each(|(stores, output)| self.store(stores, output));
        let vector = |quad: &[ExprId; 4]| format!("vec4({})", quad.map(|id| self.values[&id].as_str()).join(", "));
        let vectors = Vec::from_iter(returned.iter().map(vector));
        self.lines.extend((!vectors.is_empty()).then(|| format!("return array({});", vectors.join(", "))));
        self.lines
    }

    fn store(&mut self, stores: &[Store], output: &Bound) {
        for group in stores.chunks(if output.is_vector { 4 } else { 1 }) {
            let words = Vec::from_iter(group.iter().map(|store| self.word(store.value))).join(", ");
            let (position, value) = match group[0].index.as_component().filter(|_| output.is_vector) {
                Some((vector, _)) => (self.index(&vector), format!("vec4({words})")),
                None => (self.index(&group[0].index), words),
            };
            let store = format!("{}[{position}] = {};", output.name, self.through(output.access.store, value));
            self.lines.push(match group[0].condition {
                Some(condition) => format!("if {} {{ {store} }}", self.values[&condition]),
                None => store,
            });
        }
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
                Expr::Size(size) => self.named(size.spell(&tenure_shaders::Wgsl)),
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
                Expr::Total(_) if matches!(&self.kernel.anchor, crate::kernel::Anchor::Reduce { terms, .. } if terms.len() == 1) => {
                    "total".into()
                }
                Expr::Total(lane) => format!("total.{}", COMPONENTS[*lane]),
                Expr::EarlySum(lane) => format!("early.{}", COMPONENTS[*lane]),
            };
            self.values.insert(id, value);
        }
    }

    /// A value as memory holds it.
    fn word(&self, id: ExprId) -> String {
        match self.kernel.exprs.dtype(id) {
            DType::Bool => format!("i32({})", self.values[&id]),
            _ => self.values[&id].clone(),
        }
    }

    fn load(&mut self, tensor: TensorId, index: &Index) -> String {
        let Bound { name, is_vector, access, block, .. } = self.bindings.of(tensor);
        if let Some((block, (entry, position))) = block.and_then(|it| Some((it, index.within_block(it.elements())?))) {
            let entry = self.index(&entry);
            let entry = self.named(format!("{name}[{entry}]"));
            let word = self.named(block.word_with(position, &entry));
            let value = self.through(access.load, format!("{word}, {position}u"));
            return self.named(value);
        }
        let (position, component) = match index.as_component().filter(|_| *is_vector) {
            Some((vector, component)) => (self.index(&vector), format!(".{}", COMPONENTS[component])),
            None => (self.index(index), String::new()),
        };
        let entry = match access.packed {
            Some(count) => {
                let position = self.named(position);
                format!("{name}[{position} / {count}u], {position}")
            }
            None => format!("{name}[{position}]"),
        };
        let value = self.through(access.load, entry);
        self.named(value) + &component
    }

    /// A call of the helper, if there is one.
    fn through(&mut self, helper: Option<&'static str>, arguments: String) -> String {
        self.helpers.extend(helper);
        helper.map_or_else(|| arguments.clone(), |helper| format!("{helper}({arguments})"))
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
