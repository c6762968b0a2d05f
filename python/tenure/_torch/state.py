"""Follows a module's tensors however it reaches or replaces them. Exporting sees only attributes changed in place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import TraceError

Place = tuple[nn.Module, str]


def tensors_of(root: nn.Module) -> dict[Place, torch.Tensor]:
    """While it is exported, these are stand-ins."""
    return {
        (part, key): tensor
        for part in root.modules()
        for key, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None
    }


class FollowReferences(torch.overrides.TorchFunctionMode):
    """Gives the stand-in for a tensor that a list or a closure holds, and notes what is read."""

    def __init__(self, real: Mapping[Place, torch.Tensor], stand_ins: Mapping[Place, torch.Tensor]) -> None:
        self._stand_ins = {id(tensor): stand_ins[place] for place, tensor in real.items()}
        self.read: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda it: self._stand_ins.get(id(it), it), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self.read.update(map(id, tree_leaves((args, kwargs))))
        return result


@contextmanager
def following(root: nn.Module, real: Mapping[Place, torch.Tensor], is_training: bool) -> Iterator[None]:
    """In training, a buffer that is assigned to gets its new value in place. Other state that is lost gets a warning."""
    stand_ins = tensors_of(root)
    plain = {(part, key): it for part in root.modules() for key, it in vars(part).items() if key != "training"}
    with FollowReferences(real, stand_ins) as references:
        yield
    updates = []
    for (part, key), old in (plain | stand_ins).items():
        if not isinstance(old, torch.Tensor | int | float) or (new := getattr(part, key, old)) is old:
            continue
        if not isinstance(old, torch.Tensor):
            is_lost = not isinstance(new, int | float) or new != old
        elif is_training and key in part._buffers and isinstance(new, torch.Tensor) and new.shape == old.shape:
            is_lost = False
            updates.append((old, new.clone()))
        else:
            is_lost = id(old) in references.read
        if is_lost:
            warnings.warn(
                f"{type(part).__name__} assigns to `{key}`, but every call starts from its value when it was traced; "
                "only a training step keeps state, in buffers of a fixed shape",
                stacklevel=1,
            )
        setattr(part, key, old)
    for buffer, value in updates:
        buffer.copy_(value)


def refuse_shared_memory(tensors: Mapping[str, torch.Tensor]) -> None:
    """On the device each has memory of its own, so training one would not change the other."""

    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    unfinished: dict[str, torch.Tensor] = {}
    for name, tensor in sorted(
        ((name, it) for name, it in tensors.items() if it.numel()), key=lambda it: it[1].data_ptr()
    ):
        unfinished = {other: it for other, it in unfinished.items() if end(it) > tensor.data_ptr()}
        for other in (other for other, it in unfinished.items() if it.requires_grad or tensor.requires_grad):
            raise TraceError(
                f"`{other}` and `{name}` share memory, and one of them is trained\n"
                "  take the view inside `forward`, or clone it to keep the two apart"
            )
        unfinished[name] = tensor
