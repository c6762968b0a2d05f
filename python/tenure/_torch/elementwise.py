"""Functions of single elements, and tensors made from nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import is_float
from ..errors import TraceError
from .size import Size, is_size
from .value import Builder, Call, Table, Value

TABLE = Table()

AS_IN_ONNX = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Mish Neg Reciprocal Relu Round
    Sigmoid Sin Sinh Sqrt Tan Tanh"""
for name in AS_IN_ONNX.split():
    TABLE.add(name.lower(), lambda call, x, name=name: call.typed(x).op(name))
for short, name in {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}.items():
    TABLE.add(f"{short}.Tensor {short}.Scalar", lambda call, a, b, name=name: compare(call, name, a, b))
for name in ("And", "Or", "Xor"):
    TABLE.add(f"logical_{name.lower()}", lambda call, a, b, name=name: a.to("bool").op(name, b.to("bool")))
    TABLE.add(
        f"bitwise_{name.lower()}.Tensor bitwise_{name.lower()}.Scalar",
        lambda call, a, b, name=name: call.typed(a).op(
            name if call.dtype == "bool" else f"Bitwise{name}", call.typed(b)
        ),
    )

TABLE.add("ne.Tensor ne.Scalar", lambda call, a, b: compare(call, "Equal", a, b).op("Not"))
TABLE.add("logical_not", lambda call, x: x.to("bool").op("Not"))
TABLE.add("bitwise_not", lambda call, x: x.op("Not" if x.dtype == "bool" else "BitwiseNot"))
TABLE.add("isnan", lambda call, x: x.to("f32").op("IsNaN"))
TABLE.add("isinf", lambda call, x: x.to("f32").op("IsInf"))
TABLE.add("where.self", lambda call, condition, a, b: condition.where(call.typed(a), call.typed(b)))

TABLE.add("add.Tensor add.Scalar", lambda call, a, b, alpha: call.typed(a) + call.typed(b) * alpha)
TABLE.add("sub.Tensor sub.Scalar", lambda call, a, b, alpha: call.typed(a) - call.typed(b) * alpha)
TABLE.add("mul.Tensor mul.Scalar", lambda call, a, b: call.typed(a) * call.typed(b))
TABLE.add("div.Tensor div.Scalar", lambda call, a, b: call.typed(a) / b)
TABLE.add("fmod.Tensor fmod.Scalar", lambda call, a, b: call.typed(a).op("Mod", call.typed(b), fmod=1))
TABLE.add("maximum", lambda call, a, b: extreme("Max", call.typed(a), call.typed(b)))
TABLE.add("minimum", lambda call, a, b: extreme("Min", call.typed(a), call.typed(b)))
TABLE.add("sign", lambda call, x: x.to("f32").op("IsNaN").where(0, x.op("Sign")))

TABLE.add("rsqrt", lambda call, x: call.typed(x).op("Sqrt").op("Reciprocal"))
TABLE.add("log2", lambda call, x: call.typed(x).op("Log") / math.log(2))
TABLE.add("log10", lambda call, x: call.typed(x).op("Log") / math.log(10))
TABLE.add("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", lambda call, x, y: times_logarithm(call, x, y, 0))
TABLE.add("special_xlog1py", lambda call, x, y: times_logarithm(call, x, y, 1))
TABLE.add("silu", lambda call, x: x.op("Swish"))
TABLE.add("gelu", lambda call, x, approximate: x.op("Gelu", approximate=approximate))
TABLE.add("hardsigmoid", lambda call, x: x.op("HardSigmoid", alpha=1 / 6, beta=0.5))
TABLE.add("leaky_relu", lambda call, x, slope: x.op("LeakyRelu", alpha=float(slope)))
TABLE.add("log_sigmoid", lambda call, x: -(-x).op("Softplus"))
TABLE.add("log_sigmoid_forward", lambda call, x: [-(-x).op("Softplus")])
TABLE.add(
    "softplus", lambda call, x, beta, limit: (x * beta).op("Greater", limit).where(x, (x * beta).op("Softplus") / beta)
)

