"""An exported model trains as it does in PyTorch, or is refused with the way out."""

import copy

import numpy as np
import onnx
import pytest
import torch
from harness import refusal, relative_error, tenure
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))
OLDER, PLAIN = {"dynamo": False}, {"optimize": False}


class Everything(nn.Module):
    """With each kind of tensor that a module can have."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.unused = nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), nn.Linear(2, 2)
        self.encoder, self.lstm = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.LSTM(8, 8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.scale, self.token = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, 1, 8))
        self.register_buffer("projection", torch.randn(8, 8) / 3)
        self.register_buffer("deviation", torch.rand(8) + 0.5, persistent=False)

    def forward(self, x):
        x = self.norm(self.conv(x / self.deviation)) @ self.projection + self.token.expand(4, 6, 8)
        return self.second(self.first(self.lstm(self.encoder(x))[0])) * self.scale * torch.tensor([1.0, 2] * 4)


class Positioned(nn.Module):
    def __init__(self, **tensors):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
        for name, tensor in tensors.items():
            (self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer)(name, tensor)

    def forward(self, x):
        return self.layers(x + self.position)


class Tied(nn.Linear):
    def forward(self, x):
        return super().forward(x) @ self.weight


class Tempered(nn.Conv1d):
    def __init__(self):
        super().__init__(6, 6, 1)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x) / self.temperature


def with_norm():
    module = nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.Conv1d(6, 6, 1))
    module[1].running_var.uniform_(0.1, 0.2), module[1].bias.data.normal_(), module[1].weight.data.normal_()
    return module


def exported(make, folder, options):
    torch.manual_seed(0)
    module = make().eval()
    torch.onnx.export(module, (X,), folder / "m.onnx", verbose=False, external_data=False, **options)
    np.savez(folder / "data.npz", x=X, y=Y)
    return module


def job(folder, *options):
    step = "--loss", "mse", "--optimizer", "sgd", "--lr", 0.1, "--batch", 4, "--steps", 3, "--no-shuffle"
    return "train", folder / "m.onnx", "--data", folder / "data.npz", *step, "-o", folder / "run", *options


def assert_trains_as_pytorch(module, folder, *options, weights=None):
    optimizer, expected = torch.optim.SGD(weights or module.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := F.mse_loss(module(X), Y)).backward()
        optimizer.step(), expected.append(loss.item())
    np.testing.assert_allclose(tenure(*job(folder, *options))["losses"], expected, rtol=1e-5)
    return load_file(folder / "run" / "model.safetensors")


def test_the_signature_says_what_is_trained(tmp_path):
    module = exported(Everything, tmp_path, PLAIN)
    trained = assert_trains_as_pytorch(module, tmp_path)
    for name in ("scale", "token", "projection", "second.weight", "norm.weight", "lstm.weight_hh_l0"):
        assert relative_error(trained[name], module.state_dict()[name]) < 1e-5, name

    # Weights that leave out a scalar have the file's own.
    save_file({name: it for name, it in trained.items() if name != "scale"}, tmp_path / "w.safetensors")
    np.save(tmp_path / "x.npy", X)
    run = "run", tmp_path / "m.onnx", tmp_path / "x.npy", "--weights", tmp_path / "w.safetensors"
    (name,) = tenure(*run, "-o", tmp_path / "out")["outputs"]
    module.scale.data.fill_(0.7)
    assert relative_error(np.load(tmp_path / "out" / f"{name}.npy"), module(X).detach()) < 1e-5


REWRITTEN = {
    "a folded norm": with_norm,
    "merged weights": lambda: nn.Sequential(nn.LayerNorm(8), nn.Tanh(), nn.LayerNorm(8)),
    "a split weight": lambda: Tied(8, 8),
    "a factor of one": Tempered,
    "a fresh group norm": lambda: nn.Sequential(nn.Conv1d(6, 6, 1), nn.GroupNorm(2, 6)),
}


@pytest.mark.parametrize("options", [{}, OLDER], ids=["default", "older"])
@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten_weights_are_refused_but_can_be_planned(tmp_path, name, options):
    exported(REWRITTEN[name], tmp_path, options)
    assert "optimize=False" in refusal(*job(tmp_path))
    assert tenure("plan", tmp_path / "m.onnx", "--loss", "mse", "--optimizer", "adam")["optimizer_bytes"] > 0
    assert_trains_as_pytorch(exported(REWRITTEN[name], tmp_path, PLAIN), tmp_path)


@pytest.mark.parametrize("options", [{}, OLDER], ids=["default", "older"])
def test_a_layer_that_was_left_alone_trains_by_its_name(tmp_path, options):
    module = exported(with_norm, tmp_path, options)
    assert_trains_as_pytorch(module, tmp_path, "--wrt", 2, weights=module[2].parameters())


def test_a_layer_with_a_norm_folded_in_is_not_trained_by_its_name(tmp_path):
    exported(with_norm, tmp_path, {})
    assert "folded or merged" in refusal(*job(tmp_path, "--wrt", 0))
    assert len(tenure(*job(tmp_path, "--wrt", "0.weight"))["losses"]) == 3


@pytest.mark.parametrize("options", [{}, OLDER, OLDER | {"opset_version": 13}], ids=["default", "older", "opset 13"])
def test_layers_train_where_nothing_was_rewritten(tmp_path, options):
    def make():
        # The default exporter stores a reshaped copy of a PReLU's weight.
        activation = nn.PReLU(6) if options else nn.Tanh()
        return nn.Sequential(nn.Conv1d(6, 6, 1), activation, nn.LayerNorm(8), nn.Conv1d(6, 6, 1))

    assert_trains_as_pytorch(exported(make, tmp_path, options), tmp_path)


def test_a_transposed_copy_under_another_name_is_refused(tmp_path):
    exported(lambda: nn.Linear(8, 8), tmp_path, {})
    assert "such as `weight`" in refusal(*job(tmp_path))


def test_without_a_signature_a_tensor_is_known_by_its_use_and_not_its_name(tmp_path):
    module = exported(with_norm, tmp_path, PLAIN)
    model = onnx.load(tmp_path / "m.onnx")
    names = {"0.weight": "running_mean", "1.running_mean": "weight", "1.weight": "val_3", "1.running_var": "bias"}
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    del model.graph.metadata_props[:]
    onnx.save(model, tmp_path / "m.onnx")
    assert_trains_as_pytorch(module, tmp_path)


@pytest.mark.parametrize(
    "position", [torch.randn(6, 8), nn.Parameter(torch.randn(6, 8)), nn.Parameter(torch.randn(()))]
)
def test_without_a_signature_what_may_be_a_buffer_must_be_named(tmp_path, position):
    module = exported(
        lambda: Positioned(position=copy.deepcopy(position)), tmp_path, OLDER | {"do_constant_folding": False}
    )
    message = refusal(*job(tmp_path))
    assert "weights or buffers: `position`" in message and message.endswith(
        "or --wrt layers to train only the others\n"
    )
    assert_trains_as_pytorch(module, tmp_path, "--wrt", "layers", *["--wrt", "position"] * position.requires_grad)


def test_resume_refuses_other_operators_but_not_other_first_weights(tmp_path):
    exported(lambda: nn.Sequential(nn.Conv1d(6, 6, 1), nn.Tanh()), tmp_path, PLAIN)
    tenure(*job(tmp_path))
    exported(lambda: (torch.rand(1), nn.Sequential(nn.Conv1d(6, 6, 1), nn.Tanh()))[1], tmp_path, PLAIN)
    tenure(*job(tmp_path, "--resume"))
    exported(lambda: nn.Sequential(nn.Conv1d(6, 6, 1), nn.ReLU()), tmp_path, PLAIN)
    assert "it was made with network" in refusal(*job(tmp_path, "--resume"))
