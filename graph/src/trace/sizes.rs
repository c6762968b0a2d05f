//! Tracing once for a range of sizes.

use tenure_core::limits::{MAX_DIMS, MAX_ELEMENTS};
use tenure_core::{Assumptions, Condition, DType, Dim, InputError, InputSpec, Range, Ranges, Scalar, Shapes, Size};

use super::{Tensor, Tracer};
use crate::ir::{Func, Op, Shape};

impl Tracer {
    /// Declares a *dimension*: a size that is known only when the plan runs. It must be the size of an input's axis.
    ///
    /// ```
    /// # let tracer = tenure_graph::Tracer::new();
    /// let seq = tracer.dim("seq", 1..=512);
    /// let tokens = tracer.input("tokens", vec![seq, 64.into()]);
    /// tracer.output("mean", tokens.mean(&[0], false));
    /// assert_eq!(tracer.finish()?.ranges().to_string(), "seq=1..512");
    /// # Ok::<(), tenure_graph::TraceError>(())
    /// ```
    pub fn dim(&self, name: &str, values: std::ops::RangeInclusive<usize>) -> Size {
        let (least, greatest) = values.into_inner();
        self.dim_at(Range { name: name.into(), least, greatest }, greatest)
    }

    /// Declares a dimension that no input's elements have, as the filled length of a [cache](Self::cache). A run gives
    /// it as the shape of an empty input of that name, `[length, 0]`.
    pub fn length(&self, name: &str, values: std::ops::RangeInclusive<usize>) -> Size {
        let length = self.dim(name, values);
        self.input(name, vec![length.clone(), 0.into()]);
        length
    }

    /// As [`dim`](Self::dim), for the branches that the model takes where the dimension is `example`.
    pub fn dim_at(&self, range: Range, example: usize) -> Size {
        let problem = if range.least == 0 || !range.contains(example) || range.greatest > MAX_ELEMENTS {
            format!("`{range}` is no range of sizes; give the least and then the greatest, from 1 to {MAX_ELEMENTS}")
        } else if self.ranges().position(&range.name).is_some() {
            format!("two dimensions are named `{}`", range.name)
        } else if self.ranges().dims.len() == MAX_DIMS {
            format!("more than {MAX_DIMS} dimensions vary; give one name to axes that are always alike")
        } else {
            return self.assumptions.borrow_mut().add(range, example);
        };
        self.fail(problem);
        1.into()
    }

    /// Declares the [ranges](Shapes::range) of `shapes`, and gives each input's sizes.
    pub fn sizes_for(&self, specs: &[InputSpec], shapes: &Shapes) -> Result<Vec<Vec<Size>>, InputError> {
        let types = shapes.resolve(specs)?;
        let mut sizes = Vec::from_iter(types.iter().map(|ty| Size::all(&ty.shape)));
        for range in shapes.ranges().filter(|range| range.least != range.greatest) {
            let (axes, mut dim) = (specs.iter().flat_map(|spec| &spec.dims).zip(sizes.iter_mut().flatten()), None);
            for (_, size) in axes.filter(|(own, _)| matches!(own, Dim::Named { name, .. } if *name == range.name)) {
                *size = dim.get_or_insert_with(|| self.dim_at(range.clone(), size.length_at(&[]))).clone();
            }
        }
        Ok(sizes)
    }

    /// The values of the dimensions for which all that is traced so far holds.
    pub fn ranges(&self) -> Ranges {
        self.assumptions.borrow().ranges.clone()
    }

    /// The size at the values that the model is traced for. Nothing that the graph computes may depend on it.
    pub fn example(&self, size: &Size) -> i64 {
        size.at(&self.assumptions.borrow().example)
    }

    pub fn greatest(&self, size: &Size) -> usize {
        self.assumptions.borrow().ranges.greatest(size).max(0) as usize
    }

    /// As [`greatest`](Self::greatest), for work that is done at that size whatever the present one. A size whose range
    /// has no real end, as a batch's while its rows are proved independent, then ends at its example.
    pub fn bounded(&self, size: &Size) -> usize {
        if self.greatest(size) > 1 << 24 {
            self.ask(Condition::at_most(size, self.example(size)));
        }
        self.greatest(size)
    }

    /// Answers a question about sizes. From then on the graph holds only where the answer is the same.
    pub fn ask(&self, question: Condition) -> bool {
        self.assuming(|known| known.ask(question))
    }

    /// The size as a number. From then on the graph holds only where it has that value.
    pub fn pin(&self, size: &Size) -> usize {
        self.pin_signed(size).max(0) as usize
    }

    pub fn pin_signed(&self, size: &Size) -> i64 {
        size.fixed().unwrap_or_else(|| self.assuming(|known| known.pin(size)))
    }

    /// The quotient rounded down, or 0 for a divisor that is not above 0.
    pub fn divide(&self, size: &Size, divisor: &Size) -> Size {
        if self.ask(Condition::at_most(1, divisor)) {
            self.assuming(|known| known.divide(size, divisor))
        } else {
            0.into()
        }
    }

    /// The smaller of two sizes.
    pub fn least(&self, left: impl Into<Size>, right: impl Into<Size>) -> Size {
        self.assumptions.borrow().ranges.least_of(&left.into(), &right.into())
    }

    /// The larger of two sizes.
    pub fn most(&self, left: impl Into<Size>, right: impl Into<Size>) -> Size {
        self.assumptions.borrow().ranges.most_of(&left.into(), &right.into())
    }

