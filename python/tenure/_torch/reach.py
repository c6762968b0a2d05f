"""All the Python values that a trace could have read or written.

They are found from the module and the loss: through every container, and through each attribute or global that the code
names as it is entered. So a value is always seen before the code can touch it.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from . import source
from .holders import (
    MISSING,
    SEQUENCES,
    Cells,
    Fields,
    Holder,
    copy_of,
    holders_of,
    is_a,
    is_atom,
    is_data,
    is_same_data,
    put,
    refill,
    snapshot,
)

# These say nothing in the name of a value.
UNSPOKEN = ("_modules", "_parameters", "_buffers", "cell_contents", "__func__", "__self__", "referent")
# Among the names that are read, `log[]` stands for the items of `log`, which `log[key].append` does not read.
ITEMS = "[]"
CONTAINERS = (dict, *SEQUENCES)


class Seen:
    """The value in one place."""

    def __init__(self, scope: Scope, key: Any, value: Any) -> None:
        self.scope, self.key = scope, key
        # As the trace found it, and as it was last checked. The script may replace it by one that does as well.
        self.first = self.value = value
        # A script may assign `__class__`. A tensor's is the watch's business.
        self.kind = None if is_a(value, torch.Tensor) else type(value)
        self.scopes: list[Scope] = []
        # The earlier place of the same object.
        self.twin: Seen | None = None
        self.copy: Any = MISSING
        # A loose number is an input of the graph, and may change freely.
        self.is_loose = False
        self.is_guarded = self.is_replaceable = True
        # Torch wraps some functions for as long as it traces.
        self.was_wrapped = False
        self.name, self.line = scope.name_of(key), ""

    @property
    def word(self) -> str | None:
        """What code calls it, if it is a variable or an attribute."""
        if self.scope.owner and is_a(self.scope.owner.first, types.CellType):
            return self.scope.owner.word
        return self.key if self.scope.is_named or is_a(self.scope.entries, Cells) else None

    @property
    def list_word(self) -> str | None:
        """What code must read to see more of a list than its end."""
        owner = self.scope.owner
        is_item = owner and owner.word and is_a(owner.first, CONTAINERS)
        return self.word or (f"{owner.word}{ITEMS}" if owner and is_item else None)


class Scope:
    """One holder of values."""

    def __init__(self, name: str, holder: Holder, owner: Seen | None = None, of_class: type | None = None) -> None:
        self.name, self.owner, self.of_class = name, owner, of_class
        self.entries, self.is_named = holder
        # What it held when it was reached, and what the traced code was given.
        self.before = snapshot(self.entries)
        self.shown = dict(self.before)
        self.children: dict[Any, Seen] = {}
        # A list stays closed while code only appends to it.
        self.is_open = False
        # For a module's globals, those that its own code names. Any attribute's name counts unless it is only those.
        self.globals: set[str] = set()
        self.has_attributes = True

    @property
    def line(self) -> str:
        return self.owner.line if self.owner else ""

    def name_of(self, key: Any) -> str:
        if is_a(key, str) and key in UNSPOKEN:
            return self.name
        part = str(key) if is_atom(key) else type(key).__name__
        return ".".join(filter(None, (self.name, part)))

    def put(self, key: Any, value: Any) -> None:
        put(self.entries, key, value, self.of_class)


# Gives what the traced code is to find in a place: its value, or a stand-in.
Show = Callable[[Seen], Any]


class Reach:
    def __init__(self, show: Show) -> None:
        self._show = show
        self.scopes: list[Scope] = []
        self.roots: list[Scope] = []
        self.nodes: list[Seen] = []
        # By the `id` of the object, and of its stand-in.
        self.objects: dict[int, Seen] = {}
        self._stand_ins: list[Any] = []
        self.attributes: set[str] = {"__call__", "forward", "setup_context", "backward", "vjp"}
        # The names that code does more with than to assign them or to append to them.
        self.read: set[str] = set()
        self._by_entries: dict[int, Scope] = {}
        self._unnamed: dict[str, list[Scope]] = collections.defaultdict(list)
        self._unread: dict[str, list[Scope]] = collections.defaultdict(list)
        self._wholly_named: set[str] = set()
        # Each cache of `functools`, with its statistics when it was reached.
        self._caches: list[tuple[Any, Any]] = []
        self._pending: collections.deque[tuple[Scope, Any]] = collections.deque()

    def add_root(self, name: str, entries: dict[str, Any]) -> None:
        if id(entries) not in self._by_entries:
            self.roots.append(self._add(Scope(name, Holder(entries, False)), entries))
            self._grow()

    def name_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        scope = self._namespace(namespace)
        scope.globals.update(names)
        self._pending.extend((scope, name) for name in scope.globals if name in scope.before)
        self._grow()

    def name_attributes(self, names: Iterable[str], read: Iterable[str], indexed: Iterable[str] = ()) -> None:
        self._read(read)
        self._read_alone(indexed)
        self._name(names)
        self._grow()

    def name_all_attributes_of(self, word: str) -> None:
        """For code that takes `word.__dict__`."""
        self._wholly_named.add(word)
        for node in [it for it in self.nodes if it.word == word]:
            self.name_attributes_of(node.first)

    def name_attributes_of(self, value: Any) -> None:
        names = [name for holder in holders_of(value) if holder.is_named for name in holder.entries]
        self.name_attributes(names, names)

    def add_bare_attributes(self, value: Any) -> None:
        """Of a tensor that had none when it was reached."""
        node = self.objects.get(id(value))
        if node and not node.scopes and is_a(value, torch.Tensor):
            node.scopes.append(self._add(Scope(node.name, Holder(vars(value), True), node), vars(value)))

    def counts(self, scope: Scope, key: Any) -> bool:
        return not scope.is_named or key in scope.globals or scope.has_attributes and key in self.attributes

    def changes(self, scope: Scope, since: dict[Any, Any]) -> dict[Any, Any]:
        """The entries that are no longer these. One that is gone is MISSING."""
        now = snapshot(scope.entries)
        keys = (key for key in since | now if now.get(key, MISSING) is not since.get(key, MISSING))
        return {key: now.get(key, MISSING) for key in keys if self.counts(scope, key)}

    def changed_data(self) -> Iterator[Seen]:
        return (it for it in self.nodes if it.copy is not MISSING and not is_same_data(it.copy, it.first))

    def tensors(self) -> list[Seen]:
        return [it for it in self.nodes if it.twin is None and is_a(it.first, torch.Tensor)]

    def undo(self) -> None:
        """Leaves everything as it was found, and forgets all of that but the keys."""
        for scope in reversed(self.scopes):
            changes = self.changes(scope, scope.before)
            if is_a(scope.entries, SEQUENCES):
                if changes:
                    refill(scope.entries, scope.before.values())
                continue
            for key in changes:
                scope.put(key, scope.before.get(key, MISSING))
            if changes and not scope.is_named and is_a(scope.entries, dict):
                refill(scope.entries, scope.before)
        for node in list(self.changed_data()):
            refill(node.first, node.copy)
        for cache, statistics in self._caches:
            # It may have gained a tensor of the trace.
            if cache.cache_info().misses != statistics.misses:
                cache.cache_clear()
        # The snapshots have what the code never named, such as the script's models, and must not keep it alive.
        for scope in self.scopes:
            scope.before, scope.shown = dict.fromkeys(scope.before), {}

    def settle(self, lines: Mapping[str, str]) -> None:
        """Once tracing is over. `lines` says where the code names each word."""
        for node in self.nodes:
            node.line, scope = lines.get(node.word or "", node.scope.line), node.scope
            if scope.is_named and callable(node.first):
                node.value = scope.entries.get(node.key, MISSING)
                if node.value is not node.first:
                    node.was_wrapped, node.kind = True, None
                if node.value is MISSING:
                    node.is_guarded = False
                    del scope.before[node.key]
        self._show = lambda node: node.first

    def _read(self, names: Iterable[str]) -> None:
        self._read_alone(f"{name}{suffix}" for name in names for suffix in ("", ITEMS))

    def _read_alone(self, names: Iterable[str]) -> None:
        for name in set(names) - self.read:
            self.read.add(name)
            for scope in self._unread.pop(name, ()):
                self._open(scope)

    def _name(self, names: Iterable[str]) -> None:
        for name in set(names) - self.attributes:
            self.attributes.add(name)
            self._pending.extend((scope, name) for scope in self._unnamed.pop(name, ()))

    def _add(self, scope: Scope, identity: Any) -> Scope:
        self.scopes.append(scope)
        self._by_entries[id(identity)] = scope
        self._open_once_read(scope, scope.owner.list_word if scope.owner else None)
        return scope

    def _open_once_read(self, scope: Scope, word: str | None) -> None:
        if word and self._is_only_appended_to(scope.entries, word):
            self._unread[word].append(scope)
        else:
            self._open(scope)

    def _is_only_appended_to(self, value: Any, word: str | None) -> bool:
        return type(value) is list and word is not None and word not in self.read

    def _open(self, scope: Scope) -> None:
        scope.is_open = True
        for key in scope.before:
            if self.counts(scope, key):
                self._pending.append((scope, key))
            elif scope.has_attributes:
                self._unnamed[key].append(scope)

    def _namespace(self, namespace: dict[str, Any]) -> Scope:
        if id(namespace) not in self._by_entries:
            scope = Scope(f"({namespace.get('__name__', '')})", Holder(namespace, True))
            scope.has_attributes = False
            self.roots.append(self._add(scope, namespace))
        return self._by_entries[id(namespace)]

    def _grow(self) -> None:
        while self._pending:
            scope, key = self._pending.popleft()
            if key not in scope.children:
                self._visit(scope, key)

    def _visit(self, scope: Scope, key: Any) -> None:
        value = scope.before[key]
        node = scope.children[key] = Seen(scope, key, value)
        self.nodes.append(node)
        if not is_atom(value) and not is_a(value, tuple):
            if twin := self.objects.get(id(value)):
                node.twin = twin
            else:
                self.objects[id(value)] = node
        if (shown := self._show(node)) is not value:
            node.is_loose = self._replace(node, shown) and is_atom(value)
        if node.word in self._wholly_named:
            names = [name for holder in holders_of(value) if holder.is_named for name in holder.entries]
            self._read(names)
            self._name(names)
        if node.twin:
            for own in (it for it in node.twin.scopes if not it.is_open):
                self._open_once_read(own, node.list_word)
            if is_a(value, CONTAINERS) and node.twin.word not in (None, node.word):
                self._read_alone([f"{node.twin.word}{ITEMS}"])
        elif is_data(value) and not self._is_only_appended_to(value, node.list_word):
            node.copy = copy_of(value)
        elif not is_atom(value):
            self._enter(node)

    def _enter(self, node: Seen) -> None:
        value = node.first
        if is_a(value, functools._lru_cache_wrapper):
            self._caches.append((value, value.cache_info()))
        if is_a(value, types.ModuleType) and (value is F or source.is_users_module(vars(value).get("__name__"))):
            scope = self._namespace(vars(value))
            if not scope.has_attributes:
                scope.has_attributes = True
                self._open(scope)
        for cls in (value if is_a(value, type) else type(value)).__mro__:
            if id(cls) not in self._by_entries and (
                issubclass(cls, nn.Module) or source.is_users_module(cls.__module__)
            ):
                self.roots.append(self._add(Scope(cls.__qualname__, Holder(vars(cls), True), of_class=cls), cls))
        for holder in holders_of(value):
            earlier = None if is_a(holder.entries, (Fields, tuple)) else self._by_entries.get(id(holder.entries))
            if earlier is None:
                node.scopes.append(self._add(Scope(node.name, holder, node), holder.entries))
                continue
            # An object's attributes have been reached as a dict too, and neither can be replaced without the other.
            node.is_replaceable = False
            if earlier.owner:
                earlier.owner.is_replaceable = False
            if not holder.is_named:
                self._read(earlier.before)
                self._name(earlier.before)

    def _replace(self, node: Seen, shown: Any) -> bool:
        """Gives whether the place can be written. One in a tuple can be if the tuple's can."""
        scope = node.scope
        if is_a(scope.entries, tuple):
            items = (scope.shown | {node.key: shown}).values()
            make = getattr(scope.entries, "_make", tuple if type(scope.entries) is tuple else None)
            if not (make and scope.owner and self._replace(scope.owner, make(items))):
                return False
        else:
            try:
                scope.put(node.key, shown)
            except (AttributeError, TypeError):
                return False
        scope.shown[node.key] = shown
        self.objects[id(shown)] = node
        self._stand_ins.append(shown)
        return True
