"""All operators that have a definition here. Torch writes the others with these."""

from __future__ import annotations

from typing import Any

import torch

from . import autograd, elementwise, layers, movement, orders, recurrent, reductions, resampling, scatters, special

MODULES = (autograd, elementwise, layers, movement, orders, recurrent, reductions, resampling, scatters, special)
OPERATORS = {name: definition for module in MODULES for name, definition in module.TABLE.items()}


def name_of(target: object) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def decompositions() -> dict[Any, Any]:
    """Torch's own definitions of the operators that have none here."""
    table = torch.export.default_decompositions().materialize()
    return {target: definition for target, definition in table.items() if name_of(target) not in OPERATORS}
