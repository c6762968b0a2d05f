"""ONNX's operators at the ends of their ranges, element by element against NumPy, PyTorch or the specification."""

import numpy as np
import pytest
import torch
from harness import of, refusal
from onnx_text import results, saved
from safetensors.torch import load_file
from torch.nn import functional as F

INF, MOST = np.inf, 2**63 - 1
SMALL = np.float32([0, 1e-30, -1e-7, 1e-5, -0.003, 0.099, 0.101, -0.5, 0.9])
SQUARES = np.int32([n * n + step for n in (*range(1, 300), 1000, 46340) for step in (-1, 0, 1)])
MATRIX = np.float32([[1, 2, 3], [4, 5, 6]])
HEADS = np.random.default_rng(0).standard_normal((1, 1, 3, 4), np.float32)
HALVES = np.random.default_rng(0).uniform(-300, 300, 200).astype(np.float16)
BODY = "body = b (int64 i, bool c, float[2,3] s) => (bool d, float[2,3] t, float[2,3] u) { d = Identity(c)  t = Neg(s)  u = Abs(s) }"
TYPES = {"float16": "float16", "float32": "float", "float64": "double"}


def attended(x):
    powers = np.exp(x @ x.swapaxes(2, 3) / 2)
    return powers / powers.sum(3, keepdims=True) @ x


# The opset, constants and nodes that take `x` to `y`, and those two.
CASES = {
    "small sinh": (21, "", "y = Sinh(x)", SMALL, np.sinh(SMALL)),
    "small atanh": (21, "", "y = Atanh(x)", SMALL, np.arctanh(SMALL)),
    "small asinh": (21, "", "y = Asinh(x)", SMALL, np.arcsinh(SMALL)),
    "infinite asinh": (21, "", "y = Asinh(x)", np.float32([INF, -INF, 1e30]), np.float32([INF, -INF, 69.7707])),
    "square roots": (21, "float e = {0.5}", "y = Pow(x, e)", SQUARES, np.sqrt(SQUARES).astype(np.int32)),
    "whole powers": (21, "float e = {1.5}", "y = Pow(x, e)", np.int32([25, 169, 170]), np.int32([125, 2197, 2216])),
    "the old clip's defaults": (6, "", "y = Clip<min=0.0>(x)", np.float32([-1, INF]), np.float32([0, 3.4028235e38])),
    "no bound": (
        21,
        f"int64 low = {{{-MOST}}}, int64 high = {{{MOST}}}",
        "y = Clip(x, low, high)",
        np.int64([-5, 2**31 - 1]),
        np.int64([-5, 2**31 - 1]),
    ),
    "a far diagonal": (21, f"int64 k = {{{MOST}}}", "y = Trilu<upper=0>(x, k)", MATRIX, MATRIX),
    "a far class": (
        21,
        f"int64[2] i = {{{2**32 + 1}, 1}}, int64 depth = {{2}}",
        "y = OneHot(i, depth, x)",
        np.float32([0, 1]),
        np.float32([[0, 0], [0, 1]]),
    ),
    "a mask that broadcasts": (23, "bool[3,1] m = {1, 1, 1}", "y = Attention(x, x, x, m)", HEADS, attended(HEADS)),
    "a division in halves": (
        23,
        "float s = {0.0123}, int16 zero = {0}",
        "h = Cast<to=10>(s)  y = QuantizeLinear(x, h, zero)",
        HALVES,
        np.round(HALVES / np.float16(0.0123)).astype(np.int16),
    ),
    "far beyond the border": (
        21,
        "float[1,1,2,3] image = {1, 2, 3, 4, 5, 6}",
        'y = GridSample<padding_mode="border">(image, x)',
        np.float32([[[[1e8, -1], [-INF, INF]]]]),
        np.float32([[[[3, 4]]]]),
    ),
    "a corner at minus a half": (
        21,
        "float[1,5] r = {0, -0.5, 0, 2, 0}",
        "y = MaxRoiPool<pooled_shape=[1, 2]>(x, r)",
        MATRIX[None, None],
        np.float32([[[[1, 3]]]]),
    ),
    "a range of doubles": (
        21,
        "double a = {0}, double b = {1}, double step = {0.01}",
        "r = Range(a, b, step)  y = Add(r, x)",
        np.float64([0]),
        np.arange(0, 1, 0.01),
    ),
    "an empty matrix": (21, "", "y = Det(x)", np.zeros((2, 0, 0), np.float32), np.float32([1, 1])),
    "a loop without steps": (21, "int64 n = {0}", f"z, y = Loop(n, , x) <{BODY}>", MATRIX, MATRIX[None][:0]),
    "a scan without steps": (
        21,
        "",
        "y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1], body = b (float[3] v) => (float[3] w) { w = Neg(v) }>",
        MATRIX[:0],
        MATRIX[:0].T,
    ),
    "a crop into the padding": (21, "int64[2] p = {-4, 3}", "y = Pad(x, p)", MATRIX[0], np.float32([0, 0])),
    "a sum of booleans": (
        21,
        "int64[2] i = {0, 0}, bool[2] u = {1, 1}",
        'y = ScatterElements<reduction="add">(x, i, u)',
        np.array([False, False]),
        np.array([True, False]),
    ),
    "groups without an image": (
        21,
        "float[3] w = {1, 1, 2}, float[3] b = {0, 0, 0}",
        "y = GroupNormalization<num_groups=1, epsilon=0.0>(x, w, b)",
        MATRIX,
        np.float32([[-1, 0, 2]] * 2) * np.float32(1.5**0.5),
    ),
    "a batch without channels": (
        21,
        "float[1] one = {1}, float[1] four = {4}",
        "y = BatchNormalization<epsilon=0.0>(x, one, one, one, four)",
        MATRIX[0],
        np.float32([1, 1.5, 2]),
    ),
}


