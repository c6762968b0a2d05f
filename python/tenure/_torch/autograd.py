"""Gradients that the model takes or gives itself: `torch.autograd.grad`, and the backward of an `autograd.Function`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import function
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction

from ..errors import TraceError
from . import gradients, source
from .holders import is_a
from .value import Call, Table, Value, placeholder_op

TABLE = Table()
# Keeps torch from taking two calls for one.
TAGS = itertools.count()
# The tensors that this trace's functions have put on their contexts, each with its version then and the function.
NOTED: list[tuple[Tensor, int, str]] = []
TORCHS_APPLY = inspect.getattr_static(torch.autograd.Function, "apply")


class NeedsGradients(BaseException):
    """The trace must start again, as one that differentiates."""


@placeholder_op
def inner_gradients(results: list[Tensor], seeds: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(it) for it in operands]


@placeholder_op
def marked(x: Tensor, sources: list[Tensor], tag: int) -> Tensor:
    """`x`, as a tensor of its own. It needs a gradient if one of the sources does."""
    return torch.empty_like(x)


@placeholder_op
def with_gradients(
    results: list[Tensor], seeds: list[Tensor], operands: list[Tensor], own: list[Tensor]
) -> list[Tensor]:
    """The results. The operands' `own` gradients are computed from `seeds`, which stand for those of the results."""
    return [torch.empty_like(it) for it in results]


TABLE.add("tenure.marked", lambda call, x, *_: x.detach().marked())


@TABLE.defines("tenure.inner_gradients")
def differentiate(call: Call, results: Sequence[Value], seeds: Sequence[Value], operands: Sequence[Value]) -> Any:
    found = call.builder.tracer.gradients(pairs(results, seeds), [it.number for it in operands])
    return [call.builder.value(it) for it in found]


@TABLE.defines("tenure.with_gradients")
def tie(call: Call, results: Sequence[Value], seeds: Sequence[Value], *operands: Sequence[Value]) -> Any:
    call.builder.tracer.give_gradients(pairs(results, seeds), pairs(*operands))
    return results


def pairs(firsts: Sequence[Value], seconds: Sequence[Value]) -> list[tuple[int, int]]:
    return [(a.number, b.number) for a, b in zip(firsts, seconds, strict=True)]


