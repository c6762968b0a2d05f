"""Finds the user's line for an error."""

from __future__ import annotations

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ..errors import TraceError

LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent.parent)


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith(("<eval", "<string", "<frozen")) and not any(map(Path(file).is_relative_to, LIBRARIES))


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of frames from the innermost outwards, the first that is neither torch's nor Tenure's."""
    for frame, line in frames:
        if is_users(file := frame.f_code.co_filename):
            return f"\n  at {file}:{line}: {linecache.getline(file, line).strip()}"
    return ""


class NoteLines(torch.overrides.TorchFunctionMode):
    """Notes the user's line on each traced node. Torch's own note knows only methods named `forward`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.fx.traceback.annotate({"line": users_line(traceback.walk_stack(inspect.currentframe()))}):
            return func(*args, **(kwargs or {}))


def of_node(node: torch.fx.Node) -> str:
    return str(node.meta.get("custom", {}).get("line", ""))


def untraceable(error: Exception) -> TraceError:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        cause = "a branch or a size depends on a tensor's values; use torch.where or a mask instead"
    return TraceError(f"the module cannot be traced: {cause}{users_line(frames)}")
