"""Resizing, and sampling on a grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from .._arrays import is_float
from ..errors import TraceError
from .size import Size, native
from .value import Call, Table, Value

TABLE = Table()

for rank in (1, 2, 3):
    TABLE.add(f"upsample_nearest{rank}d.vec", lambda call, x, _, scales: nearest(call, x, scales))
    TABLE.add(
        f"_upsample_nearest_exact{rank}d.vec", lambda call, x, _, scales: picked(call, x, scales, "nearest-exact")
    )
TABLE.add(
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec",
    lambda call, x, _, *settings: resize(call, x, "linear", *settings),
)
TABLE.add("upsample_bicubic2d.vec", lambda call, x, _, *settings: resize(call, x, "cubic", *settings))
TABLE.add("_upsample_bilinear2d_aa.vec", lambda call, x, _, *settings: antialiased(call, x, "linear", *settings))
TABLE.add("_upsample_bicubic2d_aa.vec", lambda call, x, _, *settings: antialiased(call, x, "cubic", *settings))


def nearest(call: Call, x: Value, scales: Sequence[float] | None) -> Value:
    if any(isinstance(it, Size) for it in (*x.shape[2:], *call.shape[2:])) and all(
        float(scale).is_integer() or float(1 / scale).is_integer() and length == size * int(1 / scale)
        for scale, length, size in zip(scales or (), x.shape[2:], call.shape[2:])
    ):
        return call.builder.value(call.builder.tracer.resize_nearest(x.number, [*map(native, call.shape[2:])]))
    return picked(call, x, scales, "nearest")


def picked(call: Call, x: Value, scales: Sequence[float] | None, mode: str) -> Value:
    """Torch itself picks the positions, since its rounding departs from the exact ones and depends on all the sizes."""
    sizes = (None, scales) if scales else ([*map(int, call.shape[2:])], None)
    grids = torch.meshgrid([torch.arange(int(size), dtype=torch.float32) for size in x.shape[2:]], indexing="ij")
    for axis, positions in enumerate(grids):
        places = F.interpolate(positions[None, None], sizes[0], sizes[1], mode)[0, 0].movedim(axis, -1)
        x = x.op("Gather", call.builder.constant(places[(0,) * (places.ndim - 1)].long()), axis=axis + 2)
    return x


def resize(call: Call, x: Value, mode: str, aligns_corners: bool, scales: Sequence[float] | None, **more: Any) -> Value:
    transform = "align_corners" if aligns_corners else "half_pixel"
    sizes = [None, call.builder.ints(call.shape)]
    if scales and not aligns_corners:
        # Torch copies an axis whose size a linear resize keeps.
        is_kept = [mode == "linear" and length == size for length, size in zip(x.shape, call.shape)]
        sizes = [call.builder.constant(np.where(is_kept, 1, [1, 1, *scales]).astype(np.float32))]
    return x.op("Resize", None, *sizes, mode=mode, coordinate_transformation_mode=transform, **more)


def antialiased(call: Call, x: Value, mode: str, aligns_corners: bool, scales: Sequence[float] | None) -> Value:
    if aligns_corners or not is_float(x.dtype):
        raise TraceError("antialiasing is supported for floats without align_corners")
    filters = {"cubic_coeff_a": -0.5} if mode == "cubic" else {}
    return resize(call, x, mode, False, scales, antialias=1, exclude_outside=1, **filters)


@TABLE.defines("grid_sampler_2d grid_sampler_3d")
def sample(call: Call, x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool) -> Value:
    names = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return x.op("GridSample", grid, align_corners=int(aligns_corners), **names)
