"""Whether a tensor's memory can be reached without the tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from ..errors import TraceError
from .loans import loans_of


def has_other_holder(tensor: torch.Tensor) -> bool:
    """Such as an earlier `state_dict()`, `.data`, a view or a NumPy array."""
    if tensor._post_accumulate_grad_hooks or holders(tensor) != holders_when_alone(tensor._base is not None):
        return True
    storage = tensor.untyped_storage()
    return not (storage.resizable() or is_torchs_own(tensor) or is_private_file(storage.data_ptr()))


def holders(tensor: torch.Tensor) -> tuple[int, ...]:
    storage, base = tensor.untyped_storage(), tensor._base
    of_base = () if base is None else (sys.getrefcount(base), base._use_count())
    return (torch._C._storage_Use_Count(storage._cdata) - loans_of(storage), sys.getrefcount(storage), *of_base)


@functools.cache
def holders_when_alone(is_view: bool) -> tuple[int, ...]:
    """Measured, since torch and Python each hold some references of their own."""
    return holders(torch.zeros(2)[1:] if is_view else torch.zeros(2))


def is_torchs_own(tensor: torch.Tensor) -> bool:
    """Memory that torch allocated is all that it can copy lazily. The rest came from NumPy, a file or a process."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    # With the clone gone, asking for the address makes the storage an ordinary one again, where it is.
    tensor.untyped_storage().data_ptr()
    return True


def is_private_file(address: int) -> bool:
    """As safetensors maps a checkpoint: no array stands behind it, and no other process sees a write."""
    maps = Path("/proc/self/maps")
    for line in maps.read_text(errors="replace").splitlines() if maps.exists() else ():
        span, rights, _, _, inode, *_ = line.split()
        start, end = (int(it, 16) for it in span.split("-"))
        if start <= address < end:
            return rights.endswith("p") and inode != "0"
    return False


def refuse_overlaps(tensors: Mapping[str, torch.Tensor], changed: Collection[str]) -> None:
    """On the device each has memory of its own, so changing one would not change the other."""

    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    unfinished: dict[str, torch.Tensor] = {}
    for name, tensor in sorted(
        ((name, it) for name, it in tensors.items() if it.numel() and not it.is_meta), key=lambda it: it[1].data_ptr()
    ):
        unfinished = {other: it for other, it in unfinished.items() if end(it) > tensor.data_ptr()}
        for other in (other for other in unfinished if other in changed or name in changed):
            raise TraceError(
                f"`{other}` and `{name}` share memory, and one of them is trained or changed in place\n"
                "  take the view inside `forward`, or clone it to keep the two apart"
            )
        unfinished[name] = tensor
