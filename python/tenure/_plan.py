"""Answers "will it fit?", with no device and no weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._choices import Choices, Precision, Target, choices, text
from ._dims import Ranges
from ._model import Path, inference
from ._progress import task
from ._session import Entry, branches_beside, first_trace, first_traces
from ._trace import HOST
from ._trainer import training
from .errors import InputError

if TYPE_CHECKING:
    import torch

    from ._torch.recipe import Ema


def plan(
    model: torch.nn.Module | Path,
    example: Any = None,
    *,
    loss: Callable[..., torch.Tensor] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    clip_grad_norm: float | None = None,
    accumulate: int = 1,
    ema: Ema | None = None,
    budget: str | float | None = None,
    dims: Ranges | None = None,
    output: str | Sequence[str] | None = None,
    precision: Precision = "f32",
    target: Target = "portable",
    curve: bool = False,
) -> _native.Plan:
    """The plan that `compile` would make or, with an optimiser, that `Trainer` would. It takes their arguments.

    The module may be on torch's meta device. A budget that cannot be met raises nothing: the result then has
    `fits == False`, and is the smallest plan that was found. With `curve`, the result's `curve` says what each budget
    would cost.
    """
    chosen = choices(budget, precision, target)
    if optimizer is None:
        if any(it is not None for it in (loss, clip_grad_norm, ema)) or accumulate != 1:
            raise InputError("the plan of a training step needs its `optimizer`")
        entries = [inference(model, example, dims, output)[0]]
    else:
        if output is not None:
            raise InputError("`output` is for inference; leave it out, or the optimiser")
        _, *entries = training(model, example, loss, optimizer, dims, clip_grad_norm, accumulate, ema)  # type: ignore[arg-type]
    trace = functools.cache(first_trace)

    @functools.cache
    def graphs(*planned: Entry) -> list[_native.Graph]:
        traces = {entry: trace(entry) for entry in planned}
        return [it.graph for it in [*traces.values(), *(branch for _, branch in branches_beside(traces))]]

    def plan_for(chosen: Choices) -> _native.Plan:
        for traces in first_traces(entries, chosen, trace):
            if (found := _native.plan(graphs(*traces), chosen)).fits:
                break
        return found

    with HOST, task("planning"):
        found = plan_for(chosen)
        if curve:
            with task("planning for each budget"):
                _native.add_curve(found, lambda budget: plan_for(chosen._replace(budget=text(budget))))
        return found
