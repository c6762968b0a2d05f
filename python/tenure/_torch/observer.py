"""Follows the Python that runs during a trace, tells the reach what it names, and refuses what draws or counts."""

from __future__ import annotations

import builtins
import contextlib
import datetime
import dis
import functools
import inspect
import io
import operator
import os
import pickle
import random
import sys
import threading
import time
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..errors import TraceError
from . import source
from .holders import is_a
from .reach import Reach

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
DRAWS = {name for kind in GENERATORS for name in dir(kind) if not name.startswith("_")}
SYSTEM_DRAWS = (random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__)
SEEDING = [inspect.unwrap(it).__code__ for it in (torch.manual_seed, torch.seed)]
HOOKS_OF_ALL_MODULES = [
    name for name in vars(nn.modules.module) if name.startswith(("_global_forward", "_global_backward"))
]
DRAW_OUTSIDE = "draw it in your loop and pass it as an argument or an attribute, or use torch.rand and torch.where"


class Names(NamedTuple):
    """What a piece of code names."""

    attributes: set[str]
    globals: set[str]
    imports: set[str]
    # All that it loads, unless only to append to it.
    read: set[str]
    # Those of which it only takes an item to append to.
    indexed: set[str]
    # The variables and attributes whose `__dict__` it takes.
    opened: set[str]
    by_line: dict[int, set[str]]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    names, line = Names(set(), set(), set(), set(), set(), set(), defaultdict(set)), code.co_firstlineno
    lines = dict(dis.findlinestarts(code))
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG" or it.offset in lines]
    for at, (step, following) in enumerate(pairwise(steps)):
        line = lines.get(step.offset) or line
        words = {it for it in (step.argval if type(step.argval) is tuple else [step.argval]) if type(it) is str}
        names.by_line[line] |= words
        # A string may be handed to `attrgetter`, or be a key of `__dict__`.
        if step.opname.endswith(("_ATTR", "_METHOD", "_FROM", "_CONST")):
            names.attributes.update(words)
        elif step.opname == "IMPORT_NAME":
            names.imports.update(words)
        elif step.opname.endswith(("_GLOBAL", "_NAME")):
            names.globals.update(words)
        is_loaded = not step.opname.startswith(("STORE", "DELETE")) and "_FAST" not in step.opname
        if is_loaded and not is_append(following):
            (names.indexed if append_to_item(steps[at + 1 : at + 4]) else names.read).update(words)
        if following.opname == "LOAD_ATTR" and following.argval == "__dict__":
            names.opened.update(words)
    return names


def is_append(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in ("append", "extend")


def append_to_item(steps: list[dis.Instruction]) -> bool:
    """Whether they are `[key].append`, on what was loaded before them."""
    if len(steps) < 3 or not is_append(steps[2]):
        return False
    is_key = steps[0].opname.startswith(("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_SMALL_INT"))
    return is_key and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]")


@functools.cache
def is_machinery(file: str) -> bool:
    """Tenure, and the parts of torch that do the tracing."""
    path = Path(file)
    if path.is_relative_to(source.TORCH):
        part = path.relative_to(source.TORCH).parts[0]
        return part.startswith("_") or part in ("fx", "export", "utils", "overrides.py", "compiler")
    return path.is_relative_to(source.TENURE)


@functools.cache
def is_aside(file: str) -> bool:
    """Whatever these call has no bearing on the result."""
    path = Path(file)
    is_reporting = path.parent.name == "logging" or path.name in ("warnings.py", "_py_warnings.py")
    is_symbolic = path.name in ("sym_node.py", "symbolic_shapes.py")
    return file.startswith("<frozen importlib") or (is_reporting or is_symbolic) and not source.is_users(file)


class Hooked(contextlib.AbstractContextManager[None]):
    """Makes this Python's trace function for a while. `contextmanager` would run code that is observed."""

    def __init__(self, hook: Any) -> None:
        self._hook, self._earlier = hook, sys.gettrace()

    def __enter__(self) -> None:
        sys.settrace(self._hook)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._earlier)


