"""ONNX's backend tests, where a checkout has them beside it."""

import json
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, TENURE, execute

ARCHIVE = ROOT.parent / "shared" / "data" / "onnx-conformance.tar.xz"
PASSING = Path(__file__).with_name("conformance_passing.txt")
# Tenure follows PyTorch here; see docs/onnx.md.
DIFFERENT = {"test_resize_downsample_scales_linear_align_corners"}


@pytest.mark.skipif(not ARCHIVE.exists(), reason="the archive is not beside this checkout")
def test_the_listed_cases_pass_and_the_rest_are_refused(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    cases = json.loads(execute(TENURE, "check", tmp_path, "--json").stdout)["cases"]
    assert [case["name"] for case in cases if case["passed"]] == PASSING.read_text().split()
    assert {case["name"] for case in cases if (case["error"] or "").startswith("the output")} == DIFFERENT
