"""From an exported program to a graph."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .. import _native
from .._arrays import short_name, type_of
from .._dims import Types
from ..errors import Error, TraceError
from . import elementwise, layers, movement, reductions, source
from .value import Builder, Call, Value

OPERATORS = elementwise.TABLE | layers.TABLE | movement.TABLE | reductions.TABLE


def name_of(target: object) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def decompositions() -> dict[Any, Any]:
    """Torch's own definitions of the operators that have none here."""
    table = torch.export.default_decompositions().materialize()
    return {target: definition for target, definition in table.items() if name_of(target) not in OPERATORS}


def lower(
    exported: ExportedProgram,
    inputs: Types,
    outputs: list[str],
    owned: Mapping[str, tuple[str, torch.Tensor]],
    changed: set[str],
    is_training: bool,
    seed: int,
) -> _native.Graph:
    """`owned` has the name and the tensor at each path of the root. `changed` gains the names that the graph changes."""
    builder, signature, input_names = Builder(seed), exported.graph_signature, iter(inputs)
    mutations = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    slots = {owned[it.target][0] for it in signature.output_specs if it.kind in mutations and it.target}
    if slots - changed and not is_training:
        raise TraceError(f"the module changes `{min(slots - changed)}` in evaluation mode; only a training step may")
    changed |= slots
    nodes = {node.name: node for node in exported.graph.nodes}
    declared: dict[str, Value] = {}
    values: dict[Node, Any] = {}
    for spec in signature.input_specs:
        node = nodes[spec.arg.name]
        if spec.kind == InputKind.USER_INPUT:
            values[node] = builder.value(builder.tracer.input(next(input_names), *type_of(node.meta["val"])))
        elif spec.target in owned:
            name, tensor = owned[spec.target]
            builder.tracer.enter(name.rpartition(".")[0])
            if name not in declared:
                declared[name] = declare(builder, name, tensor, name in slots, name in changed)
            values[node] = declared[name]
        else:
            values[node] = builder.constant({**exported.state_dict, **exported.constants}[spec.target or ""])

    *body, end = exported.graph.nodes
    needed = ancestors(end)
    for node in (it for it in body if it.op != "placeholder" and it in needed):
        builder.tracer.enter(layer_of(node))
        try:
            values[node] = evaluate(builder, node, values)
        except Error as error:
            place = f" in `{layer_of(node)}`" if layer_of(node) else ""
            raise TraceError(f"cannot compile {node.target}{place}: {error}{source.of_node(node)}") from None

    output_names = iter(outputs)
    for result, node in zip(signature.output_specs, end.args[0]):
        if result.kind == OutputKind.USER_OUTPUT:
            builder.tracer.output(next(output_names), values[node].number)
        elif result.kind in mutations and result.target:
            builder.tracer.commit(declared[owned[result.target][0]].number, values[node].number)
    return builder.tracer.finish()


def declare(builder: Builder, name: str, tensor: torch.Tensor, is_slot: bool, may_change: bool) -> Value:
    # Integers are positions and masks. As constants, they are checked while compiling.
    if not tensor.is_floating_point() and not may_change:
        return builder.constant(tensor)
    is_buffer = not isinstance(tensor, torch.nn.Parameter)
    return builder.value(builder.tracer.parameter(name, *type_of(tensor), is_buffer, is_slot))


def ancestors(end: Node) -> set[Node]:
    found, pending = set(), [end]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node.all_input_nodes)
    return found


def layer_of(node: Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return layer_name(paths[-1]) if paths else ""


def layer_name(path: str) -> str:
    """What the user calls a path of the root."""
    return path.removeprefix("owned.").removeprefix("module").lstrip(".")


def evaluate(builder: Builder, node: Node, values: Mapping[Node, Any]) -> Any:
    args: Any
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    expected = node.meta.get("val")
    if node.target is operator.getitem:
        result = args[0][args[1]] if args[1] < len(args[0]) else None
        if result is None:
            raise TraceError(f"result {args[1]} of {node.all_input_nodes[0].target} is not supported")
    elif name_of(node.target) in OPERATORS and not has_unknown_size(expected):
        later = node.target._schema.arguments[len(args) :]  # type: ignore[union-attr]
        arguments = (*args, *(kwargs.get(it.name, it.default_value) for it in later))
        result = OPERATORS[name_of(node.target)](Call(builder, node), *arguments)
    elif has_unknown_size(expected):
        raise TraceError("what it gives depends on a tensor's values; use torch.where or a mask instead")
    else:
        raise TraceError("the operator is not supported; write it with others")
    if not isinstance(expected, torch.Tensor):
        return result
    if result.shape != tuple(expected.shape):
        raise TraceError(f"these arguments are not supported: it gives {result.shape}, not {tuple(expected.shape)}")
    return result.to(short_name(expected.dtype))


def has_unknown_size(value: Any) -> bool:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes)
