"""One of Dynamo's graphs, as the function that Dynamo calls in its place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._arrays import LONG_NAMES, overlap, pack
from ..._dims import MOST_DIMS, Dim, Sizing, Types, at_values
from ..._progress import task
from ..._trace import HOST
from ...errors import BudgetError, InputError, TraceError
from ..gradients import memory_of
from ..lower import WRITTEN
from ..trace import RANDOM_KEY, drawn_key
from ..value import number_name
from .arguments import Arguments
from .autograd import OnDevice, Run, kept
from .scope import present_program
from .trace import Trace

# A batch runs in at most this many parts before it gets a larger plan.
MOST_PARTS = 4


class Piece:
    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph = graph
        self._traces: list[Trace] = []
        # For each size that varies, the greatest that has been planned for.
        self._greatest: dict[str, int] = {}
        self._arguments = Arguments(graph.graph.find_nodes(op="placeholder"), examples)

    def __call__(self, *values: Any) -> Any:
        with _disable_current_modes():
            types = self._arguments.types(values)
            if known := self._known(values, types):
                return self._run(known[0], values, known[1])
            with task("compiling"):
                return self._run_anew(values, types)

    def _known(self, values: Sequence[Any], types: Types) -> tuple[Trace, Sequence[tuple[Any, str]]] | None:
        """A trace that holds for these arguments, and the inputs that it makes of their numbers."""
        with HOST:
            for trace in self._traces:
                batch = trace.sizing.batch
                is_outgrown = batch and batch.size_in(types) > MOST_PARTS * batch.greatest
                if trace.takes(types) and not is_outgrown and (numbers := trace.numbers_for(values)) is not None:
                    return trace, numbers
        return None

    def _run_anew(self, values: Sequence[Any], types: Types) -> Any:
        """With room for somewhat greater sizes, if the budget has that."""
        present = [Dim(name, 2, 0, places) for name, places in self._arguments.axes.items()][: MOST_DIMS - 1]
        tight = [
            it._replace(
                least=min(2, it.size_in(types)), greatest=max(it.size_in(types), self._greatest.get(it.name, 0))
            )
            for it in present
        ]
        roomy = [it._replace(greatest=rounded_up(it.greatest)) for it in tight]
        if roomy != tight:
            try:
                return self._run_first(roomy, values, types)
            except BudgetError:
                pass
        return self._run_first(tight, values, types)

    def _run_first(self, dims: list[Dim], values: Sequence[Any], types: Types) -> Any:
        with HOST, task("tracing"):
            trace = self._traced(dims, values, types)
            numbers = trace.numbers_for(values)
            replaced = [it for it in self._traces if it.numbers_for(values) is not None and trace.takes(largest(it))]
        for it in replaced:
            it.stage.is_replaced = True
        try:
            results = self._run(trace, values, numbers or [])
        except BudgetError:
            for it in replaced:
                it.stage.is_replaced = False
            trace.stage.is_replaced = True
            raise
        self._traces = [trace, *(it for it in self._traces if it not in replaced)]
        self._greatest |= {it.name: it.greatest for it in dims}
        return results

    def _traced(self, dims: list[Dim], values: Sequence[Any], types: Types) -> Trace:
        trains = torch.is_grad_enabled() and any(getattr(it, "requires_grad", False) for it in values)
        batch = None if trains else next((it for it in dims if (next(iter(types)), 0) in it.places), None)
        sizing = Sizing(types, [it for it in dims if it is not batch and it.least < it.greatest], batch)
        try:
            return Trace(self._graph, self._arguments, values, sizing)
        except (TraceError, InputError):
            if not sizing.dims:
                raise
        # The code needs a size as a plain number.
        return Trace(self._graph, self._arguments, values, Sizing(types, []))

    def _run(self, trace: Trace, values: Sequence[Any], numbers: Sequence[tuple[Any, str]]) -> Any:
        stage, program = trace.stage, present_program()
        tensors = {name: values[at] for name, at in self._arguments.tensors.items()}
        if trace.written:
            refuse_shared({name: it for name, it in tensors.items() if name in self._arguments.read}, trace.written)
        results: dict[str, torch.Tensor] = {}
        if stage.results:
            key = [(RANDOM_KEY, (np.array(drawn_key()), "i32"))] if trace.draws else []
            snapshot = program.snapshot([*((name, pack(tensors[name])) for name in stage.parameters), *key])
            inputs = [(name, (kept if stage.wrt else pack)(tensors[name])) for name in self._arguments.inputs]
            inputs += [
                (number_name(at), (np.array(it, LONG_NAMES[dtype]), dtype)) for at, (it, dtype) in enumerate(numbers)
            ]
            device = next((it.device for it in tensors.values()), torch.device("cpu"))
            run = Run(program, stage, snapshot, inputs, trace.differentiable, trace.expected, device, trace.inner)
            # One that is about to be changed must keep its present place in the history.
            needing = (tensors[it].clone() if WRITTEN + it in trace.differentiable else tensors[it] for it in stage.wrt)
            with torch.set_grad_enabled(bool(stage.wrt)):
                results = dict(zip(stage.results, OnDevice.apply(run, *needing)))
        for name in trace.written:
            with torch.set_grad_enabled(WRITTEN + name in trace.differentiable):
                tensors[name].copy_(results[WRITTEN + name])
        return trace.results.of(values, results)


def refuse_shared(tensors: Mapping[str, torch.Tensor], written: Collection[str]) -> None:
    """On the device each has memory of its own, so changing one would not change the other."""
    by_memory = defaultdict(list)
    for name, tensor in tensors.items():
        by_memory[memory_of(tensor)].append(name)
    for name in written:
        for other in by_memory[memory_of(tensors[name])]:
            if other != name and overlap(tensors[name], tensors[other]):
                raise InputError(f"the module changes `{name}` in place, and `{other}` shares its memory; clone one")


def largest(trace: Trace) -> Types:
    return at_values(trace.types, trace.sizing.dims, [it.greatest for it in trace.sizing.dims])


def rounded_up(size: int) -> int:
    """To a power of two, or to one and a half times one."""
    power = 1 << max(size - 1, 0).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= size else power