TABLE.add("alias clone detach lift_fresh_copy _to_copy", lambda call, x, *_: x)
TABLE.add("tenure.stop_gradient", lambda call, x: x.detach())
TABLE.add("tenure.number", lambda call, position, _: call.builder.number(position, call.dtype))
TABLE.add("copy", lambda call, _, x, *__: call.full(x))
TABLE.add("full full_like fill.Scalar fill.Tensor", lambda call, _, fill, *__: call.full(fill))
TABLE.add("scalar_tensor", lambda call, value, *_: call.typed(value))
TABLE.add("empty.memory_format empty_like empty_strided empty_permuted", lambda call, *_: call.full(0))
TABLE.add("rand rand_like", lambda call, *_: call.builder.uniform(call.shape))
TABLE.add("bernoulli", lambda call, chances, *_: call.builder.uniform(call.shape).op("Less", chances.to("f32")))
TABLE.add("bernoulli.p", lambda call, _, chance, *__: call.builder.uniform(call.shape).op("Less", chance))
TABLE.add("uniform", lambda call, _, low, high, *__: call.builder.uniform(call.shape) * (high - low) + low)


def compare(call: Call, operator: str, a: Value, b: Value | float) -> Value:
    a, b = call.promoted(a, b)
    return a.op(operator, b)


def extreme(operator: str, a: Value, b: Value) -> Value:
    """At a tie, each gets half of the gradient, also where one is a constant."""
    result = a.op(operator, b)
    return a.op("Equal", b).where(a * 0.5 + b * 0.5, result) if a.may_need_gradient else result


def times_logarithm(call: Call, x: Value | float, y: Value | float, offset: int) -> Value:
    """`x * log(y + offset)`, which is zero where x is."""
    x, y = call.typed(x), call.typed(y)
    factor, is_zero = log1p(call, y) if offset else y.op("Log"), x.op("Equal", 0)
    value = y.op("IsNaN").where(y, is_zero.where(0, x * factor))
    return value.with_slopes((x, (is_zero * y.op("LessOrEqual", -offset)).where(0, factor)), (y, x / (y + offset)))


@TABLE.defines("special_entr")
def entropy(call: Call, x: Value) -> Value:
    x = call.typed(x)
    value = x.op("Less", 0).where(-math.inf, -times_logarithm(call, x, x, 0))
    return value.with_slopes((x, -x.op("Log") - 1))