    /// Whether two shapes are alike. If they are, the graph holds only where they stay so.
    pub fn same(&self, left: &[Size], right: &[Size]) -> bool {
        left.len() == right.len() && left.iter().zip(right).all(|(left, right)| self.ask(Condition::equal(left, right)))
    }

    /// The shape that NumPy's broadcasting gives two operands.
    pub fn broadcast(&self, left: &[Size], right: &[Size]) -> Option<Vec<Size>> {
        let (rank, one) = (left.len().max(right.len()), Size::from(1));
        let ranked = |sizes: &[Size]| [&vec![one.clone(); rank - sizes.len()], sizes].concat();
        let common = |(left, right): (Size, Size)| match (self.example(&left), self.example(&right)) {
            _ if left == one => Some(right),
            _ if right == one => Some(left),
            (a, b) if a == b && right.is_fixed() => Some(right),
            (a, b) if a == b || b == 1 => Some(left),
            (1, _) => Some(right),
            _ => None,
        };
        ranked(left).into_iter().zip(ranked(right)).map(common).collect()
    }

    /// The present value of a size, as an `i32` scalar.
    pub fn size(&self, size: impl Into<Size>) -> Tensor<'_> {
        let size = size.into();
        match size.fixed() {
            Some(number) => self.int(number),
            None => self.push(Op::Size(size), &[]),
        }
    }

    /// An `i64` vector of sizes, such as a shape.
    pub fn sizes(&self, sizes: &[Size]) -> Tensor<'_> {
        if let Some(numbers) = sizes.iter().map(Size::fixed).collect::<Option<Vec<_>>>() {
            return self.ints(numbers);
        }
        let entry = |size: &Size| match size.fixed() {
            Some(number) => self.ints([number]),
            None => self.size(size).cast(DType::I64).reshape([1]),
        };
        self.concat(&Vec::from_iter(sizes.iter().map(entry)), 0)
    }

    /// The count of elements in a tensor of these sizes, as an `f32` scalar, since it may be beyond 32 bits.
    pub fn count(&self, sizes: &[Size]) -> Tensor<'_> {
        let (fixed, varying): (Vec<_>, Vec<_>) = sizes.iter().partition(|size| size.is_fixed());
        let fixed = self.scalar(DType::F32, Scalar::Float(self.pin(&fixed.into_iter().product()) as f32));
        varying.into_iter().fold(fixed, |count, size| count * self.size(size).cast(DType::F32))
    }

    /// The position of each element in row-major order, as `i32`.
    pub fn positions(&self, shape: impl Into<Shape>) -> Tensor<'_> {
        let sizes = shape.into().0;
        if sizes.iter().all(Size::is_fixed) {
            return self.iota(sizes.iter().product::<Size>()).reshape(sizes);
        }
        self.raveled(sizes.iter().map(|size| (size.clone(), size)))
    }

    /// The row-major position in a tensor of some sizes, for each coordinate below the length that is paired with a size.
    pub fn raveled<'s>(&self, axes: impl Iterator<Item = (Size, &'s Size)>) -> Tensor<'_> {
        // Detached, or their sums would be computed ahead of time and stored.
        let coordinate = |length: Size| self.iota(length).detach();
        axes.fold(self.int(0), |outer, (length, size)| (outer * self.size(size)).unsqueeze(-1) + coordinate(length))
    }

    pub(super) fn assuming<T>(&self, step: impl FnOnce(&mut Assumptions) -> T) -> T {
        let pinned = |known: &Assumptions| known.ranges.dims.iter().filter(|it| it.least == it.greatest).count();
        let mut known = self.assumptions.borrow_mut();
        let (before, result) = (pinned(&known), step(&mut known));
        if pinned(&known) > before {
            self.pinned_in.borrow_mut().get_or_insert_with(|| self.builder.borrow().layer.to_string());
        }
        result
    }
}

impl Tensor<'_> {
    /// The shape, in which a size may [vary](Tracer::dim). Unlike [`shape`](Self::shape), it pins none.
    pub fn sizes(self) -> Vec<Size> {
        self.tracer.graph()[self.id].sizes()
    }

    /// One of the [`sizes`](Self::sizes).
    pub fn size(self, axis: isize) -> Size {
        self.axis(axis).map_or(1.into(), |axis| self.sizes().swap_remove(axis))
    }

    pub fn elements(self) -> Size {
        self.sizes().into_iter().product()
    }

    /// Whether it has no elements, which is so for all values of the dimensions or for none.
    pub fn is_empty(self) -> bool {
        self.tracer.graph()[self.id].ty.elements() == 0
    }

    /// The quotient, rounded towards zero, and the remainder. Unlike the operators, it adds no check for a division by
    /// zero, so the divisor must be above 0.
    pub fn div_rem(self, divisor: &Size) -> [Self; 2] {
        let divisor = self.tracer.size(divisor).broadcast_to(self.sizes());
        [Func::Div, Func::Rem].map(|func| self.tracer.push(Op::Map(func), &[self, divisor]))
    }

    /// Divided by the count of elements in a tensor of these sizes.
    pub fn per_element_of(self, sizes: &[Size]) -> Self {
        let count: Size = sizes.iter().product();
        match count.fixed() {
            Some(count) => self / count as f32,
            None if self.dtype().is_float() => (self.cast(DType::F32) / self.tracer.count(sizes)).cast(self.dtype()),
            None => self / self.tracer.size(count).cast(self.dtype()),
        }
    }
}
