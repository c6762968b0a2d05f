//! An ONNX node as its operator's function sees it. An attribute that the function does not read is an error, so
//! an option is never silently ignored.

use std::cell::RefCell;
use std::collections::HashSet;

use tenure_core::limits::{MAX_ELEMENTS, MAX_EVALUATED, MAX_STEPS};
use tenure_core::shape::join;
use tenure_core::{Array, DType, Scalar, Size, Type};
use tenure_graph::{Tensor, Tracer};

use super::proto::{self, Kind};
use super::scope::Value;
use super::{Model, tensor};

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "a shape or axis depends on the values of `{}`, and shapes must be known before the run; \
         export the model with a constant there",
        join(.0, "`, `")
    )]
    NeedsInputs(Vec<String>),
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self::Invalid(cause)
    }
}

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        Self::Invalid(cause.into())
    }
}

pub(super) type Result<T> = std::result::Result<T, Fault>;

pub(super) struct Node<'t> {
    pub tracer: &'t Tracer,
    pub opset: i64,
    pub proto: &'t proto::Node,
    model: &'t Model,
    pub operands: Vec<Value<'t>>,
    read: RefCell<HashSet<&'static str>>,
    later_results: RefCell<Vec<Tensor<'t>>>,
}

impl<'t> Node<'t> {
    pub fn new(proto: &'t proto::Node, model: &'t Model, tracer: &'t Tracer, operands: Vec<Value<'t>>) -> Self {
        let (read, later_results) = Default::default();
        Self { tracer, opset: model.opset, proto, model, operands, read, later_results }
    }

    /// All results, once it is certain that the operator did all that the node asks for.
    pub fn finish(self, mut results: Vec<Value<'t>>) -> Result<Vec<Value<'t>>> {
        results.extend(self.later_results.take().into_iter().map(Value::Tensor));
        let read = self.read.take();
        if let Some(unread) = self.proto.attributes.iter().find(|attribute| !read.contains(attribute.name.as_str())) {
            return Err(format!("the attribute `{}` is not supported", unread.name).into());
        }
        match self.proto.outputs.iter().skip(results.len()).find(|name| !name.is_empty()) {
            Some(name) => Err(format!("its further output `{name}` is not supported").into()),
            None => Ok(results),
        }
    }

    /// Adds results after the one that the operator returns.
    pub fn also_give(&self, results: impl IntoIterator<Item = Tensor<'t>>) {
        self.later_results.borrow_mut().extend(results);
    }

    pub fn output_count(&self) -> usize {
        self.proto.outputs.len()
    }

    pub fn input(&self, position: usize) -> Result<Tensor<'t>> {
        self.optional(position).ok_or_else(|| format!("input {position} is missing").into())
    }

