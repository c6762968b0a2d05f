import numpy as np
import pytest
import timm
import torch
import torchvision
from harness import ROOT, relative_error, tenure
from PIL import Image, ImageOps
from safetensors.torch import save_file
from workloads import InceptionRegressor, PyramidP3, Workload, load

slow = pytest.mark.slow
SMALL = (3, 64, 72)
NETWORKS = [
    pytest.param("resnet18", Workload(lambda: torchvision.models.resnet18(num_classes=7), SMALL)),
    pytest.param("resnet34", Workload(lambda: timm.create_model("resnet34"), SMALL), marks=slow),
    pytest.param("resnet50", Workload(lambda: timm.create_model("resnet50"), SMALL), marks=slow),
    pytest.param("resnet101", Workload(torchvision.models.resnet101, SMALL), marks=slow),
    pytest.param("resnet152", Workload(torchvision.models.resnet152, SMALL), marks=slow),
    pytest.param("vgg16", Workload(torchvision.models.vgg16, (3, 96, 160)), marks=slow),
    pytest.param("vgg16", Workload(lambda: timm.create_model("vgg16")), marks=slow),
    pytest.param("inception-regressor", Workload(InceptionRegressor, (3, 40, 48))),
    pytest.param("fpn-p3", Workload(PyramidP3, (3, 100, 76)), marks=slow),
]


@pytest.mark.parametrize(("name", "workload"), NETWORKS)
def test_a_builtin_loads_a_state_dict_and_matches_pytorch(name, workload, tmp_path):
    model, x = load(workload), torch.randn(2, *workload.image)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    np.save(tmp_path / "x.npy", x)
    tenure("run", name, tmp_path / "x.npy", "--weights", tmp_path / "weights.safetensors", "-o", tmp_path)
    assert relative_error(np.load(tmp_path / "output.npy"), model(x).detach()) < 1e-4


def test_photos_get_timms_classes_and_features(tmp_path):
    cat, coffee = ROOT / "photos" / "cat.jpg", ROOT / "photos" / "coffee.jpg"
    predictions = tenure("run", "resnet18", cat, coffee)["predictions"]
    best = [(predictions[str(photo)][0]["index"], predictions[str(photo)][0]["label"]) for photo in (cat, coffee)]
    assert best == [(285, "Egyptian cat"), (967, "espresso")]

    photos = [cat, ROOT / "tests" / "data" / "photos" / "sideways.jpg"]
    for name, mode in [("gray.jpg", "L"), ("cmyk.jpg", "CMYK"), ("palette.png", "P"), ("alpha.webp", "RGBA")]:
        Image.open(coffee).convert(mode).save(tmp_path / name)
        photos.append(tmp_path / name)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = torch.stack([transform(ImageOps.exif_transpose(Image.open(photo)).convert("RGB")) for photo in photos])
    tenure("run", "resnet18", *photos, "--output", "global_pool", "-o", tmp_path)
    # JPEG decoders differ in their last bit, and in how they enlarge the colour planes.
    for got, expected in zip(np.load(tmp_path / "global_pool.npy"), model(batch).detach(), strict=True):
        assert relative_error(got, expected) < 0.03
