"""The jobs of docs/budgets.md, on a driver that has only their budget and 16 MiB for its own use."""

import json

import numpy as np
import pytest
import torch
from harness import MIB, relative_error, under_meter
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from workloads import WORKLOADS, load

slow = pytest.mark.slow


def run_within(budget, name, model, inputs, *options, folder):
    save_file(model.state_dict(), folder / "weights.safetensors")
    files = [folder / f"input{number}.npy" for number in range(len(inputs))]
    for file, array in zip(files, inputs, strict=True):
        np.save(file, array)
    options = (*options, "--weights", folder / "weights.safetensors", "--budget", f"{budget}MiB", "-o", folder)
    result = under_meter("run", name, *files, *options, meter=("--cap", budget + 16))
    assert result.returncode == 0, result.stderr
    planned, peak = json.loads(result.stdout)["planned_bytes"], json.loads(result.stderr.splitlines()[-1])["peak_bytes"]
    print(f"{name}: planned {planned / MIB:.1f} MiB, took {peak / MIB:.1f}")
    assert planned <= budget * MIB


def assert_within(tolerance, what, got, expected):
    error = relative_error(got, expected)
    print(f"{what}: {error:.1e}")
    assert error < tolerance


def flat(tensors, names):
    return torch.cat([tensors[name].detach().flatten() for name in names])


@pytest.mark.parametrize(
    ("name", "workload", "shape", "budget"),
    [
        ("inception-regressor", "inception", (256, 3, 40, 48), 32),
        pytest.param("inception-regressor", "inception", (1009, 3, 40, 48), 32, marks=slow),
        pytest.param("vgg16", "vgg16", (16, 3, 224, 224), 128, marks=slow),
        pytest.param("resnet101", "resnet101", (32, 3, 224, 224), 192, marks=slow),
        pytest.param("resnet50", "resnet50", (1, 3, 1536, 1536), 192, marks=slow),
    ],
)
def test_inference(name, workload, shape, budget, tmp_path):
    model, x = load(WORKLOADS[workload]), torch.randn(shape)
    run_within(budget, name, model, [x], folder=tmp_path)
    with torch.no_grad():
        assert_within(1e-4, "output", np.load(tmp_path / "output.npy"), model(x))


@slow
@pytest.mark.parametrize(
    ("name", "batch", "budget"), [("resnet50", 32, 1800), ("resnet50", 184, 3072), ("vgg16", 12, 1200)]
)
def test_a_training_step(name, batch, budget, tmp_path):
    model, x, y = load(WORKLOADS[name]).train(), torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    first = {key: value.clone() for key, value in model.state_dict().items()}
    options = ["--optimizer", "sgd", "--momentum", 0.9, "--lr", 0.1]
    # PyTorch cannot draw the same dropout, so VGG16 takes the summed outputs as its loss, in evaluation mode.
    has_dropout = name == "vgg16"
    inputs, loss_options = ([x], []) if has_dropout else ([x, y], ["--loss", "cross-entropy"])
    run_within(budget, name, model, inputs, *options, *loss_options, folder=tmp_path)
    output = model.train(not has_dropout)(x)
    (output.sum() if has_dropout else F.cross_entropy(output, y)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()
    assert_within(1e-4, "output", np.load(tmp_path / "output.npy"), output.detach())
    got, last = load_file(tmp_path / "model.safetensors"), model.state_dict()
    # Some of the ReLUs fall on the other side of zero in float32.
    for kinds, tolerance in [(("weight", "bias"), 0.03), (("running_mean", "running_var"), 1e-4)]:
        if names := [key for key in last if key.endswith(kinds)]:
            change = [flat(tensors, names) - flat(first, names) for tensors in (got, last)]
            assert_within(tolerance, f"the change of {kinds}", *change)


@slow
def test_contrastive_gradients_over_40_feature_maps(tmp_path):
    model, x = load(WORKLOADS["fpn_p3"]), torch.randn(40, 3, 400, 400)
    run_within(512, "fpn-p3", model, [x], "--loss", "info-nce", "--freeze-norm", folder=tmp_path)
    features = model(x)
    # The sums over 640,000 features are too long for float32.
    first, second = F.normalize(features.double()).chunk(2)
    loss = F.cross_entropy(first @ second.T, torch.arange(20))
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    got = load_file(tmp_path / "gradients.safetensors")
    assert got.keys() == expected.keys()
    assert_within(1e-4, "features", np.load(tmp_path / "output.npy"), features.detach())
    assert_within(1e-5, "loss", np.load(tmp_path / "loss.npy"), loss.item())
    assert_within(0.03, "gradients", flat(got, expected), flat(expected, expected))
