"""Finds the plan for a call, or makes one: for new shapes in the memory that it has, for a changed source in new."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import Packed, pack, type_of
from ._choices import Choices
from ._delivery import Delivery, unpacked
from ._dims import Dims, Types
from ._nesting import Outline, put_together, take_apart
from ._signals import Deferral, signals_deferred
from ._trace import HOST, Batches, Mirror, Source, Trace, Values
from .errors import DeviceError, Error, InputError, TraceError

# How many programs, and traces of one shape, are kept for a script that goes back and forth between settings.
KEPT = 16
# A call that needs a new trace this often in a row, for one cause, would need one for ever.
PATIENCE = 16


class Program:
    """Plans that share the device's memory. A session has one on the device at a time."""

    def __init__(self, runner: _native.Runner, traces: Sequence[Trace]) -> None:
        self.runner, self.traces = runner, dict(enumerate(traces))
        # For a plan's position, those of the smaller plans with which it serves any batch.
        self._ladders: dict[int, list[int] | None] = {}

    def position_of(self, trace: Trace) -> int | None:
        return next((at for at, it in self.traces.items() if it.graph.computes_the_same_as(trace.graph)), None)

    def add(self, trace: Trace) -> int | None:
        """None where it trains other weights than the program has room for, or a tensor's name has another shape."""
        if (position := self.position_of(trace)) is None and (position := self.runner.extend(trace.graph)) is not None:
            self.traces[position] = trace
        return position

    def ladder(self, position: int, graph: _native.Graph) -> list[int] | None:
        if position not in self._ladders:
            self._ladders[position] = self.runner.extend_to_any_batch(graph)
        return self._ladders[position]


class AnyBatch(NamedTuple):
    batches: Batches
    graph: _native.Graph


@dataclasses.dataclass(eq=False)
class Route:
    """A trace, and the plans that run it."""

    trace: Trace
    program: Program
    plans: list[int]
    # Whether the program's memory was sized for it.
    is_first: bool
    # Where it also runs other batches in parts, the least of them.
    least_batch: int | None = None
    has_tried_parts: bool = False


class Entry:
    """One function that a session runs, such as a training step."""

    def __init__(self, source: Source, dims: Dims) -> None:
        self.source, self.dims = source, dims
        # The last used comes first.
        self.routes: list[Route] = []
        self.last_cause: str | None = None
        self.retraces_in_a_row = 0

    def serves(self, route: Route, types: Types) -> bool:
        if route.least_batch is None or types == route.trace.types:
            return types == route.trace.types
        return (self.dims.batch_alone(types) or 0) >= route.least_batch

    def any_batch(self, trace: Trace, is_frozen: bool = False) -> AnyBatch | None:
        """None where the source does something else for some batch, or computes with its size."""
        if self.source.is_training or trace.types != self.dims.largest or not self.dims.batched:
            return None
        try:
            batches = self.source.batches(self.dims, is_frozen)
            if batches is Batches.DIFFERENT or batches.least > (self.dims.batch_alone(trace.types) or 0):
                return None
            two, three = (self.source.trace(self.dims.with_batch(rows)) for rows in (2, 3))
            two, three = map(self.source.frozen, (two, three)) if is_frozen else (two, three)
        except (TraceError, InputError):
            return None
        return AnyBatch(batches, trace.graph.compared_across_batches(two.graph, three.graph))

    def count_retrace(self, cause: str | None) -> None:
        self.retraces_in_a_row = self.retraces_in_a_row + 1 if cause and cause == self.last_cause else 0
        self.last_cause = cause
        if self.retraces_in_a_row >= PATIENCE:
            self.retraces_in_a_row = 0
            message = (
                f"each of the last {PATIENCE} calls needed a new trace, because {cause}\n"
                "  leave it out if it is not needed, or compute with it in your loop and pass a number or a tensor"
            )
            # A sweep over settings is slow and ends. Training would not.
            if self.source.is_training:
                raise TraceError(message)
            warnings.warn(message, stacklevel=6)


class Snapshot(NamedTuple):
    """All that an artifact is written from."""

    runner: _native.Runner
    weights: Values
    delivery: Delivery
    least_batch: int
    minds_order: bool


