"""Models for inference."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._choices import Precision, Target, choices, text
from ._dims import Dims, Ranges, types_of, usual_axes
from ._nesting import Outline, by_name, constants, in_signature_order, key_order, spread, take_apart
from ._onnx import OnnxFile
from ._session import Entry, Session
from ._stored import Artifact, Note, Stored
from ._trace import Mirror

if TYPE_CHECKING:
    from torch import nn

Path = str | os.PathLike[str]


class Compiled:
    """A model that has its source, and so can plan for more."""

    def __init__(self, session: Session, entry: Entry, positions: Sequence[str], example: Outline) -> None:
        self._session, self._entry, self.positions, self._example = session, entry, positions, example
        self.inputs = list(entry.dims.largest)

    def call(self, arguments: Mapping[str, Any]) -> Any:
        return self._session.call(self._entry, arguments)

    def plan(self) -> _native.Plan:
        return self._session.plan()

    def artifact(self) -> Artifact:
        it = self._session.snapshot(self._entry, self._example)
        order = key_order(["dict", in_signature_order(self.positions, self._example[1])]) if it.minds_order else None
        note = Note(self.positions, constants(self._example), it.delivery, it.least_batch, order)
        return Artifact(it.runner, it.weights, note.to_json())


class Model:
    """A model on a device, with all the memory that it will ever use. `compile` and `load` make one.

    It can be called from several threads, and it pickles.
    """

    def __init__(self, inner: Compiled | Stored, device: str | None) -> None:
        self._inner, self._device = inner, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the module takes, and gives what it gives: tensors for tensors, arrays for NumPy arrays.

        Results have no history, and keep nothing else alive.
        """
        return self._inner.call(by_name(self._inner.positions, args, kwargs))

    @property
    def plan(self) -> _native.Plan:
        """The plan for the largest shapes. Its memory is that of all."""
        return self._inner.plan()

    def save(self, path: Path) -> None:
        """Writes the module as it is now, for all sizes in its ranges and for any batch where rows are independent."""
        runner, weights, note = self._inner.artifact()
        runner.save(path, weights, note)

    def __reduce__(self) -> tuple[Any, ...]:
        runner, weights, note = self._inner.artifact()
        return _unpickle, (runner.to_bytes(weights, note), self._device)

    def __repr__(self) -> str:
        return f"<tenure.Model of {', '.join(self._inner.inputs)} in {self.plan.total_bytes:,} bytes>"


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
    """Compiles a module, in evaluation mode, or an ONNX file.

    The model follows the module: whatever the script changes there counts from the next call. Compile
    `copy.deepcopy(module)` for a snapshot.

    Args:
        model: An `nn.Module`, or the path of an ONNX file.
        example: An input, a tuple of positional inputs or a dict of keyword inputs. Its shapes size the memory; other
            batch sizes work too. An ONNX file needs none.
        budget: The most device memory to take, such as "512MiB". The model is rewritten until it fits.
        dims: The least and greatest size of each axis that changes, such as `{"seq": (1, 512)}`. A module has "batch"
            (axis 0), "seq" (axis 1), "height" and "width" (the last two); an ONNX file has its own names. "INPUT.AXIS",
            such as "decoder_input_ids.1", names any axis of any input. One plan serves all sizes in a range.
        output: A submodule or an ONNX tensor, or a list of them, to return instead. What follows it is never computed.
        precision: "f16" stores weights and activations in half the memory.
        target: "portable" makes a model that can be saved for any device. The file that `tenure devices --describe`
            wrote gives that device's limits and speeds.
        device: A part of an adapter's name, or its index in `tenure devices`. The best by default.
        tune: Whether to time the variants of each kernel and take the fastest. The choices are cached.
    """
    entry, mirror, positions, arguments = inference(model, example, dims, output)
    session = Session([entry], mirror, choices(budget, precision, target, device, tune))
    return Model(Compiled(session, entry, positions, arguments), text(device))


def inference(
    model: nn.Module | Path, example: Any, dims: Ranges | None, output: str | Sequence[str] | None
) -> tuple[Entry, Mirror, Sequence[str], Outline]:
    """What is to be traced, with its mirror, the names of its positional arguments, and the example's outline."""
    (args, kwargs), layers = spread(() if example is None else example), names(output)
    arrays: dict[str, Any] = {}
    if isinstance(model, str | os.PathLike):
        file = OnnxFile(model, layers)
        positions, mirror = file.positions, Mirror()
        arguments = take_apart(by_name(positions, args, kwargs), "", arrays)
        entry = Entry(file, file.dims(arrays, dims or {}))
    else:
        from ._torch.capture import Capture, Inference

        capture = Capture(model, None, len(args))
        positions, mirror = capture.positions, capture.mirror
        arguments = take_apart(by_name(positions, args, kwargs), "", arrays)
        types = types_of(arrays)
        entry = Entry(Inference(capture, layers), Dims(types, usual_axes(types), dims or {}))
    entry.source.take(arguments)
    return entry, mirror, positions, arguments


def load(path: Path, *, device: str | int | None = None) -> Model:
    """Opens an artifact that `Model.save` or `tenure compile` wrote. It needs no torch."""
    return Model(Stored(_native.Runner.open(path, text(device))), text(device))


def names(output: str | Sequence[str] | None) -> list[str]:
    return [output] if isinstance(output, str) else list(output or ())


def _unpickle(artifact: bytes, device: str | None) -> Model:
    return Model(Stored(_native.Runner.from_bytes(artifact, device)), device)
