"""A device that is lost, or runs out of memory, at each point of a job in turn."""

import itertools
import json
import re
import sys

import numpy as np
import pytest
from harness import ROOT, TINY, contents, execute, refusal, tenure, under_meter


def failures(arguments, option, points, expected):
    """Yields after each run that fails, until one has all that it needs."""
    for point in points:
        result = under_meter(*arguments, meter=(option, point))
        if result.returncode == 0:
            return
        assert result.returncode == 1 and "panicked" not in result.stderr, (point, result.stderr)
        assert list(json.loads(result.stdout)) == ["error"]
        assert re.search(expected, result.stderr), (point, result.stderr)
        yield point
    pytest.fail("no run came to its end")


@pytest.fixture
def run(tmp_path):
    """A job's arguments, whose folder holds its result already."""
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((3, 3, 4, 4), np.float32))
    return "run", TINY / "model.onnx", tmp_path / "x.npy", "-o", tmp_path


@pytest.mark.parametrize("options", ["", "--backward", "--budget 2200B --target portable"])
def test_a_lost_device_leaves_the_last_result(run, options, tmp_path):
    tenure(*run, *options.split())
    before, points = contents(tmp_path), itertools.chain(range(8), range(8, 400, 7))
    for _ in failures((*run, *options.split()), "--lose-after", points, "was lost|cannot open"):
        assert contents(tmp_path) == before
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["bench --runs 2 --profile", "bench --runs 1 --tune"])
def test_a_lost_device_gives_no_times(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    arguments = (*command.split(), TINY / "model.onnx", "--shape", "1x3x4x4")
    assert len(list(failures(arguments, "--lose-after", (int(1.5**n) for n in range(20)), "was lost"))) > 4


def test_training_resumes_after_every_loss_to_the_same_weights(tmp_path):
    job = "train", TINY / "model.onnx", "--data", TINY / "data.npz", "--batch", 4, "--steps", 4, "--eval-every", 1
    tenure(*job, "-o", tmp_path / "whole")
    points = failures((*job, "--resume", "-o", tmp_path / "broken"), "--lose-after", range(1, 400, 5), "was lost")
    assert sum((tmp_path / "broken" / "model.safetensors").exists() for _ in points) > 0
    for name in ("model.safetensors", "metrics.csv"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_too_little_memory_names_the_bytes_and_the_budget_helps(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((8, 3, 512, 512), np.float32))
    job = "run", TINY / "model.onnx", tmp_path / "x.npy", "-o", tmp_path / "out"
    planned = tenure(*job)["planned_bytes"] / 2**20
    before, expected = contents(tmp_path / "out"), np.load(tmp_path / "out" / "output.npy")
    message = rf"out of memory: the plan needs {planned:.1f} MiB\n.*--budget|cannot open .*\n  try freeing some"
    for cap in failures(job, "--cap", range(1, 200, 5), message):
        assert contents(tmp_path / "out") == before
    assert cap > planned - 5 and "the plan needs" in under_meter(*job, meter=("--cap", 24)).stderr
    assert under_meter(*job, "--budget", "8MiB", meter=("--cap", 24)).returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "out" / "output.npy"), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", ["", "--optimizer sgd", "--budget 2200B --target portable"])
def test_work_that_fails_without_a_word_gives_no_result(run, options, tmp_path):
    """As a command buffer on Metal may."""
    count = json.loads(under_meter(*run, *options.split()).stderr.splitlines()[-1])["submissions"]
    before = contents(tmp_path)
    for number in range(1, count + 1, 1 + count // 8):
        result = under_meter(*run, *options.split(), meter=("--drop", number))
        assert result.returncode == 1 and "was lost" in result.stderr, (number, count, result.stderr)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("options", ["--shape 16x3x256x256", "--shape 8x3x4x4 --budget 2600B --target portable"])
def test_the_device_stands_idle_only_once_in_a_run(options):
    """The first has many uploads, and the second streams weights and downloads each chunk's result."""
    jobs = (("bench", TINY / "model.onnx", *options.split(), "--runs", runs) for runs in (1, 4))
    few, more = (json.loads(under_meter(*job).stderr.splitlines()[-1]) for job in jobs)
    assert more["submissions"] - few["submissions"] > 3 * 10 and more["drains"] - few["drains"] == 3


def test_timestamps_of_zero_still_rank_the_kernels():
    result = under_meter(
        "bench", TINY / "model.onnx", "--shape", "4x3x256x256", "--profile", meter=["--zero-timestamps"]
    )
    assert result.returncode == 0, result.stderr
    assert all(kernel["ms"] > 0 for kernel in json.loads(result.stdout)["kernels"])


def test_memory_beyond_what_the_system_grants_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((8, 3, 512, 512), np.float32))
    job = "run", TINY / "model.onnx", tmp_path / "x.npy"
    assert "out of memory: the plan needs" in under_meter(*job, meter=("--grant", 24)).stderr
    assert under_meter(*job, "--budget", "8MiB", meter=("--grant", 24)).returncode == 0


def test_without_an_adapter_nothing_is_written(run, tmp_path, monkeypatch):
    monkeypatch.setenv("WGPU_BACKEND", "noop")
    before = contents(tmp_path)
    assert "no GPU adapter was found" in refusal(*run)
    assert "no GPU adapter was found" in refusal("train", run[1], "--data", TINY / "data.npz", "-o", tmp_path)
    assert contents(tmp_path) == before


def test_an_artifact_for_another_device_says_what_this_one_lacks(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "128")
    tenure("compile", run[1], "--shape", "3x3x4x4", "--target", "device", "-o", tmp_path / "m.tenure")
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "256")
    before = contents(tmp_path)
    assert "lacks subgroups of exactly 4\n  try compiling for this device" in refusal(
        "run", tmp_path / "m.tenure", *run[2:]
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("meter", "error"), [("--lose-after 20", "DeviceLostError"), ("--cap 24", "OutOfMemoryError")])
def test_python_raises_the_type_of_the_fault(meter, error):
    script = f"""
import numpy, tenure
x = numpy.ones((8, 3, 512, 512), numpy.float32)
try:
    tenure.compile({str(TINY / "model.onnx")!r}, x)(x)
except tenure.errors.{error}:
    print("caught")
"""
    result = execute(ROOT / "reference" / "gpu-meter", *meter.split(), sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (0, "caught\n"), result.stderr
