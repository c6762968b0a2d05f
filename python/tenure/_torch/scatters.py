"""Operators that combine elements by their places, or place them by a mask or by strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._arrays import is_float
from ..errors import TraceError
from .movement import from_the_start, index_put, scatter
from .orders import count_below
from .value import Call, Table, Value

TABLE = Table()
# Torch's names, and ONNX's.
REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}

TABLE.add(
    "scatter.reduce scatter.value_reduce",
    lambda call, x, axis, at, new, how: scatter(how[:3], x, axis, from_the_start(at), new),
)


@TABLE.defines("scatter_reduce.two")
def scatter_reduce(call: Call, x: Value, axis: int, at: Value, new: Value, how: str, includes_self: bool) -> Value:
    at = from_the_start(at)
    for own, size in enumerate(at.shape):
        new = new.slice(own, 0, size)
    start = x
    if not includes_self:
        # An extreme starts from any of its own elements.
        start = scatter("none", x, axis, at, new.detach() if how[0] == "a" else int(how == "prod"))
    result = scatter(REDUCTIONS[how], start, axis, at, new)
    if how == "mean":
        count = scatter("add", x.beside(int(includes_self)).expand(x.shape), axis, at, 1).op("Max", 1)
        return result / count if is_float(x.dtype) else (result - result.op("Mod", count)) / count
    if how[0] != "a" or not x.may_need_gradient:
        return result
    # All that equal the extreme share its gradient. Torch counts `x` among them even where it is left out.
    is_own, is_new = x.op("Equal", result), new.op("Equal", result.op("GatherElements", at, axis=axis))
    count = scatter("add", is_own.to(x.dtype), axis, at, is_new.to(x.dtype))
    total = scatter("add", is_own.where(start, 0), axis, at, is_new.where(new, 0))
    return result.with_slopes((total, count.op("Reciprocal")))


@TABLE.defines("index_reduce")
def index_reduce(call: Call, x: Value, axis: int, at: Value, new: Value, how: str, includes_self: bool) -> Value:
    at = at.reshape([-1, *[1] * (x.rank - 1 - axis % x.rank)]).expand(new.shape)
    return scatter_reduce(call, x, axis, at, new, how, includes_self)


@TABLE.defines("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: Call, table: Value, indices: Value, offsets: Value, *settings: Any) -> list[Value]:
    scales_by_frequency, mode, _, weights, _, padding = settings
    if scales_by_frequency:
        raise TraceError("scale_grad_by_freq is not supported")
    (count, width), rows = call.shape, table.op("Gather", from_the_start(indices))
    rows = rows * weights.reshape([-1, 1]) if weights else rows
    # One more bag takes the padding, and what follows the last offset.
    bags = count_below(offsets.to("i64"), call.builder.positions(indices.shape[0]), True) - 1
    bags = from_the_start(indices.op("Equal", padding).where(count, bags))
    zeros = table.beside(0).expand([count + 1, width])
    if mode == 2:
        # The first of the greatest takes all of the gradient.
        own = call.builder.positions(rows.shape[0]).reshape([-1, 1]).expand(rows.shape)
        greatest = index_reduce(call, zeros - math.inf, 0, bags, rows.detach(), "amax", True).op("Gather", bags)
        places = rows.op("Less", greatest).where(rows.shape[0], own)
        first = index_reduce(call, own.beside(rows.shape[0]).expand(zeros.shape), 0, bags, places, "amin", True)
        return [rows.op("Concat", zeros.slice(0, 0, 1), axis=0).op("GatherElements", first.slice(0, 0, count), axis=0)]
    total = index_put(call, zeros, [bags], rows, True).slice(0, 0, count)
    sizes = scatter("add", table.beside(0).expand([count + 1]), 0, bags, 1).slice(0, 0, count).reshape([-1, 1])
    return [total / sizes.op("Max", 1) if mode else total]


@TABLE.defines("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, new: Value) -> Value:
    mask, new = mask.expand(call.shape), new.reshape([-1])
    counts = mask.reshape([-1]).to("i32").op("CumSum", call.builder.typed(0, "i64"))
    return mask.where(new.op("Gather", (counts - 1).op("Max", 0)).reshape(call.shape), x)


@TABLE.defines("diagonal_scatter")
def diagonal_scatter(call: Call, x: Value, new: Value, offset: int, first: int, second: int) -> Value:
    def along(axis: int) -> Value:
        return call.builder.positions(x.shape[axis]).reshape([-1, *[1] * (x.rank - 1 - axis % x.rank)])

    others = [axis for axis in range(x.rank) if axis not in (first % x.rank, second % x.rank)]
    # The diagonal runs along the axis in which it starts at 0.
    own, other = (first, second) if offset >= 0 else (second, first)
    order = [*others, own % x.rank, other % x.rank]
    room = call.builder.ints([0, x.shape[own] - new.shape[-1]])
    spread = call.typed(new).op("Pad", room, None, call.builder.ints([-1]))
    spread = spread.reshape([*spread.shape, 1]).permute([order.index(axis) for axis in range(x.rank)])
    return (along(first) + offset).op("Equal", along(second)).where(spread, x)


@TABLE.defines("as_strided")
def as_strided(call: Call, x: Value, *window: Any) -> Value:
    return x.permute(memory_order(call)).reshape([-1]).op("Gather", places_in_memory(call, *window))


@TABLE.defines("as_strided_scatter")
def as_strided_scatter(call: Call, x: Value, new: Value, *window: Any) -> Value:
    order = memory_order(call)
    flat = index_put(call, x.permute(order).reshape([-1]), [places_in_memory(call, *window)], new, False)
    return flat.reshape([x.shape[axis] for axis in order]).permute([order.index(axis) for axis in range(x.rank)])


def memory_order(call: Call) -> list[int]:
    """Of the operand's axes, as torch stores them."""
    own = call.operand_in_torch()
    order = list(own.dim_order())
    if not own.permute(order).is_contiguous() or own.storage_offset() != 0:
        raise TraceError("strides reach into a tensor of which this is only a part; call contiguous() or clone() first")
    return order


def places_in_memory(call: Call, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Value:
    places = call.builder.typed(0 if offset is None else offset, "i64")
    for size, stride in zip(shape, strides):
        places = places.reshape([*places.shape, 1]) + call.builder.positions(size) * stride
    return places
