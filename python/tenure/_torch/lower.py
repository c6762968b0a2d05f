"""From an exported program to a graph."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .. import _native
from .._arrays import Type, short_name, type_of
from .._dims import Place, Sizing
from ..errors import Error, TraceError
from . import source
from .autograd import differentiated_at
from .exporting import Exporter
from .operators import OPERATORS, name_of
from .size import native, wrapped
from .symbols import SYMBOLIC, Symbols
from .value import Builder, Call
from .watch import plain_torch, present

# Before the name of an input, the output that has its elements after the run.
WRITTEN = "(written) "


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
    least_batch: int


def lower(
    exported: ExportedProgram,
    exporter: Exporter,
    sizing: Sizing,
    outputs: Sequence[str],
    stored: Sequence[Stored],
    *,
    is_training: bool,
    returns_writes: bool = False,
) -> Lowered:
    """The program takes the arguments and then the `stored` tensors. Those that it changes become slots, whose new
    values stay on the device unless it `returns_writes`."""
    exported = exporter.decomposed(exported)
    builder, signature, (*body, end) = Builder(exporter.differentiates), exported.graph_signature, exported.graph.nodes
    needed, nodes = ancestors(end), {node.name: node for node in body}
    slots = {nodes[it.target] for it in signature.output_specs if it.kind == OutputKind.USER_INPUT_MUTATION}
    given = [nodes[it.arg.name] for it in signature.input_specs if it.kind == InputKind.USER_INPUT]
    values, symbols = declare_inputs(builder, sizing, exporter, given, is_training)
    parameters, constants = {}, []
    for node, (name, tensor, varies) in zip(given[len(sizing.types) :], stored, strict=True):
        if node not in needed and node not in slots:
            continue
        builder.tracer.enter(name.rpartition(".")[0])
        # Integers are positions and masks. As constants, they are checked while compiling.
        if not (tensor.is_floating_point() or varies or tensor.is_meta or node in slots):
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
        # One without a name only keeps effects in order.
        constant = spec.target and {**exported.state_dict, **exported.constants}[spec.target]
        values[nodes[spec.arg.name]] = None if constant is None else builder.constant(constant)

    declared = dict(values)
    compute(builder, symbols, [it for it in body if it in needed], values, differentiated_at(exported.graph))

    output_names, names = iter(outputs), dict(zip(given, [*sizing.types, *(it.name for it in stored)]))
    for result, node in zip(signature.output_specs, end.args[0]):
        if result.kind == OutputKind.USER_OUTPUT:
            builder.tracer.output(next(output_names), values[node].number)
        elif result.kind == OutputKind.USER_INPUT_MUTATION and not returns_writes:
            builder.tracer.commit(declared[nodes[result.target]].number, values[node].number)
        elif result.kind == OutputKind.USER_INPUT_MUTATION:
            if (name := WRITTEN + names[nodes[result.target]]) not in outputs:
                builder.tracer.output(name, values[node].number)
        else:
            raise TraceError("`forward` changes a tensor in place that is no attribute or variable; make it a buffer")
    graph, least_batch = with_rows(builder.tracer.finish(), sizing, is_training)
    return Lowered(graph, parameters, constants, list(builder.numbers), least_batch)


def declare_inputs(
    builder: Builder, sizing: Sizing, exporter: Exporter, given: list[Node], is_training: bool
) -> tuple[dict[Node, Any], Symbols]:
    sizes: dict[Place, Any] = {}
    for dim in sizing.dims:
        # With no end to its range, whatever the code asks about the batch shows.
        is_open = dim not in sizing.declared and not is_training
        size = builder.tracer.dim(
            (dim.name, 1, _native.GREATEST_BATCH) if is_open else dim.ends, dim.size_in(sizing.types)
        )
        sizes |= dict.fromkeys(dim.places, wrapped(builder.tracer, size))
    symbols, values = Symbols(builder, {symbol: sizes[place] for place, symbol in exporter.symbols.items()}), {}
    for node, (name, ty) in zip(given, sizing.types.items()):
        shape = [sizes.get((name, axis), size) for axis, size in enumerate(ty.shape)]
        values[node] = builder.value(
            builder.tracer.input(name, short_name(node.meta["val"].dtype), [*map(native, shape)])
        )
        if symbols.shape_of(node.meta["val"]) != tuple(shape):
            raise TraceError(f"torch has traced `{name}` with other sizes than it was given")
    if exporter.shape_env:
        symbols.assume(exporter.shape_env)
    return values, symbols


def with_rows(graph: _native.Graph, sizing: Sizing, is_training: bool) -> tuple[_native.Graph, int]:
    """The graph, which says whether its rows are independent, and the least batch that it takes whole."""
    if is_training or not sizing.batch or sizing.dims == sizing.declared:
        return graph.tied_to_its_batch("the model needs its batch as a number"), 1
    return graph.for_batches_up_to(sizing.batch.greatest, sizing.dims[-1].greatest), graph.ranges()[-1][1]


def ancestors(end: Node) -> set[Node]:
    found, pending = set(), [end]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node.all_input_nodes)
    return found


def compute(
    builder: Builder, symbols: Symbols, nodes: Sequence[Node], values: dict[Node, Any], marked: Collection[Node] = ()
) -> None:
    """Adds the values of those nodes that are no inputs."""
    for node in nodes:
        builder.tracer.enter(*source.names_of(node))
        try:
            value = values[node] if node.op == "placeholder" else evaluate(builder, symbols, node, values)
        except Error as error:
            place = f" in `{layer}`" if (layer := source.layer_of(node)) else ""
            raise TraceError(f"cannot compile {node.target}{place}: {error}{source.of_node(node)}") from None
        values[node] = value.marked() if node in marked else value


def evaluate(builder: Builder, symbols: Symbols, node: Node, values: Mapping[Node, Any]) -> Any:
    args: Any
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    expected = node.meta.get("val")
    if not symbols.knows(expected):
        raise TraceError("what it gives depends on a tensor's values; use torch.where or a mask instead")
    if isinstance(expected, (*SYMBOLIC, int, float)):
        return symbols.value_of(expected)
    if node.target is operator.getitem:
        result = args[0][args[1]] if args[1] < len(args[0]) else None
        if result is None:
            raise TraceError(f"result {args[1]} of {node.all_input_nodes[0].target} is not supported")
    elif name_of(node.target) in OPERATORS:
        later = node.target._schema.arguments[len(args) :]  # type: ignore[union-attr]
        arguments = (*args, *(kwargs.get(it.name, it.default_value) for it in later))
        result = OPERATORS[name_of(node.target)](Call(builder, node, symbols.shape_of), *arguments)
    else:
        raise TraceError("the operator is not supported; write it with others")
    if not isinstance(expected, torch.Tensor):
        return result
    if result.shape != (shape := symbols.shape_of(expected)):
        raise TraceError(f"these arguments are not supported: it gives {result.shape}, not {shape}")
    return result.to(short_name(expected.dtype))
