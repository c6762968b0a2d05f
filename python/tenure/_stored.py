"""A model from an artifact, and the note in which an artifact says how Python calls it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import Packed, pack
from ._delivery import Delivery, unpacked
from ._nesting import (
    constants,
    in_signature_order,
    key_order,
    plain_results,
    put_together,
    refuse_other_constants,
    take_apart,
)
from ._trace import Values
from .errors import FileError, InputError

NOTE_VERSION = 2


class Artifact(NamedTuple):
    runner: _native.Runner
    weights: Values
    note: str


@dataclasses.dataclass
class Note:
    """Version 1 has the first two and the delivery's results. What it lacks has these defaults."""

    positions: Sequence[str]
    # The arguments that are not arrays.
    fixed: Mapping[str, Any]
    delivery: Delivery
    least_batch: int = 1
    # The keys of the arguments' dicts, where their order counts.
    order: list[str] | None = None

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        return json.dumps({"version": NOTE_VERSION} | fields.pop("delivery") | fields)

    @classmethod
    def of(cls, runner: _native.Runner) -> Note:
        inputs, outputs = runner.ports()
        plain = {"version": 1, "positions": inputs, "fixed": {}, "results": plain_results(outputs)}
        fields = plain | json.loads(runner.note() or "{}")
        if fields.pop("version") > NOTE_VERSION:
            raise FileError("the artifact was saved by a later Tenure; upgrade, or compile the model again")
        delivery = {it.name: fields.pop(it.name) for it in dataclasses.fields(Delivery) if it.name in fields}
        return cls(delivery=Delivery(**delivery), **fields)


class Stored:
    def __init__(self, runner: _native.Runner) -> None:
        self._runner, self._note = runner, Note.of(runner)
        self.positions, self.inputs = self._note.positions, runner.ports()[0]

    def call(self, arguments: Mapping[str, Any]) -> Any:
        arrays: dict[str, Any] = {}
        outputs: dict[str, Packed] = {}
        note, outline = self._note, take_apart(arguments, "", arrays)
        refuse_other_constants(constants(outline), note.fixed)
        if note.order and key_order(["dict", in_signature_order(self.positions, outline[1])]) != note.order:
            raise InputError(f"the model depends on the order of its keys; give them as {', '.join(note.order)}")
        if note.least_batch > 1 and tuple(getattr(arrays.get(self.inputs[0]), "shape", ()))[:1] == (1,):
            raise InputError(
                "the module gave other shapes for a batch of 1, which the artifact does not have\n"
                "  give `squeeze` an axis and save it again, or run at least 2 rows"
            )
        note.delivery.check(arrays)
        self._runner.run([(name, pack(array)) for name, array in arrays.items()], None, [], outputs)
        values = unpacked(outputs, arrays)
        note.delivery.write(arguments, arrays, values)
        return put_together(note.delivery.results, values)

    def plan(self) -> _native.Plan:
        return self._runner.plan()

    def artifact(self) -> Artifact:
        return Artifact(self._runner, [], "")
