"""Which axes of a model's inputs may change, and how far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import Type, type_of
from .errors import InputError

Types = dict[str, Type]
# An input, and one of its axes.
Place = tuple[str, int]
# For each name, the axes that it stands for.
Axes = dict[str, list[Place]]
Ranges = Mapping[str, int | tuple[int, int]]

# A module's inputs have no names for their axes, so these hold.
USUAL_AXES = {"batch": 0, "seq": 1, "height": -2, "width": -1}
MOST_DIMS = 8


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


class Dim(NamedTuple):
    """Axes that have one size, which varies within one graph."""

    name: str
    least: int
    greatest: int
    places: list[Place]

    @property
    def ends(self) -> tuple[str, int, int]:
        return self.name, self.least, self.greatest

    def size_in(self, types: Types) -> int:
        name, axis = self.places[0]
        return types[name].shape[axis]


class Sizing(NamedTuple):
    """What to trace for: the branches that the model takes for these types, and the ranges around them."""

    types: Types
    declared: list[Dim]
    # The first input's first axis. Its greatest is the batch that memory was sized for, which a call may exceed.
    batch: Dim | None = None

    @property
    def dims(self) -> list[Dim]:
        """With a range that holds the batch of the types."""
        batch = self.batch and self.batch._replace(greatest=max(self.batch.greatest, self.batch.size_in(self.types)))
        return self.declared + ([batch] if batch and batch.greatest > 1 else [])


class Dims:
    def __init__(self, example: Types, axes: Axes, ranges: Ranges) -> None:
        places = {name: axes.get(name) or [named_axis(name, example, axes)] for name in ranges}
        for name, size in ranges.items():
            if not 1 <= bounds(size)[0] <= bounds(size)[1]:
                raise InputError(f"dims gives `{name}` {size}; give its least and its greatest size, from 1 up")
        owners = {place: name for name in ranges if name in axes for place in places[name]}
        # `input.axis` also stands for that axis of the inputs that have the same size there. An axis that suits two
        # names follows the nearest input before it, as a mask follows its tokens.
        order = {key: position for position, key in enumerate(example)}
        for name in sorted((it for it in ranges if it not in axes), key=lambda it: order[places[it][0][0]]):
            for place in alike(example, named := places[name][0]):
                if order[place[0]] >= order[named[0]] or place not in owners:
                    owners[place] = name
        self.largest = resized(example, {place: bounds(ranges[name])[1] for place, name in owners.items()})
        first = (next(iter(example)), 0)
        batched = alike(example, first) if example[first[0]].shape else []
        # A range for the batch only sizes the memory.
        batch = owners.get(first, "batch")
        self._batch = Dim(batch, 1, 1, [it for it in batched if owners.get(it, batch) == batch])
        self.declared = [
            Dim(name, *bounds(size), own)
            for name, size in ranges.items()
            if name != batch and (own := [place for place, owner in owners.items() if owner == name])
        ]
        if len(self.declared) >= MOST_DIMS:
            raise InputError(f"dims names {len(self.declared)} dimensions; at most {MOST_DIMS - 1} can vary")

    @property
    def batch(self) -> Dim | None:
        rows = self._batch.size_in(self.largest) if self._batch.places else 0
        return self._batch._replace(greatest=rows) if rows else None

    def sizing(self, types: Types) -> Sizing:
        """Axes of one name that differ in this call vary apart."""
        groups = [part for dim in self.declared if dim.least < dim.greatest for part in parts_of(dim, types)]
        batch = self.batch and parts_of(self.batch, types)[0]
        return Sizing(types, groups[: MOST_DIMS - 1], batch)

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
            dim = next((it for it in self.declared if (name, axis) in it.places), None)
            if dim and not dim.least <= size <= dim.greatest:
                raise InputError(
                    f"axis {axis} of the input `{name}` is {size}, outside the range of `{dim.name}`, {dim.least} to "
                    f'{dim.greatest}\n  try dims={{"{dim.name}": ({min(dim.least, size)}, {max(dim.greatest, size)})}}'
                )
            if not dim and axis > 0 and size != expected.shape[axis]:
                wanted = Type(expected.dtype, given.shape[:1] + expected.shape[1:])
                _native.check_input(name, wanted, given, 'dims, such as {"seq": (1, 512)}, if its sizes change')


def named_axis(name: str, example: Types, axes: Axes) -> Place:
    """For a name of the form `input.axis`."""
    key, _, axis = name.rpartition(".")
    if key not in example or not axis.removeprefix("-").isdecimal():
        known = ", ".join([*axes, *(f"{it}.AXIS" for it in example)])
        raise InputError(f"the model has no dimension named `{name}`; it has {known}")
    if not -(rank := len(example[key].shape)) <= int(axis) < rank:
        raise InputError(f"dims names `{name}`, but the input `{key}` has {rank} axes, which count from 0")
    return key, int(axis) % rank


def alike(types: Types, place: Place) -> list[Place]:
    """This axis of every input that has the same size there."""
    name, axis = place
    return [(key, axis) for key, ty in types.items() if ty.shape[axis : axis + 1] == (types[name].shape[axis],)]


def parts_of(dim: Dim, types: Types) -> list[Dim]:
    by_size: dict[int, list[Place]] = {}
    for name, axis in dim.places:
        by_size.setdefault(types[name].shape[axis], []).append((name, axis))
    first, *others = by_size.values()
    return [dim._replace(places=first), *(dim._replace(name="{}.{}".format(*it[0]), places=it) for it in others)]


def at_values(types: Types, dims: Sequence[Dim], values: Sequence[int]) -> Types:
    return resized(types, {place: value for dim, value in zip(dims, values) for place in dim.places})


def resized(types: Types, sizes: Mapping[Place, int]) -> Types:
    return {
        name: Type(dtype, tuple(sizes.get((name, axis), size) for axis, size in enumerate(shape)))
        for name, (dtype, shape) in types.items()
    }
