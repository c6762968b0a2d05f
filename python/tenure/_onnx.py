"""An ONNX file as the source of a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import _native
from ._arrays import Type
from ._delivery import Delivery
from ._dims import Axes, Dim, Dims, Ranges, Sizing, Types, at_values, bounds, named_axis, types_of, usual_axes
from ._nesting import Outline, constants, plain_results, refuse_other_constants
from ._trace import Source, Trace


class OnnxFile(Source):
    def __init__(self, path: str | os.PathLike[str], layers: list[str]) -> None:
        self._model = _native.Onnx(path)
        self._inputs, self._outputs = self._model.inputs(), layers or self._model.outputs()
        self.positions = [name for name, _, _ in self._inputs]

    def dims(self, example: Mapping[str, Any], ranges: Ranges) -> Dims:
        axes: Axes = {}
        for name, _, dims in self._inputs:
            for axis, dim in enumerate(dims):
                if dim:
                    axes.setdefault(dim, []).append((name, axis))
        if example:
            declared = {name: dtype for name, dtype, _ in self._inputs}
            types = {name: Type(declared.get(name, ty.dtype), ty.shape) for name, ty in types_of(example).items()}
        else:
            shapes = self._model.shapes([(name, bounds(size)[1]) for name, size in ranges.items() if name in axes])
            types = {name: Type(dtype, tuple(shape)) for (name, dtype, _), shape in zip(self._inputs, shapes)}
        known = {name: places for name, places in usual_axes(types).items() if name == "batch"} | axes

        def own_name(name: str) -> str:
            place = known[name][0] if name in known else named_axis(name, types, known)
            return next((own for own, places in axes.items() if place in places), name)

        return Dims(types, known, {own_name(name): size for name, size in ranges.items()})

    def take(self, arguments: Outline) -> None:
        refuse_other_constants(constants(arguments), {})

    def trace(self, sizing: Sizing) -> Trace:
        def traced(types: Types, dims: list[Dim], for_any_batch: bool) -> _native.Graph | None:
            shapes, names = [(name, ty.shape) for name, ty in types.items()], {it: axes for it, _, axes in self._inputs}
            ranges = [
                (names[name][axis] or it.name, it.least, it.greatest) for it in dims for name, axis in it.places[:1]
            ]
            return self._model.trace(shapes, ranges, self._outputs, for_any_batch)

        batch, delivery = sizing.batch, Delivery(plain_results(self._outputs))
        if batch and (graph := traced(at_values(sizing.types, [batch], [batch.greatest]), sizing.declared, True)):
            return Trace(sizing, graph, delivery)
        graph = traced(sizing.types, sizing.dims, False)
        assert graph
        return Trace(
            sizing, graph.tied_to_its_batch("the model mixes its rows, or computes with their number"), delivery
        )
