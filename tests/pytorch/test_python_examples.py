"""Each example, run small."""

import re
import shutil
import sys

import pytest
import tenure
import timm
import torch
from harness import ROOT, execute, relative_error
from ray.cluster_utils import Cluster

EXAMPLES = ROOT / "examples" / "python"


def output_of(example, *arguments):
    result = execute(sys.executable, EXAMPLES / f"{example}.py", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"features {ROOT / 'photos'} --batch 2 --size 32", "2 vectors of 2048 floats"),
        ("training --batch 4 --images 16 --every 2", r"step 2: .*, (\d+) MiB\nstep 4: .*, \1 MiB"),
        ("loop --batch 2 --size 32 --runs 2", r"run 1: \(2, 1000\) in (\d\d|1[01]\d|12[0-8]) MiB"),
        ("varying_batches --largest 4 --runs 4", r"(\d rows: mean -?\d.\d+, [\d.]+ MiB\n){4}"),
    ],
)
def test_job(command, expected):
    assert re.search(expected, output_of(*command.split()))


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
