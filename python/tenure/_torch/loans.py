"""Lends the runner a tensor that is mapped from a file, so that it needs no copy in `f32`."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._arrays import Packed, pack, short_name

# The bytes, the name of their type, and the shape.
Loan = tuple[NDArray[Any], str, Sequence[int]]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# By storage, how many of its holders are loans.
_open = Counter[int]()


def offer(tensor: torch.Tensor) -> Packed | Loan:
    """Memory that torch can resize could move away under a loan, so that is copied."""
    is_plain = tensor.is_cpu and tensor.dtype in FLOATS and tensor.is_contiguous() and not tensor.is_neg()
    if not (is_plain and tensor.dim() > 1 and tensor.numel()) or (storage := tensor.untyped_storage()).resizable():
        return pack(tensor)
    start = int(tensor.storage_offset()) * tensor.element_size()
    elements = np.from_dlpack(
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, start, (tensor.nbytes,), (1,))
    )
    _open[storage._cdata] += 1
    weakref.finalize(elements, _close, storage._cdata).atexit = False
    return elements, short_name(tensor.dtype), tuple(tensor.shape)


def is_lent(tensor: torch.Tensor) -> bool:
    return bool(_open) and tensor.layout == torch.strided and loans_of(tensor.untyped_storage()) > 0


def loans_of(storage: torch.UntypedStorage) -> int:
    return _open[storage._cdata]


def _close(storage: int) -> None:
    _open[storage] -= 1
    if not _open[storage]:
        del _open[storage]
