"""Writes an exported program with the operators that `lower` defines.

Torch's own way traces the whole program a second time. That is needed only where calls act on each other, as writes
in place and `vmap` do. Elsewhere calls that are alike, as those of a deep model's layers are, are traced once.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram, exported_program
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from .operators import OPERATORS, decompositions, name_of
from .symbols import SYMBOLIC


def decomposed(exported: ExportedProgram, has_its_types: bool) -> ExportedProgram:
    table = decompositions()
    if not has_its_types or (definitions := definitions_of_calls(exported.graph, dict(table))) is None:
        return exported.run_decompositions(table)
    # From the last, so that each call still has the operands that it was traced with.
    for call, definition in reversed(definitions.items()):
        replace(call, definition)
    return exported


def definitions_of_calls(graph: Graph, table: dict[Any, Any]) -> dict[Node, Graph] | None:
    """For each call that `lower` has no definition of. None where one cannot stand alone."""
    mode = detect_fake_mode([it.meta.get("val") for it in graph.find_nodes(op="placeholder")])
    if mode is None or not all(map(stands_alone, graph.nodes)):
        return None
    composite, others = exported_program._split_decomp_table_to_cia_and_python_decomp(table)
    by_likeness, definitions = dict[str, Graph](), {}
    with mode, exported_program._override_composite_implicit_decomp(composite), enable_python_dispatcher():
        for call in filter(needs_a_definition, graph.nodes):
            if (key := likeness(call)) not in by_likeness:
                by_likeness[key] = traced(call, others)
                if not all(map(stands_alone, by_likeness[key].nodes)):
                    return None
            definitions[call] = by_likeness[key]
    return definitions


def stands_alone(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        is_arithmetic = isinstance(node.meta.get("val"), SYMBOLIC)
        return node.op in ("placeholder", "output") or node.target is operator.getitem or is_arithmetic
    # A norm changes its running statistics, although its schema does not say so.
    schema = node.target._schema
    return not (schema.is_mutable or any(it.name == "running_mean" for it in schema.arguments))


def needs_a_definition(node: Node) -> bool:
    gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    return isinstance(node.target, torch._ops.OpOverload) and gives_tensors and name_of(node.target) not in OPERATORS


def likeness(call: Node) -> str:
    """All that a definition can depend on."""

    def described(operand: Node) -> Any:
        value = operand.meta["val"]
        if isinstance(value, torch.Tensor):
            value = value.dtype, value.device, value.shape, value.stride(), value.storage_offset(), value.requires_grad
        return "operand", call.all_input_nodes.index(operand), value

    return repr((call.target, map_arg((call.args, call.kwargs), described)))


def traced(call: Node, table: dict[Any, Any]) -> Graph:
    """Its inputs are the call's."""

    def function(*operands: Any) -> Any:
        args, kwargs = map_arg((call.args, call.kwargs), dict(zip(call.all_input_nodes, operands)).__getitem__)
        return call.target(*args, **kwargs)  # type: ignore[operator]

    # Tracing tells operands apart by their identity.
    values = (it.meta["val"] for it in call.all_input_nodes)
    operands = [it.detach().requires_grad_(it.requires_grad) if isinstance(it, torch.Tensor) else it for it in values]
    return make_fx(function, table)(*operands).graph


def replace(call: Node, definition: Graph) -> None:
    graph, values = call.graph, dict(zip(definition.find_nodes(op="placeholder"), call.all_input_nodes))
    given = set(values)
    with graph.inserting_before(call):
        result = graph.graph_copy(definition, values)
    for own in (it for it in values if it not in given):
        values[own].meta["custom"] = call.meta.get("custom", {})
    if isinstance(result, Node):
        call.replace_all_uses_with(result)
    for reader in [it for it in call.users if it.target is operator.getitem]:
        reader.replace_all_uses_with(result[reader.args[1]])  # type: ignore[index, arg-type]
