"""Keeps what a module says about its gradients, which exporting would drop without a word."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import TraceError
from . import source

HIDDEN_CHANGE = "an activation is changed in place behind autograd's back; write `x + (new - x).detach()`, or clone it"
NO_HOOKS = (
    ", and no Python runs during a step's backward pass\n"
    "  remove the hook; `x * k + (x * (1 - k)).detach()` in `forward` scales a gradient by k"
)
IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class ShowDataAccess(torch.overrides.TorchFunctionMode):
    """Spells `.data`, and what is done without gradients, with operators that exporting sees."""

    def __init__(self, differentiates: bool, owned: Iterable[torch.Tensor]) -> None:
        self._differentiates, self._owned = differentiates, {memory_of(it): it for it in owned}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, field, kwargs = getattr(func, "__name__", ""), getattr(func, "__self__", None), kwargs or {}
        if field is torch.Tensor.data and name == "__get__":
            return args[0].detach()
        is_assigned, has_no_grad = field is torch.Tensor.data, not torch.is_grad_enabled()
        if is_assigned:
            func = assign_data
        if not self._differentiates:
            return func(*args, **kwargs)
        if name in ("register_hook", "register_post_accumulate_grad_hook", "retain_grad"):
            raise source.refusal(f"`{name}` asks for a hook on a gradient{NO_HOOKS}")
        is_in_place = is_assigned or name in IN_PLACE_OPERATORS or name.endswith("_") and not name.endswith("__")
        is_owned = bool(args) and isinstance(args[0], torch.Tensor) and memory_of(args[0]) in self._owned
        if name == "requires_grad_" or field is torch.Tensor.requires_grad and name == "__set__":
            if is_owned and args[0].requires_grad != (*args, kwargs.get("requires_grad", True))[1]:
                raise source.refusal(
                    "a weight's requires_grad changes during the step; use detach() or no_grad instead"
                )
        elif is_in_place and (is_assigned or has_no_grad or is_owned and self._is_detached(args[0])):
            if (is_assigned or has_no_grad) and args and getattr(args[0], "grad_fn", None):
                raise source.refusal(HIDDEN_CHANGE)
            others, kwargs = tree_map_only(torch.Tensor, stopped, (args[1:], kwargs))
            args = (*args[:1], *others)
        elif has_no_grad:
            operands = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
            if any(it.requires_grad for it in operands):
                # A view stays one, so that a write reaches its tensor.
                viewed, result = set(map(memory_of, operands)), func(*args, **kwargs)
                return tree_map_only(torch.Tensor, lambda it: it if memory_of(it) in viewed else stopped(it), result)
        return func(*args, **kwargs)

    def _is_detached(self, x: torch.Tensor) -> bool:
        """Of one that has a stored tensor's memory: whether a write to it leaves that tensor's history alone."""
        own = self._owned[memory_of(x)]
        return x is not own and x._base is not own


def assign_data(x: torch.Tensor, new: torch.Tensor) -> None:
    x.detach().copy_(new)


def memory_of(x: torch.Tensor) -> int:
    # Inside `vmap`, a tensor is a wrapper with no memory.
    return torch.func.debug_unwrap(x).untyped_storage()._cdata


def stopped(x: torch.Tensor) -> torch.Tensor:
    return stop_gradient(x.detach()) if x.is_floating_point() else x


@torch.library.custom_op("tenure::stop_gradient", mutates_args=())
def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


stop_gradient.register_fake(lambda x: torch.empty_like(x))


def mark_stops(exported: ExportedProgram) -> None:
    """Follows each `detach`, and each result of a `no_grad` block, with an operator that decomposing leaves alone."""
    for module in exported.graph_module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in filter(stops_gradient, list(module.graph.nodes)):
            with module.graph.inserting_after(node):
                stop = module.graph.call_function(torch.ops.tenure.stop_gradient.default, (node,))
            stop.meta = dict(node.meta)
            # The signature knows outputs by their nodes' names.
            with module._set_replace_hook(exported.graph_signature.get_replace_hook()):
                node.replace_all_uses_with(stop, delete_user_cb=functools.partial(operator.is_not, stop))
        module.recompile()


def stops_gradient(node: torch.fx.Node) -> bool:
    block = node.args[0] if node.target is operator.getitem else None
    if isinstance(block, torch.fx.Node) and block.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        stops = not block.args[0]
    else:
        stops = node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)
        if stops and is_written(node):
            # An update of a weight must reach the weight, and not a copy.
            stops = node.all_input_nodes[0].op != "placeholder"
            if stops and len(node.all_input_nodes[0].users) > 1:
                raise TraceError(HIDDEN_CHANGE + source.of_node(node))
    value = node.meta.get("val")
    return stops and isinstance(value, torch.Tensor) and value.is_floating_point()


def is_written(node: torch.fx.Node) -> bool:
    """Whether an operator works in place on the tensor, or on a view of it."""
    for user in node.users:
        if isinstance(user.target, torch._ops.OpOverload) and user.args[0] is node:
            alias = user.target._schema.arguments[0].alias_info
            if alias and (alias.is_write or is_written(user)):
                return True
    return False


def history(*last: Any) -> set[Any]:
    """The nodes of autograd's graph, from these `grad_fn`s back."""
    seen, pending = set(), [*last]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return seen


def leaves(*last: Any) -> list[torch.Tensor]:
    return [node.variable for node in history(*last) if node.name() == "torch::autograd::AccumulateGrad"]


def refuse_custom_functions(results: Iterable[torch.Tensor]) -> None:
    """Those of which only the forward half was traced, so that their gradient could be another."""
    for node in history(*(it.grad_fn for it in results)):
        if isinstance(node, torch.autograd.function.BackwardCFunction) and "_tenure_" not in type(node).__name__:
            name = type(node).__name__.removesuffix("Backward")
            raise TraceError(
                f"the backward of the autograd.Function `{name}` cannot be traced\n"
                f"  if it is your own, call it as `{name}.apply(...)`; else write it with tensor operations"
            )


def refuse_hooks(name: str, *hooks: Mapping[int, Any] | None) -> None:
    for hook in (it for registered in hooks for it in (registered or {}).values()):
        cause, _, way_out = NO_HOOKS.partition("\n")
        raise TraceError(f"{name} has a hook on its gradient{cause}{source.line_of(hook)}\n{way_out}")
