"""The places in which a Python object keeps values, each kind behind the interface of a dict or a list."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import enum
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from . import source


class Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = Missing.MISSING
NUMBERS = (int, float, np.integer, np.floating)
ATOMS = (*NUMBERS, type(None), complex, str, bytes, range, np.generic, torch.dtype, torch.device, frozenset, Missing)
SEQUENCES = (list, collections.deque, tuple)
# Such as the memory behind a `multiprocessing.Value`.
BUFFERS = (array.array, ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
# Classes and modules are roots of their own. Torch's tracer is reached through what it wraps while it works.
CLOSED = (type, types.ModuleType, torch.fx.Tracer)
# A longer list or dict of atoms is data, and is compared with a copy.
MOST_ITEMS = 1000

FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Fields(MutableMapping[str, Any]):
    """Attributes that are in no dict."""

    def __init__(self, owner: Any, names: Sequence[str]) -> None:
        self.owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):
            return MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        if value is MISSING:
            del self[name]
        else:
            object.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self.owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Referent(Fields):
    """What a weak reference or a context variable gives."""

    def __getitem__(self, name: str) -> Any:
        return self.owner.get(MISSING) if isinstance(self.owner, contextvars.ContextVar) else self.owner()


class Holder(NamedTuple):
    # A dict, a list or the like. A class's own entries can only be read; `put` writes them.
    entries: Any
    # Whether an entry counts only if code names it, as with attributes.
    is_named: bool


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, this runs none of the value's own code."""
    return issubclass(type(value), kinds)


def is_atom(value: Any) -> bool:
    return is_a(value, ATOMS)


def is_number(value: Any) -> bool:
    return is_a(value, NUMBERS) and type(value) is not bool and not is_a(value, enum.Enum)


def are_equal(a: Any, b: Any) -> bool:
    """For atoms."""
    return a is b or type(a) is type(b) and (repr(a) == repr(b) if is_a(a, (float, np.floating)) else bool(a == b))


def holders_of(value: Any) -> list[Holder]:
    is_tenures = str(type(value).__module__).startswith("tenure._") and not is_a(value, torch.Tensor)
    if is_atom(value) or is_a(value, CLOSED) or is_tenures:
        return []
    found = [Holder(value, False)] if is_a(value, (dict, types.MappingProxyType, *SEQUENCES)) else []
    if fields := next((names for kind, names in FIELDS.items() if is_a(value, kind)), None):
        found.append(Holder(Fields(value, fields), False))
    elif is_a(value, (weakref.ref, contextvars.ContextVar)):
        found.append(Holder(Referent(value, ["referent"]), False))
    elif is_a(value, types.FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or ()))
        names = [name for name in ("__defaults__", "__kwdefaults__") if getattr(value, name)]
        # A notebook that reloads a file gives its functions new code.
        names += ["__code__"] if source.is_users(value.__code__.co_filename) else []
        found += [Holder(entries, False) for entries in (Cells(cells), Fields(value, names)) if entries]
    elif slots := slots_of(type(value)):  # type: ignore[arg-type]
        found.append(Holder(Fields(value, slots), True))
    attributes = getattr(value, "__dict__", None) if type(value).__dictoffset__ or is_proxy(value) else None
    # Functions and tensors are many, and seldom have attributes. `getattr` finds those that come later.
    is_bare = is_a(value, (types.FunctionType, torch.Tensor)) and not attributes
    if is_a(attributes, dict) and attributes is not value and not is_bare:
        found.append(Holder(attributes, True))
    return found


class Cells(dict[str, types.CellType]):
    """A function's closure, by the names of its variables."""


def is_proxy(value: Any) -> bool:
    return is_a(value, (*weakref.ProxyTypes, threading.local))


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> list[str]:
    names = (name for base in cls.__mro__ if "__slots__" in vars(base) for name in vars(base))
    return [name for name in names if is_a(inspect.getattr_static(cls, name, None), types.MemberDescriptorType)]


def is_constant(entries: Any) -> bool:
    return is_a(entries, (tuple, Cells))


def has_fixed_size(entries: Any) -> bool:
    return is_constant(entries) or is_a(entries, Fields)


def is_replaceable(old: Any, new: Any) -> bool:
    """Whether `new` can do all that `old` did, if its holders have the same values."""
    if type(old) is not type(new):
        return False
    if is_a(old, types.FunctionType):
        return bool(old.__code__ is new.__code__ and old.__globals__ is new.__globals__)
    if is_a(old, types.BuiltinMethodType):
        return bool(old.__name__ == new.__name__)
    # An object with a constructor of its own may keep state where Python cannot see it.
    is_plain = type(old).__new__ is object.__new__ and type(old) is not object
    return is_plain or is_a(old, (dict, types.SimpleNamespace, *SEQUENCES, *FIELDS))


def snapshot(entries: Any) -> dict[Any, Any]:
    return dict(enumerate(entries)) if is_a(entries, SEQUENCES) else dict(entries.items())


def put(entries: Any, key: Any, value: Any, owner: type | None = None) -> None:
    """MISSING deletes. `owner` is the class that the entries are of."""
    if owner and value is MISSING:
        delattr(owner, key)
    elif owner:
        setattr(owner, key, value)
    elif value is not MISSING:
        entries[key] = value
    elif key in entries:
        del entries[key]


def is_data(value: Any) -> bool:
    """Whether it is compared as a whole, with a copy."""
    if type(value) in (list, dict, tuple) and len(value) > MOST_ITEMS:
        items = value.values() if type(value) is dict else value
        return all(is_atom(it) or type(it) is tuple and all(map(is_atom, it)) for it in items)
    return is_a(value, (np.ndarray, set, bytearray, *BUFFERS))


def copy_of(data: Any) -> Any:
    if is_a(data, BUFFERS):
        return bytes(data)
    return data if type(data) is tuple else data.copy()


def is_same_data(copy: Any, value: Any) -> bool:
    if is_a(value, BUFFERS):
        return type(copy) is bytes and copy == bytes(value)
    if type(copy) is not type(value):
        return False
    if is_a(copy, np.ndarray):
        is_float = copy.dtype.kind in "fc"
        return copy.dtype == value.dtype and (
            np.array_equal(copy, value) or is_float and np.array_equal(copy, value, True)
        )
    return copy is value or bool(copy == value)


def refill(container: Any, items: Any) -> None:
    if is_a(container, np.ndarray):
        container[...] = items
    elif is_a(container, BUFFERS):
        memoryview(container).cast("B")[:] = items
    else:
        container.clear()
        (container.update if is_a(container, (set, dict)) else container.extend)(items)
