"""Training steps, with the forward pass, the loss, the gradients and the update in one plan."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._choices import Precision, Target, choices
from ._dims import Dims, Ranges, types_of, usual_axes
from ._nesting import by_name, spread, take_apart
from ._session import Entry, Session
from ._trace import Source
from .errors import InputError

if TYPE_CHECKING:
    import torch

    from ._torch.capture import Capture
    from ._torch.recipe import Ema

LOSS = "loss"
# No argument of `forward` can have this name.
TARGET = "(target)"


class Trainer:
    """Trains a module on a device, in memory that is fixed here.

    Whenever the script looks at the module, the loss or the optimiser it sees the present values, and whatever it
    changes there counts from the next step: weights, modes, attributes, the optimiser's numbers and its state.

    Args:
        module: The model.
        example: `(x, target)`, whose shapes size the memory. `x` is an input, a tuple of positional inputs or a dict
            of keyword inputs, and `target` may be None. Other batch sizes work too.
        loss: Any traceable `loss(output, target)` that gives one number. With None, the module's output is the loss or
            has it under "loss".
        optimizer: One of torch.optim's. Parameters that it lacks, or that need no gradient, are frozen.
        clip_grad_norm: As `clip_grad_norm_` with this limit, before each update.
        accumulate: Every so many steps one updates the weights, with the mean of their gradients.
        ema: An `AveragedModel`, or a copy of the module and a decay. Each update moves it towards the module.

    The other arguments are those of `compile`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        example: Sequence[Any],
        *,
        loss: Callable[..., torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        ema: Ema | None = None,
        budget: str | float | None = None,
        dims: Ranges | None = None,
        precision: Precision = "f32",
        target: Target = "device",
        device: str | int | None = None,
        tune: bool = False,
    ) -> None:
        self._capture, self._step, self._predict = training(
            module, example, loss, optimizer, dims, clip_grad_norm, accumulate, ema
        )
        chosen = choices(budget, precision, target, device, tune)
        self._session = Session([self._step, self._predict], self._capture.mirror, chosen)

    @property
    def plan(self) -> _native.Plan:
        """The plan of a step. Its memory is that of `predict` and of all other shapes too."""
        return self._session.plan()

    @overload
    def step(self, x: Any, target: Any = None, *, return_output: Literal[False] = False) -> float: ...
    @overload
    def step(self, x: Any, target: Any = None, *, return_output: Literal[True]) -> tuple[float, Any]: ...
    def step(self, x: Any, target: Any = None, *, return_output: bool = False) -> float | tuple[float, Any]:
        """Updates the weights once, and gives the loss from before, with the module's output if that is asked for.

        A step whose loss is not finite, or that has a label out of range, raises `InputError` and changes nothing.
        """
        results = self._session.call(
            self._step, arguments_of(self._capture, x) | {TARGET: target}, None if return_output else LOSS
        )
        return (float(results[LOSS]), results["output"]) if return_output else float(results)

    def predict(self, x: Any = (), /, **kwargs: Any) -> Any:
        """The module's output in evaluation mode, with the weights as they are now."""
        return self._session.call(self._predict, arguments_of(self._capture, x) | kwargs)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of the module's `state_dict()`, which later steps leave as it is."""
        return copy.deepcopy(self._capture.module.state_dict())

    def write_back(self) -> None:
        """Fetches all that training has changed now, and not when the script looks: a lost device then loses nothing."""
        self._capture.mirror.fetch_all()


def training(
    module: torch.nn.Module,
    example: Sequence[Any],
    loss: Callable[..., torch.Tensor] | None,
    optimizer: torch.optim.Optimizer,
    dims: Ranges | None,
    clip_grad_norm: float | None,
    accumulate: int,
    ema: Ema | None,
) -> tuple[Capture, Entry, Entry]:
    """What is to be traced for a step, and for a prediction."""
    from ._torch.capture import Capture, Inference, Step
    from ._torch.recipe import Recipe

    if not isinstance(example, tuple | list) or len(example) != 2:
        raise InputError("the example must be `(x, target)`; give None where there is no target")
    capture = Capture(module, loss, len(spread(example[0])[0]))

    def entry(source: Source, arguments: dict[str, Any]) -> Entry:
        arrays: dict[str, Any] = {}
        source.take(take_apart(arguments, "", arrays))
        types = types_of(arrays)
        return Entry(source, Dims(types, usual_axes(types), dims or {}))

    recipe, arguments = (
        Recipe(capture.inner, optimizer, clip_grad_norm, accumulate, ema),
        arguments_of(capture, example[0]),
    )
    step = entry(Step(capture, recipe, TARGET, LOSS), arguments | {TARGET: example[1]})
    return capture, step, entry(Inference(capture, []), arguments)


def arguments_of(capture: Capture, x: Any) -> dict[str, Any]:
    return by_name(capture.positions, *spread(x))
