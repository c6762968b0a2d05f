"""Takes arrays out of tuples, lists and dicts, and puts them back.

What is left is an outline, which is JSON and is saved in artifacts: `["array", name]`, `["value", constant]`,
`["tuple" | "list", [outline]]` or `["dict" | "fields", {key: outline}]`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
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


def take_apart(value: Any, path: str, arrays: dict[str, Any], is_leaf: Callable[[Any], bool] = is_array) -> Outline:
    """Adds the arrays of `value`, or whatever else is a leaf, to `arrays`, each under its path."""

    def inner(key: object, item: Any) -> Outline:
        return take_apart(item, f"{path}.{key}" if path else str(key), arrays, is_leaf)

    if is_leaf(value):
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


def with_constants(outline: Outline, values: Mapping[str, Any], path: str = "") -> Outline:
    """The outline, with these values in place of its `constants`."""
    kind, content = outline
    if kind in ("array", "value"):
        return [kind, values.get(path)] if kind == "value" else outline
    items = enumerate(content) if isinstance(content, list) else content.items()
    inner = {key: with_constants(item, values, f"{path}.{key}" if path else str(key)) for key, item in items}
    return [kind, list(inner.values()) if isinstance(content, list) else inner]


def key_order(outline: Outline) -> list[str]:
    """The keys of all its dicts, as they come."""
    kind, content = outline
    if kind in ("array", "value"):
        return []
    items = content if isinstance(content, list) else content.values()
    return [*(content if kind == "dict" else ()), *(key for item in items for key in key_order(item))]


def reversed_dicts(outline: Outline) -> Outline:
    kind, content = outline
    if kind in ("array", "value"):
        return outline
    if isinstance(content, list):
        return [kind, [reversed_dicts(item) for item in content]]
    keys = reversed(content) if kind == "dict" else content
    return [kind, {key: reversed_dicts(content[key]) for key in keys}]


def refuse_other_constants(given: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for name in (it for it in {**given, **fixed} if given.get(it) != fixed.get(it)):
        raise InputError(
            f"`{name}` is {given.get(name)!r}, and was {fixed.get(name)!r} when compiling\n"
            "  in a model from a file, only NumPy arrays and tensors may change from call to call"
        )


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


def in_signature_order(positions: Sequence[str], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A function cannot see in which order its named arguments were given."""
    return {name: arguments[name] for name in positions if name in arguments} | dict(arguments)


def plain_results(outputs: Sequence[str]) -> Outline:
    """For a model that says nothing of how its results are nested."""
    return ["array", outputs[0]] if len(outputs) == 1 else ["dict", {name: ["array", name] for name in outputs}]
