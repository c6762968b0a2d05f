"""What an operator's definition is written with: traced values, and ONNX's operators over them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from .. import _native
from .._arrays import is_float, pack, short_name
from ..errors import TraceError
from .size import Size, native, wrapped

Definition = Callable[..., Any]
F = TypeVar("F", bound=Definition)


class Table(dict[str, Definition]):
    """Definitions by ATen's overload names. Each takes a `Call`, and then all of the schema's arguments in order."""

    def defines(self, names: str) -> Callable[[F], F]:
        def add(definition: F) -> F:
            self.update(dict.fromkeys(names.split(), definition))
            return definition

        return add

    def add(self, names: str, definition: Definition) -> None:
        self.defines(names)(definition)


def placeholder_op(result_like: Callable[..., Any]) -> Any:
    """Makes the operator `tenure.NAME`, which only a device computes. The function gives the types of its results."""

    def refuse(*_: Any) -> Any:
        raise TraceError(f"`{result_like.__name__}` would run on the CPU; call it from a function without graph breaks")

    schema = torch.library.infer_schema(result_like, mutates_args=())
    op = torch.library.custom_op(f"tenure::{result_like.__name__}", refuse, mutates_args=(), schema=schema)
    op.register_fake(result_like)
    return op


def number_name(count: int) -> str:
    return f"(number {count})"


class Builder:
    def __init__(self, differentiates: bool) -> None:
        self.tracer, self.differentiates = _native.Tracer(), differentiates
        # The inputs that Python's numbers have become, by their positions on the tape and their types.
        self.numbers: dict[tuple[int, str], Value] = {}

    def value(self, traced: tuple[int, str, list[Any]]) -> Value:
        return Value(self, traced[0], traced[1], tuple(wrapped(self.tracer, it) for it in traced[2]))

    def constant(self, array: Any) -> Value:
        return self.value(self.tracer.constant(pack(array)))

    def ints(self, values: Sequence[int]) -> Value:
        return self.value(self.tracer.sizes([*map(native, values)]))

    def positions(self, length: int) -> Value:
        if isinstance(length, Size):
            return self.value(self.tracer.iota(native(length))).to("i64")
        return self.constant(np.arange(length))

    def example(self, size: int) -> int:
        """Nothing that the graph computes may depend on it."""
        return self.tracer.example(native(size))

    def typed(self, operand: Value | float, dtype: str) -> Value:
        if isinstance(operand, Size):
            return self.ints([operand]).reshape([]).to(dtype)
        if not isinstance(operand, Value):
            with np.errstate(over="ignore"):
                operand = self.constant(np.array(operand, np.float32 if isinstance(operand, float) else np.int64))
        return operand.to(dtype)

    def uniform(self, shape: Sequence[int]) -> Value:
        return self.value(self.tracer.uniform([*map(native, shape)]))

    def number(self, position: int, dtype: str) -> Value:
        if (position, dtype) not in self.numbers:
            self.numbers[position, dtype] = self.value(self.tracer.input(number_name(len(self.numbers)), dtype, []))
        return self.numbers[position, dtype]


class Value:
    """An `int` of its shape may be a `Size`."""

    def __init__(self, builder: Builder, number: int, dtype: str, shape: tuple[int, ...]) -> None:
        self.builder, self.number, self.dtype, self.shape, self.rank = builder, number, dtype, shape, len(shape)

    def results(self, count: int, operator: str, *others: Value | float | None, **attributes: Any) -> list[Value]:
        """Numbers among `others` take this value's type."""
        operands = (self.beside(it) if isinstance(it, int | float | Size) else it for it in others)
        numbers = [self.number, *(it.number if it else None for it in operands)]
        traced = self.builder.tracer.apply(operator, numbers, list(attributes.items()), count)
        return [self.builder.value(result) for result in traced]

    def op(self, operator: str, *others: Value | float | None, **attributes: Any) -> Value:
        return self.results(1, operator, *others, **attributes)[0]

    def beside(self, other: Value | float) -> Value:
        return self.builder.typed(other, self.dtype)

    def to(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self.builder.value(self.builder.tracer.cast(self.number, dtype))

    def detach(self) -> Value:
        return self.builder.value(self.builder.tracer.detach(self.number))

    def marked(self) -> Value:
        """A tensor of its own, whose gradient is not shared with one that is computed alike."""
        return self.builder.value(self.builder.tracer.marked(self.number))

    def with_slopes(self, *slopes: tuple[Value, Value | float]) -> Value:
        """This function of some operands, each with the derivative by it, in place of those of its steps."""
        if not self.may_need_gradient:
            return self
        numbers = [(x.number, x.beside(slope).number) for x, slope in slopes]
        return self.builder.value(self.builder.tracer.with_slopes(self.number, numbers))

    def require(self, message: str) -> None:
        """Fails the run unless every element is true."""
        self.builder.tracer.require(self.number, message)

    @property
    def may_need_gradient(self) -> bool:
        return self.builder.differentiates and is_float(self.dtype)

    def reshape(self, shape: Sequence[int]) -> Value:
        return self.op("Reshape", self.builder.ints(shape), allowzero=1)

    def expand(self, shape: Sequence[int]) -> Value:
        return self.op("Expand", self.builder.ints(shape))

    def permute(self, order: Sequence[int]) -> Value:
        return self.op("Transpose", perm=[axis % self.rank for axis in order]) if self.rank > 1 else self

    def transpose(self, a: int = -2, b: int = -1) -> Value:
        order = list(range(self.rank))
        order[a], order[b] = order[b], order[a]
        return self.permute(order)

    def slice(self, axis: int, start: int, end: int, step: int = 1) -> Value:
        return self.op("Slice", *(self.builder.ints([it]) for it in (start, end, axis, step)))

    def reduce(self, kind: str, axes: Sequence[int] | int | None, keep: bool = True, **attributes: Any) -> Value:
        """No axes stand for all."""
        axes = [axes] if isinstance(axes, int) else axes or range(self.rank)
        return (
            self.op(f"Reduce{kind}", self.builder.ints(axes), keepdims=int(keep), **attributes) if self.rank else self
        )

    def where(self, if_true: Value | float, if_false: Value | float) -> Value:
        """One of the two must be a value."""
        like = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(like, Value)
        return self.op("Where", like.beside(if_true), like.beside(if_false))

    def per_channel(self, rank: int) -> Value:
        return self.reshape([-1, *[1] * (rank - 2)])

    def __add__(self, other: Value | float) -> Value:
        return self.op("Or" if self.dtype == "bool" else "Add", self.beside(other))

    def __sub__(self, other: Value | float) -> Value:
        return self.op("Sub", self.beside(other))

    def __mul__(self, other: Value | float) -> Value:
        is_one = not isinstance(other, Value | Size) and other == 1
        return self if is_one else self.op("And" if self.dtype == "bool" else "Mul", self.beside(other))

    def __truediv__(self, other: Value | float) -> Value:
        return self.op("Div", self.beside(other))

    def __matmul__(self, other: Value) -> Value:
        return self.op("MatMul", other)

    def __neg__(self) -> Value:
        return self.op("Neg")


class Call:
    """One use of an operator, with the type that torch found for its result, or its first."""

    def __init__(
        self, builder: Builder, node: torch.fx.Node, shape_of: Callable[[torch.Tensor], tuple[int, ...]]
    ) -> None:
        result = node.meta["val"]
        result = result[0] if isinstance(result, tuple | list) else result
        self.builder, self.dtype, self._node = builder, short_name(result.dtype), node
        self._shape = functools.partial(shape_of, result)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape()

    def typed(self, operand: Value | float) -> Value:
        return self.builder.typed(operand, self.dtype)

    def full(self, fill: Value | float) -> Value:
        return self.typed(fill).expand(self.shape)

    def gives(self, position: int) -> bool:
        """Whether the result at this position is read."""
        return any(reader.args[1] == position for reader in self._node.users)

    def operand_in_torch(self) -> torch.Tensor:
        """The first, without its elements."""
        return self._node.all_input_nodes[0].meta["val"]

    def promoted(self, *operands: Value | float) -> list[Value]:
        """The first two arguments, in the type in which torch compares them."""
        a, b = (it.meta["val"] if isinstance(it, torch.fx.Node) else it for it in self._node.args[:2])
        a, b = (it.node.pytype(1) if isinstance(it, torch.SymInt | torch.SymFloat) else it for it in (a, b))
        return [self.builder.typed(it, short_name(torch.result_type(a, b))) for it in operands]  # type: ignore[arg-type]
