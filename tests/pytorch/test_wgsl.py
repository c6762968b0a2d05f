"""Portable shaders, judged by Chromium's compiler, which enforces rules of WGSL that naga does not."""

import onnx
import onnx.parser
from harness import ROOT, TINY, tenure

UNARY = [
    "Sqrt",
    "Exp",
    "Log",
    "Sin",
    "Cos",
    "Atan",
    "Tanh",
    "Sigmoid",
    "Erf",
    "Round",
    "Floor",
    "Abs",
    "Softplus",
    "Softmax",
    "LogSoftmax",
    "Hardmax",
]
SCALARS = f"""<ir_version: 10, opset_import: ["": 20]> m (float[3, 700] x, int8[3, 700] i, int64[3, 700] j) => (float y) {{
    {" ".join(f"{name} = {name}(x)" for name in UNARY)}
    p = Pow(x, x)  r = Mod<fmod=1>(x, x)  h = Cast<to=10>(x)  b = Cast<to=16>(x)  u = RandomUniformLike(x)
    q = Div(i, i)  m = Mod(j, j)  n = BitwiseXor(i, i)  g = GatherElements<axis=1>(x, j)  f = IsInf(x)
    hf = Cast<to=1>(h)  bf = Cast<to=1>(b)  qf = Cast<to=1>(q)  mf = Cast<to=1>(m)  nf = Cast<to=1>(n)
    w = Where(f, p, r)  y = Max({", ".join(UNARY)}, w, u, g, hf, bf, qf, mf, nf)
}}"""
CAUSAL = """<ir_version: 10, opset_import: ["": 23]> m (float[1, 2, 100, 8] x) => (float y) {
    y = Attention<is_causal=1>(x, x, x)
}"""
FAULTS = """async shaders => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    const reports = await Promise.all(shaders.map(code => device.createShaderModule({code}).getCompilationInfo()));
    return reports.flatMap((report, at) => report.messages.map(
        message => `${message.message}: ${shaders[at].split("\\n")[message.lineNum - 1]}`));
}"""
UNEVEN_BARRIER = (
    "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32) { if i > 0 { workgroupBarrier(); } }"
)


def test_every_kind_of_kernel_is_valid_and_uniform(browser, tmp_path):
    onnx.save(onnx.parser.parse_model(SCALARS), tmp_path / "scalars.onnx")
    onnx.save(onnx.parser.parse_model(CAUSAL), tmp_path / "causal.onnx")
    cases = [case / "model.onnx" for case in (ROOT / "tests" / "data" / "gradient").iterdir()]
    jobs = [
        *([model] for model in [*cases, tmp_path / "scalars.onnx"]),
        [tmp_path / "scalars.onnx", "--precision", "f16"],
        [TINY / "model.onnx", "--shape", "2x3x4x4", "--budget", "2200B"],
        ["resnet18", "--weights", "random", "--precision", "f16"],
        ["inception-regressor", "--batch", 2],
        ["resnet18", "--weights", "random", "--batch", 2, "--dim", "height=8..64", "--dim", "width=8..64"],
    ]
    for number, job in enumerate(jobs):
        tenure("compile", *job, "-o", tmp_path / "m.tenure", "--emit-wgsl", tmp_path / str(number))
    # These have column sums, joined updates, attention and its gradients, Winograd's method, and sliced launches.
    plans = [
        ["resnet18", "--batch", 32, "--loss", "cross-entropy", "--optimizer", "adam"],
        *([model, "--backward"] for model in cases),
        [tmp_path / "causal.onnx", "--wrt", "x"],
        ["vgg16", "--batch", 128],
        ["resnet18", "--batch", 2, "--dim", "height=8..64", "--loss", "mse", "--target", "portable-cpu"],
    ]
    for number, job in enumerate(plans, len(jobs)):
        tenure("plan", *job, "--emit-wgsl", tmp_path / str(number))
    shaders = sorted({path.read_text() for path in tmp_path.glob("*/*.wgsl")})
    assert len(shaders) > 80
    assert all(
        any(mark in shader for shader in shaders) for mark in ("early_term", "by_key1", "let corners", "struct Group")
    )

    # Only a secure context has WebGPU, and a file is one.
    (tmp_path / "empty.html").touch()
    page = browser.new_page()
    page.goto((tmp_path / "empty.html").as_uri())
    assert "uniform control flow" in page.evaluate(FAULTS, [UNEVEN_BARRIER])[0]
    assert page.evaluate(FAULTS, shaders) == []
