"""The options that `compile` and `Trainer` share with the command."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

from . import _native

Precision = Literal["f32", "f16"]
# "device", "portable", or the file that `tenure devices --describe` wrote.
Target = str | os.PathLike[str]


class Choices(NamedTuple):
    budget: str | None
    precision: Precision
    target: _native.Target
    device: str | None
    tune: bool


def text(option: str | float | None) -> str | None:
    """A budget or a device, which may be given as a number."""
    return option if option is None or isinstance(option, str) else str(int(option))
