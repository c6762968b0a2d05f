"""What a trainer does with its gradients: the optimiser's update, and clipping, accumulation and averaging around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from .. import _native
from .._arrays import Type, type_of
from .._trace import Values
from ..errors import InputError, TraceError
from .optimizer import Updates, are_identical
from .traced_optimizer import TracedUpdates
from .watch import plain_torch, unwatched

Ema = AveragedModel | tuple[nn.Module, float]

WRITTEN_RULES = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
# One needs the loss several times in a step, and the other sparse gradients.
UNTRACEABLE = (torch.optim.LBFGS, torch.optim.SparseAdam)
AVERAGE = "(average)."
# The inputs that say how far an average moves: for weights, and for other tensors.
SHARES = ("(share)", "(share of buffers)")


class Pair(NamedTuple):
    """A tensor of the module's, and its average."""

    name: str
    tensor: torch.Tensor
    average: torch.Tensor
    share: str


class Recipe:
    """It outlives the traces, and has what they share."""

    def __init__(
        self, module: nn.Module, optimizer: torch.optim.Optimizer, clip: float | None, accumulate: int, ema: Ema | None
    ) -> None:
        if not type(optimizer).__module__.startswith("torch.optim") or isinstance(optimizer, UNTRACEABLE):
            raise TraceError(
                f"a trainer cannot run {type(optimizer).__name__} on the device\n"
                '  use another of torch.optim\'s, or keep your own loop with module.compile(backend="tenure")'
            )
        if clip is not None and not (isinstance(clip, int | float) and 0 < clip):
            raise InputError(f"clip_grad_norm is {clip!r}; give a number above 0")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise InputError(f"accumulate is {accumulate!r}; give a whole number of steps, from 1 up")
        is_pair = isinstance(ema, tuple | list) and len(ema) == 2 and isinstance(ema[0], nn.Module)
        if not (ema is None or isinstance(ema, AveragedModel) or is_pair and 0 <= ema[1] <= 1):
            raise InputError("ema must be an AveragedModel, or a copy of the module and a decay from 0 to 1")
        self._module, self.optimizer, self.clip, self.accumulate, self._ema = module, optimizer, clip, accumulate, ema
        # The steps since the last update, the weights that they had gradients for, and the sums of those.
        self.steps_waiting = 0
        self.accumulated: list[str] = []
        self.sums: dict[tuple[str, Type], torch.Tensor] = {}

    def pairs(self) -> list[Pair]:
        if self._ema is None:
            return []
        average = self._ema.module if isinstance(self._ema, AveragedModel) else self._ema[0]
        own, others = ([*it.named_parameters(), *it.named_buffers()] for it in (self._module, average))
        with plain_torch():
            shapes = [[unwatched(tensor).shape for _, tensor in it] for it in (own, others)]
        if shapes[0] != shapes[1] or any(a is b for (_, a), (_, b) in zip(own, others)):
            raise InputError("the average must have tensors of its own, like the module's; make it with copy.deepcopy")
        return [Pair(name, it, other, self._share_for(it)) for (name, it), (_, other) in zip(own, others)]

    def shares(self) -> dict[str, float]:
        """Of the next update."""
        if not isinstance(self._ema, AveragedModel):
            return dict(zip(SHARES, [1 - self._ema[1], 1.0])) if self._ema else {}
        return dict(zip(SHARES, [share_of(self._ema), 1.0]))

    def count_update(self) -> None:
        if isinstance(self._ema, AveragedModel):
            self._ema.n_averaged += 1

    def _share_for(self, tensor: torch.Tensor) -> str:
        if isinstance(self._ema, AveragedModel):
            return SHARES[not (self._ema.use_buffers or isinstance(tensor, nn.Parameter))]
        return SHARES[not tensor.is_floating_point()]


def share_of(model: AveragedModel) -> float:
    """Its own function says how far it moves, on a few numbers that also show whether it is a weighted mean."""
    count = model.n_averaged.cpu()
    if count == 0 or not (model.multi_avg_fn or model.avg_fn):
        return 1 / (int(count) + 1)
    old, new = torch.tensor([[0.0, 1, 200, -0.03], [1, 0, -300, 0.05]], dtype=torch.float64)
    moved = old.clone()
    if model.multi_avg_fn:
        model.multi_avg_fn([moved], [new], count)
    else:
        moved = model.avg_fn(moved, new, count)  # type: ignore[misc]
    if not torch.allclose(moved, old.lerp(new, share := float(moved[0]))):
        raise TraceError("the average is no weighted mean\n  leave out `ema`, and call update_parameters after `step`")
    return share


