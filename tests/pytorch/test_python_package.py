"""Calling, saving and installing, from Python."""

import _thread
import copy
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from collections import namedtuple
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import pytest
import tenure
import torch
from harness import ROOT, execute, of, relative_error
from torch import nn

Pair = namedtuple("Pair", "best scores")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout())

    def forward(self, x, shift=None, *, scale=1.0):
        y = self.body(x) * scale + shift
        return {"pair": Pair(y.argmax(1), y), "rest": [y > 0, None]}


@pytest.fixture(scope="module")
def nested():
    module = Nested()
    model = tenure.compile(module, {"x": torch.zeros(4, 4), "shift": torch.zeros(4, 1), "scale": 2.0})
    assert module.training
    return module.eval(), model


@pytest.mark.parametrize("rows", [4, 1, 11])
def test_results_are_nested_and_typed_as_the_modules_are(nested, rows, tmp_path):
    (module, model), x, shift = nested, torch.randn(4, rows, requires_grad=True).T, torch.randn(rows, 1)
    model.save(tmp_path / "m.tenure")
    for same in (model, tenure.load(tmp_path / "m.tenure"), pickle.loads(pickle.dumps(model))):
        got = same(x, shift=shift, scale=2.0)
        torch.testing.assert_close(got.pair, module(x, shift, scale=2.0)["pair"])
        assert got["rest"][0].dtype == torch.bool and got["rest"][1] is None and not got.pair.scores.requires_grad
    arrays = model(np.asfortranarray(x.detach().numpy(), ">f8"), shift.numpy(), scale=2.0)
    assert isinstance(arrays.pair.scores, np.ndarray) and np.array_equal(arrays.pair.scores, got.pair.scores)


def test_wrong_calls_are_named(nested):
    x, shift = torch.zeros(4, 4), torch.zeros(4, 1)
    for args, scale, message in [
        ((x,), 2.0, "`shift` .* was not given"),
        ((x.byte(), shift), 2.0, "convert it to f32"),
        ((x[:, :3], shift), 2.0, "try dims, such as"),
        ((x[:0], shift[:0]), 2.0, r"but it is f32\[0x4\]"),
        ((x, shift, 1), 2.0, "3 arguments were given"),
    ]:
        with pytest.raises(tenure.InputError, match=message):
            nested[1](*args, scale=scale)
    with pytest.raises(tenure.InputError, match="`scale` is 3.0, and was 2.0 when compiling"):
        pickle.loads(pickle.dumps(nested[1]))(x, shift, scale=3.0)


def test_a_copy_is_a_snapshot_and_an_inner_layer_can_be_the_output():
    module, x = Nested().eval(), torch.randn(3, 4)
    model = tenure.compile(copy.deepcopy(module), (x, x[:, :1]), output="body.1")
    expected = module.body[:2](x).detach()
    nn.init.zeros_(module.body[0].weight)
    assert relative_error(model(x[:2], x[:2, :1]), expected[:2]) < 1e-6


@pytest.mark.parametrize("function", [lambda x: x - x.mean(0), lambda x: x / len(x)])
def test_a_batch_whose_rows_meet_is_never_run_in_parts(function):
    model = tenure.compile(of(function), torch.zeros(4, 3))
    for x in (torch.randn(3, 3), torch.randn(8, 3)):
        assert relative_error(model(x), function(x)) < 1e-6


def branching(x):
    return x if x.sum() > 0 else -x


def masking(x):
    return x[x > 0]


