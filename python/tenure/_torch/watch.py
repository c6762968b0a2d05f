"""A tensor that notices being looked at, so that its elements cross to and from the device only then.

A watched tensor has a subclass as its class, which hears of every call from Python. It also stands on an alias of its
own memory, which hears of every use from C++, such as `torch.tensor(weight)`. The first look fetches what is newer on
the device and undoes both, so that eager PyTorch works on an ordinary tensor.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from .._signals import signals_deferred
from .._trace import HOST
from ..errors import DeviceLostError
from . import source
from .sharing import has_other_holder

T: Any = torch.Tensor
FIELDS = "shape dtype device layout ndim requires_grad is_cpu is_cuda is_meta is_sparse is_nested is_quantized"
METHODS = "size dim numel nelement element_size stride is_contiguous is_floating_point is_complex __len__"
# These neither read elements nor hand them out.
READS = {getattr(T, it).__get__ for it in FIELDS.split()} | {getattr(T, it) for it in METHODS.split()}
SETTINGS = {T.requires_grad.__set__, T.requires_grad_, T.grad.__set__}
CAN_BECOME_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default


class Copy(Protocol):
    """A tensor's elements on a device."""

    is_trained: bool

    def fetch(self, tensor: torch.Tensor) -> None: ...
    def doubt(self) -> None:
        """The tensor may no longer be what the device has."""


class Watch:
    # Rises whenever any tensor may have changed. While it stands still, nothing about them needs checking.
    looks = 0
    _all: ClassVar[dict[int, Watch]] = {}

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._class = tensor, type(tensor)
        self.copies: list[Copy] = []
        # The copy that a run has changed since the tensor was last fetched.
        self.newest: Copy | None = None
        # Whether the elements can be read or written without a look, so that each call must keep them in step.
        self.is_shared = True
        # The object that has the tensor's own state, while the tensor stands on the alias.
        self._spare: torch.Tensor | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Watch:
        return cls._all.get(id(tensor)) or cls._all.setdefault(id(tensor), cls(tensor))

    def drop(self, copy: Copy) -> None:
        if self.newest is copy:
            self.fetch()
        self.copies.remove(copy)
        if not self.copies:
            self._stop()
            del self._all[id(self.tensor)]

    def start(self) -> None:
        if self._spare is not None or (watched := watched_class(self._class)) is None:
            return
        with plain_torch(), torch.inference_mode(False):
            self.is_shared = has_other_holder(self.tensor)
            if not self.is_shared:
                self._swap_with(self.tensor.as_subclass(watched))
            self.tensor.__class__ = watched

    @property
    def is_on_alias(self) -> bool:
        return self._spare is not None

    @property
    def real(self) -> torch.Tensor:
        """Under `plain_torch`, using this is no look."""
        return self.tensor if self._spare is None else self._spare

    def fetch(self) -> None:
        if self.newest:
            with signals_deferred(), plain_torch(), torch.inference_mode(self.real.is_inference()), torch.no_grad():
                self.newest.fetch(self.real)
                self.newest = None

    def changed_on(self, newest: Copy) -> None:
        self.newest = newest
        for copy in self.copies:
            if copy is not newest:
                Watch.looks += 1
                copy.doubt()
        if self.is_shared or self._spare is None:
            self.fetch()

    def look(self) -> None:
        with HOST, signals_deferred():
            self.fetch()
            self._stop()
            for copy in self.copies:
                copy.doubt()

    def _stop(self) -> None:
        Watch.looks += 1
        if self._spare is not None:
            spare = self._spare
            torch._C._swap_tensor_impl(self.tensor, spare)
            spare.__class__, self._spare = type(self.tensor), None
        if type(self.tensor) is not self._class:
            self.tensor.__class__ = self._class

    def _swap_with(self, alias: torch.Tensor) -> None:
        torch._C._swap_tensor_impl(self.tensor, alias)
        alias.__class__, self._spare = self._class, alias


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Past all watches, and past the modes of whatever trace is going on."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def present(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its present elements, to be read under `plain_torch`."""
    if (watch := Watch._all.get(id(tensor))) is None:
        return tensor
    watch.fetch()
    return watch.real


def unwatched(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor for all but its elements, to be read under `plain_torch`."""
    return watch.real if (watch := Watch._all.get(id(tensor))) else tensor


@functools.cache
def watched_class(cls: Any) -> Any:
    """None for a subclass that has hooks of its own."""
    has_hooks = cls is not T and cls.__torch_function__ is not nn.Parameter.__torch_function__
    if has_hooks or cls.__torch_dispatch__ is not T.__torch_dispatch__:
        return None
    hooks: dict[str, Any] = {"__torch_function__": classmethod(on_call), "__torch_dispatch__": classmethod(on_operator)}
    copying = {name: after_a_look(name) for name in ("__deepcopy__", "__reduce_ex__")}
    return type(cls)(cls.__name__, (cls,), hooks | copying | {"__slots__": (), "__module__": __name__})


def after_a_look(method: str) -> Callable[..., Any]:
    """Copying asks for the class before it touches the tensor."""

    def call(tensor: torch.Tensor, argument: Any) -> Any:
        Watch._all[id(tensor)].look()
        return getattr(tensor, method)(argument)

    return call


@torch.compiler.disable
def on_call(_: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    # The frame in between is the decorator's.
    kwargs, caller = kwargs or {}, sys._getframe(2)
    first = Watch._all.get(id(args[0])) if args else None
    if first and (func in READS or func in SETTINGS or func == T.grad.__get__):
        return on_field(first, func, args[1:], kwargs, caller)
    watches = list(watches_in((args, kwargs)))
    for watch in watches:
        try:
            watch.look()
        except DeviceLostError:
            # What the device had is gone, and loading a checkpoint is the way on.
            if func is not T.copy_ or watch is not first:
                raise
            watch.newest = None
            watch.look()
    if not watches:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if caller.f_code is nn.Parameter.__new__.__code__ and type(args[0]) is nn.Parameter:
        # It has seen a subclass, and wants `detach` to keep the class.
        return nn.Parameter(args[0])
    return func(*args, **kwargs)


def on_field(watch: Watch, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
    with HOST, torch._C.DisableTorchFunctionSubclass():
        real = watch.real
        Watch.looks += func in SETTINGS
        result = func(real, *args, **kwargs)
    if result is None and func == T.grad.__get__ and any(copy.is_trained for copy in watch.copies):
        file = caller.f_code.co_filename
        # Torch's own `zero_grad` and `to` only ask whether there is one.
        if source.is_users(file) or Path(file).name == "clip_grad.py":
            raise source.refusal(
                "a step's gradients never leave the device, so they cannot be read or clipped"
                '\n  give the trainer `clip_grad_norm`, or keep your loop with module.compile(backend="tenure")'
            )
    return watch.tensor if result is real else result


@torch.compiler.disable
def on_operator(_: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    for watch in list(watches_in((args, kwargs))):
        watch.look()
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
        return func(*args, **(kwargs or {}))


def on_becoming_data(target: torch.Tensor, tensor: torch.Tensor) -> Any:
    """`target.data = tensor` asks this first, and tells the tensor's class nothing."""
    for watch in list(watches_in(tensor)):
        watch.look()
    return CAN_BECOME_DATA.decompose(target, tensor)


# Only operands with hooks in Python have this key.
LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl(CAN_BECOME_DATA, on_becoming_data, "PythonTLSSnapshot")


def watches_in(value: Any) -> Iterator[Watch]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from watches_in(item)
    elif (watch := Watch._all.get(id(value))) and type(value) is not watch._class:
        yield watch
