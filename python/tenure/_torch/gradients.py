"""Keeps what a module says about its gradients, which exporting would drop without a word."""

from __future__ import annotations

import operator

import torch
from torch.export import ExportedProgram

from ..errors import TraceError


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
                node.replace_all_uses_with(stop, delete_user_cb=stop.__ne__)
        module.recompile()


def stops_gradient(node: torch.fx.Node) -> bool:
    block = node.args[0] if node.target is operator.getitem else None
    if isinstance(block, torch.fx.Node) and block.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        stops = not block.args[0]
    else:
        stops = node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)
    value = node.meta.get("val")
    return stops and isinstance(value, torch.Tensor) and value.is_floating_point()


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
