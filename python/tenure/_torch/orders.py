"""Sorting, what is picked by rank, searches in sorted rows, and running extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .elementwise import exponential, log_add_exp
from .value import Call, Table, Value

TABLE = Table()

TABLE.add("topk", lambda call, x, count, axis, largest, _: top(x, count, axis, largest))
TABLE.add("sort", lambda call, x, axis, descends: top(x, x.shape[axis] if x.rank else 1, axis, descends))
TABLE.add("sort.stable", lambda call, x, _, axis, descends: top(x, x.shape[axis] if x.rank else 1, axis, descends))
TABLE.add("randperm", lambda call, count, *_: top(call.builder.uniform([count]), count, 0, False)[1])
for prefix, skips in {"": False, "nan": True}.items():
    TABLE.add(f"{prefix}median", lambda call, x, skips=skips: median_of_all(call, x, skips))
    TABLE.add(f"{prefix}median.dim", lambda call, x, axis, _, skips=skips: median(call, x, axis, skips))
for kind in ("Max", "Min"):
    TABLE.add(f"cum{kind.lower()}", lambda call, x, axis, kind=kind: running_extreme(kind, x, axis))


def top(x: Value, count: int, axis: int, largest: bool) -> list[Value]:
    found = x.reshape(x.shape or [1]).results(2, "TopK", x.builder.ints([count]), axis=axis, largest=int(largest))
    return found if x.rank else [it.reshape([]) for it in found]


def is_nan(x: Value) -> Value:
    return x.to("f32").op("IsNaN")


@TABLE.defines("kthvalue")
def kth(call: Call, x: Value, rank: int, axis: int, _keep: bool) -> list[Value]:
    return [
        it.slice(axis, rank - 1, rank).reshape(call.shape) for it in top(x.reshape(x.shape or [1]), rank, axis, False)
    ]


def median(call: Call, x: Value, axis: int, skips_nan: bool) -> list[Value]:
    """The lower of two middles. NaN sorts last."""
    x = x.reshape(x.shape or [1])
    order, numbers = top(x, x.shape[axis], axis, False)[1], is_nan(x).op("Not").to("i32").reduce("Sum", axis)
    middle = (numbers - 1).op("Max", 0) / 2
    rank = middle if skips_nan else numbers.op("Less", x.shape[axis]).where(numbers, middle)
    position = order.op("GatherElements", rank, axis=axis)
    return [it.reshape(call.shape) for it in (x.op("GatherElements", position, axis=axis), position)]


def median_of_all(call: Call, x: Value, skips_nan: bool) -> Value:
    """Equal elements share the gradient."""
    value = median(call, x.reshape([-1]), 0, skips_nan)[0]
    if not x.may_need_gradient:
        return value
    is_it = x.op("Equal", value) + is_nan(x) * is_nan(value)
    return value.with_slopes(
        (is_it.where(x, 0).reduce("Sum", None, False) / is_it.to(x.dtype).reduce("Sum", None, False), 1)
    )


@TABLE.defines("searchsorted.Tensor")
def search(call: Call, rows: Value, x: Value, _: bool, is_right: bool, side: str | None, order: Value | None) -> Value:
    rows, x = call.promoted(rows.op("GatherElements", order, axis=-1) if order else rows, x)
    return count_below(rows, x, is_right or side == "right")


TABLE.add("bucketize.Tensor", lambda call, x, bounds, _, is_right: search(call, bounds, x, False, is_right, None, None))


def count_below(rows: Value, x: Value, counts_equal: bool) -> Value:
    """For each of `x`, how many elements of its sorted row, or of the only one, come before it."""
    length, found = int(rows.shape[-1]), x.builder.typed(0, "i32").expand(x.shape)
    for step in (1 << bit for bit in reversed(range(length.bit_length()))):
        tried = (found + step).op("Min", length)
        element = rows.op("Gather" if rows.rank == 1 else "GatherElements", tried - 1, axis=-1)
        found = element.op("Greater" if counts_equal else "GreaterOrEqual", x).where(found, tried)
    return found


@TABLE.defines("multinomial")
def multinomial(call: Call, weights: Value, count: int, with_replacement: bool, *_: Any) -> Value:
    total = weights.reduce("Sum", -1)
    are_valid = weights.op("GreaterOrEqual", 0) * total.op("Greater", 0) * total.op("Less", math.inf)
    are_valid.require("the weights of a draw are negative, not finite, or all zero")
    if not with_replacement:
        return top(weights.to("f32") / exponential(call.builder, weights.shape), count, -1, True)[1]
    bounds = weights.to("f32").op("CumSum", call.builder.typed(-1, "i64"))
    drawn = call.builder.uniform(call.shape) * bounds.slice(-1, -1, weights.shape[-1])
    return count_below(bounds, drawn, True).op("Min", weights.shape[-1] - 1)


def running(x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Each element combined with all before it, in as many passes as the length has bits."""
    length = int(x.shape[axis]) if x.rank else 1
    for distance in (1 << bit for bit in range((length - 1).bit_length())):
        later = combine(x.slice(axis, 0, length - distance), x.slice(axis, distance, length))
        x = x.slice(axis, 0, distance).op("Concat", later, axis=axis)
    return x


def running_extreme(kind: str, x: Value, axis: int) -> list[Value]:
    """Of equal elements it takes the last."""
    if not x.rank:
        return [x, x.builder.typed(0, "i64")]
    is_new = x.op("Equal", running(x, axis, lambda a, b: a.op(kind, b))) + is_nan(x)
    own = x.builder.positions(x.shape[axis]).reshape([-1, *[1] * (x.rank - 1 - axis % x.rank)])
    positions = running(is_new.where(own, 0), axis, lambda a, b: a.op("Max", b))
    return [x.op("GatherElements", positions, axis=axis), positions]


@TABLE.defines("logcumsumexp")
def running_log_sum(call: Call, x: Value, axis: int) -> Value:
    return running(x, axis, lambda a, b: log_add_exp(call, a, b))
