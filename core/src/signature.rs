//! What a model takes before its shapes are fixed, and how given sizes and arrays fix them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::shape::join;
use crate::{Array, DType, Diagnosis, Explain, Range, Remedy, Setting, Type};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dim {
    Fixed(usize),
    /// Axes of one name have one size.
    Named {
        name: String,
        default: Option<usize>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputSpec {
    pub name: String,
    pub dtype: DType,
    pub dims: Vec<Dim>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub enum InputError {
    Mismatch {
        name: String,
        expected: String,
        found: Type,
        advice: String,
    },
    Missing {
        name: String,
        expected: String,
    },
    Repeated(String),
    /// The caller allowed none of the program's plans.
    NoPlan,
    Unknown {
        kind: &'static str,
        name: String,
        known: Vec<String>,
    },
    Unbound {
        name: String,
        dim: String,
    },
    /// The size of an axis lies outside the range that the plans were made for.
    OutOfRange {
        name: String,
        axis: usize,
        found: usize,
        range: Range,
    },
    /// The sizes lie within their ranges, but the model cannot take them.
    Unmet {
        sizes: String,
        condition: String,
    },
    /// The input's shape was given, and another batch too.
    OtherBatch {
        name: String,
        found: Type,
        batch: usize,
    },
    Value {
        name: String,
        cause: crate::ArrayError,
    },
}

impl Explain for InputError {
    fn diagnosis(&self) -> Diagnosis {
        match self {
            Self::Mismatch { name, expected, found, advice } => {
                format!("the input `{name}` must be {expected}, but it is {found}\n  {advice}").into()
            }
            Self::Missing { name, expected } => format!("the input `{name}` ({expected}) was not given").into(),
            Self::NoPlan => "no plan may run; allow at least one of the manifest's".into(),
            Self::Repeated(name) => format!("the input `{name}` was given twice").into(),
            Self::Unknown { kind, name, known } => {
                format!("the model has no {kind} named `{name}`; it has {}", listed(known)).into()
            }
            Self::Unbound { name, dim } => {
                Diagnosis::new(format!("the size of `{dim}` in the input `{name}` is not known"))
                    .trying([Remedy::set(Setting::Dim(dim.clone()), "N"), Remedy::Give(Setting::Shape)])
            }
            Self::OutOfRange { name, axis, found, range: Range { name: dim, least, greatest } } => {
                let problem = format!(
                    "axis {axis} of the input `{name}` is {found}, outside the range of `{dim}`, {least} to {greatest}"
                );
                let wider = format!("{}..{}", least.min(found).max(&1), greatest.max(found));
                let wider = (*found > 0).then(|| Remedy::set(Setting::Dim(dim.clone()), wider).to("plan for it"));
                Diagnosis::new(problem).trying(wider)
            }
            Self::Unmet { sizes, condition } => {
                format!("{sizes}, but the model needs {condition}; give sizes for which that holds").into()
            }
            Self::OtherBatch { name, found, batch } => {
                Diagnosis::new(format!("the input `{name}` is {found}, but the batch asks for {batch} rows"))
                    .trying([Remedy::Omit(Setting::Batch)])
            }
            Self::Value { name, cause } => format!("the input `{name}` cannot go to the device: {cause}").into(),
        }
    }
}

fn listed(names: &[String]) -> String {
    if names.is_empty() { "none".into() } else { join(names.iter().map(|name| format!("`{name}`")), ", ") }
}

impl InputSpec {
    pub fn fixed(name: &str, ty: &Type) -> Self {
        Self { name: name.into(), dtype: ty.dtype, dims: ty.shape.iter().map(|&size| Dim::Fixed(size)).collect() }
    }

    /// The type with its named dimensions, such as `f32[batch x 3 x 224 x 224]`.
    pub fn describe(&self) -> String {
        let is_fixed = self.dims.iter().all(|dim| matches!(dim, Dim::Fixed(_)));
        format!("{}[{}]", self.dtype, join(&self.dims, if is_fixed { "x" } else { " x " }))
    }

    /// Whether the input takes such an array. Any float type converts to any other, and nothing else converts.
    pub fn check(&self, found: &Type) -> Result<(), InputError> {
        if found.dtype != self.dtype && !(found.dtype.is_float() && self.dtype.is_float()) {
            let scaling = if self.dtype.is_float() { ", with whatever scaling the model was trained with" } else { "" };
            let advice = format!("convert it to {} first{scaling}", self.dtype);
            return Err(self.mismatch(found, advice));
        }
        self.check_shape(found)
    }

    fn fits(&self, shape: &[usize]) -> bool {
        let allows = |(dim, size): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
        shape.len() == self.dims.len() && self.dims.iter().zip(shape).all(allows)
    }

    fn check_shape(&self, found: &Type) -> Result<(), InputError> {
        let advice = match (&found.shape[..], &self.dims[..]) {
            (shape, _) if self.fits(shape) => return Ok(()),
            (&[batch, height, width, channels], _) if self.fits(&[batch, channels, height, width]) => {
                "it looks channels-last; put the channels first with x.transpose(0, 3, 1, 2)"
            }
            (&[height, width, channels], _) if self.fits(&[1, channels, height, width]) => {
                "it looks like one channels-last image; make it a batch with x.transpose(2, 0, 1)[None]"
            }
            (shape, _) if self.fits(&[&[1], shape].concat()) => "it lacks the batch axis; add one with x[None]",
            ([_, rest @ ..], &[Dim::Fixed(batch), ..]) if self.fits(&[&[batch], rest].concat()) => {
                "the batch is fixed; compile for this one"
            }
            _ => "give an array of that shape, or a model that was made for this one",
        };
        Err(self.mismatch(found, advice.into()))
    }

    fn mismatch(&self, found: &Type, advice: String) -> InputError {
        InputError::Mismatch { name: self.name.clone(), expected: self.describe(), found: found.clone(), advice }
    }

    fn names(&self) -> impl Iterator<Item = (usize, &String)> {
        self.dims.iter().enumerate().filter_map(|(axis, dim)| match dim {
            Dim::Named { name, .. } => Some((axis, name)),
            Dim::Fixed(_) => None,
        })
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named { name, .. } => f.write_str(name),
        }
    }
}

/// The sizes to compile for. A first axis that nothing sizes is 1.
#[derive(Clone, Debug, Default)]
pub struct Shapes {
    batch: Option<usize>,
    dims: BTreeMap<String, usize>,
    ranges: BTreeMap<String, Range>,
    inputs: BTreeMap<String, Vec<usize>>,
    arrays: BTreeMap<String, Array>,
}

impl Shapes {
    /// The first axis of the first input, and every axis of the same name.
    pub fn batch(self, size: usize) -> Self {
        Self { batch: Some(size), ..self }
    }

    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.insert(name.into(), size);
        self
    }

    /// Lets a named dimension vary, with one plan for all its values. A size that is given for it too says which of the
    /// model's branches is meant; by default that is the one for the greatest.
    pub fn range(mut self, name: &str, values: std::ops::RangeInclusive<usize>) -> Self {
        let (least, greatest) = values.into_inner();
        self.ranges.insert(name.into(), Range { name: name.into(), least, greatest });
        self
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Range> {
        self.ranges.values()
    }

    /// The same ranges, for the branch at these values of them.
    pub fn at(&self, specs: &[InputSpec], values: &[usize]) -> Result<Self, InputError> {
        let values = BTreeMap::from_iter(self.ranges.keys().zip(values.iter().copied()));
        self.resized(specs, |dim| values.get(&dim.to_string()).copied().filter(|_| matches!(dim, Dim::Named { .. })))
    }

    pub fn input(mut self, name: &str, shape: impl Into<Vec<usize>>) -> Self {
        self.inputs.insert(name.into(), shape.into());
        self
    }

    /// Takes an input's shape from an array. Where its values decide a shape or an axis, they are compiled in, and
    /// the graph no longer has that input.
    pub fn example(mut self, name: &str, array: &Array) -> Self {
        self.arrays.insert(name.into(), array.clone());
        self.input(name, array.shape())
    }

    pub fn array(&self, name: &str) -> Option<&Array> {
        self.arrays.get(name)
    }

    /// The same sizes and values, but for the first input's first axis, whose name `specs` must give.
    pub fn rebatched(&self, specs: &[InputSpec], batch: usize) -> Result<Self, InputError> {
        let mut shapes = self.resized(specs, |dim| (*dim == specs[0].dims[0]).then_some(batch))?;
        shapes.ranges.remove(&specs[0].dims[0].to_string());
        Ok(shapes)
    }

    fn resized(&self, specs: &[InputSpec], new: impl Fn(&Dim) -> Option<usize>) -> Result<Self, InputError> {
        let mut shapes = Self { ranges: self.ranges.clone(), ..Self::default() };
        for (spec, ty) in specs.iter().zip(self.resolve(specs)?) {
            let size = |(dim, size): (&Dim, usize)| new(dim).unwrap_or(size);
            shapes = match self.array(&spec.name).filter(|_| spec.dims.iter().all(|dim| new(dim).is_none())) {
                Some(array) => shapes.example(&spec.name, array),
                None => shapes.input(&spec.name, Vec::from_iter(spec.dims.iter().zip(ty.shape).map(size))),
            };
        }
        Ok(shapes)
    }

    /// The type of each input, where a dimension that varies has the size that picks the branch.
    pub fn resolve(&self, specs: &[InputSpec]) -> Result<Vec<Type>, InputError> {
        check_known("input", self.inputs.keys(), specs.iter().map(|spec| &spec.name))?;
        check_known(
            "dimension",
            self.dims.keys().chain(self.ranges.keys()),
            specs.iter().flat_map(InputSpec::names).map(|(_, name)| name),
        )?;
        let mut sizes = self.dims.clone();
        for spec in specs {
            if let Some(array) = self.array(&spec.name) {
                spec.check(array.ty())?;
            }
            if let Some(shape) = self.inputs.get(&spec.name) {
                bind(spec, shape, &mut sizes)?;
            }
        }
        if let (Some(batch), Some(first)) = (self.batch, specs.first().filter(|spec| !spec.dims.is_empty())) {
            let greatest = self.ranges().map(|range| (range.name.clone(), range.greatest));
            let own = sized(first, &greatest.chain(sizes.clone()).collect())?;
            if self.inputs.contains_key(&first.name) && own.shape[0] != batch {
                return Err(InputError::OtherBatch { name: first.name.clone(), found: own, batch });
            }
            bind(first, &crate::shape::with(&own.shape, 0, batch), &mut sizes)?;
        }
        for (spec, (axis, name)) in specs.iter().flat_map(|spec| spec.names().map(move |it| (spec, it))) {
            let Some(range) = self.ranges.get(name) else { continue };
            let found = *sizes.entry(name.clone()).or_insert(range.greatest);
            if !range.contains(found) && range.least <= range.greatest {
                return Err(InputError::OutOfRange { name: spec.name.clone(), axis, found, range: range.clone() });
            }
        }
        specs.iter().map(|spec| sized(spec, &sizes)).collect()
    }
}

fn check_known<'a>(
    kind: &'static str,
    mut given: impl Iterator<Item = &'a String>,
    known: impl Iterator<Item = &'a String>,
) -> Result<(), InputError> {
    let known = Vec::from_iter(std::collections::BTreeSet::from_iter(known.cloned()));
    match given.find(|name| !known.contains(name)) {
        Some(name) => Err(InputError::Unknown { kind, name: name.clone(), known }),
        None => Ok(()),
    }
}

fn bind(spec: &InputSpec, shape: &[usize], sizes: &mut BTreeMap<String, usize>) -> Result<(), InputError> {
    let found = Type::new(spec.dtype, shape);
    spec.check_shape(&found)?;
    for (axis, name) in spec.names() {
        let size = *sizes.entry(name.clone()).or_insert(shape[axis]);
        if size != shape[axis] {
            return Err(spec.mismatch(&found, format!("`{name}` is {size} by another input, axis or option")));
        }
    }
    Ok(())
}

fn sized(spec: &InputSpec, sizes: &BTreeMap<String, usize>) -> Result<Type, InputError> {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => Ok(*size),
        Dim::Named { name, default } => {
            let size = sizes.get(name).copied().or(*default).or((*dim == spec.dims[0]).then_some(1));
            size.ok_or_else(|| InputError::Unbound { name: spec.name.clone(), dim: name.clone() })
        }
    };
    Ok(Type::new(spec.dtype, spec.dims.iter().map(size).collect::<Result<Vec<_>, _>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn specs() -> [InputSpec; 2] {
        let named = |name: &str| Dim::Named { name: name.into(), default: None };
        let spec = |name: &str, dims| InputSpec { name: name.into(), dtype: DType::F32, dims };
        [spec("x", vec![named("n"), named("seq"), Dim::Fixed(4)]), spec("mask", vec![named("n"), named("seq")])]
    }

    fn error(shapes: Shapes) -> String {
        shapes.resolve(&specs()).unwrap_err().to_string()
    }

    #[test]
    fn a_name_has_one_size_in_all_inputs() {
        let shapes = |shapes: Shapes| Vec::from_iter(shapes.resolve(&specs()).unwrap().into_iter().map(|ty| ty.shape));
        assert_eq!(shapes(Shapes::default().dim("seq", 7)), [vec![1, 7, 4], vec![1, 7]]);
        assert_eq!(shapes(Shapes::default().dim("seq", 7).batch(3)), [vec![3, 7, 4], vec![3, 7]]);
        assert_eq!(shapes(Shapes::default().input("mask", [2, 5])), [vec![2, 5, 4], vec![2, 5]]);
    }

    #[test]
    fn sizes_that_are_missing_misspelt_or_in_conflict_are_named() {
        assert!(error(Shapes::default()).contains("try dimension `seq` N"));
        assert!(error(Shapes::default().dim("sq", 1)).contains("no dimension named `sq`; it has `n`, `seq`"));
        assert!(error(Shapes::default().input("x", [2, 5, 4]).input("mask", [2, 6])).contains("`seq` is 5"));
        assert!(
            error(Shapes::default().input("x", [2, 5, 4]).batch(3)).contains("asks for 3 rows\n  try without batch")
        );
    }
}
