"""Operators that rearrange, pick and place elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..errors import TraceError
from .size import Size, least, most
from .value import Call, Table, Value

TABLE = Table()
Indices = Sequence[Value | None]

TABLE.add("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze", lambda call, x, *_: x.reshape(call.shape))
TABLE.add("expand", lambda call, x, *_: x.expand(call.shape))
TABLE.add("permute", lambda call, x, order: x.permute(order))
TABLE.add("select.int", lambda call, x, axis, at: x.slice(axis, *one_position(at, x.shape[axis])).reshape(call.shape))
TABLE.add("slice.Tensor", lambda call, x, axis, *bounds: x.slice(axis, *within(x.shape[axis], *bounds)))
TABLE.add(
    "index_select", lambda call, x, axis, indices: x.op("Gather", from_the_start(indices).reshape([-1]), axis=axis)
)
TABLE.add("gather", lambda call, x, axis, indices, _: x.op("GatherElements", from_the_start(indices), axis=axis))
TABLE.add("unfold", lambda call, x, *window: call.builder.value(call.builder.tracer.unfold(x.number, *window)))
TABLE.add("scatter.src scatter.value", lambda call, x, axis, at, new: scatter("none", x, axis, from_the_start(at), new))
TABLE.add("scatter_add", lambda call, x, axis, at, new: scatter("add", x, axis, from_the_start(at), new))
TABLE.add("index_copy", lambda call, x, axis, at, new: put_along(call, x, axis, at, new, accumulates=False))
TABLE.add(
    "index_add", lambda call, x, axis, at, new, alpha: put_along(call, x, axis, at, new * alpha, accumulates=True)
)
TABLE.add("constant_pad_nd", lambda call, x, sizes, fill: pad(x, sizes, "constant", fill))
for rank in (1, 2, 3):
    TABLE.add(f"reflection_pad{rank}d", lambda call, x, sizes: pad(x, sizes, "reflect"))
    TABLE.add(f"replication_pad{rank}d", lambda call, x, sizes: pad(x, sizes, "edge"))


def within(length: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    """As `slice.indices`, for a step above 0 and sizes that may vary."""

    def position(at: int) -> Any:
        return most(at + length, 0) if at < 0 else least(at, length)

    return 0 if start is None else position(start), length if end is None else position(end), step


def one_position(at: int, length: int) -> tuple[int, int]:
    start = at + length if at < 0 else at
    return start, start + 1


def from_the_start(indices: Value) -> Value:
    """For the operators in which torch does not count a negative index from the end."""
    indices.op("GreaterOrEqual", 0).require("an index is negative; clamp labels such as -100, and mask their results")
    return indices


@TABLE.defines("one_hot")
def one_hot(call: Call, labels: Value, classes: int) -> Value:
    is_class = labels.op("GreaterOrEqual", 0) * labels.op("Less", classes)
    is_class.require(f"a label is not one of the classes from 0 to {classes - 1}")
    return labels.reshape([*labels.shape, 1]).op("Equal", call.builder.positions(classes))


@TABLE.defines("cat")
def concatenate(call: Call, parts: Sequence[Value], axis: int) -> Value:
    filled = [call.typed(part) for part in parts if 0 not in part.shape]
    return filled[0].op("Concat", *filled[1:], axis=axis) if filled else call.full(0)


@TABLE.defines("split_with_sizes")
def split(call: Call, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return [x.slice(axis, start, end) for start, end in pairwise([0, *accumulate(sizes)])]


@TABLE.defines("flip")
def flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = x.slice(axis, -1, -x.shape[axis] - 1, -1)
    return x


@TABLE.defines("repeat")
def repeat(call: Call, x: Value, counts: Sequence[int]) -> Value:
    return x.reshape([*[1] * (len(counts) - x.rank), *x.shape]).op("Tile", call.builder.ints(counts))


def pad(x: Value, sizes: Sequence[int], mode: str, fill: float | None = None) -> Value:
    axes = x.builder.ints([-1 - axis for axis in range(len(sizes) // 2)])
    return x.op("Pad", x.builder.ints([*sizes[::2], *sizes[1::2]]), fill, axes, mode=mode)


@TABLE.defines("diagonal")
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    others = [axis for axis in range(x.rank) if axis not in (first % x.rank, second % x.rank)]
    width = x.shape[second]
    flat = x.permute([*others, first, second]).reshape([*call.shape[:-1], -1])
    start = offset if offset >= 0 else -offset * width
    if isinstance(width, Size):
        return flat.op("Gather", call.builder.positions(call.shape[-1]) * (width + 1) + start, axis=-1)
    return flat.slice(-1, start, start + (call.shape[-1] - 1) * (width + 1) + 1, width + 1)


@TABLE.defines("slice_scatter")
def slice_scatter(call: Call, x: Value, part: Value, axis: int, start: int | None, end: int | None, step: int) -> Value:
    length = x.shape[axis]
    start, end, step = within(length, start, end, step)
    if step == 1:
        return concatenate(call, [x.slice(axis, 0, start), part, x.slice(axis, most(start, end), length)], axis)
    own, first, stride = call.builder.positions(length), call.builder.typed(start, "i64"), int(step)
    taken = (own - first).op("Max", 0) / stride
    is_new = (taken * stride + first).op("Equal", own) * own.op("Less", end)
    return concatenate(call, [x, part], axis).op("Gather", is_new.where(taken + length, own), axis=axis)


@TABLE.defines("select_scatter")
def select_scatter(call: Call, x: Value, part: Value, axis: int, at: int) -> Value:
    shape = [1 if own == axis % x.rank else size for own, size in enumerate(x.shape)]
    return slice_scatter(call, x, part.reshape(shape), axis, *one_position(at, x.shape[axis]), 1)


def scatter(reduction: str, x: Value, axis: int, indices: Value, updates: Value | float) -> Value:
    def placed(target: Value, elements: Value, reduction: str) -> Value:
        return target.op("ScatterElements", indices, elements, axis=axis, reduction=reduction)

    if not isinstance(updates, Value):
        return placed(x, x.beside(updates).expand(indices.shape), reduction)
    for own, size in enumerate(indices.shape):
        updates = updates.slice(own, 0, size)
    if reduction != "none" or not updates.may_need_gradient or not may_repeat(indices, axis, x.shape[axis]):
        return placed(x, updates, reduction)
    # Torch gives an update its place's gradient even if a later one overwrites it. Adding these zeros does that.
    is_finite, fixed = updates.op("Abs").op("Less", math.inf), updates.detach()
    return placed(placed(x, is_finite.where(fixed, updates), "none"), is_finite.where(updates - fixed, 0), "add")


def may_repeat(indices: Value, axis: int, size: int) -> bool:
    if not isinstance(indices.shape[axis], Size) and indices.shape[axis] < 2:
        return False
    known = indices.builder.tracer.known(indices.number)
    return known is None or isinstance(size, Size) or not np.diff(np.sort(known[0] % size, axis), axis=axis).all()


class Selection:
    """Advanced indexing, as positions along one axis into which the indexed ones are merged."""

    def __init__(self, x: Value, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in ("bool", "u8") for index in given.values()):
            raise TraceError("a mask selects a number of elements that depends on its values; use torch.where")
        others = [axis for axis in range(x.rank) if axis not in given]
        # Indexed axes that are not neighbours move to the front, as in NumPy.
        self.axis = min(given) if max(given) - min(given) + 1 == len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        kept = [x.shape[axis] for axis in others]
        self.before, self.after = kept[: self.axis], kept[self.axis :]
        self.merged = x.permute(self.order).reshape([*self.before, math.prod(x.shape[it] for it in given), *self.after])
        self.positions, *_ = given.values()
        if len(given) > 1:
            self.positions = x.builder.typed(0, "i64")
            for axis, index in given.items():
                # Looking each index up checks its range, and counts a negative one from the end.
                checked = x.builder.positions(x.shape[axis]).op("Gather", index)
                self.positions = self.positions * x.shape[axis] + checked


@TABLE.defines("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Indices) -> Value:
    selection = Selection(x, indices)
    return selection.merged.op("Gather", selection.positions, axis=selection.axis)


@TABLE.defines("index_put")
def index_put(call: Call, x: Value, indices: Indices, updates: Value, accumulates: bool) -> Value:
    mask, updates = indices[-1], call.typed(updates)
    if mask and mask.dtype == "bool" and not any(indices[:-1]) and math.prod(updates.shape) == 1:
        mask = mask.reshape([*mask.shape, *[1] * (x.rank - mask.rank - len(indices) + 1)])
        return mask.where(x + updates.reshape([]) if accumulates else updates.reshape([]), x)
    it = Selection(x, indices)
    shape = [*it.before, math.prod(it.positions.shape), *it.after]
    updates = updates.expand([*it.before, *it.positions.shape, *it.after]).reshape(shape)
    if accumulates or call.builder.differentiates:
        positions = it.positions.reshape([-1, *[1] * len(it.after)]).expand(shape)
        placed = scatter("add" if accumulates else "none", it.merged, it.axis, positions, updates)
    else:
        # A buffer that is written so, as a cache is, gets only these rows.
        rows = it.positions.reshape([-1]).number
        placed = call.builder.value(call.builder.tracer.index_copy(it.merged.number, it.axis, rows, updates.number))
    return placed.reshape([x.shape[axis] for axis in it.order]).permute([it.order.index(at) for at in range(x.rank)])


def put_along(call: Call, x: Value, axis: int, indices: Value, updates: Value, accumulates: bool) -> Value:
    rows = x.reshape(x.shape or [1])
    positions = [*[None] * (axis % rows.rank), from_the_start(indices).reshape([-1])]
    return index_put(call, rows, positions, updates, accumulates).reshape(x.shape)
