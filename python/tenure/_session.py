"""Finds the plan for a call, or makes one: for new shapes in the memory that it has, for a changed source in new."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import Packed, pack, type_of
from ._choices import Choices
from ._delivery import Delivery, unpacked
from ._dims import Dims, Types, at_values
from ._function import Function
from ._nesting import Outline, put_together, take_apart
from ._progress import task
from ._signals import Deferral, signals_deferred
from ._trace import HOST, Mirror, Source, Trace, Values
from .errors import BudgetError, DeviceError, Error, TraceError

# How many programs, and traces of one shape, are kept for a script that goes back and forth between settings.
KEPT = 16
# A call that needs a new trace this often in a row, for one cause, would need one for ever.
PATIENCE = 16


class Program:
    """Plans that share the device's memory. A session has one on the device at a time."""

    def __init__(self, runner: _native.Runner, traces: Sequence[Trace]) -> None:
        self.runner, self.traces = runner, dict(enumerate(traces))

    def position_of(self, trace: Trace) -> int | None:
        return next((at for at, it in self.traces.items() if it.graph.computes_the_same_as(trace.graph)), None)

    def add(self, trace: Trace) -> int | None:
        """None where it trains other weights than the program has room for, or a tensor's name has another shape."""
        if (position := self.position_of(trace)) is None and (position := self.runner.extend(trace.graph)) is not None:
            self.traces[position] = trace
        return position


@dataclasses.dataclass(eq=False)
class Route:
    """A trace, and the plan that runs it."""

    trace: Trace
    program: Program
    plan: int
    # Whether the program's memory was sized for it.
    is_first: bool