    pub fn optional(&self, position: usize) -> Option<Tensor<'t>> {
        self.operands.get(position)?.tensor().ok()
    }

    pub fn value(&self, position: usize) -> Value<'t> {
        self.operands.get(position).cloned().unwrap_or(Value::Absent)
    }

    /// An input that must have `N` axes, with their sizes.
    pub fn ranked<const N: usize>(&self, position: usize) -> Result<(Tensor<'t>, [usize; N])> {
        self.sized(position).map(|(input, sizes)| (input, sizes.map(|size| self.tracer.pin(&size))))
    }

    /// As [`ranked`](Self::ranked), with sizes that may vary.
    pub fn sized<const N: usize>(&self, position: usize) -> Result<(Tensor<'t>, [Size; N])> {
        let input = self.input(position)?;
        let shape =
            input.sizes().try_into().map_err(|_| format!("input {position} is {}, but needs {N} axes", input.ty()))?;
        Ok((input, shape))
    }

    /// An input of `[batch, channels, ...]`, with the sizes of those and of its other axes.
    pub fn image(&self, position: usize) -> Result<(Tensor<'t>, [usize; 2], Vec<usize>)> {
        let input = self.input(position)?;
        match &input.shape()[..] {
            [batch, channels, image @ ..] if !image.is_empty() => Ok((input, [*batch, *channels], image.to_vec())),
            _ => Err(format!("input {position} is {}, but needs a batch, channels and more axes", input.ty()).into()),
        }
    }

    /// One or more.
    pub fn inputs(&self) -> Result<Vec<Tensor<'t>>> {
        (0..self.operands.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// The elements of an input that decides a shape, an axis or a mode.
    pub fn known(&self, position: usize) -> Result<Option<Array>> {
        self.optional(position).map(known).transpose()
    }

    pub fn known_number(&self, position: usize) -> Result<Option<f64>> {
        Ok(self.known(position)?.and_then(|array| array.scalars().next()).map(Scalar::to_f64))
    }

    pub fn required_ints(&self, name: &'static str, position: usize) -> Result<Vec<i64>> {
        self.ints_or_input(name, position)?.ok_or_else(|| format!("`{name}` is missing").into())
    }

    /// As [`required_ints`](Self::required_ints), for an operator that can take sizes that vary.
    pub fn required_sizes(&self, name: &'static str, position: usize) -> Result<Vec<Size>> {
        let varying = self.optional(position).filter(|x| !x.node().is_known).and_then(Tensor::size_values);
        varying.map_or_else(|| Ok(self.required_ints(name, position)?.iter().map(Size::from).collect()), Ok)
    }

    /// The integers that older opsets give as the attribute `name`, and newer ones as an input.
    pub fn ints_or_input(&self, name: &'static str, position: usize) -> Result<Option<Vec<i64>>> {
        match self.known(position)? {
            Some(array) if array.ty().elements() > MAX_STEPS => {
                Err(format!("`{name}` is {}, above the limit of {MAX_STEPS} numbers", array.ty()).into())
            }
            Some(array) => Ok(Some(array.as_ints().ok_or(format!("`{name}` must be integers"))?.to_vec())),
            None => self.ints(name),
        }
    }

    /// Accepts attributes that cannot change the result here.
    pub fn ignore(&self, names: &[&'static str]) {
        self.read.borrow_mut().extend(names);
    }

    pub fn optional_float(&self, name: &'static str) -> Result<Option<f32>> {
        Ok(self.attribute(name, Kind::Float)?.map(|attribute| attribute.float))
    }

    pub fn float(&self, name: &'static str, default: f32) -> Result<f32> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub fn optional_int(&self, name: &'static str) -> Result<Option<i64>> {
        Ok(self.attribute(name, Kind::Int)?.map(|attribute| attribute.int))
    }

    pub fn int(&self, name: &'static str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn floats(&self, name: &'static str) -> Result<Option<Vec<f32>>> {
        Ok(self.attribute(name, Kind::Floats)?.map(|attribute| attribute.floats.clone()))
    }

    pub fn ints(&self, name: &'static str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, Kind::Ints)?.map(|attribute| attribute.ints.clone()))
    }

    pub fn tensor(&self, name: &'static str) -> Result<Option<Array>> {
        let stored = self.attribute(name, Kind::Tensor)?.and_then(|attribute| attribute.tensor.as_ref());
        Ok(stored.map(|stored| tensor::decode(stored, &self.model.folders)).transpose()?)
    }

    /// An attribute that counts something, and so is at least 1.
    pub fn count(&self, name: &'static str, default: Option<usize>) -> Result<usize> {
        let count = self.optional_int(name)?.map(size).transpose()?.or(default).filter(|&count| count > 0);
        count.ok_or_else(|| format!("`{name}` must be given, and be at least 1").into())
    }

    pub fn dtype(&self, name: &'static str, default: DType) -> Result<DType> {
        Ok(self.optional_int(name)?.filter(|&code| code != 0).map_or(Ok(default), tensor::dtype)?)
    }

    pub fn text(&self, name: &'static str) -> Result<Option<String>> {
        Ok(self.attribute(name, Kind::Text)?.map(|attribute| String::from_utf8_lossy(&attribute.text).into()))
    }

    pub fn texts(&self, name: &'static str) -> Result<Option<Vec<String>>> {
        let decoded =
            |it: &proto::Attribute| it.texts.iter().map(|text| String::from_utf8_lossy(text).into()).collect();
        Ok(self.attribute(name, Kind::Texts)?.map(decoded))
    }

    pub fn graph(&self, name: &'static str) -> Result<&'t proto::Graph> {
        self.attribute(name, Kind::Graph)?.and_then(|it| it.graph.as_ref()).ok_or(format!("`{name}` is missing").into())
    }

    /// One of the supported `choices`, of which the first is the default.
    pub fn choice(&self, name: &'static str, choices: &[&'static str]) -> Result<&'static str> {
        let Some(attribute) = self.attribute(name, Kind::Text)? else { return Ok(choices[0]) };
        choices.iter().copied().find(|choice| choice.as_bytes() == attribute.text).ok_or_else(|| {
            let given = String::from_utf8_lossy(&attribute.text);
            format!("{name} `{given}` is not supported, only {}", choices.join(", ")).into()
        })
    }

    /// The attribute `axis`, as a position among `rank` axes.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        position(self.int("axis", default)?, rank)
    }

    fn attribute(&self, name: &'static str, kind: Kind) -> Result<Option<&'t proto::Attribute>> {
        self.ignore(&[name]);
        match self.proto.attributes.iter().find(|attribute| attribute.name == name) {
            Some(other) if other.kind != kind as i32 => Err(format!("the attribute `{name}` is no {kind:?}").into()),
            found => Ok(found),
        }
    }
}

