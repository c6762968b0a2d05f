"""What a session needs of whatever is compiled. These classes serve an ONNX file, and `_torch` extends them."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native
from ._arrays import Packed
from ._delivery import Delivery
from ._dims import Sizing, Types
from ._nesting import Outline

Values = list[tuple[str, Packed]]

# Held while a script's objects are traced, checked or brought up to date, since models may share them. Runs go without.
HOST = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=HOST.acquire, after_in_parent=HOST.release, after_in_child=HOST.release)


class Trace:
    """The graph for a range of input types, as the source stood when it was made."""

    def __init__(self, sizing: Sizing, graph: _native.Graph, delivery: Delivery, least_batch: int = 1) -> None:
        self.sizing, self.types, self.graph, self.delivery = sizing, sizing.types, graph, delivery
        # The graph takes fewer rows only as a part of a batch, since the source does something else for them.
        self.least_batch = least_batch
        # The types of the source's tensors that the graph reads.
        self.parameters: Types = {}
        # The outputs that a caller who wants only one of them can do without.
        self.result_outputs: list[str] = []

    def takes(self, types: Types) -> bool:
        if self.sizing.batch and self.sizing.batch.size_in(types) < self.least_batch:
            return False
        return types == self.types or self.graph.takes({name: ty.shape for name, ty in types.items()})

    def name_in_dispute(self, others: Sequence[Any]) -> str | None:
        """A name that stands for one tensor here and for another there. A program has one value for each name."""
        names = ((name, it) for it in others for name in self.parameters if name in it.parameters)
        return next((name for name, it in names if not self._means_the_same(name, it)), None)

    def _means_the_same(self, name: str, other: Any) -> bool:
        return bool(self.parameters[name] == other.parameters[name])

    def objection(self) -> str | None:
        """What has changed so that tracing now could give another graph, if anything has."""
        return None

    def admit(self, arrays: Mapping[str, Any]) -> None:
        """Refuses a call that would lose something, before it runs."""
        self.delivery.check(arrays)

    def before_run(self) -> Values:
        """Brings the device up to date, and gives the inputs that are not the caller's."""
        return []

    def after_run(self, outputs: Mapping[str, Packed]) -> None:
        """There are no outputs if the run has failed."""

    def objects(self, outputs: Mapping[str, Packed]) -> dict[str, Any]:
        """Those of the results that are not arrays and that each run makes anew."""
        return {}


class Source:
    """A function that can be traced."""

    is_training = False

    def take(self, arguments: Outline) -> None:
        """Makes these the arguments, apart from their arrays, that traces are made for and checked against."""

    def trace(self, sizing: Sizing) -> Trace:
        raise NotImplementedError

    def frozen(self, trace: Trace) -> Trace:
        """For an artifact: the same function, without any tie to the script."""
        return trace

    def minds_order(self, trace: Trace) -> bool:
        """Whether the graph is another when the dicts among the arguments have their keys in another order."""
        return False


class Mirror:
    """Keeps the tensors of a script and those of the program on the device alike."""

    # The program that is on the device.
    runner: _native.Runner | None = None

    def values(self, traces: Sequence[Trace]) -> Values:
        """The present values of all that the traces read."""
        return []

    def load(self, runner: _native.Runner, traces: Sequence[Trace]) -> None:
        """Puts the program of these traces on the device."""
        runner.write(self.values(traces))
        self.runner = runner

    def add(self, trace: Trace) -> None:
        """The program has gained a plan, and no run can go without its tensors."""

    def unload(self) -> None:
        """Saves what only the device has, and frees the device's memory."""
        if self.runner:
            self.runner.unload()
        self.runner = None