class Procedure:
    """The recipe, as one trace follows it."""

    def __init__(self, recipe: Recipe, graph: _native.Graph, tensors: Mapping[str, torch.Tensor]) -> None:
        """`tensors` are the graph's parameters."""
        self._recipe, optimizer = recipe, recipe.optimizer
        self._updates = updates = (Updates if type(optimizer) in WRITTEN_RULES else TracedUpdates)(optimizer, tensors)
        if not updates.cohorts:
            raise TraceError(
                "all of the optimiser's parameters are frozen or unused; set requires_grad on those to train"
            )
        # Those that get a gradient are trained.
        self.weights = {name for cohort in updates.cohorts for name in cohort.names}
        for name in self.weights.intersection(graph.changed()):
            raise TraceError(
                f"`{name}` is trained, and `forward` also changes it in place\n"
                "  constrain it in your loop after `step`, or compute with a constrained copy of it"
            )
        self._pairs = recipe.pairs()
        self._averaged = types_in(self._pairs)
        averages = [(AVERAGE + it.name, it.name, self._averaged[it.name], it.share) for it in self._pairs]
        accumulation = recipe.accumulate if recipe.accumulate > 1 else None
        self.graph = graph.trained(updates.groups(), recipe.clip, accumulation, averages)
        updates.keep(set(self.graph.changed()))
        self.trained = updates.updated
        self._accumulated = {f"optimizer.accumulated.{name}": name for name in self.trained if accumulation}
        # All tensors that the step has besides the forward pass's, by name. It is another dict once they are others.
        self.state: dict[str, torch.Tensor] = {}
        self._optimizers_state: object = None

    def types(self, weights: Mapping[str, Type]) -> dict[str, Type]:
        """Of the state."""
        sums = {slot: weights[name] for slot, name in self._accumulated.items()}
        return self._updates.slot_types(weights) | sums | self._averaged

    def objection(self, tensors: Mapping[str, torch.Tensor], may_have_changed: bool) -> str | None:
        """It takes on the script's present state too. `may_have_changed` is of the tensors."""
        if objection := self._updates.objection(tensors, may_have_changed):
            return objection
        pairs = self._recipe.pairs()
        are_new = not are_identical(*([tensor for it in all for tensor in it[1:3]] for all in (pairs, self._pairs)))
        if (are_new or may_have_changed) and types_in(pairs) != self._averaged:
            return "the average has other tensors"
        if are_new or self._updates.state is not self._optimizers_state:
            self._pairs, self._optimizers_state = pairs, self._updates.state
            sums = {slot: self._sum_for(name, tensors[name]) for slot, name in self._accumulated.items()}
            averaged = {it.name: it.tensor for it in pairs} | {AVERAGE + it.name: it.average for it in pairs}
            self.state = self._updates.state | sums | averaged
        return None

    def admit(self) -> None:
        if self._recipe.steps_waiting and self._recipe.accumulated != self.trained:
            raise TraceError(
                "other weights have gradients than in the steps since the last update\n"
                "  change what is trained right after an update"
            )

    def clear_gradients(self) -> None:
        """A step takes the place of `zero_grad` too."""
        self._recipe.optimizer.zero_grad()

    def inputs(self) -> Values:
        used = {it.share for it in self._pairs}
        shares = [
            (name, (np.array(it, np.float32), "f32")) for name, it in self._recipe.shares().items() if name in used
        ]
        now = [("(updates now)", (np.array(self._is_due(), np.int64), "bool"))] if self._recipe.accumulate > 1 else []
        return [*self._updates.settings(), *shares, *now]

    def count_step(self) -> None:
        recipe, is_due = self._recipe, self._is_due()
        recipe.steps_waiting, recipe.accumulated = 0 if is_due else recipe.steps_waiting + 1, self.trained
        if is_due:
            self._updates.count_step()
            recipe.count_update()

    def _is_due(self) -> bool:
        return self._recipe.steps_waiting + 1 == self._recipe.accumulate

    def _sum_for(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        with plain_torch(), torch.inference_mode(False):
            if (key := (name, type_of(unwatched(weight)))) not in self._recipe.sums:
                self._recipe.sums[key] = torch.zeros_like(unwatched(weight))
        return self._recipe.sums[key]


def types_in(pairs: Sequence[Pair]) -> dict[str, Type]:
    with plain_torch():
        types = {it.name: type_of(unwatched(it.tensor)) for it in pairs}
        for pair in (it for it in pairs if type_of(unwatched(it.average)) != types[it.name]):
            raise InputError(f"the average of `{pair.name}` has another type than it; convert both modules alike")
    return types | {AVERAGE + name: ty for name, ty in types.items()}