@TABLE.defines("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(call: Call, base: Value | float, exponent: Value | float) -> Value:
    """Torch takes a plain root as such, which differs at minus infinity."""
    base = call.typed(base)
    if isinstance(exponent, Size) or exponent not in (0.5, -0.5):
        return base.op("Pow", call.typed(exponent))
    root = base.op("Sqrt")
    return root if exponent == 0.5 else root.op("Reciprocal").with_slopes((base, (root * base * -2).op("Reciprocal")))


@TABLE.defines("prelu")
def prelu(call: Call, x: Value, weight: Value) -> Value:
    return x.op("PRelu", weight.per_channel(x.rank) if x.rank > 1 else weight.reshape([]))


@TABLE.defines("sinc")
def sinc(call: Call, x: Value) -> Value:
    x, is_zero = call.typed(x), x.op("Equal", 0)
    value = is_zero.where(1, (x * math.pi).op("Sin") / (x * math.pi))
    series = x * (x * x * (math.pi**4 / 30) - math.pi**2 / 3)
    return value.with_slopes((x, near_zero(x, series, ((x * math.pi).op("Cos") - value) / x)))


@TABLE.defines("log1p")
def log1p(call: Call, x: Value) -> Value:
    x = call.typed(x)
    value = near_zero(x, (x * (x * (1 / 3) - 0.5) + 1) * x, (x + 1).op("Log"))
    return value.with_slopes((x, (x + 1).op("Reciprocal")))


@TABLE.defines("expm1")
def expm1(call: Call, x: Value) -> Value:
    x = call.typed(x)
    return near_zero(x, (x * (x * (1 / 6) + 0.5) + 1) * x, x.op("Exp") - 1).with_slopes((x, x.op("Exp")))


@TABLE.defines("logaddexp")
def log_add_exp(call: Call, a: Value, b: Value) -> Value:
    a, b = call.typed(a), call.typed(b)
    gap = a.op("Equal", b).where(0, a - b)
    value = a.op("Max", b) + (-gap.op("Abs")).op("Softplus")
    return value.with_slopes((a, gap.op("Sigmoid")), (b, (-gap).op("Sigmoid")))


def near_zero(x: Value, series: Value, elsewhere: Value) -> Value:
    """Beside 1, a small number would lose its digits. The caller gives the slope, since the series may overflow."""
    return x.op("Abs").op("Less", 0.02).where(series, elsewhere)


@TABLE.defines("trunc")
def trunc(call: Call, x: Value) -> Value:
    return x.op("Less", 0).where(x.op("Ceil"), x.op("Floor")) if is_float(x.dtype) else x


@TABLE.defines("remainder.Tensor remainder.Scalar")
def remainder(call: Call, a: Value, b: Value | float) -> Value:
    return call.typed(a).op("Mod", call.typed(b))


@TABLE.defines("div.Tensor_mode div.Scalar_mode")
def divide(call: Call, a: Value, b: Value | float, rounding: str | None) -> Value:
    a, b = call.typed(a), call.typed(b)
    if rounding != "floor":
        return trunc(call, a / b).with_slopes((a, 0), (b, 0)) if rounding else a / b
    rest = a.op("Mod", b, fmod=1)
    is_too_high = rest.op("Equal", 0).op("Not") * rest.op("Less", 0).op("Xor", b.op("Less", 0))
    if not is_float(call.dtype):
        return a / b - is_too_high.to(call.dtype)
    # The plain quotient may round up to a whole number that it does not reach, as 1 / 0.1 does.
    whole = ((a - rest) / b - is_too_high.to(call.dtype)).op("Round")
    return b.op("Equal", 0).where(a / b, whole).with_slopes((a, 0), (b, 0))


@TABLE.defines("clamp hardtanh")
def clamp(call: Call, x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    return call.typed(x).op("Clip", *(None if bound is None else call.typed(bound) for bound in (low, high)))


@TABLE.defines("clamp.Tensor")
def clamp_by_tensors(call: Call, x: Value, low: Value | None, high: Value | None) -> Value:
    """A tie with one bound shares the gradient with it. One with both gives all to x."""
    x = result = call.typed(x)
    for operator, bound in (("Max", low), ("Min", high)):
        result = result if bound is None else extreme(operator, result, call.typed(bound))
    if low is None or high is None or not x.may_need_gradient:
        return result
    low, high = call.typed(low), call.typed(high)
    return low.op("Equal", high).where(x.op("Less", low).where(low, x.op("Greater", high).where(high, x)), result)


@TABLE.defines("elu")
def elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    is_positive, inner = x.op("Greater", 0), x * input_scale
    value = is_positive.where(x, expm1(call, inner) * alpha) * scale
    return value.with_slopes((x, is_positive.where(1, inner.op("Exp") * (alpha * input_scale)) * scale))


TABLE.add("celu", lambda call, x, alpha: elu(call, x, alpha, 1, 1 / alpha))


@TABLE.defines("arange.start_step")
def arange(call: Call, start: float, _end: float, step: float, *_: Any) -> Value:
    if not any(isinstance(it, Size | Value) for it in (start, step, call.shape[0])):
        return call.builder.constant(start + step * np.arange(call.shape[0]))
    positions = call.builder.positions(call.shape[0]).to("i64" if is_size(start) and is_size(step) else "f32")
    return positions * step if not isinstance(start, Size) and start == 0 else positions * step + start


@TABLE.defines("randn randn_like")
def normal(call: Call, *_: Any) -> Value:
    """By the transform of Box and Muller."""
    radius = ((-call.builder.uniform(call.shape) + 1).op("Log") * -2).op("Sqrt")
    return radius * (call.builder.uniform(call.shape) * math.tau).op("Cos")


def exponential(builder: Builder, shape: Sequence[int]) -> Value:
    # Never zero, whose logarithm Gumbel noise would take.
    return -(-builder.uniform(shape) + (1 - 2**-24)).op("Max", 2**-25).op("Log")


TABLE.add("exponential", lambda call, _, rate, *__: exponential(call.builder, call.shape) / rate)


def whole_numbers(call: Call, low: int, high: int) -> Value:
    if high - low >= 2**31:
        raise TraceError("the range is beyond 32 bits")
    # One draw has 24 bits.
    upper, lower = ((call.builder.uniform(call.shape) * count).to("i32") for count in (2**15, 2**16))
    return (upper * 2**16 + lower).op("Mod", high - low).to("i64") + low


TABLE.add("randint", lambda call, high, *_: whole_numbers(call, 0, high))
TABLE.add("randint.low", lambda call, low, high, *_: whole_numbers(call, low, high))
TABLE.add("randint_like", lambda call, _, high, *__: whole_numbers(call, 0, high))
TABLE.add("randint_like.low_dtype random.from", lambda call, _, low, high, *__: whole_numbers(call, low, high))
TABLE.add("random.to", lambda call, _, high, *__: whole_numbers(call, 0, high))


@TABLE.defines("native_dropout")
def dropout(call: Call, x: Value, chance: float, is_training: bool | None) -> list[Value]:
    if is_training is False or chance == 0:
        return [x]
    is_kept = call.builder.uniform(x.shape).op("GreaterOrEqual", chance)
    return [is_kept.where(x * (1 / (1 - chance) if chance < 1 else 0), 0), is_kept]
