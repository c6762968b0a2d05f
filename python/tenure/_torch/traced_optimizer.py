"""The optimisers that have no rule in Tenure, whose own `step` gives the update."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _native
from .._arrays import Type, type_of
from .._trace import Values
from .optimizer import Updates
from .rehearsal import SCALARS, Rehearsal, first_state
from .watch import plain_torch, unwatched


class TracedUpdates(Updates):
    """A cohort's weights also have one type. Before each step, the optimiser rehearses the update of one of them."""

    def __init__(self, optimizer: torch.optim.Optimizer, tensors: Mapping[str, torch.Tensor]) -> None:
        # For each cohort: the rehearsal that its graph was made from, the last one, and each weight's state.
        self._firsts: list[Rehearsal] = []
        self._lasts: dict[int, Rehearsal] = {}
        self._entries: list[list[tuple[torch.Tensor, dict[str, torch.Tensor]]]] = []
        self._first_rates: list[float] = []
        super().__init__(optimizer, tensors)

    def slot_types(self, weights: Mapping[str, Type]) -> dict[str, Type]:
        slots = ((name, first.slots) for cohort, first in zip(self.cohorts, self._firsts) for name in cohort.names)
        return {slot_name(key, name): type_of(it) for name, own in slots for key, it in own.items()}

    def settings(self) -> Values:
        numbers = ((self._lasts.get(at) or first).numbers for at, first in enumerate(self._firsts))
        return [(name, (np.array(it, np.float32), "f32")) for (name, *_), it in zip(self.groups(), numbers)]

    def count_step(self) -> None:
        for at, rehearsal in self._lasts.items():
            for key, value in rehearsal.scalars.items():
                for _, entries in self._entries[at]:
                    entries[key].copy_(value)
        super().count_step()

    def _objection_to_state(self) -> str | None:
        # The first state of some holds the learning rate of the first update.
        if self._new_state and self._first_rates != self._rates():
            self._new_state = []
            self._adopt(self._weights)
        for at, (cohort, members) in enumerate(zip(self.cohorts, self._entries)):
            if len({scalars_in(entries) for _, entries in members}) > 1:
                return "weights of one group have taken different numbers of steps"
            if members:
                self._lasts[at] = Rehearsal(self._optimizer, cohort.group, *members[0])
                if not self._lasts[at].is_like(self._firsts[at]):
                    return "the optimiser updates in another way"
        return None

    def _kind_of(self, weight: torch.Tensor) -> object:
        with plain_torch():
            return type_of(unwatched(weight)), scalars_in(self._optimizer.state.get(weight, {}))

    def _rule_for(self, group: int, weight: torch.Tensor) -> _native.Graph:
        entries = self._optimizer.state.get(weight) or first_state(self._optimizer, group, weight)
        self._firsts.append(Rehearsal(self._optimizer, group, weight, entries))
        return self._firsts[-1].graph()

    def _adopt(self, weights: list[torch.Tensor]) -> None:
        waiting = {id(weight): entries for weight, entries in self._new_state}
        self._weights, self._new_state, self.state, self._entries = weights, [], {}, []
        by_name = dict(zip(self.updated, weights))
        for cohort in self.cohorts:
            self._entries.append([])
            for name in cohort.names:
                weight = by_name[name]
                if not (entries := self._optimizer.state.get(weight)):
                    entries = waiting.get(id(weight)) or first_state(self._optimizer, cohort.group, weight)
                    self._new_state.append((weight, entries))
                self.state |= {slot_name(key, name): it for key, it in entries.items() if key not in SCALARS}
                self._entries[-1].append((weight, entries))
        self._adopted, self._first_rates = self._state_now(), self._rates()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _present_rules(self) -> list[Any]:
        """A rehearsal shows what the options do."""
        return []


def slot_name(key: str, weight: str) -> str:
    return f"optimizer.{key}.{weight}"


def scalars_in(entries: Mapping[str, Any]) -> tuple[float, ...]:
    return tuple(float(entries[key]) for key in SCALARS if key in entries)
