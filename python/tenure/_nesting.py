"""Takes arrays out of tuples, lists and dicts, and puts them back.

What is left is an outline, which is JSON and is saved in artifacts: `["array", name]`, `["value", constant]`,
`["tuple" | "list", [outline]]` or `["dict" | "fields", {key: outline}]`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ._arrays import is_array
from .errors import InputError

Outline = list[Any]


class Outputs(dict[str, Any]):
    """A dict whose items are also attributes and have positions, as those of a Hugging Face model's output do."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the model has no output `{name}`; it has {', '.join(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


def take_apart(value: Any, path: str, arrays: dict[str, Any]) -> Outline:
    """Adds the arrays of `value` to `arrays`, each under its path."""

    def inner(key: object, item: Any) -> Outline:
        return take_apart(item, f"{path}.{key}" if path else str(key), arrays)

    if is_array(value):
        name = path or "output"
        while name in arrays:
            name += "_"
        arrays[name] = value
        return ["array", name]
    if value is None or isinstance(value, bool | int | float | str):
        return ["value", value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return ["dict", {key: inner(key, item) for key, item in value.items()}]
    if dataclasses.is_dataclass(value):
        return ["dict", {it.name: inner(it.name, getattr(value, it.name)) for it in dataclasses.fields(value)}]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["fields", {key: inner(key, item) for key, item in zip(value._fields, value)}]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", [inner(*item) for item in enumerate(value)]]
    raise InputError(
        f"`{path or 'output'}` is a {type(value).__name__}; a model takes and gives arrays, numbers, and tuples, "
        "lists and dicts of them with strings as keys"
    )


def put_together(outline: Outline, arrays: Mapping[str, Any]) -> Any:
    kind, content = outline
    if kind in ("array", "value"):
        return arrays[content] if kind == "array" else content
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(put_together(item, arrays) for item in content)
    items = {key: put_together(item, arrays) for key, item in content.items()}
    return Outputs(items) if kind == "dict" else named_tuple(tuple(items))(**items)


@functools.cache
def named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", fields)


def constants(outline: Outline, path: str = "") -> dict[str, Any]:
    """What tracing fixes of the arguments, by path. An argument that is None counts as left out."""
    kind, content = outline
    if kind in ("array", "value"):
        return {path: content} if kind == "value" and content is not None else {}
    items = enumerate(content) if isinstance(content, list) else content.items()
    inner = (constants(item, f"{path}.{key}" if path else str(key)) for key, item in items)
    return {key: value for found in inner for key, value in found.items()}


def spread(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple stands for positional arguments, and a dict for keyword arguments."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if isinstance(example, tuple) else (example,)), {}


def by_name(positions: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(positions):
        raise InputError(f"{len(args)} arguments were given, and the model takes {', '.join(positions) or 'keywords'}")
    for name in positions[: len(args)]:
        if name in kwargs:
            raise InputError(f"the input `{name}` was given twice")
    return {**dict(zip(positions, args)), **kwargs}
