"""Functions of single elements that need a formula of several lines: angles, signs, shifts and the gamma function."""

from __future__ import annotations

import math

from .value import Call, Table, Value

TABLE = Table()
# Stirling's series is good from here on, and smaller arguments are raised by as much.
RAISE = 6

TABLE.add("signbit", lambda call, x: has_sign(x))
TABLE.add("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar", lambda call, x, by: shifted(call, x, by, True))
TABLE.add("__lshift__.Tensor __lshift__.Scalar", lambda call, x, by: shifted(call, x, by, True))
TABLE.add(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar", lambda call, x, by: shifted(call, x, by, False)
)
TABLE.add("__rshift__.Tensor __rshift__.Scalar", lambda call, x, by: shifted(call, x, by, False))


def has_sign(x: Value) -> Value:
    """Also for minus zero."""
    return x.detach().to("f32").op("BitCast", to=6).op("Less", 0)


def shifted(call: Call, x: Value, by: Value | int, is_left: bool) -> Value:
    x, by = call.typed(x), call.typed(by)
    (by.op("GreaterOrEqual", 0) * by.op("Less", 31)).require("a shift is negative, or beyond the 32 bits of the device")
    factor = call.builder.ints([1 << bit for bit in range(31)]).op("Gather", by)
    return (x.to("i64") * factor if is_left else (x.to("i64") - x.to("i64").op("Mod", factor)) / factor).to(call.dtype)


@TABLE.defines("copysign.Tensor copysign.Scalar")
def copy_sign(call: Call, x: Value, sign: Value | float) -> Value:
    size = call.typed(x).op("Abs")
    return has_sign(call.typed(sign)).where(-size, size)


@TABLE.defines("hypot")
def hypotenuse(call: Call, a: Value, b: Value) -> Value:
    a, b = call.typed(a), call.typed(b)
    long, short = (a.op("Abs").op(kind, b.op("Abs")) for kind in ("Max", "Min"))
    ratio = long.op("Equal", short).where(1, short / long)
    value = long * (ratio * ratio + 1).op("Sqrt")
    return value.with_slopes((a, a / value), (b, b / value))


@TABLE.defines("atan2")
def angle(call: Call, y: Value, x: Value) -> Value:
    y, x = call.typed(y), call.typed(x)
    rise, run = y.op("Abs"), x.op("Abs")
    steepness = rise.op("Equal", run).where(rise.op("Equal", 0).op("Not").to(call.dtype), rise / run)
    acute = steepness.op("Atan")
    size = has_sign(x).where(-acute + math.pi, acute)
    square = x * x + y * y
    scale = square.op("Equal", 0).where(0, square.op("Reciprocal"))
    return has_sign(y).where(-size, size).with_slopes((y, x * scale), (x, -y * scale))


@TABLE.defines("erfc")
def error_complement(call: Call, x: Value) -> Value:
    """In the tail, one less `erf` would lose all digits, so a continued fraction takes over."""
    x = fraction = call.typed(x)
    for count in range(24, 0, -1):
        fraction = x + fraction.op("Reciprocal") * (count / 2)
    bell = (-x * x).op("Exp") / math.sqrt(math.pi)
    return x.op("Greater", 1.5).where(bell / fraction, -x.op("Erf") + 1).with_slopes((x, bell * -2))


def reflected(x: Value) -> tuple[Value, Value, Value]:
    """Whether x is negative; 1 - x there, and else x; and pi times x, less its whole turns."""
    is_negative = x.op("Less", 0)
    return is_negative, is_negative.where(-x + 1, x), (x - x.op("Round")) * math.pi


@TABLE.defines("lgamma")
def log_gamma(call: Call, x: Value) -> Value:
    x = call.typed(x)
    is_negative, positive, turn = reflected(x)
    is_small = positive.op("Less", RAISE)
    large, factors = is_small.where(positive + RAISE, positive), positive
    for count in range(1, RAISE):
        factors = factors * (positive + count)
    inverse = large.op("Reciprocal")
    series = inverse * (inverse * inverse * (inverse * inverse / 1260 - 1 / 360) + 1 / 12)
    value = (large - 0.5) * (large.op("Log") - 1) + series + (math.log(math.tau) - 1) / 2
    value = is_small.where(value - factors.op("Log"), value)
    value = is_negative.where(-(turn.op("Sin").op("Abs") / math.pi).op("Log") - value, value)
    return value.with_slopes((x, digamma(call, x))) if x.may_need_gradient else value


@TABLE.defines("digamma")
def digamma(call: Call, x: Value) -> Value:
    is_negative, positive, turn = reflected(call.typed(x))
    inverse = (positive + RAISE).op("Reciprocal")
    square = inverse * inverse
    value = (positive + RAISE).op("Log") - inverse / 2 - square * (square * (square / 252 - 1 / 120) + 1 / 12)
    for count in range(RAISE):
        value = value - (positive + count).op("Reciprocal")
    # Elsewhere, a turn whose slope is finite.
    turn = is_negative.where(turn, 1)
    return is_negative.where(
        value - turn.op("Equal", 0).where(math.nan, turn.op("Cos") / turn.op("Sin") * math.pi), value
    )
