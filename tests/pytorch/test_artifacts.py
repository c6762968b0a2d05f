import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from harness import TENURE, execute, exported, relative_error, tenure
from small_jobs import Function
from torch import nn


@pytest.mark.exported
def test_an_artifact_made_without_a_driver_runs_without_its_model(tmp_path):
    source, no_driver = exported("inception"), os.environ | {"VK_ICD_FILENAMES": "none", "WGPU_BACKEND": "vulkan"}
    copies = [shutil.copy(file, tmp_path) for file in source.parent.glob("inception.onnx*")]
    for name in ("a.tenure", "b.tenure"):
        subprocess.run([TENURE, "compile", "inception.onnx", "-o", name], cwd=tmp_path, env=no_driver, check=True)
    assert (tmp_path / "a.tenure").read_bytes() == (tmp_path / "b.tenure").read_bytes()
    for copy in copies:
        os.remove(copy)
    tenure("run", tmp_path / "a.tenure", source.with_suffix(".input.npy"), "-o", tmp_path)
    assert relative_error(np.load(tmp_path / "output.npy"), np.load(source.with_suffix(".output.npy"))) < 1e-4


def export(model, x, path, **options):
    torch.onnx.export(model.eval(), (x,), path, output_names=["y"], verbose=False, **options)
    return path


@pytest.mark.parametrize("exported_batch", [1, 4])
def test_a_file_with_a_fixed_batch_takes_another(exported_batch, tmp_path):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = (
        nn.Sequential(nn.Conv2d(3, 5, (3, 2)), nn.Flatten(2), encoder, nn.Flatten(), nn.Linear(40, 2)),
        torch.randn(7, 3, 4, 5),
    )
    path = export(model, x[:exported_batch], tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x)
    assert tenure("plan", path, "--batch", 16)["batch"] == 16
    assert tenure("compile", path, "--batch", 2, "-o", tmp_path / "model.tenure")["any_batch"]
    for runnable in (path, tmp_path / "model.tenure"):
        tenure("run", runnable, tmp_path / "x.npy", "-o", tmp_path)
        assert relative_error(np.load(tmp_path / "y.npy"), model(x).detach()) < 1e-5


def test_a_fixed_batch_whose_rows_interact_says_how_to_export(tmp_path):
    path = export(Function(lambda x: x - x.mean(0)), torch.randn(4, 3), tmp_path / "model.onnx")
    message = execute(TENURE, "plan", path, "--batch", 8).stderr
    assert "mixes the rows" in message and "dynamic_shapes" in message


@pytest.mark.parametrize("function", [lambda x: x.softmax(0), lambda x: x / x.shape[0]])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_model_that_depends_on_its_batch_serves_only_that_batch(function, batch, tmp_path):
    symbolic = ({0: torch.export.Dim("batch")},)
    path = export(Function(function), torch.randn(4, 3), tmp_path / "model.onnx", dynamic_shapes=symbolic)
    assert not tenure("compile", path, "--batch", batch, "-o", tmp_path / "model.tenure")["any_batch"]
    np.save(tmp_path / "x.npy", torch.randn(8, 3))
    assert "cannot run in parts" in execute(TENURE, "run", tmp_path / "model.tenure", tmp_path / "x.npy").stderr
