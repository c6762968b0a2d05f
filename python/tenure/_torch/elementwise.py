"""Functions of single elements, and tensors made from nothing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._arrays import is_float
from .value import Call, Table, Value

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
TABLE.add("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", lambda call, a, b: call.typed(a).op("Pow", call.typed(b)))
TABLE.add("maximum", lambda call, a, b: extreme("Max", call.typed(a), call.typed(b)))
TABLE.add("minimum", lambda call, a, b: extreme("Min", call.typed(a), call.typed(b)))
TABLE.add("sign", lambda call, x: x.to("f32").op("IsNaN").where(0, x.op("Sign")))

TABLE.add("rsqrt", lambda call, x: call.typed(x).op("Sqrt").op("Reciprocal"))
TABLE.add("log2", lambda call, x: call.typed(x).op("Log") / math.log(2))
TABLE.add("log10", lambda call, x: call.typed(x).op("Log") / math.log(10))
TABLE.add("silu", lambda call, x: x * x.op("Sigmoid"))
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
    """At a tie, each gets half of the gradient."""
    result = a.op(operator, b)
    return a.op("Equal", b).where(a * 0.5 + b * 0.5, result) if is_float(a.dtype) else result


@TABLE.defines("sinc")
def sinc(call: Call, x: Value) -> Value:
    is_zero = x.op("Equal", 0)
    angle = is_zero.where(1, call.typed(x)) * math.pi
    return is_zero.where(1, angle.op("Sin") / angle)


@TABLE.defines("log1p")
def log1p(call: Call, x: Value) -> Value:
    x = call.typed(x)
    return near_zero(x, (x * (x * (1 / 3) - 0.5) + 1) * x, (x + 1).op("Log"))


@TABLE.defines("expm1")
def expm1(call: Call, x: Value) -> Value:
    x = call.typed(x)
    return near_zero(x, (x * (x * (1 / 6) + 0.5) + 1) * x, x.op("Exp") - 1)


def near_zero(x: Value, series: Value, elsewhere: Value) -> Value:
    """Beside 1, a small number would lose its digits."""
    return x.op("Abs").op("Less", 0.02).where(series, elsewhere)


@TABLE.defines("trunc")
def trunc(call: Call, x: Value) -> Value:
    return x.op("Less", 0).where(x.op("Ceil"), x.op("Floor")) if is_float(x.dtype) else x


@TABLE.defines("remainder.Tensor remainder.Scalar")
def remainder(call: Call, a: Value, b: Value | float) -> Value:
    return call.typed(a).op("Mod", call.typed(b))


@TABLE.defines("div.Tensor_mode div.Scalar_mode")
def divide(call: Call, a: Value, b: Value | float, rounding: str | None) -> Value:
    if rounding != "floor":
        return trunc(call, call.typed(a) / b) if rounding else call.typed(a) / b
    # The plain quotient may round up to a whole number that it does not reach, as 1 / 0.1 does.
    whole = (call.typed(a) - remainder(call, a, b)) / b
    if not is_float(call.dtype):
        return whole
    return whole.op("IsNaN").where((call.typed(a) / b).op("Floor"), whole.op("Round"))


@TABLE.defines("clamp clamp.Tensor hardtanh")
def clamp(call: Call, x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    x = call.typed(x)
    for operator, bound in (("Max", low), ("Min", high)):
        x = x if bound is None else x.op(operator, call.typed(bound))
    return x


@TABLE.defines("elu")
def elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return x.op("Greater", 0).where(x, expm1(call, x.op("Greater", 0).where(0, x) * input_scale) * alpha) * scale


@TABLE.defines("arange.start_step")
def arange(call: Call, start: float, _end: float, step: float, *_: Any) -> Value:
    return call.builder.constant(start + step * np.arange(call.shape[0]))


@TABLE.defines("randn randn_like")
def normal(call: Call, *_: Any) -> Value:
    """By the transform of Box and Muller."""
    radius = ((-call.builder.uniform(call.shape) + 1).op("Log") * -2).op("Sqrt")
    return radius * (call.builder.uniform(call.shape) * math.tau).op("Cos")


@TABLE.defines("exponential")
def exponential(call: Call, _: Value, rate: float, *__: Any) -> Value:
    # Never zero, whose logarithm Gumbel noise would take.
    return (-call.builder.uniform(call.shape) + (1 - 2**-24)).op("Max", 2**-25).op("Log") / -rate


@TABLE.defines("native_dropout")
def dropout(call: Call, x: Value, chance: float, is_training: bool | None) -> list[Value]:
    if is_training is False or chance == 0:
        return [x]
    is_kept = call.builder.uniform(x.shape).op("GreaterOrEqual", chance)
    return [is_kept.where(x * (1 / (1 - chance) if chance < 1 else 0), 0), is_kept]
