"""NumPy's and torch's arrays, to and from the native module. Nothing here imports torch."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import InputError

# The elements as float32 or int64, and the name of their own type.
Packed = tuple[NDArray[Any], str]

LONG_NAMES = {"bool": "bool", "bf16": "bfloat16"} | {
    f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}


class Type(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value)


def is_float(dtype: str) -> bool:
    return "f" in dtype


def short_name(dtype: Any) -> str:
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    if name not in SHORT_NAMES:
        raise InputError(f"arrays of {dtype} are not supported; give floats, integers or booleans")
    return SHORT_NAMES[name]


def type_of(array: Any) -> Type:
    return Type(short_name(array.dtype), tuple(array.shape))


def viewed(tensor: Any) -> NDArray[Any]:
    """Unlike `Tensor.numpy`, this leaves no mark on the tensor's storage."""
    if tensor.is_meta:
        raise InputError("a tensor on torch's meta device has no values; load the weights, or ask `tenure.plan`")
    return np.from_dlpack(tensor.detach().cpu().resolve_neg())


def pack(array: Any) -> Packed:
    dtype = short_name(array.dtype)
    if is_tensor(array):
        array = viewed(array.detach().float() if dtype == "bf16" else array)
    if dtype == "u64" and (array >> np.uint64(63)).any():
        raise InputError("an integer is above 2^63, and the device holds 32 bits")
    return np.require(array, np.float32 if is_float(dtype) else np.int64, ("C", "A")), dtype


def unpack(packed: Packed, like: Any = None) -> Any:
    """A tensor on the device of `like` if that is a tensor, and else a NumPy array."""
    elements, dtype = packed
    array = elements if dtype == "bf16" else elements.astype(LONG_NAMES[dtype], copy=False)
    if not is_tensor(like):
        return array
    torch = sys.modules["torch"]
    return torch.from_numpy(array).to(like.device, getattr(torch, LONG_NAMES[dtype]))


def overwrite(array: Any, elements: Any) -> None:
    if is_tensor(array):
        array.detach().copy_(sys.modules["torch"].as_tensor(elements))
    else:
        array[...] = pack(elements)[0]


def overlap(a: Any, b: Any) -> bool:
    def elements(array: Any) -> Any:
        # NumPy has no bfloat16.
        return viewed(array.detach().view(sys.modules["torch"].int16) if array.element_size() == 2 else array)

    if any(is_tensor(it) and not it.is_cpu for it in (a, b)):
        return is_tensor(a) and is_tensor(b) and a.untyped_storage() is b.untyped_storage()
    return np.shares_memory(*(elements(it) if is_tensor(it) else it for it in (a, b)))
