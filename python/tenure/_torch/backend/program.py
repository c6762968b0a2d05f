"""The plans of one compiled module, over one arena and one copy of its weights."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ... import _native
from ..._arrays import Packed
from ..._choices import Choices
from ..._progress import task
from ..._signals import Deferral, signals_deferred
from ..._trace import Values
from ...errors import BudgetError, TraceError
from .stage import Stage

# Besides those of the last two calls, so many plans are kept when all are made again.
KEPT = 16
# A module that needs a new plan in this many calls in a row would need one for ever.
PATIENCE = 32


class Program:
    """A stage that it has not seen makes it plan again, for all stages together. That takes the same memory if it is
    enough, and never more than the budget."""

    def __init__(self, choices: Choices) -> None:
        self._choices, self._lock = choices, threading.RLock()
        self._runner: _native.Runner | None = None
        self._positions: dict[Stage, int] = {}
        # The call in which each was last used. The last used comes last.
        self._last_use: dict[Stage, int] = {}
        self._calls = self._planned_at = self._calls_with_plans = 0
        self._is_loaded = False
        # What the arena holds a forward pass of: the stage, and the snapshot that it began with.
        self._paused: tuple[Stage, object] | None = None

    @property
    def plan(self) -> _native.Plan | None:
        return self._runner.plan() if self._runner else None

    def count_call(self) -> None:
        self._calls += 1

    def snapshot(self, values: Values) -> _native.Snapshot:
        return _native.Snapshot(values, self._runner)

    def run(self, stage: Stage, snapshot: _native.Snapshot, inputs: Values) -> dict[str, Packed]:
        """A backward stage gives only its gradients."""
        outputs: dict[str, Packed] = {}
        with self._ready(stage, snapshot) as (runner, position):
            runner.run(inputs, [position], stage.unwanted, outputs)
        return outputs

    def begin(
        self, stage: Stage, snapshot: _native.Snapshot, inputs: Values, token: object
    ) -> dict[str, Packed] | None:
        """Runs the forward half of a backward stage. None if its plan cannot stop there, as one in chunks cannot."""
        with self._ready(stage, snapshot) as (runner, position):
            if not runner.pauses(position):
                return None
            outputs = runner.forward(position, inputs)
            self._paused = stage, token
            return outputs

    def resume(self, stage: Stage, gradients: Values, token: object) -> dict[str, Packed] | None:
        """Runs the other half. None if the arena no longer has what `begin` left there for this token."""
        with self._lock, Deferral() as signals:
            if self._runner is None or self._paused != (stage, token):
                return None
            self._paused = None
            signals.begin()
            signals.allows_ctrl_c = True
            return self._runner.backward(gradients)

    @contextmanager
    def _ready(self, stage: Stage, snapshot: _native.Snapshot) -> Iterator[tuple[_native.Runner, int]]:
        _native.refuse_fork()
        with self._lock, Deferral() as signals:
            self._paused = None
            if stage not in self._positions or not self._is_loaded:
                with task("planning"):
                    self._add(stage, snapshot)
            self._last_use.pop(stage, None)
            self._last_use[stage] = self._calls
            assert self._runner
            signals.begin()
            self._runner.restore(snapshot)
            signals.allows_ctrl_c = True
            yield self._runner, self._positions[stage]

    def _add(self, stage: Stage, snapshot: _native.Snapshot) -> None:
        if stage not in self._positions:
            self._count_plan()
            if not self._finds_room(stage):
                self._plan_again([stage, *self._kept()])
        assert self._runner
        with signals_deferred(), task("building shaders and sending weights"):
            self._runner.restore(snapshot)
            self._is_loaded = True

    def _count_plan(self) -> None:
        if self._calls != self._planned_at:
            self._calls_with_plans = self._calls_with_plans + 1 if self._calls == self._planned_at + 1 else 1
        self._planned_at = self._calls
        if self._calls_with_plans > PATIENCE:
            self._calls_with_plans = 0
            raise TraceError(
                f"each of the last {PATIENCE} calls of the module needed a new plan\n"
                "  TORCH_LOGS=recompiles shows what changes; pass it as a tensor, or pad to a few sizes"
            )

    def _finds_room(self, stage: Stage) -> bool:
        """Evaluation fits into the memory of training, which saves planning that again."""
        known = (it for it in self._positions if it.seeds and stage.parameters <= it.parameters)
        if self._runner is None or stage.seeds or not any(known):
            return False
        try:
            position = self._runner.extend(stage.graph)
        except BudgetError:
            return False
        if position is not None:
            self._positions[stage] = position
        return position is not None

    def _kept(self) -> list[Stage]:
        present = [it for it in reversed(self._last_use) if not it.root.is_replaced]
        recent = sum(self._last_use[it] >= self._calls - 1 for it in present)
        return present[: recent + KEPT]

    def _plan_again(self, stages: Sequence[Stage]) -> None:
        earlier = self._runner
        earlier_bytes = earlier.plan().total_bytes if earlier else None
        try:
            runner = _native.Runner([it.graph.with_changing(it.wrt) for it in stages], [], self._choices, earlier_bytes)
        except BudgetError:
            if not any(it.wrt for it in stages):
                raise
            # As frozen ones, the weights can stay on the host, which then lays them out anew after each change.
            runner = _native.Runner([it.graph for it in stages], [], self._choices, earlier_bytes)
        with signals_deferred():
            if earlier:
                runner.succeed(earlier)
            self._runner, self._is_loaded = runner, False
            self._positions = {it: position for position, it in enumerate(stages)}
            self._last_use = {it: call for it, call in self._last_use.items() if it in self._positions}