class Entry(Function):
    """One function that a session runs, such as a training step."""

    def __init__(self, source: Source, dims: Dims) -> None:
        super().__init__(source, dims)
        # The last used comes first.
        self.routes: list[Route] = []
        self.last_cause: str | None = None
        self.retraces_in_a_row = 0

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
        with HOST, task("compiling"):
            for traces in first_traces(entries, choices):
                with contextlib.suppress(*([BudgetError] if len(traces) < len(entries) else [])):
                    self._load(self._compile(traces)[entries[0]])
                    break
            # The first check of a trace prepares the later ones, and would slow the first call of its sizes.
            for route in (it for entry in entries if entry.dims.declared for it in entry.routes):
                route.trace.objection()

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
                runner.run(inputs, [route.plan], unwanted, outputs)
                signals.allows_ctrl_c = False
            finally:
                with HOST:
                    trace.after_run(outputs)
            values = unpacked(outputs, arrays) | trace.objects(outputs)
        trace.delivery.write(arguments, arrays, values)
        return values[only] if only else put_together(trace.delivery.results, values)

    def snapshot(self, entry: Entry, arguments: Outline) -> Snapshot:
        """A program of its own for the source as it is now: for its ranges, and for the shapes used so far."""
        with self._lock, HOST:
            entry.source.take(arguments)
            first = entry.source.frozen(self._present_trace(entry, entry.dims.largest))
            traces = [first, *map(entry.source.frozen, entry.all_branches(first))]
            for types in {str(route.trace.types): route.trace.types for route in entry.routes}.values():
                if not any(it.takes(types) for it in traces):
                    traces.append(entry.source.frozen(self._present_trace(entry, types)))
            # An artifact has one way to deliver results, and refuses the shapes that need another.
            traces = [it for it in traces if it.delivery == first.delivery]
            for name in filter(None, (it.name_in_dispute(traces) for it in traces)):
                raise TraceError(
                    f"`{name}` is another tensor for other sizes, and an artifact has one for each name\n"
                    "  make each a buffer of the module"
                )
            singles = [
                at_values(it.types, [it.sizing.batch], [1]) for it in traces if it.sizing.batch and it.least_batch > 1
            ]
            least_batch = 1 if all(any(it.takes(single) for it in traces) for single in singles) else 2
            weights, minds_order = self._mirror.values(traces), entry.source.minds_order(first)
            return Snapshot(self._runner(traces), weights, first.delivery, least_batch, minds_order)

    def _present_trace(self, entry: Entry, types: Types) -> Trace:
        traces = (route.trace for route in entry.routes if route.trace.types == types)
        return next((it for it in traces if not it.objection()), None) or entry.trace(types)

    def _route(self, entry: Entry, types: Types) -> Route:
        cause = None
        for route in (it for it in self._by_preference(entry) if it.trace.takes(types)):
            if not (objection := route.trace.objection()):
                entry.count_retrace(None)
                break
            cause = cause or objection
        else:
            entry.count_retrace(cause)
            with task("compiling"):
                route = self._new_route(entry, types)
        entry.routes = [route, *(it for it in entry.routes if it is not route)]
        return route

    def _by_preference(self, entry: Entry) -> list[Route]:
        return sorted(entry.routes, key=lambda route: route.program is not self._loaded)

    def _first_route(self, entry: Entry) -> Route | None:
        return next((it for it in self._by_preference(entry) if it.is_first and not it.trace.objection()), None)

    def _new_route(self, entry: Entry, types: Types) -> Route:
        first = self._first_route(entry) or self._follow_change(entry, types)
        if first.trace.takes(types):
            return first
        trace = entry.trace(types)
        return self._added(entry, first.program, trace, is_first=False) or self._new_program(entry, trace)

    def _follow_change(self, entry: Entry, types: Types) -> Route:
        try:
            trace = entry.trace(entry.dims.largest)
        except TraceError:
            # What has changed may suit only this call, as a permutation of its batch does.
            if types == entry.dims.largest:
                raise
            trace = entry.trace(types)
        for program in sorted(self._programs, key=lambda it: it is not self._loaded):
            if (position := program.position_of(trace)) is not None:
                return self._keep(entry, Route(trace, program, position, is_first=True))
        with contextlib.suppress(BudgetError):
            if not entry.routes and self._loaded and (route := self._added(entry, self._loaded, trace, is_first=True)):
                return route
        return self._new_program(entry, trace)

    def _added(self, entry: Entry, program: Program, trace: Trace, *, is_first: bool) -> Route | None:
        with signals_deferred(), task("planning"):
            position = program.add(trace)
            if position is not None and program is self._loaded:
                self._mirror.add(trace)
        return None if position is None else self._keep(entry, Route(trace, program, position, is_first))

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
            return entry.trace(entry.dims.largest)
        except Error:
            return None

    def _compile(self, traces: Mapping[Entry, Trace]) -> dict[Entry, Route]:
        branches = branches_beside(traces)
        every = [*traces.values(), *(trace for _, trace in branches)]
        self._unload()
        program = Program(self._runner(every, self._total_bytes), every)
        self._total_bytes = program.runner.plan().total_bytes
        self._programs.insert(0, program)
        for position, (entry, trace) in enumerate(branches, len(traces)):
            self._keep(entry, Route(trace, program, position, is_first=False))
        routes = {
            entry: self._keep(entry, Route(trace, program, position, is_first=True))
            for position, (entry, trace) in enumerate(traces.items())
        }
        del self._programs[KEPT:]
        for entry in self._entries:
            entry.routes = [it for it in entry.routes if it.program in self._programs] or entry.routes[:1]
        return routes

    @task("planning")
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
            with signals_deferred(), task("building shaders and sending weights"):
                self._unload()
                self._mirror.load(program.runner, [*program.traces.values(), route.trace])
                self._loaded, self._programs = program, [program, *(it for it in self._programs if it is not program)]

    def _unload(self) -> None:
        with signals_deferred():
            self._mirror.unload()
            self._loaded = None


def first_trace(entry: Entry) -> Trace:
    return entry.trace(entry.dims.largest)


def first_traces(
    entries: Sequence[Entry], choices: Choices, trace: Callable[[Entry], Trace] = first_trace
) -> Iterator[dict[Entry, Trace]]:
    """Those that size the memory, to be tried in turn. A program whose state is on the host offloads a later plan too,
    so there the other entries can wait until they are called. The budget that a refusal names must hold them all."""
    first = {entries[0]: trace(entries[0])}
    if entries[1:] and _native.state_exceeds_budget(first[entries[0]].graph, choices):
        yield first
    yield first | {entry: trace(entry) for entry in entries[1:]}


def branches_beside(traces: Mapping[Entry, Trace]) -> list[tuple[Entry, Trace]]:
    """To be planned with these. A branch may need more memory than the greatest sizes do, and would find none later."""
    every, branches = list(traces.values()), []
    for entry in (it for it, first in traces.items() if first.types == it.dims.largest):
        for trace in entry.few_branches(traces[entry]) or []:
            if not trace.name_in_dispute(every):
                every.append(trace)
                branches.append((entry, trace))
    return branches


def close(mirror: Mirror) -> None:
    # Where the device is lost, or is the parent's, a look at what it had is what raises.
    with HOST, contextlib.suppress(DeviceError), signals_deferred():
        mirror.unload()
