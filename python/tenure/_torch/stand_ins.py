"""Gives torch's functions the traced stand-in for each tensor of the script's, however the code has come by it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from . import number_inputs, source
from .holders import is_a, is_atom
from .numbers import map_numbers, value_of
from .observer import Observer
from .reach import Reach
from .watch import plain_torch, present, unwatched

T: Any = torch.Tensor
VALUE_READS = (T.item, T.tolist, T.__bool__, T.__int__, T.__float__, T.__index__)


class NeedsMoreInputs(BaseException):
    """The trace must start again. It is no Exception, which the traced code might catch."""


def can_stand_in(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_nested or nn.parameter.is_lazy(tensor)
    )


class StandIns(torch.overrides.TorchFunctionMode):
    def __init__(self, stand_ins: Mapping[int, torch.Tensor], reach: Reach, observer: Observer) -> None:
        """`stand_ins` are by the `id` of the script's tensors."""
        self._stand_ins, self._reach, self._observer = stand_ins, reach, observer
        self._versions = {identity: it._version for identity, it in stand_ins.items()}
        # By `id`, the script's tensors that the code has used, and those whose values Python has read.
        self.used: dict[int, torch.Tensor] = {}
        self.read: set[int] = set()
        # Each call that gave tensors: its name, its arguments, and the results' types and shapes.
        self.calls: list[tuple[str, list[Any], list[Any]]] = []
        self._numbered = {id(it): (at, it) for at, it in enumerate(stand_ins.values())}
        self._count = len(stand_ins)

    def changed(self) -> set[int]:
        with plain_torch():
            return {identity for identity, it in self._stand_ins.items() if it._version != self._versions[identity]}

    def originals(self, stand_ins: Iterable[torch.Tensor]) -> set[int]:
        """The `id` of each tensor that one of these stands for."""
        wanted = set(map(id, stand_ins))
        return {identity for identity, it in self._stand_ins.items() if id(it) in wanted}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._observer.paused():
            if is_a((kwargs or {}).get("generator"), torch.Generator):
                raise source.refusal("random numbers follow torch's default generator alone\n  leave out `generator`")
            if func in VALUE_READS and self._has_its_own_value(args[0]):
                with plain_torch():
                    return func(present(args[0]))
            given = args, kwargs or {}
            args, kwargs = tree_map_only(torch.Tensor, self._stand_in, given)
            kwargs = {key: self._followed(it) for key, it in kwargs.items()}
            result = number_inputs.call(func, args, kwargs)
            self._note(func, (args, kwargs), result)
            # An operator that works in place gives its operand.
            return given[0][0] if args and result is args[0] else result

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._stand_ins:
            self.used[id(tensor)] = tensor
            return self._stand_ins[id(tensor)]
        with plain_torch():
            if id(tensor) in self._reach.objects and can_stand_in(unwatched(tensor)):
                raise NeedsMoreInputs
        return tensor

    def _has_its_own_value(self, tensor: torch.Tensor) -> bool:
        """A flag or a count that the code has not changed may be read, and is then compiled in."""
        stand_in = self._stand_in(tensor)
        with plain_torch():
            has_no_values = unwatched(tensor).is_meta
        if stand_in is tensor or has_no_values or stand_in.requires_grad or id(tensor) in self.changed():
            return False
        self.read.add(id(tensor))
        return True

    def _followed(self, argument: Any) -> Any:
        """A function that torch calls back, such as a loss's distance, is traced code too."""
        if not is_a(argument, (types.FunctionType, types.MethodType, functools.partial, nn.Module)):
            return argument

        def call(*args: Any, **kwargs: Any) -> Any:
            with self, self._observer.resumed():
                return argument(*args, **kwargs)

        return call

    def _note(self, func: Callable[..., Any], arguments: Any, result: Any) -> None:
        def described(leaf: Any) -> Any:
            if is_a(leaf, torch.Tensor):
                return "tensor", self._number(leaf, is_new=False)
            if is_a(leaf, slice):
                return [described(it) for it in (leaf.start, leaf.stop, leaf.step)]
            if is_a(leaf, np.ndarray):
                return leaf.tobytes()
            return (
                leaf if is_atom(leaf) or is_a(leaf, (torch.SymInt, torch.SymFloat, torch.Size)) else type(leaf).__name__
            )

        name = getattr(func, "__name__", "")
        results = [it for it in tree_leaves(result) if is_a(it, torch.Tensor)]
        if results or name.startswith("__set"):
            operands = [described(it) for it in tree_leaves(map_numbers(value_of, arguments))]
            with plain_torch():
                self.calls.append((name, operands, [(it.dtype, tuple(it.shape)) for it in results]))
            for tensor in results:
                self._number(tensor, is_new=True)

    def _number(self, tensor: torch.Tensor, is_new: bool) -> int:
        if is_new or id(tensor) not in self._numbered:
            self._count += 1
            self._numbered[id(tensor)] = self._count, tensor
        return self._numbered[id(tensor)][0]
