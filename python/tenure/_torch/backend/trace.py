"""A piece as a graph, for a range of sizes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule, Node

from ... import _trace
from ..._delivery import Delivery
from ..._dims import Sizing
from ...errors import TraceError
from .. import gradients, number_inputs, source
from ..exporting import Exporter
from ..holders import is_a
from ..lower import WRITTEN, Stored, lower
from ..numbers import Number, Tape, followed
from ..trace import RANDOM_KEY
from .arguments import Arguments, GivenNumber
from .results import Results, left_to_the_host
from .stage import Stage


class Trace(_trace.Trace):
    def __init__(self, graph: GraphModule, arguments: Arguments, values: Sequence[Any], sizing: Sizing) -> None:
        self._graph, self._arguments, self._tape = graph, arguments, Tape()
        self._given = {name: GivenNumber(name, arguments.number(name, values)) for name in arguments.numbers}
        self._is_grad_enabled = torch.is_grad_enabled()
        # The graph's outputs, and those of them that have a gradient, each with whether it is one number.
        self._outputs: list[str] = []
        self.differentiable: dict[str, bool] = {}
        # Those from which others are computed, and the arguments that their gradients reach.
        self.inner: set[str] = set()
        self._wrt: list[str] = []
        needing = {name: values[at] for name, at in arguments.tensors.items() if values[at].requires_grad}
        self._may_change = [name for name, it in needing.items() if not isinstance(it, torch.nn.Parameter)]
        enables = any(it.target is torch._C._set_grad_enabled and it.args[0] for it in graph.graph.nodes)
        places = [place for dim in sizing.dims for place in dim.places]
        examples = {name: laid_out_like(values[at]) for name, at in arguments.inputs.items()}
        self._exporter = Exporter(examples, places, bool(needing) and (self._is_grad_enabled or enables))
        stored = [Stored(name, values[at], not values[at].is_floating_point()) for name, at in arguments.stored.items()]
        # Exporting records only an autocast that begins inside it.
        self._autocast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"), False)
        with torch.autocast("cpu", enabled=False):
            exported = self._exporter.export(self._run, [laid_out_like(it.tensor) for it in stored])
        lowered = lower(
            exported,
            self._exporter,
            sizing,
            self._outputs,
            stored,
            is_training=self._exporter.differentiates,
            returns_writes=True,
        )
        del self._exporter
        super().__init__(sizing, lowered.graph.without_changes(), Delivery([]), lowered.least_batch)
        self._numbers, self.draws = lowered.numbers, RANDOM_KEY in lowered.graph.changed()
        self.stage = Stage(self.graph, frozenset(lowered.parameters), self._wrt)
        self.written = [it.removeprefix(WRITTEN) for it in self.stage.results if it.startswith(WRITTEN)]
        # A module that gives a loss gives its other results for the record.
        self.expected = [name for name, is_loss in self.differentiable.items() if is_loss] or list(self.differentiable)

    def numbers_for(self, values: Sequence[Any]) -> list[tuple[Any, str]] | None:
        """The inputs that Python's numbers give, with their types. None if it holds for other numbers only."""
        for name, given in self._given.items():
            given.value = self._arguments.number(name, values)
        return None if self._tape.objection() else [(self._tape.values[at], dtype) for at, dtype in self._numbers]

    def _run(self, inputs: dict[str, torch.Tensor], stored: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        arguments = self._arguments
        with (
            self._exporter.respelling(stored),
            TakeNumbers(),
            torch.set_grad_enabled(self._is_grad_enabled and self._exporter.differentiates),
        ):
            leaves = inputs | dict(zip(arguments.stored, stored))
            with torch.enable_grad():
                # Autograd lets nothing change a leaf.
                tensors = leaves | {name: leaves[name].clone() for name in self._may_change}
            versions = {name: it._version for name, it in tensors.items()}
            given: dict[int, Any] = {at: tensors[name] for name, at in arguments.tensors.items()}
            given |= {at: tensors[name].shape[axis] for at, (name, axis) in arguments.sizes.items()}
            given |= {at: self._tape.read(self._given[name]) for name, at in arguments.numbers.items()}
            values = {arguments.nodes[at]: it for at, it in given.items()}
            with self._autocast if self._autocast._enabled else contextlib.nullcontext():
                interpret(self._graph, values, left_to_the_host(self._graph))
            self.results = Results(self._graph, values)
            outputs = {node.name: values[node] for node in self.results.from_device}
            outputs |= {WRITTEN + name: it for name, it in tensors.items() if it._version != versions[name]}
            self._outputs = list(outputs)
            if self._exporter.differentiates:
                weights = {WRITTEN + name for name, it in tensors.items() if it.requires_grad and it.is_leaf}
                self._follow_history({it: outputs[it] for it in outputs if it not in weights}, leaves)
            with torch.enable_grad():
                return tuple(it.clone() for it in outputs.values())

    def _follow_history(self, outputs: Mapping[str, torch.Tensor], leaves: Mapping[str, torch.Tensor]) -> None:
        ends = {name: get_gradient_edge(it).node for name, it in outputs.items() if it.requires_grad}
        gradients.refuse_custom_functions(outputs.values())
        self.differentiable = {name: outputs[name].ndim == 0 for name in ends}
        earlier = gradients.history(*(node for end in ends.values() for node, _ in end.next_functions))
        self.inner = {name for name, end in ends.items() if end in earlier}
        reached = set(map(id, gradients.leaves(*ends.values())))
        self._wrt = [name for name, it in leaves.items() if id(it) in reached]
        for name in (it for it in self._wrt if WRITTEN + it in self._outputs and it not in self._may_change):
            raise TraceError(
                f"`{name.partition(' ')[0]}` is trained, and `forward` also changes it in place\n"
                "  change it before the call, or put torch._dynamo.graph_break() between the change and its use"
            )


def laid_out_like(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty_like(tensor, requires_grad=tensor.requires_grad)


class TakeNumbers(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return number_inputs.call(func, args, kwargs or {})


def interpret(graph: GraphModule, values: dict[Node, Any], skipped: Collection[Node] = ()) -> Any:
    """Adds the values of all nodes to those of the inputs, and gives the result."""
    *nodes, end = graph.graph.nodes
    for node in (it for it in nodes if it not in values and it not in skipped):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.fx.traceback.annotate(notes_on(node)):
            values[node] = value_of(graph, node, args, kwargs)
    return torch.fx.map_arg(end.args[0], values.get)


def value_of(graph: GraphModule, node: Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "get_attr":
        return torch.fx.graph_module._get_attr(graph, target)
    if node.op == "call_module":
        return graph.get_submodule(target)(*args, **kwargs)
    if node.op == "call_method":
        is_unwrapped = target == "item" and type(args[0]) is Number
        return args[0] if is_unwrapped else getattr(args[0], target)(*args[1:], **kwargs)
    if target is torch.ops.higher_order.tag_activation_checkpoint:
        # A budget decides what is computed again.
        body, *operands = args
        return interpret(body, dict(zip(body.graph.find_nodes(op="placeholder"), operands)))
    if target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
        return args[0].data
    is_plain = all(type(it) is Number or is_a(it, (int, float)) for it in args)
    return (followed(target) if is_plain and any(type(it) is Number for it in args) else target)(*args, **kwargs)


def notes_on(node: Node) -> dict[str, str]:
    """As `source.NoteOrigins` makes them."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1])[2:] if paths else []
    notes = {"layer": ".".join(it for it in words if it != "_modules")}
    places = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    for file, line in (it for it in places if source.is_users(it[0])):
        name = getattr(node.target, "__name__", str(node.target)).strip("_")
        notes |= {"line": source.place(file, int(line)), "origin": f"{name} at {Path(file).name}:{line}"}
    return notes
