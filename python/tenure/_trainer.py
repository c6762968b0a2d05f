"""Training steps, with the forward pass, the loss, the gradients and the update in one plan."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._arrays import unpack
from ._choices import Choices, Precision, Target, text
from ._dims import Dims, Ranges, Types, usual_axes
from ._entry import Entry, Planner
from ._model import types_of
from ._nesting import Outline, by_name, constants, spread, take_apart
from .errors import Error, InputError, TraceError

if TYPE_CHECKING:
    import torch

LOSS = "loss"
# No argument of `forward` can have this name.
TARGET = "(target)"


class Trainer:
    """Trains a copy of a module's weights on a device, in memory that is fixed here.

    Steps take each submodule in the mode that it has now, so call `module.train()` first, and `eval()` on the batch
    norms that are to stay frozen.

    Args:
        module: The model.
        example: `(x, target)`, whose shapes size the memory. `x` is an input, a tuple of positional inputs or a dict
            of keyword inputs, and `target` may be None. Other batch sizes work too.
        loss: Any traceable `loss(output, target)` that gives one number. With None, the module's output is the loss or
            has it under "loss".
        optimizer: An SGD, Adam or AdamW. Its state is taken over, and its `param_groups` are read at each step, so
            schedulers work. Parameters that it lacks, or that need no gradient, are frozen.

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
        from ._torch.capture import Capture
        from ._torch.optimizer import Groups

        if not isinstance(example, tuple | list) or len(example) != 2:
            raise InputError("the example must be `(x, target)`; give None where there is no target")
        self._capture = capture = Capture(module, loss)
        self._groups = Groups(optimizer, capture.names)
        count = len(spread(example[0])[0])
        self._positions = capture.positions(count)

        def planner(arguments: dict[str, Any], tracer: Callable[[Outline], Any]) -> tuple[dict[str, Any], Planner]:
            arrays: dict[str, Any] = {}
            outline = take_apart(arguments, "", arrays)
            types = types_of(arrays)
            return constants(outline), Planner(tracer(outline), Dims(types, usual_axes(types), dims or {}), False)

        def stepping(outline: Outline) -> Callable[[Types], tuple[_native.Graph, Outline]]:
            forward = capture.training(outline, count, TARGET)

            def trace(types: Types) -> tuple[_native.Graph, Outline]:
                graph, results = forward(types)
                for name in (it for _, _, names in self._groups.members for it in names if it in capture.changed):
                    raise TraceError(
                        f"`{name}` is trained, and `forward` also changes it in place\n"
                        "  compute with a constrained copy of it, or leave it out of the optimiser"
                    )
                return graph.trained(self._groups.members), results

            return trace

        planners = [
            planner(self._arguments(example[0]) | {TARGET: example[1]}, stepping),
            planner(self._arguments(example[0]), lambda outline: capture.inference(outline, count, [])),
        ]
        choices = Choices(text(budget), precision, target, text(device), tune)
        weights = capture.weights() + self._groups.state()
        self._runner = _native.Runner([it.graph for _, it in planners], weights, choices)
        self._step, self._predict = (Entry(self._runner, fixed, it.results, it) for fixed, it in planners)

    @property
    def plan(self) -> _native.Plan:
        """The plan of a step. Its memory is that of `predict` and of all other shapes too."""
        return self._runner.plan()

    @overload
    def step(self, x: Any, target: Any = None, *, return_output: Literal[False] = False) -> float: ...
    @overload
    def step(self, x: Any, target: Any = None, *, return_output: Literal[True]) -> tuple[float, Any]: ...
    def step(self, x: Any, target: Any = None, *, return_output: bool = False) -> float | tuple[float, Any]:
        """Updates the weights once, and gives the loss from before, with the module's output if that is asked for.

        A step whose loss is not finite, or that has a label out of range, raises `InputError` and changes nothing.
        """
        with self._groups.step() as settings:
            results = self._step(self._arguments(x) | {TARGET: target}, settings, None if return_output else LOSS)
        return (float(results[LOSS]), results["output"]) if return_output else float(results)

    def predict(self, x: Any = (), /, **kwargs: Any) -> Any:
        """The module's output in evaluation mode, with the weights as they are now."""
        return self._predict(self._arguments(x) | kwargs)

    def state_dict(self) -> OrderedDict[str, torch.Tensor]:
        """The weights and buffers as they are now, for `module.load_state_dict` or `torch.save`."""
        state = self._capture.module.state_dict(keep_vars=True)
        for key, tensor in state.items():
            if id(tensor) in self._capture.names:
                state[key] = self._read(self._capture.names[id(tensor)], tensor)
        return state  # type: ignore[return-value]

    def write_back(self) -> None:
        """Copies all that training has changed into the module, the loss and the optimiser, to checkpoint them."""
        for name, tensor in self._capture.tensors.items():
            tensor.detach().copy_(self._read(name, tensor))
        self._groups.write_back(self._runner)

    def _read(self, name: str, like: torch.Tensor) -> torch.Tensor:
        packed = self._runner.read(name)
        if packed is None:
            raise Error(f"`{name}` was not part of the module when the trainer was made")
        return unpack(packed, like)

    def _arguments(self, x: Any) -> dict[str, Any]:
        return by_name(self._positions, *spread(x))
