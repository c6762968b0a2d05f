"""An ONNX file as the source of a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import _native
from ._arrays import Type
from ._delivery import Delivery
from ._dims import Axes, Dims, Ranges, Types, bounds, types_of, usual_axes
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
        batch = {name: places for name, places in usual_axes(types).items() if name == "batch"}
        return Dims(types, batch | axes, ranges)

    def take(self, arguments: Outline) -> None:
        refuse_other_constants(constants(arguments), {})

    def trace(self, types: Types) -> Trace:
        graph = self._model.trace([(name, ty.shape) for name, ty in types.items()], self._outputs)
        return Trace(types, graph, Delivery(plain_results(self._outputs)))
