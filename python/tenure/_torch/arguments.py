"""The arguments that traced code is given, and what it writes into them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._delivery import Write
from .._nesting import Outline, put_together, take_apart

Path = tuple[str | int, ...]


class Arguments:
    def __init__(self, outline: Outline, inputs: Mapping[str, torch.Tensor]) -> None:
        # Copies, so that a write to one becomes an output.
        self._tensors = {name: tensor.clone() for name, tensor in inputs.items()}
        self._versions = {name: tensor._version for name, tensor in self._tensors.items()}
        self.by_name = dict(put_together(outline, self._tensors))
        self._containers = [
            (path, it, entries(it)) for name, value in self.by_name.items() for path, it in containers(value, (name,))
        ]

    def overwritten(self, outputs: dict[str, Any]) -> dict[str, str]:
        """For each tensor that was changed in place, the name under which it is added to `outputs`."""
        changed = {
            name: f"(written) {name}" for name, it in self._tensors.items() if it._version != self._versions[name]
        }
        outputs.update({output: self._tensors[name] for name, output in changed.items()})
        return changed

    def writes(self, outputs: dict[str, Any], is_leaf: Any) -> list[Write]:
        """What has changed in the lists and dicts. New tensors in them are added to `outputs`."""
        own = {id(tensor): name for name, tensor in self._tensors.items()}

        def outline(value: Any, path: tuple[Any, ...]) -> Outline:
            if id(value) in own:
                return ["array", own[id(value)]]
            if isinstance(value, list):
                return ["list", [outline(item, (*path, at)) for at, item in enumerate(value)]]
            return take_apart(value, "(written) " + ".".join(map(str, path)), outputs, is_leaf)

        found: list[Write] = []
        # The innermost first, since a write to a list may move what is in it.
        for path, container, before in reversed(self._containers):
            now = entries(container)
            changed = [key for key in before | now if now.get(key, before) is not before.get(key, now)]
            if isinstance(container, list) and changed:
                found.append(([*path, None], outline(container, path)))
            elif changed:
                found += [([*path, key], outline(now[key], (*path, key)) if key in now else None) for key in changed]
        return found


def entries(container: Any) -> dict[Any, Any]:
    """A dataclass is given as a dict, whose attributes can be assigned too."""
    return (
        {**container, **getattr(container, "__dict__", {})}
        if isinstance(container, dict)
        else dict(enumerate(container))
    )


def containers(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list):
        yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in entries(value).items():
            yield from containers(item, (*path, key))
