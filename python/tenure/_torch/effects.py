"""What traced code writes into Python's objects. The trace's own writes are undone, and each call makes them again."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._arrays import Packed, unpack
from ..errors import TraceError
from .holders import SEQUENCES, copy_of, holders_of, is_a, is_atom, refill, snapshot
from .numbers import Number, Tape
from .reach import Reach, Scope, Seen


class Templates:
    """Values that the traced code has made. Each run gives copies, with its own tensors and numbers in them."""

    def __init__(self, reach: Reach, tape: Tape, prefix: str) -> None:
        self._reach, self._tape, self._prefix = reach, tape, prefix
        # By the name of the output that each becomes.
        self.tensors: dict[str, torch.Tensor] = {}
        self.numbers: list[Number] = []
        self._known: dict[int, Seen] = {}
        self._visited: dict[int, Any] = {}

    def add(self, name: str, value: Any, line: str = "") -> None:
        try:
            self._find_parts(value, is_in_function=False)
            copy.deepcopy(value, self._memo(self.tensors))
        except (TypeError, copy.Error) as error:
            raise TraceError(
                f"`forward` makes `{name}`, which cannot be made again after each call: {error}{line}\n"
                "  keep tensors and numbers there, or make it before the call"
            ) from None

    def filled(self, values: Any, outputs: Mapping[str, Packed]) -> Any:
        # A clone has memory of torch's own, and so can be watched.
        tensors = {name: unpack(outputs[name], it).clone() for name, it in self.tensors.items()}
        return copy.deepcopy(values, self._memo(tensors))

    def _memo(self, tensors: Mapping[str, torch.Tensor]) -> dict[int, Any]:
        memo = {identity: node.value for identity, node in self._known.items()}
        memo |= {id(it): self._tape.values[it.position] for it in self.numbers}
        return memo | {id(it): tensors[name] for name, it in self.tensors.items()}

    def _find_parts(self, value: Any, is_in_function: bool) -> None:
        if is_atom(value) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if type(value) is not Number and (node := self._reach.objects.get(id(value))):
            self._known[id(value)] = node
        elif is_a(value, (Number, torch.Tensor)) and is_in_function:
            raise TypeError("a function holds a value of the trace")
        elif is_a(value, (torch.SymInt, torch.SymFloat)):
            raise TypeError("it depends on a size or on a tensor's values that only a run knows")
        elif type(value) is Number:
            self.numbers.append(value)
        elif is_a(value, torch.Tensor):
            self.tensors[f"{self._prefix}{len(self.tensors)}"] = value
        else:
            for item in (it for holder in holders_of(value) for it in snapshot(holder.entries).values()):
                self._find_parts(item, is_in_function or is_a(value, types.FunctionType))


class Change(NamedTuple):
    scope: Scope
    # For a dict or an object, the entries that are set or MISSING. For a list, the items from `start` on.
    values: dict[Any, Any]
    # None where items are only added at the end, however long the list is by then.
    start: int | None


class Effects:
    def __init__(self, reach: Reach, tape: Tape, lines: Mapping[str, str], is_kept: bool) -> None:
        """Takes what has changed in the reach so far, unless that is not to be kept."""
        self.templates = Templates(reach, tape, "(kept) ")
        self.changes = [change for scope in reach.scopes if is_kept and (change := change_of(reach, scope))]
        self._data = [(node, copy_of(node.first)) for node in reach.changed_data()]
        for scope, values, _ in self.changes:
            for key, value in values.items():
                self.templates.add(scope.name_of(key), value, lines.get(key, ""))

    def overwritten(self) -> list[tuple[Seen, Any]]:
        """Each place that had a value, with its new one."""
        changes = ((scope.children.get(key), it) for scope, values, _ in self.changes for key, it in values.items())
        return [(node, value) for node, value in changes if node]

    def apply(self, outputs: Mapping[str, Packed]) -> None:
        if self.changes:
            filled = self.templates.filled([list(it.values.values()) for it in self.changes], outputs)
            for (scope, keys, start), values in zip(self.changes, filled):
                if not is_a(scope.entries, SEQUENCES):
                    for key, value in zip(keys, values):
                        scope.put(key, value)
                elif start is None:
                    scope.entries.extend(values)
                else:
                    refill(scope.entries, [*list(scope.entries)[:start], *values])
        for node, contents in self._data:
            refill(node.value, contents)


def change_of(reach: Reach, scope: Scope) -> Change | None:
    if is_a(scope.entries, tuple) or not (changed := reach.changes(scope, scope.shown)):
        return None
    if not is_a(scope.entries, SEQUENCES):
        return Change(scope, changed, None)
    start = min(changed)
    items = {at: it for at, it in enumerate(scope.entries) if at >= start}
    return Change(scope, items, None if start == len(scope.shown) else start)
