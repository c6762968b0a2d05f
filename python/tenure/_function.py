"""One function that a session runs, and the traces that together take its range of sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from . import _native
from ._dims import Dim, Dims, Sizing, Types, at_values
from ._progress import task
from ._trace import Source, Trace
from .errors import InputError, TraceError

# A model that branches on its sizes in more ways than this gets the further plans when a call needs them.
FEW_BRANCHES = 8


class Function:
    def __init__(self, source: Source, dims: Dims) -> None:
        self.source, self.dims = source, dims

    @task("tracing")
    def trace(self, types: Types) -> Trace:
        """For as wide a range around these types as the source can be traced for."""
        sizing = self.dims.sizing(types)
        if (batch := sizing.batch) and batch.size_in(types) == 1 < batch.greatest:
            # A trace for one row holds for no other batch.
            with contextlib.suppress(TraceError, InputError):
                if (wider := self.trace(at_values(types, [batch], [batch.greatest]))).takes(types):
                    return wider
        return self._trace_at(sizing)

    @task("tracing")
    def few_branches(self, first: Trace) -> list[Trace] | None:
        """The traces that take what `first` does not of the ranges and the batches. None if they would be too many."""
        declared, batch = first.sizing.declared, self.dims.batch
        traces = self._covering([first], declared, are_few=True)
        if traces and batch:
            traces = self._covering(traces, [*declared, batch], are_few=True) or traces
        return traces and traces[1:]

    def all_branches(self, first: Trace) -> list[Trace]:
        """The other traces that an artifact needs, since it cannot trace when it is called."""
        if (traces := self.few_branches(first)) is None:
            traces = (self._covering([first], first.sizing.declared, are_few=False) or [])[1:]
        if (batch := self.dims.batch) and batch.greatest == 1 and not first.graph.has_independent_rows():
            # One row does not show whether rows are independent.
            with contextlib.suppress(TraceError, InputError):
                for one in [first, *traces]:
                    pair = self.trace(at_values(one.types, [batch], [2]))
                    traces += [pair] if pair.graph.has_independent_rows() else []
        return traces

    def _trace_at(self, sizing: Sizing) -> Trace:
        # Code may need a size as a plain number, to keep it or to look something up.
        while sizing.dims:
            with contextlib.suppress(TraceError, InputError):
                return self.source.trace(sizing)
            sizing = sizing._replace(batch=None) if sizing.dims != sizing.declared else Sizing(sizing.types, [])
        return self.source.trace(sizing)

    def _covering(self, known: Sequence[Trace], dims: Sequence[Dim], are_few: bool) -> list[Trace] | None:
        """The known traces, and those that take the rest of these ranges. None if they would be too many."""
        cover, traces, names = _native.Cover([it.ends for it in dims]), list[Trace](), {it.name for it in dims}

        def add(trace: Trace) -> None:
            traces.append(trace)
            cover.add(trace.graph, [(trace.sizing.batch.name, trace.least_batch)] if trace.sizing.batch else [])

        def has_one_size(trace: Trace) -> bool:
            return any(name in names and 2 < least == greatest for name, least, greatest in trace.graph.ranges())

        for trace in known:
            add(trace)
        while (gap := cover.gap()) is not None:
            are_many = len(traces) == FEW_BRANCHES or sum(map(has_one_size, traces)) > 1
            if cover.is_too_finely_split() or are_few and are_many:
                return None
            try:
                add(self._trace_at(self.dims.sizing(at_values(known[0].types, dims, gap))))
            except (TraceError, InputError):
                # The source fails there, and says so again to a call of that size.
                cover.refuse(gap)
        return traces
