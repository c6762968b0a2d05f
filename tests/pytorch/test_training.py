import json
import pickle
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import train_reference
from harness import MIB, ROOT, TENURE, execute, metered, relative_error, tenure
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from workloads import InceptionRegressor, Workload, load

TINY = ROOT / "tests" / "data" / "tiny" / "model.onnx"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("case")
    train_reference.main(str(folder))
    return folder


def flat(tensors, names):
    return torch.cat([tensors[name].double().flatten() for name in names])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd --lr 0.0001 --momentum 0.9", "adam --lr 0.0001"])
def test_an_epoch_of_resnet18_matches_pytorch(case, optimizer, tmp_path):
    start = ("--weights", case / "start.safetensors", "--data", case / "short.npz", "--no-shuffle")
    losses = tenure("train", "resnet18", *start, "--optimizer", *optimizer.split(), "-o", tmp_path)["losses"]
    expected = json.loads((case / "expected.json").read_text())[optimizer]
    print(f"losses differ by {np.abs(np.divide(losses, expected) - 1).max():.1e}")
    assert losses == pytest.approx(expected, rel=1e-3)
    got = load_file(tmp_path / "model.safetensors")
    torchvision.models.resnet18(num_classes=10).load_state_dict(got, strict=True)
    if optimizer.startswith("sgd"):
        first, last = (load_file(case / f"{name}.safetensors") for name in ("start", "sgd"))
        for kinds, tolerance in [(("weight", "bias"), 0.1), (("running_mean", "running_var"), 1e-3), (("tracked",), 0)]:
            names = [name for name in last if name.endswith(kinds)]
            error = relative_error(flat(got, names) - flat(first, names), flat(last, names) - flat(first, names))
            print(f"the change of {kinds} differs by {error:.1e}")
            assert error <= tolerance


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ("sgd", torch.optim.SGD),
        ("sgd --momentum 0.9", lambda weights, **rest: torch.optim.SGD(weights, momentum=0.9, **rest)),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
    ],
)
def test_ten_steps_with_weight_decay_match_pytorch(options, optimizer, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 3)
    )
    x, y = torch.randn(40, 2, 5, 5), torch.randn(40, 3)
    torch.onnx.export(model.eval(), (x[:4],), tmp_path / "model.onnx", verbose=False)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    settings = f"--batch 4 --no-shuffle --loss mse --lr 0.02 --weight-decay 0.1 --optimizer {options}".split()
    tenure("train", tmp_path / "model.onnx", "--data", tmp_path / "data.npz", *settings, "-o", tmp_path / "out")
    update = optimizer(model.parameters(), lr=0.02, weight_decay=0.1)
    for inputs, targets in zip(x.split(4), y.split(4), strict=True):
        update.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        update.step()
    got = load_file(tmp_path / "out" / "model.safetensors")
    error = max(relative_error(got[name], weight) for name, weight in model.state_dict().items())
    print(f"{options}: {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("freeze", [[], ["--freeze-norm"]])
def test_info_nce_gradients_of_a_builtin_match_pytorch(freeze, tmp_path):
    model, x = load(Workload(InceptionRegressor, (3, 40, 48))), torch.randn(6, 3, 40, 48)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    np.save(tmp_path / "x.npy", x)
    options = (
        "--output",
        "trunk.2",
        "--loss",
        "info-nce",
        "--temperature",
        0.5,
        "--weights",
        tmp_path / "weights.safetensors",
    )
    tenure("run", "inception-regressor", tmp_path / "x.npy", *options, *freeze, "-o", tmp_path)
    model.double().train(not freeze)
    features = model.trunk[:3](torch.cat([branch(x.double()) for branch in model.branches], 1))
    first, second = F.normalize(features.flatten(1)).chunk(2)
    loss = F.cross_entropy(first @ second.T / 0.5, torch.arange(3))
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    got = load_file(tmp_path / "gradients.safetensors")
    assert got.keys() == expected.keys() and relative_error(np.load(tmp_path / "loss.npy"), loss.item()) < 1e-5
    # A few of the millions of ReLUs fall on the other side of zero in float32.
    assert relative_error(flat(got, expected), flat(expected, expected)) < 1e-2


def python2_pickle(images, labels):
    """As in the archive that torchvision downloads: protocol 2, with byte strings and the old module name."""

    def text(value):
        return b"U" + bytes([len(value)]) + value

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\x00K\x01\x87R(K\x03"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    )
    empty = b"cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85" + text(b"b") + b"\x87Rq\x05"
    shape = b"M" + len(labels).to_bytes(2, "little") + b"M\x00\x0c\x86"
    array = empty + b"(K\x01" + shape + dtype + b"\x89T" + images.size.to_bytes(4, "little") + images.tobytes() + b"tb"
    listed = b"]q\x06(" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}q\x01(" + text(b"data") + b"q\x02" + array + text(b"labels") + listed + b"u."


def test_every_form_of_the_same_images_trains_alike(tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8), [n % 10 for n in range(12)]
    rows = images.reshape(12, -1)
    assert (pickle.loads(python2_pickle(rows, labels), encoding="bytes")[b"data"] == rows).all()
    np.savez(tmp_path / "floats.npz", x=images / 255 * 2 - 1, y=labels)
    np.savez_compressed(tmp_path / "keras.npz", x_train=images.transpose(0, 2, 3, 1), y_train=np.uint8(labels)[:, None])
    np.savez(tmp_path / "planes.npz", x=np.asfortranarray(images), y=np.int32(labels))
    files = {"bin/data_batch_1.bin": np.column_stack([np.uint8(labels), rows]).tobytes()}
    files["root/cifar-10-batches-py/data_batch_1"] = python2_pickle(rows, labels)
    for protocol in range(2, 6):
        files[f"py{protocol}/data_batch_1"] = pickle.dumps(
            {b"labels": labels, b"data": rows, b"filenames": [b"a"]}, protocol
        )
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)

    def losses(data, *options):
        return tenure("train", TINY, "--data", tmp_path / data, "--batch", 8, *options, "-o", tmp_path / f"{data}.out")[
            "losses"
        ]

    expected = losses("floats.npz")
    for data in ["keras.npz", "planes.npz", *(name.split("/")[0] for name in files)]:
        assert losses(data, "--mean", 0.5, "--std", 0.5) == pytest.approx(expected, rel=1e-5), data


def refusal(*arguments):
    result = execute(TENURE, "train", *arguments)
    assert result.returncode == 1
    return result.stderr


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap(), "labels": [0]}))
    assert "no pickled batch of CIFAR-10" in refusal(TINY, "--data", tmp_path, "-o", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_bad_labels_and_a_nan_stop_the_run_by_name(tmp_path):
    x, data, out = np.ones((8, 3, 32, 32), "f"), tmp_path / "data.npz", ("-o", tmp_path / "out")
    np.savez(data, x=x, y=[0, 1, 2, 3, 4, 10, 6, 7])
    assert "sample 5 has the label 10, but the classes are 0 to 9" in refusal(TINY, "--data", data, *out)
    assert "class 5 has no training sample" in refusal("resnet18", "--data", data, *out)
    x[6, 0, 0, 0] = np.nan
    np.savez(data, x=x, y=range(8))
    message = refusal(TINY, "--data", data, "--batch", 2, "--no-shuffle", "--checkpoint-every", 2, *out)
    assert "step 4: the loss is NaN" in message and "checkpoint of step 2 stays" in message
    stored = load_file(tmp_path / "out" / "checkpoint.safetensors")
    assert len(stored["history.losses"]) == 2 and all(tensor.isfinite().all() for tensor in stored.values())


def test_fine_tuning_replaces_the_head_and_trains_only_what_is_asked(case, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.load(case / "short.npz")["x"][:3], y=[0, 1, 2])
    options = ("--weights", case / "start.safetensors", "--classes", 4, "--wrt", "fc", "--freeze-norm")
    result = execute(TENURE, "train", "resnet18", "--data", tmp_path / "data.npz", *options, "-o", tmp_path / "out")
    assert result.returncode == 0 and "the head is replaced by a new one of 4" in result.stderr
    got, start = load_file(tmp_path / "out" / "model.safetensors"), load_file(case / "start.safetensors")
    assert [name for name in start if not torch.equal(got[name], start[name])] == ["fc.bias", "fc.weight"]
    torchvision.models.resnet18(num_classes=4).load_state_dict(got, strict=True)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(case, tmp_path):
    def command(out):
        options = "--steps 12 --checkpoint-every 3 --augment crop,flip --resume -o"
        return ["train", "resnet18", "--data", case / "short.npz", "--classes", "10", *options.split(), tmp_path / out]

    with subprocess.Popen([TENURE, *command("killed")]) as process:
        while process.poll() is None and not (tmp_path / "killed" / "checkpoint.safetensors").exists():
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert tenure(*command("killed")) == tenure(*command("whole"))
    for name in ("model.safetensors", "checkpoint.safetensors", "metrics.csv"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.slow
def test_five_epochs_on_the_digits_reach_95_percent(case, tmp_path):
    report = tenure("train", "resnet18", "--data", case / "digits.npz", "--epochs", 5, "--lr", 0.0003, "-o", tmp_path)
    print(report["accuracy"], report["planned_bytes"] / MIB)
    assert report["accuracy"] >= 0.95 and report["planned_bytes"] <= 155 * MIB


def resident_mib_at_each_evaluation(*arguments):
    with subprocess.Popen([str(word) for word in arguments], stderr=subprocess.PIPE, text=True) as process:
        # The command's own process, which the meter has started.
        for line in process.stderr:
            if line.startswith("step "):
                child = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0]
                yield int(Path(f"/proc/{child}/statm").read_text().split()[1]) * 4096 / MIB
        yield json.loads(line)
    assert process.returncode == 0


@pytest.mark.slow
def test_device_and_host_memory_are_flat_from_step_10_to_step_1000(case, tmp_path):
    job = ("train", "resnet18", "--data", case / "digits.npz", "--lr", 0.0003)
    report, early = metered(*job, "--steps", 10, "-o", tmp_path / "short")
    meter = ROOT / "reference" / "gpu-meter"
    *resident, late = resident_mib_at_each_evaluation(
        meter, TENURE, *job, "--steps", 1000, "--eval-every", 10, "--checkpoint-every", 100, "-o", tmp_path / "long"
    )
    print(early, late, [round(mib) for mib in resident[::9]])
    assert early.items() <= late.items() and late["peak_bytes"] <= report["planned_bytes"] + 16 * MIB
    assert len(resident) == 100 and max(resident) - resident[0] < 16


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.GroupNorm(2, 4), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.LayerNorm(6)
        )
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))

    def forward(self, x):
        x = self.layers(x)[:, None]
        return F.scaled_dot_product_attention(x, x, x, self.mask)[:, 0].square()


def test_an_exporters_constants_get_no_gradient_and_its_folding_is_refused(tmp_path):
    torch.manual_seed(0)
    model, x = Encoder().eval(), torch.randn(2, 4, 6)
    np.save(tmp_path / "x.npy", x)
    for optimize in (True, False):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", optimize=optimize, verbose=False)
        result = execute(TENURE, "run", tmp_path / "model.onnx", tmp_path / "x.npy", "--backward", "-o", tmp_path)
        assert result.returncode == optimize and ("optimize=False" in result.stderr) == optimize, result.stderr
    model(x).sum().backward()
    got, expected = (
        load_file(tmp_path / "gradients.safetensors"),
        {name: it.grad for name, it in model.named_parameters()},
    )
    assert got.keys() == expected.keys() and relative_error(flat(got, expected), flat(expected, expected)) < 1e-4
