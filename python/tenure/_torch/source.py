"""Tells the user's code from the rest, and finds the user's line for an error."""

from __future__ import annotations

import functools
import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import TraceError

TORCH, TENURE = Path(torch.__file__).parent, Path(__file__).parent.parent
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@functools.cache
def is_users(file: str) -> bool:
    """All code counts as the user's that is not Python's, NumPy's, torch's or Tenure's own."""
    path = Path(file)
    is_standard = path.is_relative_to(STANDARD_LIBRARY) and not {"site-packages", "dist-packages"} & {*path.parts}
    is_known = any(map(path.is_relative_to, (TORCH, TENURE, Path(np.__file__).parent)))
    return not (is_standard or is_known or file.startswith(("<eval", "<frozen")))


def is_users_module(name: object) -> bool:
    module = sys.modules.get(str(name))
    if file := getattr(module, "__dict__", {}).get("__file__"):
        return is_users(str(file))
    return str(name).partition(".")[0] not in {*sys.stdlib_module_names, "torch", "numpy"}


def place(file: str, line: int) -> str:
    return f"\n  at {file}:{line}: {linecache.getline(file, line).strip()}"


def users_frame(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int] | None:
    """Of frames from the innermost outwards, the file and line of the first that is the user's."""
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next(((file, line) for file, line in places if is_users(file) and file != "<string>"), None)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    return place(*found) if (found := users_frame(frames)) else ""


def line_of(function: Any) -> str:
    """Where a hook is defined."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return place(code.co_filename, code.co_firstlineno) if code else ""


def located(message: str) -> str:
    """With the user's line after the cause."""
    cause, newline, way_out = message.partition("\n")
    return cause + users_line(traceback.walk_stack(inspect.currentframe())) + newline + way_out


def refusal(message: str) -> TraceError:
    return TraceError(located(message))


class NoteOrigins(torch.overrides.TorchFunctionMode):
    """Notes the user's line and the layer on each traced node. `layers` has each submodule's name, by its `id`."""

    def __init__(self, layers: Mapping[int, str]) -> None:
        self._layers = layers

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With this frame in it, the list would be a cycle that keeps all the script's variables alive.
        frames = list(traceback.walk_stack(sys._getframe(1)))
        called = (id(it.f_locals["self"]) for it, _ in frames if it.f_code is nn.Module._call_impl.__code__)
        layer = next((self._layers[it] for it in called if it in self._layers), "")
        found, name = users_frame(frames), getattr(func, "__name__", "a call").strip("_")
        notes = {"line": place(*found), "origin": f"{name} at {Path(found[0]).name}:{found[1]}"} if found else {}
        with torch.fx.traceback.annotate({**notes, "layer": layer}):
            return func(*args, **(kwargs or {}))


def in_part(name: str) -> AbstractContextManager[None]:
    """Gives a name to the nodes that are traced outside all layers."""
    return torch.fx.traceback.annotate({"part": name})


def layer_of(node: torch.fx.Node) -> str:
    notes = node.meta.get("custom", {})
    return str(notes.get("layer") or notes.get("part", ""))


def origin_of(node: torch.fx.Node) -> str:
    """Such as `gather at model.py:12`. It stays in a saved model, so it has no folder."""
    return str(node.meta.get("custom", {}).get("origin", ""))


def names_of(node: torch.fx.Node) -> tuple[str, str | None]:
    """What plans and messages call the node, and its origin where that is not already said."""
    layer, origin = node.meta.get("custom", {}).get("layer"), origin_of(node)
    return (str(layer), origin or None) if layer else (origin or layer_of(node) or "forward", None)


def of_node(node: torch.fx.Node) -> str:
    return str(node.meta.get("custom", {}).get("line", ""))


def untraceable(error: Exception) -> TraceError:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        cause = "a branch or a size depends on a tensor's values; use torch.where or a mask instead"
    return TraceError(f"the module cannot be traced: {cause}{users_line(frames)}")
