"""Which axes of a model's inputs may change, and how far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _native
from ._arrays import Type, type_of
from .errors import InputError

Types = dict[str, Type]
# For each name, the inputs and axes that it stands for.
Axes = dict[str, list[tuple[str, int]]]
Ranges = Mapping[str, int | tuple[int, int]]

# A module's inputs have no names for their axes, so these hold.
USUAL_AXES = {"batch": 0, "seq": 1, "height": -2, "width": -1}


def usual_axes(types: Types) -> Axes:
    """Each name stands for its axis of the first input, and of the others that have the same size there."""

    def size(shape: tuple[int, ...], axis: int) -> int | None:
        return shape[axis] if len(shape) > abs(axis) else None

    first = next(iter(types.values())).shape
    return {
        name: [(key, axis % len(ty.shape)) for key, ty in types.items() if size(ty.shape, axis) == first[axis]]
        for name, axis in USUAL_AXES.items()
        if size(first, axis) is not None
    }


def types_of(arrays: Mapping[str, Any]) -> Types:
    if not arrays:
        raise InputError("the example has no NumPy array or tensor; give one input as the module takes it")
    return {name: type_of(array) for name, array in arrays.items()}


def bounds(size: int | tuple[int, int]) -> tuple[int, int]:
    return (1, size) if isinstance(size, int) else size


class Dims:
    def __init__(self, example: Types, axes: Axes, ranges: Ranges) -> None:
        self._ranges: dict[tuple[str, int], tuple[str, int, int]] = {}
        for name, size in ranges.items():
            least, most = bounds(size)
            if name not in axes:
                raise InputError(f"the model has no dimension named `{name}`; it has {', '.join(axes) or 'none'}")
            if not 1 <= least <= most:
                raise InputError(f"dims gives `{name}` {size}; give its least and its greatest size, from 1 up")
            self._ranges |= dict.fromkeys(axes[name], (name, least, most))
        self.largest = resized(example, {place: most for place, (_, _, most) in self._ranges.items()})
        self.batched = usual_axes(example).get("batch", [])

    def with_batch(self, rows: int) -> Types:
        return resized(self.largest, dict.fromkeys(self.batched, rows))

    def batch_alone(self, types: Types) -> int | None:
        """The batch of these types, if they differ from the largest in nothing else."""
        rows = types[self.batched[0][0]].shape[0] if self.batched else None
        return rows if rows and types == self.with_batch(rows) else None

    def admit(self, given: Types) -> Types:
        """The types to run with. It refuses all but new sizes of the batch and of the named axes."""
        for name in (it for it in given if it not in self.largest):
            raise InputError(f"the model has no input named `{name}`; it has `{'`, `'.join(self.largest)}`")
        for name, expected in self.largest.items():
            if name not in given:
                raise InputError(f"the input `{name}` ({expected.dtype}{list(expected.shape)}) was not given")
            if given[name] != expected:
                self._admit_one(name, expected, given[name])
        return {name: Type(ty.dtype, given[name].shape) for name, ty in self.largest.items()}

    def _admit_one(self, name: str, expected: Type, given: Type) -> None:
        if len(given.shape) != len(expected.shape) or 0 in given.shape:
            _native.check_input(name, expected, given)
        _native.check_input(name, Type(expected.dtype, given.shape), given)
        for axis, size in enumerate(given.shape):
            if axis == 0 or size == expected.shape[axis]:
                continue
            if (name, axis) not in self._ranges:
                wanted = Type(expected.dtype, given.shape[:1] + expected.shape[1:])
                _native.check_input(name, wanted, given, 'dims, such as {"seq": (1, 512)}, if its sizes change')
            dim, least, most = self._ranges[name, axis]
            if not least <= size <= most:
                raise InputError(f"`{dim}` of `{name}` is {size}, and dims allows {least} to {most}; widen that")


def resized(types: Types, sizes: Mapping[tuple[str, int], int]) -> Types:
    return {
        name: Type(dtype, tuple(sizes.get((name, axis), size) for axis, size in enumerate(shape)))
        for name, (dtype, shape) in types.items()
    }