def special(x):
    return torch.special.i0(x)


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (branching, "depends on a tensor's values", "x.sum"),
        (masking, "aten.index", "x > 0"),
        (special, "aten.i0", "i0"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(function, cause, line):
    with pytest.raises(tenure.TraceError, match=rf"{cause}.*\n  at {__file__}:\d+: return .*{line}"):
        tenure.compile(of(function), torch.zeros(3))


def test_errors_have_types(tmp_path):
    with pytest.raises(tenure.errors.NoAdapterError, match="no adapter matches `absent`"):
        tenure.compile(nn.ReLU(), torch.zeros(3), device="absent")
    with pytest.raises(tenure.FileError, match="missing.tenure"):
        tenure.load(tmp_path / "missing.tenure")
    with pytest.raises(tenure.InputError, match='budget is "lots"; give "512MiB"'):
        tenure.compile(nn.ReLU(), torch.zeros(3), budget="lots")
    with pytest.raises(tenure.BudgetError) as refusal:
        tenure.compile(nn.Linear(64, 64), torch.zeros(3, 64), budget=100)
    least = pickle.loads(pickle.dumps(refusal.value)).min_budget_bytes
    assert tenure.compile(nn.Linear(64, 64), torch.zeros(3, 64), budget=least).plan.total_bytes <= least


@pytest.mark.slow
def test_an_onnx_file_with_any_batch_in_half_precision():
    path = harness.exported("resnet50")
    x, expected = (np.load(path.with_suffix(f".{kind}.npy")) for kind in ("input", "output"))
    error = relative_error(tenure.compile(path, precision="f16")(x), expected)
    print(f"error {error:.1e}")
    assert 1e-5 < error < 1e-2


def test_a_stored_artifact_with_a_note_of_version_1_opens():
    model = tenure.load(ROOT / "tests" / "data" / "tiny" / "python-1.tenure")
    got = model(np.array([[1, -2]], np.float32), scale=3)
    assert got["scaled"].tolist() == [[3, -6]] and got["signs"][0].tolist() == [[True, False]]


def test_a_stored_artifact_with_a_note_of_version_2_opens():
    model = tenure.load(ROOT / "tests" / "data" / "tiny" / "python-2.tenure")
    x, zeros = np.array([[1, -2], [3, 4]], np.float32), np.zeros([2, 1], np.float32)
    assert model(x, parts := {"a": zeros, "b": zeros + 1}).tolist() == [1, 7]
    assert x.tolist() == [[1, 0], [3, 4]] and parts["joined"].tolist() == [[0, 1]] * 2
    with pytest.raises(tenure.InputError, match="order of its keys"):
        model(x, {"b": zeros, "a": zeros})
    with pytest.raises(tenure.InputError, match="batch of 1"):
        model(x[:1], {"a": zeros[:1], "b": zeros[:1]})


def test_a_plan_draws_itself(nested):
    plan = nested[1].plan
    assert plan.total_bytes == plan.weight_bytes + plan.arena_bytes + plan.staging_bytes
    assert "Live bytes" in repr(plan) and plan._repr_html_().count('"') == 6 and "body.0" in plan._repr_html_()


def test_ten_thousand_outputs_cost_their_own_bytes():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    x = np.zeros((1, 256), np.float32)
    model = tenure.compile(nn.Linear(256, 2048), x)
    model(x)
    before = resident()
    outputs = [model(x) for _ in range(10_000)]
    assert resident() - before < 1.05 * sum(output.nbytes for output in outputs)
    assert all(output.flags.owndata for output in outputs)


def test_other_threads_run_meanwhile_and_ctrl_c_stops_a_call():
    module, x = nn.Sequential(*[nn.Linear(1, 256), *[nn.Linear(256, 256)] * 20, nn.Linear(256, 1)]), torch.ones(1, 1)
    model = tenure.compile(module, x)
    model(x.expand(2, 1))
    # A job in the background starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The call would take minutes, and the timer needs the GIL.
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt) as stop:
        model(x.expand(100_000, 1))
    assert any("runner.run" in str(it.statement) for it in stop.traceback)
    assert relative_error(model(x), module(x).detach()) < 1e-4


def test_features_are_a_mapping(tmp_path):
    photos = ROOT / "photos"
    harness.tenure("embed", "inception-regressor", photos, "-o", tmp_path, "--mean", 0, "--std", 1)
    features = pickle.loads(pickle.dumps(tenure.load_features(tmp_path)))
    table = pd.read_parquet(tmp_path)
    assert list(features) == ["cat.jpg", "coffee.jpg"] and features.get("dog.jpg") is None
    assert all(np.array_equal(features[name].ravel(), vector) for name, vector in zip(table.name, table.embedding))


def built_wheel(folder):
    subprocess.run(["maturin", "build", "--release", "--out", folder], cwd=ROOT, check=True)
    (wheel,) = folder.glob("*-abi3-*.whl")
    return wheel


def git_url(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    return f"git+{(folder / 'clone').as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_it_installs_and_runs_without_torch(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "target"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "--quiet", source(tmp_path)], check=True)
    case = shutil.copytree(next((ROOT / "tests" / "data" / "forward").iterdir()), tmp_path / "case")
    assert execute("env/bin/tenure", "check", case).returncode == 0
    assert execute("env/bin/tenure", "run", "absent.onnx").returncode == 1
    shutil.copy(ROOT / "tests" / "data" / "tiny" / "python-1.tenure", "m.tenure")
    script = "import numpy, tenure; print(tenure.load('m.tenure')(numpy.ones((1, 2)), scale=3).scaled)"
    assert execute("env/bin/python", "-c", script).stdout == "[[3. 3.]]\n"
    script = (
        "from importlib.metadata import *; print(*(it.value for it in entry_points(group='torch_dynamo_backends')))"
    )
    assert execute("env/bin/python", "-c", script).stdout == "tenure._torch.backend:backend\n"
    assert execute("env/bin/python", "-c", "import torch").returncode == 1
