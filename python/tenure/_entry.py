"""One way to call a program: its arguments, its results, and how to plan for shapes that it has not met."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _native
from ._arrays import Packed, Type, pack, unpack
from ._dims import Dims, Types
from ._nesting import Outline, constants, put_together, take_apart
from .errors import InputError, TraceError

# Gives the graph for these inputs, and the outline of its results.
Trace = Callable[[Types], tuple[_native.Graph, Outline]]


class Planner:
    """Adds a plan, in the memory that the program has, at the first use of each shape."""

    def __init__(self, trace: Trace, dims: Dims, runs_in_parts: bool) -> None:
        self._trace, self._dims = trace, dims
        self.graph, self.results = trace(dims.largest)
        self._planned = [dims.largest]
        # None until it is known.
        self._takes_any_batch: bool | None = None if runs_in_parts else False
        self._lock = threading.RLock()

    def plan_for(self, runner: _native.Runner, given: Types, refusal: InputError) -> None:
        types = self._dims.admit(given, refusal)
        with self._lock:
            if types in self._planned or self._dims.differs_only_in_batch(types) and self.serve_any_batch(runner):
                return
            graph, results = self._trace(types)
            if results != self.results:
                raise TraceError("the model gives other outputs for these shapes; compile it for them apart")
            runner.extend(graph)
            self._planned.append(types)

    def serve_any_batch(self, runner: _native.Runner) -> bool:
        """Where the rows are independent, adds the plans from which any batch is put together."""
        with self._lock:
            if self._takes_any_batch is None:
                try:
                    two, three = (self._trace(self._dims.with_batch(rows))[0] for rows in (2, 3))
                except (TraceError, InputError):
                    self._takes_any_batch = False
                else:
                    self._takes_any_batch = runner.extend_to_any_batch(self.graph.compared_across_batches(two, three))
            return self._takes_any_batch


class Entry:
    def __init__(
        self, runner: _native.Runner, fixed: Mapping[str, Any], results: Outline, planner: Planner | None
    ) -> None:
        self.runner, self.fixed, self.results, self.planner = runner, fixed, results, planner

    def __call__(
        self, arguments: Mapping[str, Any], settings: Sequence[tuple[str, Packed]] = (), only: str | None = None
    ) -> Any:
        """The results, or the one output that is asked for, as the kind of array that the first argument is."""
        arrays: dict[str, Any] = {}
        given = constants(take_apart(arguments, "", arrays))
        if given != self.fixed:
            name = next(name for name in {**given, **self.fixed} if given.get(name) != self.fixed.get(name))
            raise InputError(
                f"`{name}` is {given.get(name)!r}, and was {self.fixed.get(name)!r} when compiling\n"
                "  only NumPy arrays and tensors may change from call to call"
            )
        inputs = [(name, pack(array)) for name, array in arrays.items()]
        try:
            outputs = self.runner.run([*inputs, *settings], only)
        except InputError as refusal:
            if self.planner is None:
                raise
            self.planner.plan_for(self.runner, {name: Type(dtype, it.shape) for name, (it, dtype) in inputs}, refusal)
            outputs = self.runner.run([*inputs, *settings], only)
        like = next(iter(arrays.values()), None)
        results = {name: unpack(packed, like) for name, packed in outputs}
        return results[only] if only else put_together(self.results, results)
