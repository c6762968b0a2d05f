"""Hands a changing number to a function of torch: as a tensor where that gives the same, and else as it is now."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from .numbers import Number, fixed, map_numbers, value_of

ARITHMETIC = "add sub mul div truediv floordiv mod pow"
OTHERS = """subtract multiply divide true_divide remainder fmod lerp where masked_fill fill gumbel_softmax
    lt le gt ge eq ne clamp clip clamp_min clamp_max"""
TAKE_TENSORS = {*OTHERS.split(), *(prefix + name for name in ARITHMETIC.split() for prefix in ("", "r", "i"))}
REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {}


@torch.library.custom_op("tenure::number", mutates_args=())
def number_input(position: int, dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError("a number on the tape has a value only in a run")


number_input.register_fake(lambda position, dtype: torch.empty((), dtype=dtype))


def as_tensor(number: Any, is_float: bool = False) -> torch.Tensor:
    dtype = torch.float32 if is_float or isinstance(value_of(number), float | np.floating) else torch.int64
    return number_input(number.position, dtype) if type(number) is Number else torch.tensor(number, dtype=dtype)


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    found: list[Number] = []
    map_numbers(found.append, (args, kwargs))
    # A batch norm without momentum computes its own from a tensor.
    rewrite = REWRITES.get(func) if found or func is F.batch_norm else None
    if rewrite and (result := rewrite(func, *args, **kwargs)) is not NotImplemented:
        return result
    if not found:
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "").strip("_")
    if name in TAKE_TENSORS:
        return func_with_tensors(func, name, list(args), dict(kwargs))
    args, kwargs = map_numbers(fixed, (args, kwargs))
    return func(*args, **kwargs)


def func_with_tensors(func: Callable[..., Any], name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    is_float = any(isinstance(it, torch.Tensor) and it.is_floating_point() for it in args)

    def converted(operand: Any) -> Any:
        # Bounds are both tensors or both numbers.
        is_bound = name in ("clamp", "clip") and isinstance(operand, int | float)
        return as_tensor(operand, is_float) if type(operand) is Number or is_bound else operand

    scale = converted(kwargs.pop("alpha")) if type(kwargs.get("alpha")) is Number and len(args) == 2 else None
    args, kwargs = [converted(it) for it in args], {key: converted(it) for key, it in kwargs.items()}
    return func(*args, **kwargs) if scale is None else func(args[0], args[1] * scale, **kwargs)


def rewrites(*functions: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rewrite takes the function and then its arguments, and may give NotImplemented."""

    def add(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(functions, rewrite))
        return rewrite

    return add


def bound(func: Callable[..., Any], args: Any, kwargs: Any, name: str) -> tuple[Any, dict[str, Any]]:
    """One argument, and the others with their numbers as they are now."""
    arguments = inspect.signature(func).bind(*args, **kwargs)
    arguments.apply_defaults()
    return arguments.arguments.pop(name), map_numbers(fixed, dict(arguments.arguments))


@rewrites(torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.Tensor.new_tensor)
def literal(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    def stacked(data: Any) -> torch.Tensor:
        return torch.stack([stacked(it) for it in data]) if isinstance(data, list | tuple) else as_tensor(data)

    like = func(*map_numbers(value_of, args), **options)
    return stacked(args[func is torch.Tensor.new_tensor]).to(like) if args else NotImplemented


@rewrites(torch.full, torch.full_like, torch.Tensor.new_full)
def full(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    *args, fill = (*args, options.pop("fill_value")) if "fill_value" in options else args  # type: ignore[assignment]
    filled = func(*map_numbers(fixed, args), value_of(fill), **options)
    return filled.fill_(as_tensor(fill, filled.is_floating_point()))


@rewrites(torch.Tensor.__setitem__)
def set_items(func: Callable[..., Any], x: torch.Tensor, index: Any, value: Any) -> Any:
    value = as_tensor(value, x.is_floating_point()).to(x.dtype) if type(value) is Number else value
    return func(x, map_numbers(fixed, index), value)


@rewrites(torch.Tensor.bernoulli_)
def bernoulli(_: Callable[..., Any], x: torch.Tensor, p: Number) -> Any:
    return x.copy_(torch.rand(x.shape, device=x.device) < as_tensor(p, True))


@rewrites(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
def dropout(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    chance, others = bound(func, args, kwargs, "p")
    x, spatial = others["input"], (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d).index(func)
    if not 0 <= chance < 1 or spatial and x.ndim != spatial + 2:
        return NotImplemented
    if not others["training"]:
        return x
    drawn = torch.rand([*x.shape[: x.ndim - spatial], *[1] * spatial], device=x.device)
    factors = ((drawn >= as_tensor(chance, True)) * as_tensor(1 / (1 - chance))).to(x.dtype)
    return x.mul_(factors) if others["inplace"] else x * factors


@rewrites(F.leaky_relu)
def leaky_relu(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    slope, others = bound(func, args, kwargs, "negative_slope")
    x = others["input"]
    result = torch.where(x > 0, x, x * as_tensor(slope, True))
    return x.copy_(result) if others["inplace"] else result


@rewrites(F.cross_entropy)
def cross_entropy(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    smoothing, others = bound(func, args, kwargs, "label_smoothing")
    if not 0 < smoothing < 1:
        return NotImplemented
    sharp, flat = (func(**others, label_smoothing=it) for it in (0.0, 1.0))
    return sharp * as_tensor(1 - smoothing) + flat * as_tensor(smoothing)


@rewrites(F.batch_norm)
def batch_norm(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    momentum, others = bound(func, args, kwargs, "momentum")
    if type(momentum) is not Number and not isinstance(momentum, torch.Tensor):
        return NotImplemented
    running = {name: it for name in ("running_mean", "running_var") if (it := others[name]) is not None}
    if not (others["training"] and running):
        return func(**others, momentum=0.0)
    of_batch = {name: torch.zeros_like(it) for name, it in running.items()}
    result = func(**others | of_batch, momentum=1.0)
    share = momentum if isinstance(momentum, torch.Tensor) else as_tensor(momentum, True)
    with torch.no_grad():
        for name, it in running.items():
            it.copy_(it * (1 - share) + of_batch[name] * share)
    return result
