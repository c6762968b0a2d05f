"""What the conformance cases leave out: against ONNX Runtime, and gradients against PyTorch."""

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from harness import TENURE, execute, relative_error
from onnx_text import arguments, results, saved
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional as F

MODELS = {
    "loop": """g (float[3] x) => (float[3] y, float[4,3] all) <int64 n = {4}> {
        y, all = Loop(n, , x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[3] u) {
            d = Identity(c)  f = Cast<to=1>(i)  m = Mul(s, x)  t = Add(m, f)  u = Tanh(t) }> }""",
    "a loop that ends early": """g (float[3] x) => (float[3] y) <int64 n = {9}, bool go = {1}, float limit = {5}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
            t = Add(s, s)  m = ReduceL1<keepdims=0>(t)  d = Less(m, limit) }> }""",
    "if": """g (float[3] x) => (float[3] y) <float zero = {0}, int64[3] far = {7, 8, 9}> {
        a = ReduceL1<keepdims=0>(x)  c = Greater(a, zero)
        y = If(c) <then_branch = t () => (float[3] p) { p = Sin(x) },
            else_branch = e () => (float[3] q) { k = Cast<to=7>(x)  i = Add(k, far)  q = Gather(x, i) }> }""",
    "scan": """g (float[2] s, float[2,5] x) => (float[2] last, float[2,5] y) {
        last, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[2] a, float[2] v) => (float[2] n, float[2] o) {
            n = Add(a, v)  o = Mul(n, v) }> }""",
    "sequences": """g (float[5,2] x) => (float[4,2] y) <int64 two = {2}, int64 first = {0}> {
        parts = SplitToSequence(x, two)  rest = SequenceErase(parts)  head = SequenceAt(rest, first)
        tail = SequenceErase(rest, first)  n = Neg(head)  swapped = SequenceInsert(tail, n)
        y = ConcatFromSequence<axis=0>(swapped) }""",
    "functions": """g (float[4] x) => (float[4] y) { a = own.Leaky<slope=0.5>(x)  y = own.Twice(a) }
        <domain: "own", opset_import: ["" : 21]> Leaky <slope> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }
        <domain: "own", opset_import: ["" : 21, "own" : 1]> Twice (p) => (q) { r = own.Leaky(p)  q = Add(r, p) }""",
    "recurrent layers": """g (float[4,2,3] x, float[2,8,3] w, float[2,8,2] r, float[2,16] b, float[2,6] p)
            => (float[4,2,2,2] y, float[2,2,2] h, float[2,2,2] c) <int32[2] lengths = {4, 2}> {
        y, h, c = LSTM<hidden_size=2, direction="bidirectional", clip=1.5, activation_alpha=[0.3, 0.1],
            activations=["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "LeakyRelu", "Tanh"],
            activation_beta=[0.4]>(x, w, r, b, lengths, , , p) }""",
    "einsum": """g (float[2,3,3,4] a, float[1,4,5] b, float[5] c) => (float[2,3] y) {
        y = Einsum<equation="...iij,...jk,k->...i">(a, b, c) }""",
    "integer products": """g (float[2,700] a, float[700,3] b) => (int32[2,3] y) <float s = {0.004}, uint8 z = {9}> {
        p = QuantizeLinear(a, s, z)  q = QuantizeLinear(b, s, z)  y = MatMulInteger(p, q, z, z) }""",
    "pooling of boxes": """g (float[2,2,6,7] x) => (float[2,2,2,3] y, float[2,2,2,3] z)
            <float[2,5] r = {1, 0, 1, 5, 5, 0, 2, 0, 6, 3}, float[2,4] b = {0.3, 1, 6.5, 5, 2, 0, 3, 3}, int64[2] i = {1, 0}> {
        y = MaxRoiPool<pooled_shape=[2, 3]>(x, r)  z = RoiAlign<output_height=2, output_width=3>(x, b, i) }""",
    "determinants": "g (float[3,5,5] x) => (float[3] y) { y = Det(x) }",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_onnx_runtime(name, tmp_path):
    shapes = {
        it.name: [dim.dim_value for dim in it.type.tensor_type.shape.dim]
        for it in saved(MODELS[name], tmp_path).graph.input
    }
    random = np.random.default_rng(0)
    inputs = {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    expected = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    for got, wanted in zip(results(tmp_path, inputs), expected, strict=True):
        assert got.dtype == wanted.dtype and relative_error(got, wanted) <= (1e-5 if got.dtype.kind == "f" else 0)


def test_opset_6_broadcasts_from_an_axis(tmp_path):
    saved("g (float[2,3,3] a, float[3] b) => (float[2,3,3] y) { y = Sub<broadcast=1, axis=1>(a, b) }", tmp_path, 6)
    a, b = np.arange(18, dtype=np.float32).reshape(2, 3, 3), np.float32([1, 10, 100])
    assert (results(tmp_path, {"a": a, "b": b})[0] == a - b[:, None]).all()


@pytest.mark.parametrize("body", ["y = Mul(x, x)", "y = Pow(x, x)", "z = Tile(x, many)  y = CumSum(z, axis)"])
def test_an_integer_beyond_the_device_is_an_error(body, tmp_path):
    saved(f"g (int64[1] x) => (int64[n] y) <int64[1] many = {{40000}}, int64 axis = {{0}}> {{ {body} }}", tmp_path)
    small = {"x": np.int64([9])}
    assert (
        results(tmp_path, small)[0] == onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, small)[0]
    ).all()
    result = execute(TENURE, *arguments(tmp_path, {"x": np.int64([70000])}))
    assert result.returncode == 1 and "does not fit the device's 32 bits" in result.stderr


def test_a_softmax_without_its_shift_stays_finite(tmp_path):
    saved(
        "g (float[1,3] x) => (float[1,3] y) <int64[1] a = {1}> { e = Exp(x)  s = ReduceSum(e, a)  y = Div(e, s) }",
        tmp_path,
    )
    x = torch.tensor([[1000.0, 999.0, -1e30]])
    assert relative_error(results(tmp_path, {"x": x})[0], x.softmax(1)) < 1e-6


def test_random_operators_have_their_distributions(tmp_path):
    text = """g (float[1,3] x) => (float[20000] n, float[20000] u, int32[1,20000] m) {
        n = RandomNormal<shape=[20000], mean=2.0, scale=3.0>()  u = RandomUniform<shape=[20000], low=-1.0, high=3.0>()
        m = Multinomial<sample_size=20000>(x) }"""
    saved(text, tmp_path)
    normal, uniform, classes = results(tmp_path, {"x": np.log(np.float32([[0.2, 0.5, 0.3]]))})
    assert [normal.mean(), normal.std(), uniform.min(), uniform.mean(), uniform.max()] == pytest.approx(
        [2, 3, -1, 1, 3], abs=0.1
    )
    assert np.bincount(classes[0]) / 20000 == pytest.approx([0.2, 0.5, 0.3], abs=0.02)


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers).sin()


