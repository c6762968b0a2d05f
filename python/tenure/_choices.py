"""The options that `compile`, `Trainer` and the rest share with the command."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

from . import _native

Precision = Literal["f32", "f16", "q8", "q4"]
# "device", "portable", "portable-cpu", or the file that `tenure devices --describe` wrote.
Target = str | os.PathLike[str]

# Plans on disk hold for one build of the compiler.
BUILD = "{0.st_size} {0.st_mtime_ns}".format(os.stat(_native.__file__))


class Choices(NamedTuple):
    budget: str | None
    precision: Precision
    target: _native.Target
    device: str | None
    tune: bool
    build: str


def choices(
    budget: str | float | None = None,
    precision: Precision = "f32",
    target: Target = "device",
    device: str | int | None = None,
    tune: bool = False,
) -> Choices:
    chosen = Choices(text(budget), precision, _native.Target(os.fspath(target)), text(device), tune, BUILD)
    _native.check_choices(chosen)
    return chosen


def text(option: str | float | None) -> str | None:
    """A budget or a device, which may be given as a number."""
    return option if option is None or isinstance(option, str) else str(int(option))
