"""Models for inference."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._arrays import Packed, Type, type_of
from ._choices import Choices, Precision, Target, text
from ._dims import Axes, Dims, Ranges, Types, bounds, usual_axes
from ._entry import Entry, Planner
from ._nesting import Outline, by_name, constants, spread, take_apart
from .errors import FileError, InputError

if TYPE_CHECKING:
    from torch import nn

Path = str | os.PathLike[str]

NOTE_VERSION = 1


class Model:
    """A model on a device, with all the memory that it will ever use. `compile` and `load` make one.

    It can be called from several threads, and it pickles.
    """

    def __init__(self, entry: Entry, positions: Sequence[str], device: str | None) -> None:
        self._entry, self._positions, self._device = entry, positions, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the module takes, and gives what it gives: tensors for tensors, arrays for NumPy arrays.

        Results have no history, and keep nothing else alive.
        """
        return self._entry(by_name(self._positions, args, kwargs))

    @property
    def plan(self) -> _native.Plan:
        """The plan for the largest shapes. Its memory is that of all."""
        return self._entry.runner.plan()

    def save(self, path: Path) -> None:
        """Writes an artifact for the shapes that were used so far, and for any batch where rows are independent."""
        self._entry.runner.save(path, self._completed())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._entry.runner.to_bytes(self._completed()), self._device)

    def __repr__(self) -> str:
        return f"<tenure.Model of {', '.join(self._entry.runner.ports()[0])} in {self.plan.total_bytes:,} bytes>"

    def _completed(self) -> str:
        """Adds the plans that an artifact cannot add later, and gives its note."""
        entry = self._entry
        if entry.planner:
            entry.planner.serve_any_batch(entry.runner)
        return json.dumps(
            {"version": NOTE_VERSION, "positions": self._positions, "fixed": entry.fixed, "results": entry.results}
        )


def compile(
    model: nn.Module | Path,
    example: Any = None,
    *,
    budget: str | float | None = None,
    dims: Ranges | None = None,
    output: str | Sequence[str] | None = None,
    precision: Precision = "f32",
    target: Target = "device",
    device: str | int | None = None,
    tune: bool = False,
) -> Model:
    """Compiles a module, in evaluation mode and with a copy of its weights, or an ONNX file.

    Args:
        model: An `nn.Module`, or the path of an ONNX file.
        example: An input, a tuple of positional inputs or a dict of keyword inputs. Its shapes size the memory; other
            batch sizes work too. An ONNX file needs none.
        budget: The most device memory to take, such as "512MiB". The model is rewritten until it fits.
        dims: The least and greatest size of each axis that changes, such as `{"seq": (1, 512)}`. A module has "batch"
            (axis 0), "seq" (axis 1), "height" and "width" (the last two); an ONNX file has its own names.
        output: A submodule or an ONNX tensor, or a list of them, to return instead. What follows it is never computed.
        precision: "f16" stores weights and activations in half the memory.
        target: "portable" makes a model that can be saved for any device.
        device: A part of an adapter's name, or its index in `tenure devices`. The best by default.
        tune: Whether to time the variants of each kernel and take the fastest. The choices are cached.
    """
    (args, kwargs), layers = spread(() if example is None else example), names(output)
    arrays: dict[str, Any] = {}
    weights: list[tuple[str, Packed]] = []
    if isinstance(model, str | os.PathLike):
        source = _native.Onnx(model)
        positions = [name for name, _, _ in source.inputs()]
        fixed = constants(take_apart(by_name(positions, args, kwargs), "", arrays))
        planner = _plan_onnx(source, arrays, dims or {}, layers)
    else:
        from ._torch.capture import Capture

        capture = Capture(model)
        positions = capture.positions(len(args))
        arguments = take_apart(by_name(positions, args, kwargs), "", arrays)
        types, fixed, weights = types_of(arrays), constants(arguments), capture.weights()
        trace = capture.inference(arguments, len(args), layers)
        planner = Planner(trace, Dims(types, usual_axes(types), dims or {}), runs_in_parts=True)
    runner = _native.Runner([planner.graph], weights, Choices(text(budget), precision, target, text(device), tune))
    return Model(Entry(runner, fixed, planner.results, planner), positions, text(device))


def load(path: Path, *, device: str | int | None = None) -> Model:
    """Opens an artifact that `Model.save` or `tenure compile` wrote. It needs no torch."""
    return _loaded(_native.Runner.open(path, text(device)), text(device))


def names(output: str | Sequence[str] | None) -> list[str]:
    return [output] if isinstance(output, str) else list(output or ())


def types_of(arrays: dict[str, Any]) -> Types:
    if not arrays:
        raise InputError("the example has no NumPy array or tensor; give one input as the module takes it")
    return {name: type_of(array) for name, array in arrays.items()}


def _plan_onnx(source: _native.Onnx, example: dict[str, Any], ranges: Ranges, layers: list[str]) -> Planner:
    inputs, outputs = source.inputs(), layers or source.outputs()
    axes: Axes = {}
    for name, _, dims in inputs:
        for axis, dim in enumerate(dims):
            if dim:
                axes.setdefault(dim, []).append((name, axis))
    if example:
        declared = {name: dtype for name, dtype, _ in inputs}
        types = {name: Type(declared.get(name, ty.dtype), ty.shape) for name, ty in types_of(example).items()}
    else:
        shapes = source.shapes([(name, bounds(size)[1]) for name, size in ranges.items() if name in axes])
        types = {name: Type(dtype, tuple(shape)) for (name, dtype, _), shape in zip(inputs, shapes)}

    def trace(types: Types) -> tuple[_native.Graph, Outline]:
        return source.trace([(name, ty.shape) for name, ty in types.items()], outputs), _plain_results(outputs)

    batch = {name: places for name, places in usual_axes(types).items() if name == "batch"}
    return Planner(trace, Dims(types, batch | axes, ranges), runs_in_parts=True)


def _plain_results(outputs: Sequence[str]) -> Outline:
    return ["array", outputs[0]] if len(outputs) == 1 else ["dict", {name: ["array", name] for name in outputs}]


def _loaded(runner: _native.Runner, device: str | None) -> Model:
    inputs, outputs = runner.ports()
    plain = {"version": NOTE_VERSION, "positions": inputs, "fixed": {}, "results": _plain_results(outputs)}
    note = plain | json.loads(runner.note() or "{}")
    if note["version"] > NOTE_VERSION:
        raise FileError("the artifact was saved by a later Tenure; upgrade, or compile the model again")
    return Model(Entry(runner, note["fixed"], note["results"], None), note["positions"], device)


def _unpickle(artifact: bytes, device: str | None) -> Model:
    return _loaded(_native.Runner.from_bytes(artifact, device), device)