def differentiated_at(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """The nodes at which the model takes a gradient."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.tenure.inner_gradients.default)
    return {operand for call in calls for operand in call.args[2]}


class InnerGradients(torch.overrides.TorchFunctionMode):
    def __init__(self, differentiates: bool) -> None:
        self._differentiates = differentiates

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.backward, Tensor.backward):
            raise source.refusal(
                "`backward()` inside `forward` or the loss cannot be traced\n  use torch.autograd.grad"
            )
        if func is not torch.autograd.grad:
            return func(*args, **(kwargs or {}))
        if not self._differentiates:
            raise NeedsGradients
        return inner_grad(*args, **(kwargs or {}))


def inner_grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise source.refusal("`is_grads_batched` is not supported\n  take the gradients in a loop")
    given = [grad_outputs] * len(outputs) if grad_outputs is None or is_a(grad_outputs, Tensor) else grad_outputs
    if not all(it.requires_grad for it in (*outputs, *inputs)):
        raise source.refusal("`torch.autograd.grad` is given a tensor that does not require grad")
    if any(seed is None and it.numel() != 1 for it, seed in zip(outputs, given)):
        raise source.refusal("`torch.autograd.grad` needs `grad_outputs` for more than one number")
    seeds = [
        torch.ones_like(it) if seed is None else seed.to(it.dtype) for it, seed in zip(outputs, given, strict=True)
    ]
    gradients.refuse_custom_functions(outputs)
    reached = gradients.history(*(get_gradient_edge(it).node for it in outputs))
    is_used = [get_gradient_edge(it).node in reached or options.get("materialize_grads") for it in inputs]
    if not all(is_used) and not options.get("allow_unused"):
        raise source.refusal("`torch.autograd.grad` is given an input that was not used\n  set allow_unused=True")
    found = inner_gradients(list(outputs), seeds, list(inputs))
    found = found if options.get("create_graph") else [it.detach() for it in found]
    return tuple(it if used else None for it, used in zip(found, is_used))


class Context(function.FunctionCtx):
    """What the two halves of a function share."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]

    def set_output_grad_dtype(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def own_gradients() -> Iterator[None]:
    """Traces both halves of each function, the second at once after the first."""
    try:
        with patch.object(torch.autograd.Function, "apply", classmethod(apply)):
            yield
        for name in (name for tensor, version, name in NOTED if tensor._version != version):
            raise TraceError(f"`{name}` keeps a tensor on its `ctx` that is later changed in place\n  keep a clone")
    finally:
        NOTED.clear()


def followed_apply(value: Any) -> Any:
    """For a function's `apply` that the script has kept in a variable, what traces both halves."""
    is_apply = is_a(value, types.BuiltinMethodType) and is_a(value.__self__, function.FunctionMeta)
    return functools.partial(apply, value.__self__) if is_apply and value.__name__ == "apply" else value


def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if cls is CheckpointFunction:
        # A budget decides what is computed again.
        return args[0](*args[2:])
    is_followed = source.is_users_module(cls.__module__) or cls.__name__ == "ApplyTemplate"
    if is_followed and kwargs:
        args, kwargs = by_position(cls, args, kwargs), {}
    needs = tuple(is_followed and is_a(it, Tensor) and it.requires_grad for it in args)
    if not (any(needs) and torch.is_grad_enabled()):
        return TORCHS_APPLY.__get__(None, cls)(*args, **kwargs)
    context = Context()
    context.needs_input_grad = needs
    operands = [it for it, is_needed in zip(args, needs) if is_needed]
    given = [it.detach().clone() if is_needed else it for it, is_needed in zip(args, needs)]
    result = forward_half(cls, context, given)
    outputs = list(result) if is_a(result, tuple) else [result]

    fixed = set(map(id, context.non_differentiable))
    varying = [
        at for at, it in enumerate(outputs) if is_a(it, Tensor) and it.is_floating_point() and id(it) not in fixed
    ]
    if not varying:
        return result
    results = {at: marked(outputs[at], operands, next(TAGS)) for at in varying}
    seeds = {at: marked(torch.zeros_like(outputs[at]), [], next(TAGS)) for at in varying}
    dirty = {id(copy): it for copy, it in zip(given, args) if any(copy is other for other in context.dirty_tensors)}
    # What backward reads keeps its history, for the next derivative.
    known = {id(outputs[at]): it for at, it in results.items()}
    known |= {id(copy): it for copy, it in zip(given, args) if id(copy) not in dirty}
    context.saved_tensors = tuple(it if it is None else known.get(id(it), it).clone() for it in context.to_save)
    own = backward_half(
        cls, context, args, [seeds[at].clone() if at in seeds else zeros_like(it) for at, it in enumerate(outputs)]
    )

    tied = with_gradients([*results.values()], [*seeds.values()], [args[at] for at in own], [*own.values()])
    outside = {id(copy): it for copy, it in zip(given, args)}
    for at, it in zip(varying, tied):
        inside = id(outputs[at])
        outputs[at] = outside[inside] = dirty[inside].copy_(it) if inside in dirty else it
    notes = tree_leaves([it for name, it in vars(context).items() if name not in Context.__annotations__])
    noted = [outside.get(id(it), it) for it in notes if is_a(it, Tensor)]
    NOTED.extend((it, it._version, cls.__name__) for it in noted)
    return tuple(outputs) if is_a(result, tuple) else outputs[0]


def takes_context(cls: Any) -> bool:
    """Whether its `forward` does, as it has no `setup_context`."""
    own, plain = (inspect.getattr_static(it, "setup_context") for it in (cls, torch.autograd.Function))
    return own is plain


def by_position(cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    skipped = int(takes_context(cls))
    bound = inspect.signature(cls.forward).bind(*[None] * skipped, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise source.refusal(f"`{cls.__name__}.forward` has keyword-only arguments\n  make them positional")
    return bound.args[skipped:]


def forward_half(cls: Any, context: Context, args: Sequence[Any]) -> Any:
    with torch.no_grad():
        if takes_context(cls):
            return cls.forward(context, *args)
        result = cls.forward(*args)
        cls.setup_context(context, by_position(cls, args, {}), result)
        return result


def backward_half(cls: Any, context: Context, args: Sequence[Any], seeds: Sequence[Any]) -> dict[int, Tensor]:
    """The gradients, by their arguments' positions."""
    half = cls.backward if cls.vjp is torch.autograd.Function.vjp else cls.vjp
    with torch.autocast("cpu", enabled=False):
        found = half(context, *seeds)
    found = found if is_a(found, tuple) else (found,)
    if any(context.needs_input_grad[len(found) :]):
        raise source.refusal(f"the backward of `{cls.__name__}` gives {len(found)} gradients for {len(args)} arguments")
    wanted = (at for at, is_needed in enumerate(context.needs_input_grad) if is_needed and found[at] is not None)
    return {at: found[at].sum_to_size(args[at].shape).to(args[at].dtype) for at in wanted}


def zeros_like(output: Any) -> Tensor | None:
    return torch.zeros_like(output) if is_a(output, Tensor) else None
