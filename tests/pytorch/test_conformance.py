"""ONNX's backend tests, where a checkout has them beside it, on the adapter that the environment selects."""

import json
import tarfile
from pathlib import Path

import onnx
import pytest
from harness import ROOT, TENURE, execute

ARCHIVE = ROOT.parent / "shared" / "data" / "onnx-conformance.tar.xz"
FAILING = dict(
    line.split(": ", 1) for line in Path(__file__).with_name("conformance_failing.txt").read_text().splitlines()
)
# What these give depends only on shapes and sizes, or is an input as it was.
NEED_NO_KERNEL = {
    *("Constant", "ConstantOfShape", "EyeLike", "Range", "Shape", "Size"),
    *("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"),
}


def needs_a_kernel(case):
    model = onnx.load(case / "model.onnx")
    inputs, outputs = (
        [onnx.numpy_helper.to_array(onnx.load_tensor(str(file))) for file in case.glob(f"*/{kind}_*.pb")]
        for kind in ("input", "output")
    )
    if model.graph.node[-1].op_type == "Dropout":
        # A mask that keeps everything depends on the shape alone.
        outputs = [y for y in outputs if not (y.dtype == bool and y.all())]
    is_new = any(y.size and not any(x.shape == y.shape and (x == y).all() for x in inputs) for y in outputs)
    # A case may spell such an operator out, and then only its name tells.
    operators = {model.graph.node[-1].op_type, *(op for op in NEED_NO_KERNEL if f"_{op.lower()}_" in case.name)}
    return is_new and all(x.size for x in inputs) and inputs and not operators & NEED_NO_KERNEL


@pytest.mark.conformance
@pytest.mark.skipif(not ARCHIVE.exists(), reason="the archive is not beside this checkout")
def test_all_but_the_listed_cases_pass_on_the_device(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    cases = json.loads(execute(TENURE, "check", tmp_path, "--json").stdout)["cases"]
    failed = {case["name"]: case["error"] for case in cases if not case["passed"]}
    assert len(cases) == 1113 and failed.keys() == FAILING.keys(), failed
    idle = [case["name"] for case in cases if case["passed"] and not case["dispatches"]]
    assert [name for name in idle if needs_a_kernel(next(tmp_path.glob(f"*/{name}")))] == []
