"""`module.compile(backend="tenure")`. Torch finds `backend` through the package's entry point.

Dynamo cuts a module's Python into *pieces*, which are functions of tensors. Each runs on the device as an autograd
function, and all pieces of one module share one program.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...errors import InputError
from .piece import Piece
from .scope import Scope


class Backend:
    __name__ = "tenure"

    def __call__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], **_: Any) -> Callable[..., Any]:
        """Dynamo hands one piece to all modules that have the same code, so the options reach it through their scopes."""
        return Piece(graph, examples).__call__

    def __reduce__(self) -> str:
        return "backend"

    def _dynamo_backend_init(self) -> None:
        """`torch.compile` calls this for each module. It enters `backend_ctx_ctor()` around each call of that module."""
        wrapper = sys._getframe(1).f_locals.get("backend")
        if not isinstance(wrapper, torch._TorchCompileWrapper):
            raise InputError('the backend needs torch.compile; write module.compile(backend="tenure")')
        wrapper.backend_ctx_ctor = Scope(wrapper.kwargs.get("options", {}), vars(wrapper))  # type: ignore[attr-defined]


backend = Backend()
