"""Which axes of a model's inputs may change, and how far."""

from __future__ import annotations

from collections.abc import Mapping

from ._arrays import Type, is_float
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
        self._batched = usual_axes(example).get("batch", [])

    def with_batch(self, rows: int) -> Types:
        return resized(self.largest, dict.fromkeys(self._batched, rows))

    def differs_only_in_batch(self, types: Types) -> bool:
        return bool(self._batched) and types == self.with_batch(types[self._batched[0][0]].shape[0])

    def admit(self, given: Types, refusal: InputError) -> Types:
        """The types to compile for. It raises `refusal` for all but new sizes of the batch and of the named axes."""
        if given.keys() != self.largest.keys():
            raise refusal
        for name, (dtype, largest) in self.largest.items():
            shape, is_convertible = given[name].shape, is_float(dtype) and is_float(given[name].dtype)
            if len(shape) != len(largest) or 0 in shape or not (is_convertible or dtype == given[name].dtype):
                raise refusal
            for axis, size in enumerate(shape):
                if axis == 0 or size == largest[axis]:
                    continue
                if (name, axis) not in self._ranges:
                    raise InputError(
                        f'{refusal}\n  if its sizes change, compile with dims, such as {{"seq": (1, 512)}}'
                    )
                dim, least, most = self._ranges[name, axis]
                if not least <= size <= most:
                    raise InputError(f"`{dim}` of `{name}` is {size}, and dims allows {least} to {most}; widen that")
        return {name: Type(ty.dtype, given[name].shape) for name, ty in self.largest.items()}


def resized(types: Types, sizes: Mapping[tuple[str, int], int]) -> Types:
    return {
        name: Type(dtype, tuple(sizes.get((name, axis), size) for axis, size in enumerate(shape)))
        for name, (dtype, shape) in types.items()
    }
