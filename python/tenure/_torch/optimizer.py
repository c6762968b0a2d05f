"""The user's optimiser, as rules, settings and state for the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .. import _native
from .._arrays import Packed, pack, unpack
from ..errors import InputError, TraceError

# The device's slot for each entry of torch's state.
SLOTS = {"momentum_buffer": "momentum", "exp_avg": "mean", "exp_avg_sq": "square", "max_exp_avg_sq": "greatest_square"}


class Groups:
    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> None:
        """`names` has each parameter's name, by its `id`."""
        if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise TraceError(f"{type(optimizer).__name__} is not supported; use torch.optim's SGD, Adam or AdamW")
        self._optimizer, self._names, self._state = optimizer, names, optimizer.state
        self._trained = self._presently_trained()
        for parameter in (it for group in self._trained for it in group if id(it) not in names):
            raise TraceError(
                f"the optimiser has a parameter of shape {list(parameter.shape)} that the module lacks\n"
                "  make it a parameter of the module, or of a loss that is an nn.Module"
            )
        if not any(self._trained):
            raise TraceError("all of the optimiser's parameters are frozen; set requires_grad on those to train")
        self._rules = self._present_rules()
        self._steps = [self._steps_taken(group) for group in self._trained]
        self.members = [
            (f"(group {number})", rule, [names[id(it)] for it in group])
            for number, (rule, group) in enumerate(zip(self._rules, self._trained))
        ]

    def state(self) -> list[tuple[str, Packed]]:
        return [
            (slot, pack(value))
            for parameter, key, slot in self._slots()
            if (value := self._optimizer.state.get(parameter, {}).get(key)) is not None
        ]

    @contextmanager
    def step(self) -> Iterator[list[tuple[str, Packed]]]:
        """Gives the settings of one step, which counts unless it is refused."""
        trained, before = (
            [id(it) for group in groups for it in group] for groups in (self._presently_trained(), self._trained)
        )
        if self._present_rules() != self._rules or trained != before:
            raise InputError(
                "the frozen parameters, the groups or their options have changed since the trainer was made\n"
                "  make the scheduler before the trainer, or call write_back() and make a new trainer"
            )
        if self._optimizer.state is not self._state:
            raise InputError("the optimiser's state was loaded after the trainer was made; make a new trainer")
        settings = []
        for (name, rule, _), group, step in zip(self.members, self._optimizer.param_groups, self._steps):
            betas = [float(it) for it in group.get("betas") or (group["momentum"], group["dampening"])]
            rate, decay = float(group["lr"]), float(group["weight_decay"])
            settings.append((name, rule.settings(rate, decay, betas, group.get("eps", 0.0), step + 1)))
        # Ctrl-C is raised after a step that has begun has ended, so that one counts too.
        taken = [step + 1 for step in self._steps]
        try:
            yield settings
        except Exception:
            taken = self._steps
            raise
        finally:
            self._steps = taken
        # A scheduler warns unless it sees this.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]

    def write_back(self, runner: _native.Runner) -> None:
        steps = {id(it): step for step, group in zip(self._steps, self._trained) for it in group}
        for parameter, key, slot in self._slots():
            if steps[id(parameter)] and (packed := runner.read(slot)):
                self._optimizer.state[parameter][key] = unpack(packed, parameter)
                if key == "exp_avg":
                    self._optimizer.state[parameter]["step"] = torch.tensor(float(steps[id(parameter)]))

    def _slots(self) -> Iterator[tuple[torch.Tensor, str, str]]:
        for parameter in (it for group in self._trained for it in group):
            yield from ((parameter, key, f"optimizer.{it}.{self._names[id(parameter)]}") for key, it in SLOTS.items())

    def _steps_taken(self, group: list[torch.Tensor]) -> int:
        states = filter(None, (self._optimizer.state.get(parameter) for parameter in group))
        counts = {int(state.get("step", state.get("momentum_buffer") is not None)) for state in states}
        if len(counts) > 1:
            raise TraceError("the parameters of one group have taken different numbers of steps; split the group")
        return max(counts, default=0)

    def _presently_trained(self) -> list[list[torch.Tensor]]:
        return [[it for it in group["params"] if it.requires_grad] for group in self._optimizer.param_groups]

    def _present_rules(self) -> list[_native.Rule]:
        return [self._rule(group) for group in self._optimizer.param_groups]

    def _rule(self, group: dict[str, Any]) -> _native.Rule:
        if group.get("maximize"):
            raise TraceError("`maximize` is not supported; negate the loss instead")
        if isinstance(self._optimizer, torch.optim.SGD):
            return _native.Rule.sgd(group["momentum"] != 0, group["nesterov"])
        is_decoupled = isinstance(self._optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay", False)
        return _native.Rule.adam(is_decoupled, group["amsgrad"])
