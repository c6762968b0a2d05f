"""The script's optimiser, as rules, settings and state for the device."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as all_optimizers

from .. import _native
from .._arrays import Type
from .._trace import Values
from ..errors import TraceError
from . import source
from .missing_gradients import refuse_step_without_gradients as OWN_HOOK
from .watch import plain_torch, unwatched

# The device's slot for each entry of torch's state.
SLOTS = {"momentum_buffer": "momentum", "exp_avg": "mean", "exp_avg_sq": "square", "max_exp_avg_sq": "greatest_square"}


class Cohort(NamedTuple):
    """The weights of one group that have taken the same number of steps, and so share their settings."""

    group: int
    rule: Any
    names: list[str]


class Updates:
    """What one trace's step does to the optimiser's weights and state."""

    def __init__(self, optimizer: torch.optim.Optimizer, tensors: Mapping[str, torch.Tensor]) -> None:
        self._optimizer = optimizer
        self._rules, self._groups = self._present_rules(), self._present_groups(tensors)
        self.cohorts: list[Cohort] = []
        for number, names in enumerate(self._groups):
            by_kind: dict[object, list[str]] = {}
            for name in names:
                by_kind.setdefault(self._kind_of(tensors[name]), []).append(name)
            self.cohorts += [Cohort(number, self._rule_for(number, tensors[it[0]]), it) for it in by_kind.values()]
        # The weights that get a gradient, and all that a step changes on the device.
        self.updated: list[str] = []
        self._slots: set[str] = set()
        # By the names of their slots.
        self.state: dict[str, torch.Tensor] = {}
        # The optimiser's groups, weights and state as they were last checked.
        self._members: list[Any] = []
        self._weights: list[torch.Tensor] = []
        self._adopted: list[Any] = []
        # For each cohort, each weight's count of steps.
        self._counts: list[list[Any]] = []
        # What the optimiser does not have yet, for each weight.
        self._new_state: list[tuple[torch.Tensor, dict[str, torch.Tensor]]] = []

    def groups(self) -> list[tuple[str, Any, list[str]]]:
        return [(f"(group {at})", it.rule, it.names) for at, it in enumerate(self.cohorts)]

    def keep(self, changed: set[str]) -> None:
        """PyTorch leaves alone a weight that gets no gradient: its state, and its count of steps."""
        self._slots = changed
        self.cohorts = [it._replace(names=[name for name in it.names if name in changed]) for it in self.cohorts]
        self.updated = [name for cohort in self.cohorts for name in cohort.names]

    def slot_types(self, weights: Mapping[str, Type]) -> dict[str, Type]:
        return {slot: weights[name] for name in self.updated for slot in self._slots_of(name).values()}

    def objection(self, tensors: Mapping[str, torch.Tensor], may_have_changed: bool) -> str | None:
        """It takes on the optimiser's present state too. `may_have_changed` is of the tensors."""
        optimizer = self._optimizer
        refuse_hooks(optimizer)
        if self._present_rules() != self._rules:
            return "the optimiser's options have changed"
        members = [*chain.from_iterable([group, *group["params"]] for group in optimizer.param_groups)]
        if may_have_changed or not are_identical(members, self._members):
            self._members = []
            if self._present_groups(tensors) != self._groups:
                return "other weights are trained"
            self._members = members
        weights = [tensors[name] for name in self.updated] if may_have_changed else self._weights
        if not are_identical(weights, self._weights) or not are_identical(self._state_now(), self._adopted):
            self._adopt(weights)
        return self._objection_to_state()

    def settings(self) -> Values:
        found = []
        for at, (cohort, counts) in enumerate(zip(self.cohorts, self._counts)):
            group, step = self._optimizer.param_groups[cohort.group], int(counts[0][0]) + 1 if counts else 1
            betas = [float(it) for it in group.get("betas") or (group["momentum"], group["dampening"])]
            rate, decay, epsilon = (float(group.get(key, 0.0)) for key in ("lr", "weight_decay", "eps"))
            found.append((f"(group {at})", cohort.rule.settings(rate, decay, betas, epsilon, step)))
        return found

    def count_step(self) -> None:
        for count in chain.from_iterable(self._counts):
            count[0] += 1
        if self._new_state:
            for weight, entries in self._new_state:
                self._optimizer.state[weight].update(entries)
            self._new_state, self._adopted = [], self._state_now()
        # A scheduler warns unless it sees this.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]

    def _objection_to_state(self) -> str | None:
        is_even = all(len({count[0] for count in counts}) < 2 for counts in self._counts)
        return None if is_even else "weights of one group have taken different numbers of steps"

    def _kind_of(self, weight: torch.Tensor) -> object:
        """Alike for the weights of a cohort."""
        return steps_taken(self._optimizer.state.get(weight, {}))

    def _rule_for(self, group: int, weight: torch.Tensor) -> Any:
        return self._rules[group]

    def _slots_of(self, name: str) -> dict[str, str]:
        return {key: slot for key, it in SLOTS.items() if (slot := f"optimizer.{it}.{name}") in self._slots}

    def _state_now(self) -> list[Any]:
        state = self._optimizer.state
        return [state, *state, *chain.from_iterable(map(dict.values, state.values()))]

    def _adopt(self, weights: list[torch.Tensor]) -> None:
        """State that the optimiser lacks starts at zero, and is entered there by the first step that succeeds."""
        self._weights, self._new_state, self.state = weights, [], {}
        counts: dict[str, Any] = {}
        for name, weight in zip(self.updated, weights):
            entries, new = self._optimizer.state.get(weight, {}), {}
            slots = self._slots_of(name)
            with plain_torch(), torch.inference_mode(False):
                if "exp_avg" in slots and not torch.is_tensor(entries.get("step")):
                    new["step"] = torch.tensor(float(entries.get("step", 0)))
                new |= {key: torch.zeros_like(unwatched(weight)) for key in slots if entries.get(key) is None}
            self.state |= {slot: (entries | new)[key] for key, slot in slots.items()}
            counts[name] = cell((entries | new)["step"]) if "exp_avg" in slots else [steps_taken(entries)]
            self._new_state += [(weight, new)] if new else []
        self._counts = [[counts[name] for name in cohort.names] for cohort in self.cohorts]
        self._adopted = self._state_now()

    def _present_groups(self, tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
        names = {id(tensor): name for name, tensor in tensors.items()}
        with plain_torch():
            return [
                [names[id(it)] for it in group["params"] if id(it) in names and unwatched(it).requires_grad]
                for group in self._optimizer.param_groups
            ]

    def _present_rules(self) -> list[_native.Rule]:
        return [self._rule(group) for group in self._optimizer.param_groups]

    def _rule(self, group: dict[str, Any]) -> _native.Rule:
        if group.get("maximize"):
            raise TraceError("`maximize` is not supported; negate the loss instead")
        if isinstance(self._optimizer, torch.optim.SGD):
            return _native.Rule.sgd(group["momentum"] != 0, group["nesterov"])
        is_decoupled = isinstance(self._optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay", False)
        return _native.Rule.adam(is_decoupled, group["amsgrad"])


def refuse_unknown(optimizer: torch.optim.Optimizer, known: Collection[int]) -> None:
    """`known` has the `id` of each tensor that the module or the loss has or uses."""
    for it in (it for group in optimizer.param_groups for it in group["params"] if id(it) not in known):
        if it.requires_grad:
            raise TraceError(
                f"the optimiser has a parameter of shape {list(it.shape)} that the module lacks\n"
                "  make the optimiser from the parameters of the module and the loss"
            )


def refuse_hooks(optimizer: torch.optim.Optimizer) -> None:
    own: Any = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    of_all = (all_optimizers._global_optimizer_pre_hooks, all_optimizers._global_optimizer_post_hooks)
    for hook in (it for hooks in (*own, *of_all) for it in hooks.values() if it is not OWN_HOOK):
        raise TraceError(
            "the optimiser has a hook, and no Python runs between a step's gradients and its update"
            f"{source.line_of(hook)}\n  remove the hook, and do its work after `step`"
        )


def steps_taken(state: Mapping[str, Any]) -> int:
    """SGD only tells the first step from the others."""
    return int(state.get("step", state.get("momentum_buffer") is not None))


def cell(count: torch.Tensor) -> Any:
    """The count as a sequence of one, which is quick to read and write."""
    return count.numpy().reshape(1).data if count.is_cpu else count.view(1)


def are_identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