class Session:
    """It takes its memory when it is made. The first entry's plan is the one that it reports."""

    def __init__(self, entries: Sequence[Entry], mirror: Mirror, choices: Choices) -> None:
        self._entries, self._mirror, self._choices = entries, mirror, choices
        self._lock, self._programs = threading.RLock(), list[Program]()
        self._loaded: Program | None = None
        self._total_bytes: int | None = None
        _native.refuse_fork()
        # The script keeps its weights, and the device's memory is free at once.
        weakref.finalize(self, close, mirror).atexit = False
        with HOST:
            traces = {entry: entry.source.trace(entry.dims.largest) for entry in entries}
            self._load(self._compile(traces)[entries[0]])

    def plan(self) -> _native.Plan:
        return self._entries[0].routes[0].program.runner.plan()

    def call(self, entry: Entry, arguments: Mapping[str, Any], only: str | None = None) -> Any:
        """The results, or the one output that is asked for."""
        _native.refuse_fork()
        arrays: dict[str, Any] = {}
        outline = take_apart(arguments, "", arrays)
        types = entry.dims.admit({name: type_of(array) for name, array in arrays.items()})
        inputs = [(name, pack(array)) for name, array in arrays.items()]
        outputs: dict[str, Packed] = {}
        with self._lock, Deferral() as signals:
            with HOST:
                entry.source.take(outline)
                route = self._route(entry, types)
                trace, runner = route.trace, route.program.runner
                trace.admit(arrays)
                signals.begin()
                self._load(route)
                inputs += trace.before_run()
            unwanted = [name for name in trace.result_outputs if name != only] if only else []
            try:
                signals.allows_ctrl_c = not entry.source.is_training
                runner.run(inputs, route.plans, unwanted, outputs)
                signals.allows_ctrl_c = False
            finally:
                with HOST:
                    trace.after_run(outputs)
            values = unpacked(outputs, arrays) | trace.objects(outputs)
        trace.delivery.write(arguments, arrays, values)
        return values[only] if only else put_together(trace.delivery.results, values)

    def snapshot(self, entry: Entry, arguments: Outline) -> Snapshot:
        """A program of its own for the source as it is now, and for the shapes that were used so far."""
        with self._lock, HOST:
            entry.source.take(arguments)
            first = entry.source.frozen(self._present_trace(entry, entry.dims.largest))
            program, parts = Program(self._runner([first]), [first]), entry.any_batch(first, is_frozen=True)
            # Whoever runs an artifact may take a single row as a part.
            if parts is None or parts.batches is Batches.ONE_ROW_DIFFERS:
                parts = AnyBatch(Batches.DIFFERENT, first.graph.tied_to_its_batch("the model minds its batch's size"))
            least_batch = None if program.ladder(0, parts.graph) is None else parts.batches.least
            for types in {str(route.trace.types): route.trace.types for route in entry.routes}.values():
                if types != first.types and not (least_batch and entry.dims.batch_alone(types)):
                    trace = entry.source.frozen(self._present_trace(entry, types))
                    # An artifact has one way to deliver results, and refuses the shapes that need another.
                    if trace.delivery == first.delivery and program.add(trace) is None:
                        raise TraceError("the model has other weights for other shapes; save one model for each")
            weights = self._mirror.values([*program.traces.values()])
            return Snapshot(program.runner, weights, first.delivery, least_batch or 1, entry.source.minds_order(first))

    def _present_trace(self, entry: Entry, types: Types) -> Trace:
        traces = (route.trace for route in entry.routes if route.trace.types == types)
        return next((it for it in traces if not it.objection()), None) or entry.source.trace(types)

    def _route(self, entry: Entry, types: Types) -> Route:
        cause = None
        for route in (it for it in self._by_preference(entry) if entry.serves(it, types)):
            if not (objection := route.trace.objection()):
                entry.count_retrace(None)
                break
            cause = cause or objection
        else:
            entry.count_retrace(cause)
            route = self._new_route(entry, types)
        entry.routes = [route, *(it for it in entry.routes if it is not route)]
        return route

    def _by_preference(self, entry: Entry) -> list[Route]:
        return sorted(entry.routes, key=lambda route: route.program is not self._loaded)

    def _first_route(self, entry: Entry) -> Route | None:
        return next((it for it in self._by_preference(entry) if it.is_first and not it.trace.objection()), None)

    def _new_route(self, entry: Entry, types: Types) -> Route:
        first = self._first_route(entry) or self._follow_change(entry, types)
        if entry.dims.batch_alone(types) and types != first.trace.types and not first.has_tried_parts:
            parts = entry.any_batch(first.trace)
            if parts and (ladder := first.program.ladder(first.plans[0], parts.graph)) is not None:
                first.plans, first.least_batch = first.plans + ladder, parts.batches.least
            first.has_tried_parts = True
        if entry.serves(first, types):
            return first
        trace = entry.source.trace(types)
        with signals_deferred():
            position = first.program.add(trace)
            if position is not None and first.program is self._loaded:
                self._mirror.add(trace)
        if position is None:
            return self._new_program(entry, trace)
        return self._keep(entry, Route(trace, first.program, [position], is_first=False))

    def _follow_change(self, entry: Entry, types: Types) -> Route:
        try:
            trace = entry.source.trace(entry.dims.largest)
        except TraceError:
            # What has changed may suit only this call, as a permutation of its batch does.
            if types == entry.dims.largest:
                raise
            trace = entry.source.trace(types)
        for program in sorted(self._programs, key=lambda it: it is not self._loaded):
            if (position := program.position_of(trace)) is not None:
                return self._keep(entry, Route(trace, program, [position], is_first=True))
        return self._new_program(entry, trace)

    def _new_program(self, entry: Entry, trace: Trace) -> Route:
        traces = {it: trace if it is entry else self._companion(it) for it in self._entries}
        return self._compile({it: trace for it, trace in traces.items() if trace})[entry]

    def _companion(self, entry: Entry) -> Trace | None:
        """Another entry's trace for a new program. If it is left out, it gets a program when it is called."""
        if route := self._first_route(entry):
            return route.trace
        # While a script evaluates, its module is seldom in the state in which it trains.
        if entry.source.is_training:
            return None
        try:
            return entry.source.trace(entry.dims.largest)
        except Error:
            return None

    def _compile(self, traces: Mapping[Entry, Trace]) -> dict[Entry, Route]:
        self._unload()
        program = Program(self._runner([*traces.values()], self._total_bytes), [*traces.values()])
        self._total_bytes = program.runner.plan().total_bytes
        self._programs.insert(0, program)
        routes = {
            entry: self._keep(entry, Route(trace, program, [position], is_first=True))
            for position, (entry, trace) in enumerate(traces.items())
        }
        del self._programs[KEPT:]
        for entry in self._entries:
            entry.routes = [it for it in entry.routes if it.program in self._programs] or entry.routes[:1]
        return routes

    def _runner(self, traces: Sequence[Trace], earlier_bytes: int | None = None) -> _native.Runner:
        weights = self._mirror.values(traces) if self._choices.tune else []
        return _native.Runner([trace.graph for trace in traces], weights, self._choices, earlier_bytes)

    def _keep(self, entry: Entry, route: Route) -> Route:
        oldest = [it for it in entry.routes if it.trace.types == route.trace.types][KEPT - 1 :]
        entry.routes = [route, *(it for it in entry.routes if it not in oldest)]
        return route

    def _load(self, route: Route) -> None:
        program = route.program
        if program is not self._loaded:
            with signals_deferred():
                self._unload()
                self._mirror.load(program.runner, [*program.traces.values(), route.trace])
                self._loaded, self._programs = program, [program, *(it for it in self._programs if it is not program)]

    def _unload(self) -> None:
        with signals_deferred():
            self._mirror.unload()
            self._loaded = None


def close(mirror: Mirror) -> None:
    # Where the device is lost, or is the parent's, a look at what it had is what raises.
    with HOST, contextlib.suppress(DeviceError), signals_deferred():
        mirror.unload()
