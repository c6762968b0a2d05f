"""No command loses a file, or takes one for what it is not."""

import json

import numpy as np
import pytest
import tenure
import torch
from harness import TENURE, execute
from PIL import Image
from small_jobs import batch, close, eager_step, mlp, sgd
from torch import nn

PHOTO = ["--resize", "16x16", "--mean", "0", "--std", "1"]


def cli(*arguments, check=True):
    done = execute(TENURE, *arguments)
    assert not check or done.returncode == 0, done.stderr
    return done


def export(module, example, path, **options):
    axes = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(module.eval(), (example,), str(path), **axes, **options)
    return path


def colour_model(folder):
    """Its output is a photo's mean colour."""
    return export(
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.zeros(1, 3, 16, 16), folder / "colour.onnx"
    )


def paint(path, colour):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 16), colour).save(path)


def test_resume_refuses_the_checkpoint_of_another_network(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(4) % 2)
    step = "--wrt", "fc", "--freeze-norm", "--steps", 1
    options = "--data", tmp_path / "data.npz", *step, "-o", tmp_path / "run", "--resume"
    cli("train", "resnet34", *options)
    before = (tmp_path / "run/checkpoint.safetensors").stat().st_size
    done = cli("train", "resnet18", *options, check=False)
    assert (done.returncode, (tmp_path / "run/checkpoint.safetensors").stat().st_size) == (1, before)


def test_run_with_an_optimiser_keeps_a_trained_model_in_its_folder(tmp_path):
    model, (x, y) = export(mlp(), batch()[0], tmp_path / "m.onnx"), batch(32)
    np.savez(tmp_path / "data.npz", x=x, y=y), np.save(tmp_path / "x.npy", x), np.save(tmp_path / "t.npy", y)
    cli("train", model, "--data", tmp_path / "data.npz", "--loss", "mse", "--steps", 50, "-o", tmp_path / "run")
    trained = (tmp_path / "run/model.safetensors").read_bytes()
    step = ["--loss", "mse", "--optimizer", "sgd", "-o", tmp_path / "run"]
    cli("run", model, tmp_path / "x.npy", f"target={tmp_path / 't.npy'}", *step, check=False)
    assert (tmp_path / "run/model.safetensors").read_bytes() == trained, "the 50 trained steps were replaced"


def assert_trains_as_eager_or_is_refused(module, x, y, folder, way_out):
    np.savez(folder / "data.npz", x=x, y=y)
    options = ["--loss", "mse", "--optimizer", "sgd", "--lr", 0.01, "--batch", 4, "--steps", 3, "--json"]
    done = cli("train", folder / "m.onnx", "--data", folder / "data.npz", *options, "-o", folder / "run", check=False)
    if done.returncode == 1 and way_out in done.stderr:
        return
    close(json.loads(done.stdout)["losses"], [eager_step(module, sgd(module, 0.01), x, y) for _ in range(3)])


@pytest.mark.parametrize("dynamo", [False, True])
def test_training_a_default_onnx_export_with_batch_norm_matches_pytorch_or_is_refused(tmp_path, dynamo):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).eval()
    module[1].running_var.fill_(0.05), module[1].bias.data.normal_()
    x, y = torch.randn(4, 3, 4, 4), torch.randn(4, 2)
    torch.onnx.export(module, (x,), str(tmp_path / "m.onnx"), dynamo=dynamo, verbose=False)
    assert_trains_as_eager_or_is_refused(module, x, y, tmp_path, way_out="optimize=False")


def test_training_an_onnx_file_leaves_its_buffers_alone_or_is_refused(tmp_path):
    class Normalised(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225, 0.2]))

        def forward(self, x):
            return super().forward(x / self.std)

    torch.manual_seed(0)
    module, (x, y) = Normalised().eval(), batch()
    torch.onnx.export(module, (x,), str(tmp_path / "m.onnx"), optimize=False, verbose=False)
    assert_trains_as_eager_or_is_refused(module, x, y, tmp_path, way_out="--wrt")


def test_embed_renews_the_vector_of_a_changed_photo(tmp_path):
    command = ["embed", colour_model(tmp_path), tmp_path / "photos", "-o", tmp_path / "store", *PHOTO]
    for colour in ("red", "blue"):
        paint(tmp_path / "photos/a.png", colour)
        cli(*command)
    expected = np.asarray(Image.open(tmp_path / "photos/a.png"), np.float32).mean((0, 1)) / 255
    close(tenure.load_features(tmp_path / "store")["a.png"], expected)


def test_embed_reports_a_damaged_jpeg_that_pillow_refuses(tmp_path):
    paint(tmp_path / "photos/whole.jpg", "red")
    path, pixels = (
        tmp_path / "photos/damaged.jpg",
        np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8),
    )
    Image.fromarray(pixels).resize((256, 256), Image.BICUBIC).save(path, quality=90)
    data = path.read_bytes()
    path.write_bytes(data[:4096] + np.random.default_rng(0).bytes(512) + data[4608:])
    with pytest.raises(OSError):
        Image.open(path).load()
    done = cli("embed", colour_model(tmp_path), tmp_path / "photos", "-o", tmp_path / "store", *PHOTO, "--json")
    assert [it["name"] for it in json.loads(done.stdout)["failed"]] == ["damaged.jpg"]


def test_embed_takes_a_listed_photo_in_a_hidden_folder(tmp_path):
    names = ["a.png", ".cache/b.png"]
    for name in names:
        paint(tmp_path / "photos" / name, "red")
    (tmp_path / "list.txt").write_text("\n".join(names))
    options = ["-o", tmp_path / "store", "--files", tmp_path / "list.txt", *PHOTO]
    cli("embed", colour_model(tmp_path), tmp_path / "photos", *options)
    assert set(tenure.load_features(tmp_path / "store")) == set(names)


def test_train_takes_capitalised_train_and_test_folders_as_the_split(tmp_path):
    from safetensors import safe_open

    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model = export(module, torch.zeros(1, 3, 16, 16), tmp_path / "m.onnx")
    for part in ("Train", "Test"):
        paint(tmp_path / f"data/{part}/cat/a.png", "red"), paint(tmp_path / f"data/{part}/dog/a.png", "blue")
    cli("train", model, "--data", tmp_path / "data", *PHOTO, "-o", tmp_path / "run")
    assert json.loads(safe_open(tmp_path / "run/model.safetensors", "np").metadata()["tenure_labels_v1"]) == [
        "cat",
        "dog",
    ]


def test_resume_refuses_changed_samples(tmp_path):
    model, (x, y) = export(mlp(), batch()[0], tmp_path / "m.onnx"), batch(32)
    command = ["train", model, "--data", tmp_path / "data.npz", "--loss", "mse", "-o", tmp_path / "run", "--resume"]
    np.savez(tmp_path / "data.npz", x=x, y=y)
    cli(*command, "--steps", 2)
    x[1:-1] = 0
    np.savez(tmp_path / "data.npz", x=x, y=y)
    assert cli(*command, "--steps", 4, check=False).returncode == 1
