"""Products, convolution, pooling, normalisation, attention and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..errors import TraceError
from .elementwise import log1p
from .movement import from_the_start
from .size import most
from .value import Call, Table, Value

TABLE = Table()
Sizes = Sequence[int]

TABLE.add("mm bmm matmul", lambda call, a, b: a @ b)
TABLE.add("addmm", lambda call, bias, a, b, beta, alpha: (a @ b) * alpha + (bias * beta if beta else 0))
for rank in (1, 2, 3):
    TABLE.add(f"max_pool{rank}d", lambda call, *arguments, rank=rank: max_pool(1, rank, *arguments)[0])
    TABLE.add(
        f"max_pool{rank}d_with_indices",
        lambda call, *arguments, rank=rank: max_pool(1 + call.gives(1), rank, *arguments),
    )
    TABLE.add(f"avg_pool{rank}d", lambda call, *arguments, rank=rank: average_pool(rank, *arguments))
    TABLE.add(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d", lambda call, x, _, rank=rank: adapt(call, x, rank))
TABLE.add("adaptive_max_pool2d adaptive_max_pool3d", lambda call, x, sizes: [adaptive_max_pool(call, x, len(sizes))])


@TABLE.defines("linear")
def linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    y = x @ (weight.transpose() if weight.rank > 1 else weight)
    return y + bias if bias else y


def per_axis(sizes: Sizes | int, rank: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return [*sizes] * (rank // len(sizes))


def window(rank: int, strides: Sizes, padding: Sizes, dilations: Sizes) -> dict[str, Any]:
    strides, padding, dilations = (per_axis(it, rank) for it in (strides, padding, dilations))
    return {"strides": strides, "pads": padding * 2, "dilations": dilations}


@TABLE.defines("convolution")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    strides, padding, dilations, is_transposed, extra, groups = settings
    attributes = window(x.rank - 2, strides, padding, dilations) | {"group": groups}
    if is_transposed:
        return x.op("ConvTranspose", weight, bias, output_padding=per_axis(extra, x.rank - 2), **attributes)
    return x.op("Conv", weight, bias, **attributes)


def pool(count: int, operator: str, rank: int, x: Value, size: Sizes, **attributes: Any) -> list[Value]:
    """The batch axis may be missing."""
    batched = x.reshape([1] * (rank + 2 - x.rank) + [*x.shape])
    results = batched.results(count, operator, kernel_shape=per_axis(size, rank), **attributes)
    return [y.reshape(y.shape[-x.rank :]) for y in results]


def max_pool(count: int, rank: int, x: Value, size: Sizes, strides: Sizes, *settings: Any) -> list[Value]:
    """The maxima and, as a second result, their positions in their images."""
    padding, dilations, ceil = settings
    attributes = window(rank, strides or size, padding, dilations)
    y, *positions = pool(count, "MaxPool", rank, x, size, ceil_mode=int(ceil), **attributes)
    return [y, *(it.op("Mod", math.prod(x.shape[-rank:])) for it in positions)]


def average_pool(rank: int, x: Value, size: Sizes, strides: Sizes, padding: Sizes, *modes: Any) -> Value:
    ceil, counts_padding, *divisor = modes
    if any(divisor) and ceil:
        raise TraceError("divisor_override is not supported with ceil_mode; pad the input instead")
    attributes = window(rank, strides or size, padding, [1]) | {
        "count_include_pad": int(counts_padding or any(divisor))
    }
    mean = pool(1, "AveragePool", rank, x, size, ceil_mode=int(ceil), **attributes)[0]
    return mean * (math.prod(per_axis(size, rank)) / divisor[0]) if any(divisor) else mean


def adapt(call: Call, x: Value, rank: int) -> Value:
    if math.prod(call.shape[-rank:]) == 1:
        return x.reduce("Mean", range(-rank, 0))
    return call.builder.value(call.builder.tracer.adaptive_avg_pool(x.number, call.shape[-rank:]))


def adaptive_max_pool(call: Call, x: Value, rank: int) -> Value:
    # With the last axis first, a tie goes to the first element in memory.
    for axis in range(-1, -rank - 1, -1):
        length, size = x.shape[axis], call.shape[axis]
        windows = (x.slice(axis, at * length // size, -(-(at + 1) * length // size)) for at in range(size))
        first, *others = (window.reduce("Max", axis, first_takes_all=1) for window in windows)
        x = first.op("Concat", *others, axis=axis)
    return x


def affine(x: Value, weight: Value | None, bias: Value | None, channels_first: bool) -> Value:
    weight, bias = (it.per_channel(x.rank) if it and channels_first else it for it in (weight, bias))
    x = x * weight if weight else x
    return x + bias if bias else x


def standardized(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = x - x.reduce("Mean", axes)
    return centred / ((centred * centred).reduce("Mean", axes) + epsilon).op("Sqrt")


@TABLE.defines("native_layer_norm")
def layer_norm(call: Call, x: Value, shape: Sizes, weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    return [affine(standardized(x, range(-len(shape), 0), eps), weight, bias, channels_first=False)]


@TABLE.defines("native_group_norm")
def group_norm(call: Call, x: Value, weight: Value | None, bias: Value | None, *settings: Any) -> list[Value]:
    batch, _, _, groups, epsilon = settings
    return [affine(standardized(x.reshape([batch, groups, -1]), [2], epsilon).reshape(x.shape), weight, bias, True)]


def batch_norm(x: Value, stored: Sequence[Value | None], count: int, **attributes: Any) -> list[Value]:
    """`stored` is the weight, bias, mean and variance."""
    filled = (it or x.beside(fill).expand(x.shape[1:2]) for it, fill in zip(stored, (1, 0, 0, 1)))
    return x.results(count, "BatchNormalization", *filled, **attributes)


@TABLE.defines("_native_batch_norm_legit_no_training")
def frozen_batch_norm(call: Call, x: Value, *arguments: Any) -> list[Value]:
    return batch_norm(x, arguments[:4], 1, epsilon=float(arguments[5]))


@TABLE.defines("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(call: Call, x: Value, weight: Value | None, bias: Value | None, *settings: Any) -> list[Value]:
    return batch_norm(x, [weight, bias, None, None], 1, training_mode=1, epsilon=float(settings[2]))


@TABLE.defines("_native_batch_norm_legit_functional")
def tracked_batch_norm(call: Call, x: Value, *arguments: Any) -> list[Value | None]:
    weight, bias, old_mean, old_variance, is_training, momentum, epsilon = arguments
    if not is_training:
        return [batch_norm(x, arguments[:4], 1, epsilon=float(epsilon))[0], None, None, old_mean, old_variance]
    stored, count = [weight, bias, None, None], math.prod(x.shape) // x.shape[1]
    y, mean, variance = batch_norm(x, stored, 3, training_mode=1, momentum=0.0, epsilon=float(epsilon))
    unbiased = variance * (call.builder.typed(count, "f32") / most(count - 1, 1)).to(variance.dtype)
    running = (old * (1 - momentum) + new * momentum for old, new in ((old_mean, mean), (old_variance, unbiased)))
    return [y, None, None, *running]


@TABLE.defines("embedding")
def embedding(call: Call, table: Value, indices: Value, padding: int, scales_by_frequency: bool, _: bool) -> Value:
    if scales_by_frequency:
        raise TraceError("scale_grad_by_freq is not supported")
    rows = table.op("Gather", from_the_start(indices))
    return (
        indices.reshape([*indices.shape, 1]).op("Equal", padding).where(rows.detach(), rows) if padding >= 0 else rows
    )


@TABLE.defines("scaled_dot_product_attention")
def attention(call: Call, query: Value, keys: Value, values: Value, mask: Value | None, *settings: Any) -> Value:
    dropout, is_causal, scale, is_grouped = settings
    if is_grouped:
        keys, values = (shared_heads(it, query.shape[-3]) for it in (keys, values))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ keys.transpose()
    if is_causal:
        # Detached, so that kernels compute it and no table of all pairs is stored.
        own, other = (call.builder.positions(size) for size in scores.shape[-2:])
        scores = other.op("LessOrEqual", own.reshape([-1, 1]).detach()).where(scores, -math.inf)
    if mask:
        scores = mask.where(scores, -math.inf) if mask.dtype == "bool" else scores + mask
    # A row that may attend to nothing gets zeros.
    greatest = scores.reduce("Max", -1).detach()
    powers = (scores - greatest.op("Greater", -math.inf).where(greatest, 0)).op("Exp")
    total = powers.reduce("Sum", -1)
    weights = powers / total.op("Equal", 0).where(1, total)
    if dropout:
        weights = call.builder.uniform(weights.shape).op("GreaterOrEqual", dropout).where(weights / (1 - dropout), 0)
    return weights @ values


def shared_heads(x: Value, count: int) -> Value:
    *batch, heads, rows, columns = x.shape
    repeated = x.reshape([*batch, heads, 1, rows, columns]).expand([*batch, heads, count // heads, rows, columns])
    return repeated.reshape([*batch, count, rows, columns])


@TABLE.defines("nll_loss_forward nll_loss2d_forward")
def likelihood_loss(call: Call, x: Value, labels: Value, weights: Value | None, mode: int, ignored: int) -> list[Value]:
    if x.rank == 1:
        x, labels = x.reshape([1, -1]), labels.reshape([1])
    reduction = ("none", "mean", "sum")[mode]
    loss = x.op("NegativeLogLikelihoodLoss", labels, weights, reduction=reduction, ignore_index=ignored)
    return [loss.reshape(call.shape)]


@TABLE.defines("binary_cross_entropy")
def binary_loss(call: Call, chances: Value, target: Value, weight: Value | None, mode: int) -> Value:
    """With torch's own slope, which stays finite at 0 and 1."""
    for it in chances, target:
        (it.op("GreaterOrEqual", 0) * it.op("LessOrEqual", 1)).require("a probability is not between 0 and 1")
    hit, miss = chances.op("Log"), log1p(call, -chances)
    losses = (target - 1) * miss.op("Max", -100) - target * hit.op("Max", -100)
    slope = (chances - target) / (chances * (-chances + 1)).op("Max", 1e-12)
    return reduced(losses.with_slopes((chances, slope), (target, miss - hit)) * (weight or 1), mode)


@TABLE.defines("soft_margin_loss")
def soft_margin_loss(call: Call, x: Value, target: Value, mode: int) -> Value:
    return reduced((-x * call.typed(target)).op("Softplus"), mode)


@TABLE.defines("huber_loss")
def huber_loss(call: Call, x: Value, target: Value, mode: int, limit: float) -> Value:
    gap = call.typed(x) - call.typed(target)
    losses = gap.op("Abs").op("Less", limit).where(gap * gap * 0.5, (gap.op("Abs") - limit / 2) * limit)
    return reduced(losses.with_slopes((gap, gap.op("Clip", -limit, limit))), mode)


@TABLE.defines("smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Value, target: Value, mode: int, limit: float) -> Value:
    if limit == 0:
        return reduced((call.typed(x) - call.typed(target)).op("Abs"), mode)
    return huber_loss(call, x, target, mode, limit) / limit


def reduced(losses: Value, mode: int) -> Value:
    return losses.reduce(("Mean", "Sum")[mode - 1], None, False) if mode else losses