def declared(array):
    return TYPES.get(array.dtype.name, array.dtype.name) + str(list(array.shape))


@pytest.mark.parametrize("name", CASES)
def test_an_edge(name, tmp_path):
    opset, constants, nodes, x, y = CASES[name]
    saved(f"g ({declared(x)} x) => ({declared(y)} y) <{constants}> {{ {nodes} }}", tmp_path, opset)
    tolerance = 1e-5 if y.dtype.kind == "f" else 0
    np.testing.assert_allclose(results(tmp_path, {"x": x})[0], y, rtol=tolerance, atol=0, strict=True)


def namesakes(module, operators):
    return {f"{it}(x)": getattr(module, it.lower()) for it in operators.split()}


def along_rows(function):
    return lambda x: function(x, 1)


# An operator on `x`, whose rows hold three numbers, and PyTorch's. `a` and `b` are the first two columns.
SLOPES = {
    **namesakes(torch, "Abs Acos Acosh Asin Asinh Atanh Cosh Sinh Sqrt Tan"),
    **namesakes(F, "Celu Elu HardSwish Mish Relu Selu Softplus Softsign"),
    "Celu<alpha=2.0>(x)": lambda x: F.celu(x, 2),
    "Swish(x)": F.silu,
    "Clip(x, zero, one)": lambda x: x.clamp(0, 1),
    "Max(a, b)": lambda x: torch.maximum(x[:, :1], x[:, 1:2]),
    "Min(a, b)": lambda x: torch.minimum(x[:, :1], x[:, 1:2]),
    "PRelu(a, b)": lambda x: F.prelu(x[None, :, :1], x[:, 1])[0],
    "ReduceL2<keepdims=0>(x, axes)": lambda x: x.norm(dim=1),
    "ReduceLogSumExp<keepdims=0>(x, axes)": along_rows(torch.logsumexp),
    "ReduceMax<keepdims=0>(x, axes)": along_rows(torch.amax),
    "ReduceMin<keepdims=0>(x, axes)": along_rows(torch.amin),
}


def test_gradients_at_zero_ties_large_values_and_infinities(tmp_path):
    """They count where PyTorch's result is finite and its gradient is not NaN."""
    x = torch.cartesian_prod(*[torch.tensor([0, 1, -1, 0.5, 100, -100, 1e10, INF, -INF])] * 2, torch.tensor([0, 1.0]))
    names = [f"x{number}" for number in range(len(SLOPES))]
    nodes = [
        f"a{it}, b{it}, c{it} = Split<axis=1, num_outputs=3>({it})  y{it} = "
        + node.replace("(x", f"({it}").replace("(a, b)", f"(a{it}, b{it})")
        for it, node in zip(names, SLOPES)
    ]
    inputs, outputs = (", ".join(f"float[{len(x)}, 3] {prefix}{it}" for it in names) for prefix in ("", "y"))
    constants = "float zero = {0}, float one = {1}, int64[1] axes = {1}"
    saved(f"g ({inputs}) => ({outputs}) <{constants}> {{ {' '.join(nodes)} }}", tmp_path, 24)
    results(tmp_path, dict.fromkeys(names, x.numpy()), *(word for it in names for word in ("--wrt", it)))
    got = load_file(tmp_path / "out" / "gradients.safetensors")
    for name, (node, function) in zip(names, SLOPES.items()):
        y = function(exact := x.double().requires_grad_())
        (expected,) = torch.autograd.grad(y.sum(), exact)
        counts = y.float().isfinite().view(len(x), -1) & ~expected.isnan()
        torch.testing.assert_close(
            got[name][counts], expected.float()[counts], rtol=1e-4, atol=1e-6, msg=lambda it, node=node: node + it
        )


def export(function, folder, *inputs):
    torch.onnx.export(of(function).eval(), inputs, folder / "model.onnx", optimize=False, verbose=False)


def test_what_the_exporter_writes_out_has_pytorchs_gradient(tmp_path):
    def functions(x):
        ties = x.max(1).values + 4 * x.amax(1) + 16 * x.clamp_min(0).sum(1) + 64 * x.clamp(0, 1).sum(1)
        return ties + x.std(1) + F.logsigmoid(x).sum(1) + F.binary_cross_entropy_with_logits(x, torch.ones_like(x))

    export(functions, tmp_path, x := torch.tensor([[0.0, 0], [1, 1], [-120, 3]]))
    results(tmp_path, {"x": x.numpy()}, "--wrt", "x")
    (expected,) = torch.autograd.grad(functions(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(load_file(tmp_path / "out" / "gradients.safetensors")["x"], expected)


@pytest.mark.parametrize(("logarithm", "base", "most"), [(torch.log2, 2, 127), (torch.log10, 10, 10)])
def test_an_exported_logarithm_of_a_power_is_whole(tmp_path, logarithm, base, most):
    export(logarithm, tmp_path, x := torch.tensor([float(base**it) for it in range(most + 1)]))
    (got,) = results(tmp_path, {"x": x.numpy()})
    assert got.tolist() == list(range(most + 1))


def test_an_exported_gather_refuses_a_negative_index(tmp_path):
    export(lambda x: torch.arange(200.0).gather(0, x), tmp_path, torch.tensor([1, 2]))
    np.save(tmp_path / "x.npy", np.array([1, -100]))
    assert "an index is negative" in refusal("run", tmp_path / "model.onnx", tmp_path / "x.npy")
