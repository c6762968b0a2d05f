"""Whether all that a trace could have read is still as it was.

At most calls every place has the very same object, which one native pass finds. Only a place that has another is compared
by its structure, so that a script may replace a tensor, a list or a closure by one that gives the same graph.
"""

from __future__ import annotations

import types
from typing import TypeVar

import torch

from .. import _native
from .effects import Effects
from .holders import (
    MISSING,
    SEQUENCES,
    are_equal,
    has_fixed_size,
    holders_of,
    is_a,
    is_atom,
    is_constant,
    is_number,
    is_replaceable,
    is_same_data,
)
from .reach import Reach, Scope, Seen

Fact = TypeVar("Fact")


class Guards:
    def __init__(self, reach: Reach, effects: Effects, loose: set[str]) -> None:
        """`loose` gains the names of the numbers that change."""
        self._reach, self._loose = reach, loose
        # What a place held does not matter if the code only assigns it.
        self._unread_writes = {
            scope: {key for key in values if key not in reach.read}
            for scope, values, _ in effects.changes
            if scope.is_named
        }
        has_twins = {node.twin for node in reach.nodes}
        for node, _ in effects.overwritten():
            if node.word and node.word not in reach.read and not node.scopes and node not in has_twins:
                node.is_guarded = False
        # Rises whenever a tensor has been replaced.
        self.replacements = 0
        self._objections: list[str] = []
        self._set_values: list[object] = []
        self._is_settled = self._has_new_holders = False
        self._index()

    def objection(self) -> str | None:
        changed = self._places.changed() if self._is_settled else None
        if changed == []:
            return self._changed_data()
        self._objections, replacements = [], self.replacements
        self._has_new_holders = changed is None
        for scope in self._reach.roots if changed is None else ():
            self._match_scope(scope)
        for position in changed or ():
            node = self._nodes[position]
            self._match(node, node.scope.entries[node.key])
            self._places.expect(position, node.value)
        if not self._objections and (
            self._has_new_holders
            or replacements != self.replacements
            or any(self._nodes[at].twin for at in changed or ())
        ):
            self._match_twins()
        self._is_settled = not self._objections
        if self._is_settled and self._has_new_holders:
            self._index()
        self._set_values = [it.value for it in self._sets]
        return self._objections[0] if self._objections else self._changed_data()

    def _index(self) -> None:
        scopes: list[Scope] = []
        self._all: list[Seen] = []
        pending = list(self._reach.roots)
        while pending:
            scopes.append(scope := pending.pop())
            children = [it for it in scope.children.values() if it.is_guarded]
            self._all += children
            pending += [inner for it in children for inner in it.scopes if inner.is_open]
        self._nodes = [it for it in self._all if not is_constant(it.scope.entries)]
        resizable = [it for it in scopes if not has_fixed_size(it.entries)]
        whole_dicts = [it.entries for it in resizable if not it.is_named and is_a(it.entries, dict)]
        classes = [(it.value, it.kind) for it in self._all if it.kind]
        # The pass over classes is the quickest way to bring the dicts of attributes into the processor's cache.
        classes += [(it.entries, type(it.entries)) for it in resizable if it.is_named]
        self._places = _native.Places(
            by_address(classes),
            by_address([(it.entries, len(it.entries)) for it in resizable]),
            [(it, list(it)) for it in whole_dicts if len(it) > 1],
            [(it.scope.entries, it.key, it.value) for it in self._nodes],
        )
        self._data = [it for it in self._all if it.copy is not MISSING]
        # Every module has a set, so these are compared at once.
        self._sets = [it for it in self._data if type(it.copy) is set]
        self._set_copies = [it.copy for it in self._sets]
        self._other_data = [it for it in self._data if type(it.copy) is not set]

    def _changed_data(self) -> str | None:
        suspects = self._other_data if self._set_values == self._set_copies else self._data
        return next((f"`{it.name}` has changed" for it in suspects if not is_same_data(it.copy, it.value)), None)

    def _match_scope(self, scope: Scope) -> None:
        if not scope.is_open:
            return
        entries, unread = scope.entries, self._unread_writes.get(scope, ())
        keys = range(len(entries)) if is_a(entries, SEQUENCES) else list(entries)
        now, then = (
            [it for it in all if self._reach.counts(scope, it) and it not in unread] for all in (keys, scope.before)
        )
        if scope.is_named and (odd := set(now) ^ set(then)):
            self._objections.append(f"`{scope.name_of(min(odd))}` was set or deleted")
        elif not scope.is_named and not (len(now) == len(then) and all(map(is_same_key, now, then))):
            self._objections.append(f"`{scope.name}` has other items{scope.line}")
            return
        for key, node in scope.children.items():
            if node.is_guarded:
                self._match(node, entries.get(key, MISSING) if scope.is_named else entries[key])

    def _match(self, node: Seen, new: object) -> None:
        """Goes on after an objection, so that all numbers that change together are loosened together."""
        if self._accepts(node, new):
            node.value = new
            for scope in node.scopes:
                self._match_scope(scope)
            return
        self._objections.append(f"`{node.name}` has changed{node.line}")
        if is_number(node.first) and is_number(new):
            self._loose.add(node.name)

    def _accepts(self, node: Seen, new: object) -> bool:
        if node.kind and type(new) is not node.kind:
            return False
        if new is node.value or node.twin:
            return True
        if is_atom(node.first):
            return node.is_loose or are_equal(node.first, new)
        if node.copy is not MISSING:
            return is_same_data(node.copy, new)
        if is_a(node.first, torch.Tensor):
            self.replacements += 1
            # What a tensor's own attributes were is lost with it.
            is_bare = not any(it.children for it in node.scopes)
            if is_bare and self._reach.attributes.isdisjoint(getattr(new, "__dict__", ())):
                node.scopes, self._has_new_holders = [], self._has_new_holders or bool(node.scopes)
                return is_a(new, torch.Tensor)
        holders = holders_of(new)
        if not (node.is_replaceable and len(holders) == len(node.scopes) > 0):
            return False
        if not (is_replaceable(node.first, new) or is_a(node.first, torch.Tensor) and is_a(new, torch.Tensor)):
            return False
        for scope, holder in zip(node.scopes, holders):
            scope.entries = holder.entries
        self._has_new_holders = True
        return True

    def _match_twins(self) -> None:
        """Places that had one object must have one, and those that had two must have two."""
        found: dict[int, Seen] = {}
        for node in self._all:
            if not (is_atom(node.first) or is_a(node.first, (tuple, types.CodeType)) or node.was_wrapped):
                own = node.twin or node
                if node.value is not own.value or found.setdefault(id(node.value), own) is not own:
                    self._objections.append(f"`{node.name}` has changed")


def by_address(facts: list[tuple[object, Fact]]) -> list[tuple[object, Fact]]:
    """Each fact about an object once, in the order that memory is quickest to read."""
    unique = {(id(subject), id(fact)): (subject, fact) for subject, fact in facts}
    return [unique[key] for key in sorted(unique)]


def is_same_key(a: object, b: object) -> bool:
    return a is b or not is_a(a, torch.Tensor) and type(a) is type(b) and a == b
