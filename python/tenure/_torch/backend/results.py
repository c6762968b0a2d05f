"""A piece's results. The host computes those that are Python's numbers, and takes the views that must stay views."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import TraceError
from ..gradients import memory_of
from ..holders import is_a
from ..symbols import SYMBOLIC
from .arguments import example_of, is_number

RESHAPING = ("t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_", "as_strided_", "resize_")


class Results:
    def __init__(self, graph: GraphModule, traced: Mapping[Node, Any]) -> None:
        """`traced` has the nodes' values at the end of a trace."""
        *nodes, end = graph.graph.nodes
        self._given, self._ends = graph.graph.find_nodes(op="placeholder"), end.args[0]
        # The script's code after the piece goes on in this mode.
        modes = [it.args[0] for it in nodes if it.target is torch._C._set_grad_enabled]
        self._mode = modes[-1] if modes else None
        # The nodes that give the very tensor of an earlier one, as those that work in place do.
        self._same: dict[Node, Node] = {}
        self._views: set[Node] = set()
        self._detached = {node for node, it in traced.items() if is_a(it, torch.Tensor) and not it.requires_grad}
        self._numeric = made_of_numbers(graph)
        self.from_device: list[Node] = []
        tensors = [it for it in end.all_input_nodes if is_a(traced.get(it), torch.Tensor) and it not in self._numeric]
        holders = Counter(memory for it in {*self._given, *tensors} for memory in memories_in(traced[it]))
        for node in tensors:
            root = self._root_of(node, traced) if holders[memory_of(traced[node])] > 1 else node
            self.from_device += [root] if root not in (*self._given, *self.from_device) else []
        if self._views and any(it.op == "call_method" and it.target in RESHAPING for it in nodes):
            raise TraceError(
                "the module returns a view, and also reshapes a tensor in place\n  write `x = x.t()` for `x.t_()`"
            )

    def of(self, arguments: Sequence[Any], from_device: Mapping[str, torch.Tensor]) -> Any:
        values = dict(zip(self._given, arguments)) | {it: laid_out(from_device[it.name], it) for it in self.from_device}
        results = torch.fx.map_arg(self._ends, lambda node: self._value(node, values))
        if self._mode is not None:
            torch._C._set_grad_enabled(bool(self._mode))
        return results

    def _value(self, node: Node, values: dict[Node, Any]) -> Any:
        if node in values or node in self._same:
            return values[node] if node in values else self._value(self._same[node], values)
        if node not in self._views and node not in self._numeric:
            return tree_map_only(SYMBOLIC, lambda it: self._size(it, values), example_of(node))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda it: self._value(it, values))
        function: Any = getattr(type(args[0]), str(node.target)) if node.op == "call_method" else node.target
        with torch.set_grad_enabled(node not in self._detached):
            values[node] = function(*args, **kwargs)
        return values[node]

    def _root_of(self, node: Node, traced: Mapping[Node, Any]) -> Node:
        """The node that made the memory which this one shares."""
        own = memories_in(traced[node])
        parent = next((it for it in node.all_input_nodes if not own.isdisjoint(memories_in(traced[it]))), None)
        if parent is None or not is_a(traced[node], torch.Tensor) and len(own) > 1:
            return node
        if traced[parent] is traced[node]:
            self._same[node] = parent
        elif (
            is_a(traced[parent], torch.Tensor)
            or len(memories_in(traced[parent])) == 1
            and self._is_split(parent, traced)
        ):
            self._views.add(node)
        else:
            return node
        return self._root_of(parent, traced)

    def _is_split(self, node: Node, traced: Mapping[Node, Any]) -> bool:
        """Whether its several results are views of one operand."""
        is_operator = not isinstance(node.target, torch._ops.HigherOrderOperator)
        return is_operator and any(memories_in(traced[node]) <= memories_in(traced[it]) for it in node.all_input_nodes)

    def _size(self, size: Any, values: Mapping[Node, Any]) -> Any:
        """Of a tensor that the host does not have."""
        known: dict[Any, Any] = {}
        for node in self._given:
            example, argument = example_of(node), values[node]
            pairs = zip(example.shape, argument.shape) if is_a(example, torch.Tensor) else [(example, argument)]
            known |= {it.node.expr: value for it, value in pairs if isinstance(it, SYMBOLIC)}
        if (value := size.node.expr.subs(known)).free_symbols:
            raise TraceError("the code needs a tensor's value as a number\n  leave out fullgraph=True")
        return size.node.pytype(value)


def made_of_numbers(graph: GraphModule) -> set[Node]:
    """Python's numbers among the arguments, and what follows from them alone. Dynamo returns a float in a tensor."""
    found: set[Node] = set()
    for node in graph.graph.nodes:
        value = example_of(node)
        if node.op == "placeholder":
            is_one = is_number(node) or not is_a(value, torch.Tensor)
        else:
            is_scalar = not is_a(value, torch.Tensor) or value.ndim == 0 and value.dtype == torch.float64
            is_one = is_scalar and bool(node.all_input_nodes) and found.issuperset(node.all_input_nodes)
        found.update([node] if is_one else [])
    return found


def left_to_the_host(graph: GraphModule) -> set[Node]:
    """The numbers that no tensor is computed from."""
    numbers, found = made_of_numbers(graph), set[Node]()
    for node in reversed(graph.graph.nodes):
        if node.op == "output" or node in numbers and node.op != "placeholder" and found.issuperset(node.users):
            found.add(node)
    return found


def memories_in(value: Any) -> set[int]:
    return {memory_of(it) for it in tree_leaves(value) if is_a(it, torch.Tensor)}


def laid_out(tensor: torch.Tensor, node: Node) -> torch.Tensor:
    """With its axes in the order in memory that PyTorch gives them, on which a later `view` may count."""
    strides: list[Any] = [it.node.hint if isinstance(it, torch.SymInt) else it for it in example_of(node).stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    with torch.enable_grad():
        if 0 in strides or (permuted := tensor.permute(order)).is_contiguous():
            return tensor
        return permuted.contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])