/// The elements of a tensor that decides a shape, an axis or a mode.
pub(super) fn known(x: Tensor<'_>) -> Result<Array> {
    let pinned = |sizes: Vec<Size>| {
        Array::from_data(
            Type::new(x.dtype(), x.shape()),
            Vec::from_iter(sizes.iter().map(|size| x.tracer().pin_signed(size))),
        )
    };
    // Formulas come first, since a comparison of sizes pins none.
    let of_sizes = || x.size_values().map(pinned).or_else(|| x.pinned_value());
    if x.node().is_known { x.value() } else { of_sizes() }.ok_or_else(|| {
        let graph = x.tracer().graph();
        if graph[x.id].is_known {
            let advice = "export the model with a constant there";
            return format!("computing a shape or axis is above the limit of {MAX_EVALUATED} elements; {advice}")
                .into();
        }
        let sources = graph.ancestors([x.id]);
        let inputs = graph.inputs().iter().filter(|input| sources.contains(&input.node));
        Fault::NeedsInputs(inputs.map(|input| input.name.clone()).collect())
    })
}

/// How many times a loop is written out.
pub(super) fn steps(count: usize) -> Result<usize> {
    let refusal = || format!("{count} steps are above the limit of {MAX_STEPS}; run the sequence in parts").into();
    (count <= MAX_STEPS).then_some(count).ok_or_else(refusal)
}

/// An axis among `rank`; a negative one counts from the end.
pub(super) fn position(axis: i64, rank: usize) -> Result<usize> {
    let position = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis });
    position.ok().filter(|&position| position < rank).ok_or_else(|| format!("no axis {axis} among {rank}").into())
}

pub(super) fn positions(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&axis| position(axis, rank)).collect()
}

pub(super) fn size(value: i64) -> Result<usize> {
    let size = usize::try_from(value).ok().filter(|&size| size <= MAX_ELEMENTS);
    size.ok_or_else(|| format!("{value} is no size from 0 to {MAX_ELEMENTS}").into())
}

pub(super) fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    values.iter().map(|&value| size(value)).collect()
}

/// The sizes, unless one is a number that no axis can have.
pub(super) fn checked(sizes: Vec<Size>) -> Result<Vec<Size>> {
    sizes.iter().filter_map(Size::fixed).try_for_each(|value| size(value).map(drop))?;
    Ok(sizes)
}
