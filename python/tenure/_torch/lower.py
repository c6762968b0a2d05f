"""From an exported program to a graph."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .. import _native
from .._arrays import Type, short_name, type_of
from .._dims import Types
from ..errors import Error, TraceError
from . import elementwise, layers, movement, reductions, source
from .value import Builder, Call
from .watch import plain_torch, present

OPERATORS = elementwise.TABLE | layers.TABLE | movement.TABLE | reductions.TABLE


def name_of(target: object) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def decompositions() -> dict[Any, Any]:
    """Torch's own definitions of the operators that have none here."""
    table = torch.export.default_decompositions().materialize()
    return {target: definition for target, definition in table.items() if name_of(target) not in OPERATORS}


class Stored(NamedTuple):
    """An input of the exported program that is a tensor of the script's, and not an argument."""

    name: str
    tensor: torch.Tensor
    # Whether its elements may be other ones at the next run.
    varies: bool


class Lowered(NamedTuple):
    graph: _native.Graph
    # Of the stored tensors, those that are parameters of the graph, and those that are compiled in.
    parameters: dict[str, Type]
    constants: list[str]
    # For each input after the arguments, its position on the tape and its type.
    numbers: list[tuple[int, str]]


def lower(
    exported: ExportedProgram, inputs: Types, stored: Sequence[Stored], outputs: list[str], is_training: bool
) -> Lowered:
    """The program takes the `inputs` and then the `stored` tensors. Those that it changes become slots."""
    builder, signature, (*body, end) = Builder(is_training), exported.graph_signature, exported.graph.nodes
    needed, nodes = ancestors(end), {node.name: node for node in body}
    slots = {nodes[it.target] for it in signature.output_specs if it.kind == OutputKind.USER_INPUT_MUTATION}
    given = [nodes[it.arg.name] for it in signature.input_specs if it.kind == InputKind.USER_INPUT]
    values: dict[Node, Any] = {}
    for node, name in zip(given, inputs):
        values[node] = builder.value(builder.tracer.input(name, *type_of(node.meta["val"])))
    parameters, constants = {}, []
    for node, (name, tensor, varies) in zip(given[len(inputs) :], stored, strict=True):
        if node not in needed and node not in slots:
            continue
        builder.tracer.enter(name.rpartition(".")[0])
        # Integers are positions and masks. As constants, they are checked while compiling.
        if not tensor.is_floating_point() and not varies and node not in slots:
            constants.append(name)
            with plain_torch():
                values[node] = builder.constant(present(tensor))
            continue
        parameters[name], is_buffer = type_of(node.meta["val"]), not isinstance(tensor, torch.nn.Parameter)
        values[node] = builder.value(builder.tracer.parameter(name, *parameters[name], is_buffer, node in slots))
        # What is computed from it is better computed by each run than by the host after each change.
        if varies and node not in slots and not tensor.requires_grad:
            values[node] = values[node].detach()
    for spec in (it for it in signature.input_specs if it.kind != InputKind.USER_INPUT):
        values[nodes[spec.arg.name]] = builder.constant(
            {**exported.state_dict, **exported.constants}[spec.target or ""]
        )

    for node in (it for it in body if it.op != "placeholder" and it in needed):
        builder.tracer.enter(*source.names_of(node))
        try:
            values[node] = evaluate(builder, node, values)
        except Error as error:
            place = f" in `{layer}`" if (layer := source.layer_of(node)) else ""
            raise TraceError(f"cannot compile {node.target}{place}: {error}{source.of_node(node)}") from None

    output_names = iter(outputs)
    for result, node in zip(signature.output_specs, end.args[0]):
        if result.kind == OutputKind.USER_OUTPUT:
            builder.tracer.output(next(output_names), values[node].number)
        elif result.kind == OutputKind.USER_INPUT_MUTATION:
            builder.tracer.commit(values[nodes[result.target]].number, values[node].number)
        else:
            raise TraceError("`forward` changes a tensor in place that is no attribute or variable; make it a buffer")
    return Lowered(builder.tracer.finish(), parameters, constants, list(builder.numbers))


def ancestors(end: Node) -> set[Node]:
    found, pending = set(), [end]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node.all_input_nodes)
    return found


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
