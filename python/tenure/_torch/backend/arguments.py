"""What each argument of a piece is to the device."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._arrays import type_of
from ..._dims import Place, Types
from ...errors import TraceError
from ..reach import Seen
from ..symbols import SYMBOLIC


class GivenNumber(Seen):
    """A Python number that Dynamo has seen change, as a place that a tape can read."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.line, self.first, self.value = name, "", value, value


class Arguments:
    """Each dict gives positions among them, by the names that graphs use."""

    def __init__(self, nodes: Sequence[Node], examples: Sequence[Any]) -> None:
        self.nodes = nodes
        self.inputs: dict[str, int] = {}
        # The module's parameters and buffers, which stay on the device.
        self.stored: dict[str, int] = {}
        self.numbers: dict[str, int] = {}
        # For each size that Dynamo has seen change, the axes of inputs that have it.
        self.axes: dict[str, list[Place]] = {}
        # Those of the tensors that the piece does more with than to return them.
        self.read: set[str] = set()
        # By position, the axis whose size an argument is.
        self.sizes: dict[int, Place] = {}
        tensors = [at for at, it in enumerate(examples) if isinstance(it, torch.Tensor) and not is_number(nodes[at])]
        # A budget cuts the first input's first axis.
        for position in sorted(tensors, key=lambda at: examples[at].ndim == 0):
            self._add_tensor(position, examples[position])
        self.tensors = self.inputs | self.stored
        for position, node in enumerate(nodes):
            value = example_of(node)
            if isinstance(value, torch.SymInt) and str(value) in self.axes:
                self.sizes[position] = self.axes[str(value)][0]
            elif isinstance(value, (*SYMBOLIC, int, float)) or is_number(node):
                self.numbers[node.name] = position
            elif position not in tensors:
                raise TraceError(f"`{plain_name(node)}` is a {type(value).__name__}, which the device cannot take")

    def types(self, values: Sequence[Any]) -> Types:
        return {name: type_of(values[position]) for name, position in self.inputs.items()}

    def number(self, name: str, values: Sequence[Any]) -> Any:
        value = values[self.numbers[name]]
        return value.item() if isinstance(value, torch.Tensor) else value

    def _add_tensor(self, position: int, example: torch.Tensor) -> None:
        node = self.nodes[position]
        varying = {axis: str(it) for axis, it in enumerate(example_of(node).shape) if isinstance(it, torch.SymInt)}
        is_stored = not varying and (isinstance(example, torch.nn.Parameter) or "_buffers_" in node.name)
        # A program has one type for each name, and two pieces may each have a `weight`.
        name = "{} {}{}".format(plain_name(node), *map(str, type_of(example))) if is_stored else plain_name(node)
        while name in self.inputs or name in self.stored:
            name += "_"
        (self.stored if is_stored else self.inputs)[name] = position
        self.read.update([name] if any(it.op != "output" for it in node.users) else [])
        for axis, size in varying.items():
            self.axes.setdefault(size, []).append((name, axis))


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def is_number(node: Node) -> bool:
    """Dynamo wraps a float in a tensor."""
    return bool(node.users) and all(it.op == "call_method" and it.target == "item" for it in node.users)


def plain_name(node: Node) -> str:
    """Such as `fc.weight`, for `l_self_modules_fc_parameters_weight_`."""
    parts = re.split("_(?:modules|parameters|buffers)_", node.name.removeprefix("l_").strip("_"))
    return ".".join(parts[1:] or parts)
