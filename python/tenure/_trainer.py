"""Training steps, with the forward pass, the loss, the gradients and the update in one plan."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._choices import Choices, Precision, Target, text
from ._dims import Dims, Ranges, types_of, usual_axes
from ._nesting import by_name, spread, take_apart
from ._session import Entry, Session
from ._trace import Source
from .errors import InputError

if TYPE_CHECKING:
    import torch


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
        optimizer: An SGD, Adam or AdamW. Parameters that it lacks, or that need no gradient, are frozen.

    The other arguments are those of `compile`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        example: Sequence[Any],
        *,
        loss: Callable[..., torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer,
        budget: str | float | None = None,
        dims: Ranges | None = None,
        precision: Precision = "f32",
        target: Target = "device",
        device: str | int | None = None,
        tune: bool = False,
    ) -> None:
        from ._torch.capture import Capture, Inference, Step

        if not isinstance(example, tuple | list) or len(example) != 2:
            raise InputError("the example must be `(x, target)`; give None where there is no target")
        self._capture = capture = Capture(module, loss, len(spread(example[0])[0]))

        def entry(source: Source, arguments: dict[str, Any]) -> Entry:
            arrays: dict[str, Any] = {}
            source.take(take_apart(arguments, "", arrays))
            types = types_of(arrays)
            return Entry(source, Dims(types, usual_axes(types), dims or {}))

        self._step = entry(Step(capture, optimizer, TARGET, LOSS), self._arguments(example[0]) | {TARGET: example[1]})
        self._predict = entry(Inference(capture, []), self._arguments(example[0]))
        choices = Choices(text(budget), precision, _native.Target(os.fspath(target)), text(device), tune)
        self._session = Session([self._step, self._predict], capture.mirror, choices)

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
        results = self._session.call(self._step, self._arguments(x) | {TARGET: target}, None if return_output else LOSS)
        return (float(results[LOSS]), results["output"]) if return_output else float(results)

    def predict(self, x: Any = (), /, **kwargs: Any) -> Any:
        """The module's output in evaluation mode, with the weights as they are now."""
        return self._session.call(self._predict, self._arguments(x) | kwargs)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of the module's `state_dict()`, which later steps leave as it is."""
        return copy.deepcopy(self._capture.module.state_dict())

    def write_back(self) -> None:
        """Fetches all that training has changed now, and not when the script looks: a lost device then loses nothing."""
        self._capture.mirror.fetch_all()

    def _arguments(self, x: Any) -> dict[str, Any]:
        return by_name(self._capture.positions, *spread(x))