FUNCTIONS = {
    "recurrent": lambda: Function(lambda x, a, b: b(a(x[0])[0])[0], nn.GRU(6, 4), nn.LSTM(4, 3, bidirectional=True)),
    "sampling": lambda: Function(lambda x: F.grid_sample(x, x[..., :2] * 0.6, "bicubic", "reflection", False)),
    "boxes": lambda: Function(lambda x: torchvision.ops.roi_align(x, torch.tensor([[1.0, 0.5, 1, 4, 4]]), 2, 1, 2)),
    "sorting": lambda: Function(lambda x: x.topk(3)[0].cumsum(1) + x.gather(3, x.argmax(3, keepdim=True)).atan()),
    "cubic": lambda: Function(lambda x: F.interpolate(x, (8, 9), mode="bicubic").logsumexp(1).tril()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_matches_pytorch(name, tmp_path):
    torch.manual_seed(0)
    model, x = FUNCTIONS[name]().eval(), torch.randn(2, 3, 5, 6, requires_grad=True)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False, input_names=["x"], output_names=["y"])
    y = model(x)
    assert relative_error(results(tmp_path, {"x": x.detach()}, "--wrt", "x")[0], y.detach()) < 1e-5
    assert (
        relative_error(load_file(tmp_path / "out" / "gradients.safetensors")["x"], torch.autograd.grad(y.sum(), x)[0])
        < 1e-4
    )
