"""Each example, run small."""

import re
import shutil
import sys

import numpy as np
import pytest
import tenure
import timm
import torch
from harness import ROOT, TORCHRUN, execute, relative_error
from PIL import Image
from ray.cluster_utils import Cluster

EXAMPLES = ROOT / "examples" / "python"


def output_of(example, *arguments):
    result = execute(sys.executable, EXAMPLES / f"{example}.py", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("training --batch 4 --images 16 --every 2", r"step 2: .*, (\d+) MiB\nstep 4: .*, \1 MiB"),
        ("loop --batch 2 --size 32 --runs 2", r"run 1: \(2, 1000\) in (\d\d|1[01]\d|12[0-8]) MiB"),
        ("varying_batches --largest 4 --runs 4", r"(\d rows: mean -?\d.\d+, [\d.]+ MiB\n){4}"),
    ],
)
def test_job(command, expected):
    assert re.search(expected, output_of(*command.split()))


def add_what_folders_have(folder):
    for name in ("._cat.jpg", "empty.jpg", "notes.txt"):
        (folder / name).touch()
    (folder / "cut.jpg").write_bytes((ROOT / "photos" / "cat.jpg").read_bytes()[:9000])


def test_features_of_a_folder_as_people_keep_one(tmp_path):
    shutil.copytree(ROOT / "photos", tmp_path / "trip")
    Image.open(ROOT / "photos" / "cat.jpg").save(tmp_path / "trip" / "cat.webp")
    add_what_folders_have(tmp_path)
    result = execute(sys.executable, EXAMPLES / "features.py", tmp_path, "--batch", 2, "--size", 32)
    assert "3 vectors of 2048 floats" in result.stdout, result.stderr
    assert re.findall(r"left out (\S+):", result.stderr) == ["cut.jpg", "empty.jpg"]


def test_a_photo_of_16_bits_is_read_as_its_copy_of_8(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from common import read_photo

    gray = np.array(Image.open(ROOT / "photos" / "cat.jpg").convert("L"))
    for name, pixels in {"8.png": gray, "16.png": gray.astype(np.uint16) * 257}.items():
        Image.fromarray(pixels).save(tmp_path / name)
    torch.testing.assert_close(*(read_photo(tmp_path / name, 32) for name in ("8.png", "16.png")), rtol=0, atol=0.02)


def test_contrastive_training_lowers_its_loss():
    output = output_of("contrastive", "--backbone", "resnet18", "--batch", 4, "--size", 32, "--steps", 2)
    first, second = map(float, re.findall(r"loss (\S+)", output))
    assert second < first


@pytest.mark.slow
def test_two_ray_workers_embed_a_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from common import read_photo

    for copy in "abc":
        shutil.copytree(ROOT / "photos", tmp_path / "photos" / copy)
    add_what_folders_have(tmp_path / "photos")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Otherwise the example would look for the cluster at this machine's outer address.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 300_000_000}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **node})
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **node)
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        output_of("ray_embed", tmp_path / "photos", tmp_path / "features", "--batch", 1, "--size", 64)
    finally:
        cluster.shutdown()
    features = tenure.load_features(tmp_path / "features")
    assert list(features) == [f"{copy}/{name}.jpg" for copy in "abc" for name in ("cat", "coffee")]
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        for name, vector in features.items():
            assert relative_error(vector, module(read_photo(tmp_path / "photos" / name, 64)[None])[0]) < 1e-4


def test_two_ranks_keep_the_same_weights_on_other_data(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = execute(*TORCHRUN, EXAMPLES / "distributed.py", "--batch", 2, "--images", 8)
    assert result.returncode == 0, result.stderr[-3000:]
    first, second = (re.findall(rf"rank {rank}: loss (\S+), .* (\S+)", result.stdout) for rank in (0, 1))
    assert len(first) == 2 and all(a[0] != b[0] and a[1] == b[1] for a, b in zip(first, second, strict=True))


@pytest.mark.slow
def test_fine_tuning_saves_an_adapter_that_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "HuggingFaceTB/SmolLM2-135M", (ROOT / "docs" / "budgets.md").read_text()[:220]
    (tmp_path / "notes.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"][:, :49]
    printed = output_of("fine_tune", tmp_path / "notes.txt", tmp_path / "adapter", "--tokens", 48, "--steps", 6)
    losses = [float(it) for it in re.findall(r"loss ([\d.]+)", printed)]
    before, after = (
        AutoModelForCausalLM.from_pretrained(it)(ids, labels=ids).loss.item() for it in (name, tmp_path / "adapter")
    )
    assert int(printed.split()[0]) <= 160 and losses[0] == pytest.approx(before, rel=0.02)
    assert after < losses[-1] < 0.7 * before
