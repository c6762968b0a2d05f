"""Keeps what a module says about its gradients, which exporting would drop without a word."""

from __future__ import annotations

import functools
import inspect
import operator
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from ..errors import TraceError
from . import source

HIDDEN_CHANGE = "an activation is changed in place behind autograd's back; write `x + (new - x).detach()`, or clone it"
IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class ShowDataAccess(torch.overrides.TorchFunctionMode):
    """Spells `.data`, which exporting does not see, with operators that it does."""

    def __init__(self, is_training: bool) -> None:
        self._is_training = is_training

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_data = getattr(func, "__name__", ""), getattr(func, "__self__", None) is torch.Tensor.data
        is_in_place = name in IN_PLACE_OPERATORS or name.endswith("_") and not name.endswith("__")
        is_hidden = is_data and name == "__set__" or is_in_place and not torch.is_grad_enabled()
        if self._is_training and is_hidden and args and getattr(args[0], "grad_fn", None):
            raise TraceError(HIDDEN_CHANGE + source.users_line(traceback.walk_stack(inspect.currentframe())))
        if is_data:
            return args[0].detach() if name == "__get__" else args[0].detach().copy_(args[1])
        return func(*args, **(kwargs or {}))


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


def refuse_custom_functions(loss: torch.Tensor) -> None:
    """Only the forward half of a `torch.autograd.Function` is traced, so its gradient could be another."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise TraceError(
                f"`{type(node).__name__.removesuffix('Backward')}` is an autograd.Function, whose own backward cannot "
                "be traced\n  write it with tensor operations and detach(); in place of checkpointing, give a budget"
            )
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
