"""Files as NumPy, PyTorch and editors really save them, and what people give by mistake."""

import json
import pickle

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from harness import ROOT, TENURE, TINY, contents, execute, refusal, tenure
from safetensors.torch import save_file

WEIGHT = np.arange(600, dtype=np.float32).reshape(3, 200) / 8
X = np.arange(6, dtype=np.float32).reshape(2, 3)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 46807446\n"
PAGE = "\n<!DOCTYPE html>\n<html><head><title>model.onnx at main</title></head></html>" + " " * 3000


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """`x @ w * scale`, with `w` in a data file."""
    monkeypatch.chdir(tmp_path)
    text = "m (float[n, 3] x, float scale) => (float[n, 200] y) { p = MatMul(x, w)  y = Mul(p, scale) }"
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    (tmp_path / "models").mkdir()
    onnx.save(proto, "models/m.onnx", save_as_external_data=True, location="m.onnx.data")
    np.save("x.npy", X)
    np.save("scale.npy", np.float32(2))
    return tmp_path / "models" / "m.onnx"


def result(model, *options):
    tenure("run", model, "x.npy", "scale.npy", "-o", ".", *options)
    return np.load("y.npy")


@pytest.fixture
def refused(model, tmp_path):
    """A refusal that leaves the result of an earlier run as it is."""
    result(model)

    def refused(*arguments):
        before = contents(tmp_path)
        message = refusal(*arguments, "-o", ".")
        assert contents(tmp_path) == before
        return message

    return refused


@pytest.mark.parametrize("dtype", [">f4", "<f8", ">f8", "<f2"])
@pytest.mark.parametrize("order", "CF")
def test_any_float_array(model, dtype, order):
    np.save("x.npy", X.astype(dtype, order=order))
    np.save("scale.npy", np.array(2, dtype))
    assert (result(model) == X @ WEIGHT * 2).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_any_float_weights(model, dtype, prefix):
    weight = (1 - torch.from_numpy(WEIGHT)).to(dtype)
    save_file({f"{prefix}w": weight}, "w.safetensors")
    assert (result(model, "--weights", "w.safetensors") == X @ weight.float().numpy() * 2).all()


def test_a_model_behind_links_as_in_the_hub_cache(model, tmp_path):
    snapshot = tmp_path / "snapshots" / "commit" / "onnx"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "link.onnx").symlink_to(model)
    assert (result("link.onnx") == X @ WEIGHT * 2).all()
    for number, file in enumerate(list(model.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../../blobs/{number}")
    assert (result(snapshot / "m.onnx") == X @ WEIGHT * 2).all()


def test_a_model_in_the_working_folder(model, tmp_path):
    for file in list(model.parent.iterdir()):
        file.rename(tmp_path / file.name)
    assert (result("m.onnx") == X @ WEIGHT * 2).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_and_a_list_from_windows(encoding, tmp_path):
    config = {"input_size": [3, 8, 8], "interpolation": "bicubic", "crop_pct": 0.5, "mean": [0.5] * 3, "std": [2] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    (tmp_path / "list.txt").write_text("coffee.jpg\n", encoding, newline="\r\n")
    job = "embed", TINY / "model.onnx", ROOT / "photos", "--preprocess", "config.json", "--files", "list.txt"
    ran = execute(TENURE, *job, "-o", "store", "--json")
    assert "--resize 16 --crop 8x8 --interpolation bicubic --mean 0.5,0.5,0.5 --std 2,2,2" in ran.stderr
    assert [json.loads(ran.stdout)[key] for key in ("embedded", "failed")] == [1, []]


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (
            lambda path: path.write_text(POINTER),
            "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
        ),
        (lambda path: path.write_text(PAGE), "a web page, not the file itself"),
        (lambda path: path.write_text(""), "it is empty"),
        (lambda path: torch.save({"w": torch.ones(3)}, path), "but a PyTorch file; "),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "but a PyTorch file; "),
        (lambda path: path.write_bytes(pickle.dumps([1])), "but a Python pickle; "),
    ],
)
def test_another_kind_of_file_is_named_wherever_it_is_given(model, write, expected, refused, tmp_path):
    for name, arguments, advice in [
        ("model.pt", ("run", "model.pt"), "torch.onnx.export"),
        ("m.tenure", ("run", "m.tenure"), "tenure compile"),
        ("w.safetensors", ("run", model, "--weights", "w.safetensors"), "save_file(model.state_dict()"),
        ("z.npy", ("run", model, "z.npy"), "numpy.save"),
    ]:
        write(tmp_path / name)
        message = refused(*arguments)
        assert f"`{name}`" in message and expected in message and (advice in message) == expected.endswith("; ")


def test_weights_and_a_model_in_each_others_place(model, refused):
    save_file({"w": torch.from_numpy(WEIGHT)}, "w.safetensors")
    assert "name the network first\n  try --weights w.safetensors" in refused("run", "w.safetensors")
    assert "no safetensors file but an ONNX model" in refused("run", model, "--weights", model)
    assert "no place for `w`" in refused("run", "resnet18", "--weights", "w.safetensors")
    save_file({"w": torch.ones(3, 10)}, "w.safetensors")
    message = refused("run", model, "x.npy", "scale.npy", "--weights", "w.safetensors")
    assert "`w` is f32[3x10] in the weights, but the model needs f32[3x200]" in message


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: data.unlink(), "its data file `m.onnx.data` is missing; keep it beside the model"),
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "m.onnx.data`: it is cut short"),
        (lambda data: data.write_text(POINTER), "m.onnx.data`: it is a Git LFS pointer"),
        (lambda data: data.write_text(PAGE), "m.onnx.data`: it is a web page"),
        (lambda data: data.symlink_to(data.rename("elsewhere").resolve()), "leads out of the model's folder"),
    ],
)
def test_a_data_file_that_is_not_there_whole(model, damage, expected, refused):
    damage(model.with_name("m.onnx.data"))
    assert expected in refused("run", model, "x.npy", "scale.npy")


def test_a_slip_in_the_arguments_is_named(model, refused, tmp_path):
    photo, _ = ROOT / "photos" / "cat.jpg", np.savez("both.npz", x=X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    assert "the model comes first" in refused("run", photo, "resnet18")
    assert "is a folder; give its files as models/*" in refused("run", model, "models")
    assert "`both.npz` is an .npz file; give photos, or each array" in refused("run", model, "both.npz")
    assert "`cut.npy`: it is cut short" in refused("run", model, "cut.npy")
    assert "or --weights hf:OWNER/REPO" in refused("run", "resnet18", photo, "--weights", "timm/resnet18.a1_in1k")
    assert "`y.npy` is a file, and a folder is needed" in refusal("run", model, "x.npy", "scale.npy", "-o", "y.npy")
    job = "embed", "inception-regressor", photo.parent, "--files", photo, "-o", "store"
    assert "no list of names but a photo" in refusal(*job)


@pytest.mark.parametrize("command", ["compile -o", "plan --html"])
def test_a_result_never_replaces_its_source(command, model, tmp_path):
    save_file({"w": torch.from_numpy(WEIGHT)}, "w.safetensors")
    before = contents(tmp_path)
    for source in ("models/../models/m.onnx", "./w.safetensors"):
        ran = execute(TENURE, *command.split(), source, model, "--weights", "w.safetensors")
        assert ran.returncode == 2 and "would be replaced" in ran.stderr and contents(tmp_path) == before
