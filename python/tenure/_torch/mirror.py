"""Keeps a script's tensors and a program's parameters alike, and moves one only when the other side needs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import _native, _trace
from .._arrays import Type, is_float, pack, type_of
from .._trace import HOST, Values
from .loans import is_lent, offer
from .watch import Watch, plain_torch, present, unwatched

# Before the name of a tensor that a trace has only looked at, so that it is watched but not sent.
NOT_SENT = "(not sent) "
count_users = torch.Tensor._use_count


class Copy:
    """The parameter of one name, and the tensor that it stands for."""

    def __init__(self, mirror: Mirror, name: str, tensor: torch.Tensor) -> None:
        self._mirror, self.name, self.watch, self.is_trained = mirror, name, Watch.of(tensor), False
        self.watch.copies.append(self)
        self.doubt()

    def fetch(self, tensor: torch.Tensor) -> None:
        assert self._mirror.runner
        tensor.copy_(torch.from_numpy(self._mirror.runner.read(self.name)[0]))
        self._mirror.newer.discard(self.name)

    def doubt(self) -> None:
        self._mirror.doubted.add(self.name)


class Mirror(_trace.Mirror):
    def __init__(self) -> None:
        self._copies: dict[str, Copy] = {}
        # The names of those that the script may have changed, and of those that runs have changed.
        self.doubted: set[str] = set()
        self.newer: set[str] = set()
        self._last_bound: Mapping[str, torch.Tensor] = {}
        self._tensors: list[torch.Tensor] = []

    def values(self, traces: Sequence[Any]) -> Values:
        return self._values(traces, pack)

    def load(self, runner: _native.Runner, traces: Sequence[Any]) -> None:
        runner.write(self._values(traces, offer))
        self.runner = runner
        self._bind(self._gathered(traces)[0])
        self._start(list(self.doubted))
        for trace in traces:
            self.mark_trained(trace.trained)

    def add(self, trace: Any) -> None:
        self.send(trace.tensors, [])

    def unload(self) -> None:
        self.fetch_all()
        while self._copies:
            self._drop(next(iter(self._copies)))
        self._last_bound, self._tensors = {}, []
        super().unload()

    def fetch_all(self) -> None:
        with HOST:
            for name in list(self.newer):
                self._copies[name].watch.fetch()

    def send(self, tensors: Mapping[str, torch.Tensor], others: Values) -> bool:
        """Sends what has changed of these. Gives whether they are now all watched, so that no change can be missed."""
        assert self.runner
        if tensors is not self._last_bound:
            self._bind(tensors)
        self._notice_new_holders()
        tensors = {**self._lent_in_doubt(), **tensors} if self.doubted else tensors
        doubted = [name for name in self.doubted if name in tensors]
        if doubted or others:
            with plain_torch():
                sent = (name for name in doubted if not name.startswith(NOT_SENT))
                self.runner.write([*((name, offer(present(tensors[name]))) for name in sent), *others])
            self._start(doubted)
        return self.doubted.isdisjoint(doubted)

    def mark_trained(self, names: Iterable[str]) -> None:
        for copy in filter(None, map(self._copies.get, names)):
            copy.is_trained = True

    def note_changes(self, names: frozenset[str]) -> None:
        """A run has changed these on the device."""
        assert self.runner
        if fresh := list(names - self.newer):
            self.runner.forget(fresh)
            self.newer.update(fresh)
            for copy in map(self._copies.__getitem__, fresh):
                copy.watch.changed_on(copy)

    def _values(self, traces: Sequence[Any], packed: Callable[[torch.Tensor], Any]) -> list[tuple[str, Any]]:
        """A trace that no longer holds may have lost its tensors. It does not run, so zeros do for those."""
        tensors, types = self._gathered(traces)
        with plain_torch():
            sent = [(name, packed(present(it))) for name, it in tensors.items() if not name.startswith(NOT_SENT)]
        return sent + [(name, zeros(ty)) for name, ty in types.items() if name not in tensors]

    def _lent_in_doubt(self) -> dict[str, torch.Tensor]:
        """Another plan may read these when a weight is sent, and `share_memory_` may have moved them."""
        tensors = {name: self._copies[name].watch.tensor for name in self.doubted}
        with plain_torch():
            return {name: it for name, it in tensors.items() if is_lent(unwatched(it))}

    def _notice_new_holders(self) -> None:
        """C++ can take a tensor without a word, as `to_dlpack` does, and is then counted among its users."""
        if sum(map(count_users, self._tensors)) > len(self._tensors):
            for watch in [copy.watch for copy in self._copies.values() if copy.watch.is_on_alias]:
                if count_users(watch.tensor) > 1:
                    watch.look()

    def _gathered(self, traces: Sequence[Any]) -> tuple[dict[str, torch.Tensor], dict[str, Type]]:
        tensors = {name: tensor for trace in traces for name, tensor in trace.tensors.items()}
        types = {name: ty for trace in traces for name, ty in trace.parameters.items()}
        with plain_torch():
            lost = {name for name, ty in types.items() if type_of(unwatched(tensors[name])) != ty}
        return {name: it for name, it in tensors.items() if name not in lost}, types

    def _bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in self._copies and self._copies[name].watch.tensor is not tensor:
                self._drop(name)
            if name not in self._copies:
                self._copies[name] = Copy(self, name, tensor)
        self._last_bound, self._tensors = tensors, [copy.watch.tensor for copy in self._copies.values()]

    def _drop(self, name: str) -> None:
        self._copies[name].watch.drop(self._copies[name])
        del self._copies[name]
        self.doubted.discard(name)
        self.newer.discard(name)

    def _start(self, names: Collection[str]) -> None:
        for name in names:
            watch = self._copies[name].watch
            watch.start()
            if not watch.is_shared:
                self.doubted.discard(name)


def zeros(ty: Type) -> tuple[Any, str]:
    return np.zeros(ty.shape, np.float32 if is_float(ty.dtype) else np.int64), ty.dtype