class Observer:
    def __init__(self, reach: Reach, stand_ins: Callable[[Names], dict[str, Any]]) -> None:
        """`stand_ins` gives what is to stand for some of Python's own functions, in code that has these names."""
        self._reach, self._stand_ins, self._thread = reach, stand_ins, threading.get_ident()
        self._entered: set[tuple[types.CodeType, int]] = set()
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._is_aside = False
        self._generators: list[Any] = [random._inst, np.random.mtrand._rand]  # type: ignore[attr-defined]
        self._draws, self._iterators, self._checked_nodes = set(DRAWS), set[str](), 0
        self._before_line: tuple[str, list[Any]] | None = None
        # Only the message: the error's traceback would keep all the script's variables alive.
        self._refusal: str | None = None
        # Where the user's code first names each name.
        self.lines: dict[str, str] = {}
        # Where the code names a clock or takes the system's randomness, so that two traces must be compared.
        self.varying_line: str | None = None

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        self._reach.name_globals(vars(nn.modules.module), HOOKS_OF_ALL_MODULES)
        try:
            with Hooked(self._on_call):
                yield
        finally:
            for namespace, name in self._shadowed:
                namespace.pop(name, None)
            # Python drops a hook that raises, so code that caught the refusal went on unobserved.
            if self._refusal:
                raise TraceError(self._refusal) from None

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return Hooked(None)

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        return Hooked(self._on_call)

    def _on_call(self, frame: types.FrameType, _event: str, _argument: Any) -> Any:
        code = frame.f_code
        if self._is_aside:
            return None
        if is_aside(code.co_filename):
            self._is_aside, frame.f_trace_lines = True, False
            return self._on_leaving_aside
        if is_machinery(code.co_filename):
            return None
        if code in SEEDING:
            self._refuse(source.located("`forward` seeds torch's generator\n  seed it in your loop, before the call"))
        is_unseeded = code is random.Random.seed.__code__ and frame.f_locals["a"] is None
        if is_unseeded or code in SYSTEM_DRAWS:
            self.varying_line = source.users_line(traceback.walk_stack(frame))
        names, is_users = names_in(code), source.is_users(code.co_filename)
        if (code, id(frame.f_globals)) not in self._entered:
            self._entered.add((code, id(frame.f_globals)))
            self._enter(frame, names, is_users)
        if is_users:
            for word in names.opened & {*code.co_varnames} & {*frame.f_locals} if names.opened else ():
                self._reach.name_attributes_of(frame.f_locals[word])
            self._note_sources()
        is_suspect = not (self._draws.isdisjoint(names.read) and "next" not in names.read)
        return self._on_line if is_users and is_suspect else None

    def _enter(self, frame: types.FrameType, names: Names, is_users: bool) -> None:
        reach, namespace = self._reach, frame.f_globals
        standing_in = {name: self._noting(name) for name in ("getattr", "hasattr", "setattr", "delattr")}
        standing_in |= {"vars": self._vars} | self._stand_ins(names)
        shadowed = {name for place, name in self._shadowed if place is namespace}
        new = (standing_in.keys() & names.globals) - namespace.keys()
        reach.name_attributes(names.attributes | {frame.f_code.co_name}, names.read, names.indexed)
        if is_users:
            reach.name_globals(namespace, names.globals - shadowed - new)
            for word in names.opened:
                reach.name_all_attributes_of(word)
            for name in names.imports & sys.modules.keys():
                reach.add_root(f"({name})", {"": sys.modules[name]})
            if {"environ", "getenv"} & names.read:
                reach.add_root("(environment)", os.environ._data)  # type: ignore[attr-defined]
            for line, words in reversed(names.by_line.items()):
                self.lines.update(dict.fromkeys(words, source.place(frame.f_code.co_filename, line)))
        for name in new:
            namespace[name] = standing_in[name]
            self._shadowed.append((namespace, name))

    def _noting(self, builtin: str) -> Callable[..., Any]:
        """For a name that is computed, as in `getattr(self, f"layer{i}")`."""

        def call(owner: Any, name: Any, *rest: Any) -> Any:
            if self._is_observed() and type(name) is str:
                with self.paused():
                    self._reach.add_bare_attributes(owner)
                    self._reach.name_attributes([name], [name] if builtin in ("getattr", "hasattr") else [])
            return getattr(builtins, builtin)(owner, name, *rest)

        return call

    def _vars(self, *owner: Any) -> Any:
        if owner and self._is_observed():
            with self.paused():
                self._reach.name_attributes_of(*owner)
        return vars(*owner) if owner else sys._getframe(1).f_locals

    def _is_observed(self) -> bool:
        return threading.get_ident() == self._thread and sys.gettrace() is not None and not self._is_aside

    def _on_leaving_aside(self, _frame: types.FrameType, event: str, _argument: Any) -> Any:
        self._is_aside = event != "return"
        return self._on_leaving_aside

    def _note_sources(self) -> None:
        """Of values that differ each time they are asked."""
        for node in self._reach.nodes[self._checked_nodes :]:
            value, word = node.first, node.word or ""
            owner = value.__self__ if is_a(value, (types.MethodType, types.BuiltinMethodType)) else value
            if is_a(owner, GENERATORS):
                self._generators.append(owner)
                self._draws.add(word)
            elif is_a(value, Iterator) and not is_a(value, io.IOBase):
                self._iterators.add(word)
            elif any(owner is it for it in (time, datetime, datetime.datetime)):
                self.varying_line = self.lines.get(word, "")
        self._checked_nodes = len(self._reach.nodes)

    def _on_line(self, frame: types.FrameType, event: str, _argument: Any) -> Any:
        if self._before_line and any(map(operator.ne, self._before_line[1], self._states())):
            cause = "a random number from Python or NumPy would be drawn only once, while tracing"
            self._refuse(f"{cause}{self._before_line[0]}\n  {DRAW_OUTSIDE}")
        self._before_line = None
        words = names_in(frame.f_code).by_line.get(frame.f_lineno, set()) if event == "line" else set()
        if "next" in words and (stepped := words & self._iterators):
            way_out = "call `next` in your loop, and pass the value as an argument or an attribute"
            self._refuse(source.located(f"`{min(stepped)}` would be advanced only once, while tracing\n  {way_out}"))
        # Only around lines that could draw, since other threads may draw at any time.
        if words & self._draws:
            self._before_line = source.place(frame.f_code.co_filename, frame.f_lineno), self._states()
        return self._on_line

    def _states(self) -> list[Any]:
        return [state_of(it) for it in self._generators]

    def _refuse(self, message: str) -> None:
        self._refusal = message
        raise TraceError(message)


def state_of(generator: Any) -> Any:
    if is_a(generator, random.SystemRandom):
        return None
    return generator.getstate() if is_a(generator, random.Random) else pickle.dumps(generator)
