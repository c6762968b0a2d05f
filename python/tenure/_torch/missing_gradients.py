"""A step leaves no `.grad` on tensors that its optimiser lacks. Another optimiser that counts on one is refused."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from . import source
from .watch import plain_torch, unwatched

# For each trainer's optimiser, the tensors to which its last step would have given a gradient in PyTorch, by `id`.
_MISSING = weakref.WeakKeyDictionary[Optimizer, dict[int, torch.Tensor]]()


def note_step(optimizer: Optimizer, left_out: Iterable[torch.Tensor]) -> None:
    _MISSING[optimizer] = {id(it): it for it in left_out}
    if _MISSING[optimizer]:
        _hook_all_optimizers()


@functools.cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(refuse_step_without_gradients)


@torch.compiler.disable
def refuse_step_without_gradients(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _MISSING:
        return
    own = [id(it) for group in optimizer.param_groups for it in group["params"]]
    for missing in list(_MISSING.values()):
        with plain_torch():
            gradients = [unwatched(missing.pop(it)).grad for it in own if it in missing]
            has_none = gradients and not any(it is not None and it.any() for it in gradients)
        if has_none:
            raise source.refusal(
                "this optimiser has no gradients, since a trainer's step computes only those of its own optimiser\n"
                "  compute with these weights in the module or the loss, and add them to that optimiser as a group"
            )
