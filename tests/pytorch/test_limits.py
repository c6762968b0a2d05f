"""Models past each limit of docs/limits.md, refused under a cap on memory and processor time."""

import resource
import shutil

import onnx
import onnx.parser
import pytest
from harness import TINY, contents, refusal


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def model(nodes, constants="", functions=""):
    header = '<ir_version: 10, opset_import: ["": 19, "own": 1]>'
    graph = f"m (float[1, 1, 4] x) => (float y) <int64 zero = {{0}}, int64 one = {{1}} {constants}> {{ {nodes} }}"
    return onnx.parser.parse_model(f"{header} {graph} {functions}")


def loop(count, body, name="y", source="x"):
    signature = f"b (int64 i{name}, bool c{name}, float s{name}) => (bool c{name}, float r{name})"
    return (
        f"n{name} = Constant<value_int={count}>() {name} = Loop(n{name}, , {source}) <body = {signature} {{ {body} }}>"
    )


def nested(depth, count, name="y", source="x"):
    inner = nested(depth - 1, count, f"r{name}", f"s{name}") if depth > 1 else f"r{name} = Neg(s{name})"
    return loop(count, inner, name, source)


def deep_branches(depth):
    """Put together in place, since protobuf's own parser would refuse it."""
    proto = model("y = Neg(x)")
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    return proto


def calls(depth, each):
    def function(level):
        callee = f"own.f{level - 1}" if level else "Neg"
        nodes = " ".join(f"v{n + 1} = {callee}(v{n})" for n in range(each))
        return f'<domain: "own", opset_import: ["": 19, "own": 1]> f{level} (v0) => (v{each}) {{ {nodes} }}'

    return model(f"y = own.f{depth}(x)", functions=" ".join(map(function, range(depth + 1))))


def ints(name, *values):
    return f", int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


FILL = "c = ConstantOfShape(s) e = Exp(c)"
OUTER = """r = Range(zero, n, one) f = Cast<to=1>(r) a = Reshape(f, s) b = Reshape(f, t)
    p = Mul(a, x) q = Mul(p, b) y = ReduceSum(q)"""
MODELS = {
    "loops in loops": (lambda: model(nested(3, 4096)), "limit of 1000000 nodes"),
    "doubling functions": (lambda: calls(25, 2), "limit of 1000000 nodes"),
    "deep functions": (lambda: calls(31, 1), "limit of 30 levels"),
    "deep branches": (lambda: deep_branches(31), "limit of 30 levels"),
    "branches too deep to decode": (lambda: deep_branches(60), "limit of 30 levels"),
    "a long loop": (lambda: model(nested(1, 10**12)), "limit of 4096"),
    "rank": (lambda: model("y = Reshape(x, s)", ints("s", 4, *[1] * 32)), "33 axes are above the limit of 32"),
    "an endless shape": (lambda: model("s = Range(zero, n, one) y = Reshape(x, s)", ", int64 n = {100000}"), "4096"),
    "an output": (lambda: model("y = Expand(x, s)", ints("s", 2**16, 2**16, 4)), "limit of 2147483647 elements"),
    "overflowing sizes": (lambda: model("y = Expand(x, s)", ints("s", *[2**30] * 4, 4)), "limit of 17592186044416"),
    "an inner tensor": (
        lambda: model(OUTER, ", int64 n = {1000000}" + ints("s", -1, 1) + ints("t", -1, 1, 1)),
        "cannot be cut into few enough pieces",
    ),
    "overlapping windows": (
        lambda: model(
            "e = Expand(x, s) r = Reshape(e, t) y = Col2Im(r, image, block)",
            ints("s", 5000, 1250, 4) + ints("t", 1, 5000, 5000) + ints("image", 9999) + ints("block", 5000),
        ),
        "overlapping windows are above the limit of 4096",
    ),
    "a range": (lambda: model("y = Range(zero, n, one)", ", int64 n = {2000000000}"), "limit of 134217728 elements"),
    "a reflection": (lambda: model('y = Pad<mode="reflect">(x, s)', ints("s", *[0] * 5, 10**9)), "limit of 134217728"),
    "a resize": (lambda: model("y = Resize(x, , , s)", ints("s", 1, 1, 10**9)), "limit of 134217728"),
    "folding": (lambda: model(f"{FILL} y = ReduceSum(e)", ints("s", 40000, 40000)), "folding the constants takes"),
    "a folded product": (lambda: model(f"{FILL} y = MatMul(e, e)", ints("s", 8000, 8000)), "folding the constants"),
    "folding a shape": (
        lambda: model(f"{FILL} t = ReduceSum(e) i = Cast<to=7>(t) y = Expand(x, i)", ints("s", 10**9)),
        "computing a shape or axis is above the limit",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_past_a_limit(name, tmp_path):
    build, expected = MODELS[name]
    (tmp_path / "m.onnx").write_bytes(build().SerializeToString())
    shutil.copy(TINY / "artifact_v2.tenure", tmp_path / "m.tenure")
    before = contents(tmp_path)
    assert expected in refusal("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.tenure", preexec_fn=capped)
    assert contents(tmp_path) == before


def test_a_file_above_two_gibibytes_is_not_read(tmp_path):
    with open(tmp_path / "m.onnx", "wb") as file:
        file.truncate(2**33)
    assert "limit of 2 GiB" in refusal("plan", tmp_path / "m.onnx", preexec_fn=capped)


def test_a_result_that_the_host_cannot_hold(tmp_path):
    onnx.save(model("e = Expand(x, s) y = Exp(e)", ints("s", 2**14, 2**14, 4)), tmp_path / "m.onnx")
    assert "the host has no room for 4.0 GiB" in refusal("bench", tmp_path / "m.onnx", preexec_fn=capped)
