"""Sums, extremes and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .size import most
from .value import Call, Table, Value

TABLE = Table()
Axes = Sequence[int] | int | None

for kind, (whole, along) in {
    "Sum": ("sum", "sum.dim_IntList"),
    "Mean": ("mean", "mean.dim"),
    "Prod": ("prod", "prod.dim_int"),
}.items():
    TABLE.add(whole, lambda call, x, *_, kind=kind: call.typed(x).reduce(kind, None, False))
    TABLE.add(along, lambda call, x, axes, keep, *_, kind=kind: call.typed(x).reduce(kind, axes, keep))
for kind, test in {"Max": "any", "Min": "all"}.items():
    TABLE.add(
        f"{kind.lower()} a{kind.lower()}",
        lambda call, x, axes=None, _=False, kind=kind: x.reduce(kind, axes).reshape(call.shape),
    )
    TABLE.add(
        f"{test} {test}.dim {test}.dims",
        lambda call, x, axes=None, keep=False, kind=kind: x.to("bool").reduce(kind, axes, keep),
    )
    TABLE.add(f"arg{kind.lower()}", lambda call, x, axis, _, kind=kind: position(call, kind, x, axis))
    TABLE.add(
        f"{kind.lower()}.dim",
        lambda call, x, axis, keep, kind=kind: [
            x.reduce(kind, axis, keep, first_takes_all=1),
            position(call, kind, x, axis),
        ],
    )

TABLE.add("_softmax", lambda call, x, axis, _: x.op("Softmax", axis=axis))
TABLE.add("_log_softmax", lambda call, x, axis, _: x.op("LogSoftmax", axis=axis))
TABLE.add("logsumexp", lambda call, x, axes, keep: call.typed(x).reduce("LogSumExp", axes, keep))
TABLE.add("cumsum", lambda call, x, axis, _: call.typed(x).op("CumSum", call.builder.typed(axis, "i64")))
TABLE.add("cumprod", lambda call, x, axis, _: call.typed(x).op("CumProd", call.builder.typed(axis, "i64")))


def position(call: Call, kind: str, x: Value, axis: int | None) -> Value:
    return (x.reshape([-1]) if axis is None else x).op(f"Arg{kind}", axis=axis or 0).reshape(call.shape)


@TABLE.defines("var_mean.correction")
def moments(call: Call, x: Value, axes: Axes, correction: float | None, _keep: bool) -> list[Value]:
    mean = x.reduce("Mean", axes)
    freedom = math.prod(x.shape) // math.prod(mean.shape) - (1 if correction is None else correction)
    variance = ((x - mean) * (x - mean)).reduce("Sum", axes) / most(freedom, 0)
    return [variance.reshape(call.shape), mean.reshape(call.shape)]


TABLE.add("var.correction", lambda *arguments: moments(*arguments)[0])
TABLE.add("std.correction", lambda *arguments: root(moments(*arguments)[0], 2))


@TABLE.defines("std_mean.correction")
def deviation_and_mean(*arguments: Any) -> list[Value]:
    variance, mean = moments(*arguments)
    return [root(variance, 2), mean]


def root(x: Value, degree: float) -> Value:
    """With torch's gradient of zero at zero, where the root's own is infinite."""
    is_zero = x.op("Equal", 0)
    positive = is_zero.where(1, x)
    return is_zero.where(
        0 if degree > 0 else math.inf, positive.op("Sqrt") if degree == 2 else positive.op("Pow", 1 / degree)
    )


@TABLE.defines("linalg_vector_norm")
def norm(call: Call, x: Value, order: float, axes: Axes, keep: bool, *_: Any) -> Value:
    x = call.typed(x)
    if math.isinf(order):
        return x.op("Abs").reduce("Max" if order > 0 else "Min", axes, keep)
    if order == 0:
        return call.typed(x.to("bool")).with_slopes((x, 0)).reduce("Sum", axes, keep)
    if order == 1:
        return x.op("Abs").reduce("Sum", axes, keep)
    return root((x * x if order == 2 else x.op("Abs").op("Pow", order)).reduce("Sum", axes, keep), order)


@TABLE.defines("cdist _cdist_forward")
def distances(call: Call, a: Value, b: Value, order: float, _mode: int | None) -> Value:
    differences = a.reshape([*a.shape[:-1], 1, a.shape[-1]]) - b.reshape([*b.shape[:-2], 1, *b.shape[-2:]])
    return norm(call, differences, order, [-1], False)
