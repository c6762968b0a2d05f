"""Runs an optimiser's own `step` for one weight without its elements, and notes the calls and the numbers in them.

So Python computes with the counts of steps and the settings, in double precision as it always does, and the device gets
the results as an input.
"""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from .. import _native
from .._arrays import type_of
from ..errors import Error, TraceError
from .exporting import home_of
from .lower import compute
from .number_inputs import TAKE_TENSORS
from .operators import decompositions
from .symbols import Symbols
from .value import Builder
from .watch import plain_torch, unwatched

# The entries of torch's state that no gradient reaches. They stay on the host.
SCALARS = ("step", "mu_product", "eta", "mu")
# The functions whose numbers can be inputs.
ARITHMETIC = (TAKE_TENSORS - {"pow"}) | {"addcmul", "addcdiv", "addmm", "setitem"}
# One tensor at a time, in plain operators.
PLAINLY = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
# By a call's operands, its result. None stands for its first operand.
RESULTS: dict[Any, tuple[torch.Size, torch.dtype] | None] = {}


class Operand(NamedTuple):
    position: int
    shape: torch.Size
    dtype: torch.dtype


class Setting(NamedTuple):
    position: int


class Noted(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Rehearsal(torch.overrides.TorchFunctionMode):
    def __init__(self, optimizer: torch.optim.Optimizer, group: int, weight: Tensor, state: Mapping[str, Any]) -> None:
        # After the step, the entries that stay on the host.
        self.scalars = {key: it.cpu().clone() for key, it in state.items() if key in SCALARS}
        self.slots = {key: hollow(it) for key, it in state.items() if key not in SCALARS}
        self.numbers = [0.0]
        self._calls: list[Noted] = []
        weight, gradient = hollow(weight), hollow(weight)
        weight.grad = gradient
        self._tensors = [weight, gradient, *self.slots.values()]
        twin = twin_of(optimizer, group, weight)
        twin.state[weight] = self.scalars | self.slots
        step = type(twin).step
        try:
            with self, patch.dict(inspect.unwrap(step).__globals__, max=greater):
                # Without its hooks.
                (step.__wrapped__ if getattr(step, "hooked", False) else step)(twin)  # type: ignore[attr-defined]
        except Error:
            raise
        except Exception as error:
            raise TraceError(f"the update of {type(twin).__name__} cannot be traced: {error!r}") from error
        self.scalars = {key: twin.state[weight][key] for key in self.scalars}
        self._ends = [self._operand(it) for it in (weight, *map(twin.state[weight].get, self.slots))]

    def is_like(self, other: Rehearsal) -> bool:
        return (self._calls, self._ends, list(self.slots)) == (other._calls, other._ends, list(other.slots))

    def graph(self) -> _native.Graph:
        """As a `TracedGroup` has it."""
        weight, gradient, *slots = (
            torch.empty(it.shape, dtype=it.dtype) for it in self._tensors[: 2 + len(self.slots)]
        )
        examples = {"weight": weight, "gradient": gradient, "(numbers)": torch.empty(len(self.numbers))}
        examples |= dict(zip(self.slots, slots))
        with torch.no_grad(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            functional = torch.func.functionalize(lambda *tensors: self._replay(*tensors))
            traced = make_fx(functional, decompositions(), tracing_mode="fake")(*examples.values())
        builder, (*nodes, end) = Builder(False), traced.graph.nodes
        inputs = (builder.value(builder.tracer.input(name, *type_of(it))) for name, it in examples.items())
        values = dict(zip(nodes, inputs))
        compute(builder, Symbols(builder, {}), nodes, values)
        for name, node in zip(("weight", *self.slots), end.args[0], strict=True):
            builder.tracer.output(name, values[node].number)
        return builder.tracer.finish()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if not any(map(is_hollow, (*args, *kwargs.values()))) or getattr(func, "__self__", None) is Tensor.grad:
            return func(*args, **kwargs)
        if func is Tensor.item:
            # Python's arithmetic works on a tensor too.
            return args[0]
        count = len(self.numbers)
        describe = functools.partial(self._described, name in ARITHMETIC)
        call = Noted(func, tuple(map(describe, args)), tuple((key, describe(it)) for key, it in kwargs.items()))
        if call not in RESULTS:
            result = with_factors(func, args, kwargs)
            if not isinstance(result, Tensor) and func is not Tensor.__setitem__:
                del self.numbers[count:]
                return result
            RESULTS[call] = None if result is args[0] or result is None else (result.shape, result.dtype)
        self._calls.append(call)
        if (kind := RESULTS[call]) is None:
            return args[0]
        self._tensors.append(torch.empty(kind[0], dtype=kind[1], device="meta"))
        return self._tensors[-1]

    def _described(self, takes_inputs: bool, argument: Any) -> Any:
        if is_hollow(argument):
            return self._operand(argument)
        if isinstance(argument, Tensor) or takes_inputs and type(argument) in (int, float):
            self.numbers.append(float(argument))
            return Setting(len(self.numbers) - 1)
        return tuple(argument) if isinstance(argument, list) else argument

    def _operand(self, tensor: Any) -> Operand:
        return Operand(next(at for at, it in enumerate(self._tensors) if it is tensor), tensor.shape, tensor.dtype)

    def _replay(self, weight: Tensor, gradient: Tensor, numbers: Tensor, *slots: Tensor) -> list[Tensor]:
        """As torch's kernels do, each call computes in f32 and then rounds."""
        tensors = [it.clone() for it in (weight, gradient, *slots)]

        def given(argument: Any) -> Any:
            if isinstance(argument, Operand):
                return (
                    tensors[argument.position].float()
                    if argument.dtype == torch.bfloat16
                    else tensors[argument.position]
                )
            return numbers[argument.position] if isinstance(argument, Setting) else argument

        for call in self._calls:
            args = [given(it) for it in call.args]
            result = with_factors(call.func, args, {key: given(it) for key, it in call.kwargs})
            if kind := RESULTS[call]:
                tensors.append(result.to(kind[1]))
            elif args[0] is not (own := tensors[call.args[0].position]):
                own.copy_(args[0])
        return [tensors[it.position] for it in self._ends]


def with_factors(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The call, whose keywords that scale an operand may be tensors."""
    args, kwargs = list(args), dict(kwargs)
    if func is Tensor.__setitem__ and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
        return args[0].copy_(torch.where(args[1], args[2], args[0]))
    if func is Tensor.square_:
        # Torch cannot write this one without its change in place.
        return args[0].mul_(args[0].clone())
    for key, position in {"beta": 0, "alpha": 1, "value": 1}.items():
        if isinstance(kwargs.get(key), Tensor):
            args[position] = args[position] * kwargs.pop(key)
    return func(*args, **kwargs)


def greater(a: Any, b: Any) -> Any:
    """Python's `max`, also for what `item` has left a tensor."""
    return b.clamp(min=a) if is_hollow(b) else a.clamp(min=b) if is_hollow(a) else max(a, b)


def hollow(tensor: Tensor) -> Tensor:
    with plain_torch():
        return torch.empty(unwatched(tensor).shape, dtype=unwatched(tensor).dtype, device="meta")


def is_hollow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def twin_of(optimizer: torch.optim.Optimizer, group: int, weight: Tensor) -> Any:
    """An optimiser with the options of one group, that weight alone, and no state."""
    twin, options = object.__new__(type(optimizer)), optimizer.param_groups[group]
    plain = {key: value for key, value in PLAINLY.items() if key in options}
    vars(twin).update(vars(optimizer), param_groups=[options | plain | {"params": [weight]}], state=defaultdict(dict))
    return twin


def first_state(optimizer: torch.optim.Optimizer, group: int, weight: Tensor) -> dict[str, Tensor]:
    """What the optimiser makes before a weight's first update."""
    with plain_torch(), torch.inference_mode(False), torch.no_grad():
        own = torch.empty_like(unwatched(weight), device=home_of(unwatched(weight)))
        own.grad = torch.empty_like(own)
        twin = twin_of(optimizer, group, own)
        twin._init_group(
            twin.param_groups[0], *([] for _ in range(len(inspect.signature(twin._init_group).parameters) - 1))
        )
        return dict(twin.state[own])
