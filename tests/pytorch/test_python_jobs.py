"""`tenure.plan`, `tenure.embed`, the cache of plans, and what is said on stderr meanwhile."""

import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import tenure
import timm
import torch
import torchvision
from harness import ROOT, execute, refusal, relative_error
from harness import tenure as command
from PIL import Image
from small_jobs import Function, batch, close, mlp, sgd
from tenure import _progress
from torch import nn
from torch.nn import functional as F


def convolutions():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_plan_without_weights_is_the_one_that_runs(budget):
    example = torch.randn(8, 3, 32, 32), torch.randn(8, 8)
    with torch.device("meta"):
        hollow = convolutions()
    real, options = convolutions(), {"budget": budget, "target": "device"}
    assert (
        tenure.plan(hollow, example[0], **options).total_bytes
        == tenure.compile(real, example[0], **options).plan.total_bytes
    )
    options |= {"loss": F.mse_loss, "clip_grad_norm": 1.0}
    planned = tenure.plan(hollow, example, optimizer=torch.optim.NAdam(hollow.parameters()), **options)
    running = tenure.Trainer(real, example, optimizer=torch.optim.NAdam(real.parameters()), **options).plan
    assert planned.fits and planned.min_budget_bytes is None
    assert (planned.total_bytes, planned.flops, planned.measures) == (
        running.total_bytes,
        running.flops,
        running.measures,
    )


def test_a_plan_has_the_keys_of_the_command_and_says_what_would_fit():
    module = mlp()
    optimizer = torch.optim.Adam(module.parameters())

    def plan(budget):
        return tenure.plan(module, batch(), loss=F.mse_loss, optimizer=optimizer, budget=budget)

    small = plan(100)
    assert not small.fits and "cannot fit" in repr(small) and plan(small.min_budget_bytes).fits
    assert all(getattr(small, key) is not None for key in command("plan", "resnet18"))
    assert not optimizer.state


def test_a_large_model_is_planned_with_no_driver_and_little_memory():
    code = """if True:
        import resource, tenure, torch, transformers
        with torch.device("meta"):
            module = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2))
            tokens = torch.zeros(1, 64, dtype=torch.long)
        optimizer = torch.optim.AdamW(module.parameters())
        plan = tenure.plan(module, ({"input_ids": tokens, "labels": tokens}, None), optimizer=optimizer)
        weights = sum(4 * it.numel() for it in module.parameters())
        assert 3 * weights < plan.total_bytes < 4 * weights
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < weights
    """
    done = execute(sys.executable, "-c", code, env=os.environ | {"VK_ICD_FILENAMES": "none", "WGPU_BACKEND": "vulkan"})
    assert done.returncode == 0, done.stderr[-2000:]


def test_running_needs_weights_and_a_loss_needs_an_optimizer():
    with pytest.raises(tenure.InputError, match="meta device has no values"):
        tenure.compile(mlp().to("meta"), batch()[0])
    with pytest.raises(tenure.InputError, match="needs its `optimizer`"):
        tenure.plan(mlp(), batch(), loss=F.mse_loss)


@pytest.fixture
def plans(tmp_path, monkeypatch):
    """Gives the files in an empty cache, each with its identity."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: {it: it.stat().st_ino for it in (tmp_path / "tenure" / "plans").glob("*")}


def test_the_same_job_takes_its_plans_from_disk_and_another_does_not(plans):
    def losses(budget="1MiB", weight=1.0):
        module = mlp(nn.BatchNorm1d(8))
        trainer = tenure.Trainer(
            module, batch(), loss=lambda *it: weight * F.mse_loss(*it), optimizer=sgd(module), budget=budget
        )
        return [trainer.step(*batch(rows)) for rows in (4, 9, 4)]

    first, files = losses(), plans()
    assert len(files) == 2 and losses() == first and plans() == files
    close(losses(weight=2.0)[0], 2 * first[0])
    losses(budget="2MiB")
    assert len(plans()) == 6
    for file in files:
        file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    assert losses() == first and all(plans()[it] != files[it] for it in files)


def test_a_second_start_of_a_script_writes_no_plan(plans):
    code = (
        "import torch; it = torch.nn.Linear(4, 4); it.compile(backend='tenure'); it(torch.ones(2, 4)).sum().backward()"
    )
    found = [(execute(sys.executable, "-c", code).returncode, plans()) for _ in range(2)]
    assert found[0] == found[1] and found[0][0] == 0 and len(found[0][1]) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, plans):
    (tmp_path / "tenure").touch()
    close(tenure.compile(mlp(), batch()[0])(batch()[0]), mlp()(batch()[0]).detach())


def test_only_what_takes_long_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 1000)
    tenure.compile(mlp(), batch()[0])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0.1)
    tenure.compile(Function(lambda x, wait=time.sleep: (wait(1), x + 1)[1]), batch()[0])
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch(r"(?s)tenure: tracing \(\d+ s\)\n.*tenure: done \(\d+ s\)\n", err)


@pytest.fixture
def photos(tmp_path):
    shutil.copytree(ROOT / "photos", tmp_path / "photos")
    (tmp_path / "photos" / "empty.jpg").touch()
    return tmp_path / "photos"


def features_by_timm(module, photos, **changes):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module) | changes)
    with torch.no_grad():
        return {it: module.eval()(transform(Image.open(photos / it))[None])[0] for it in ("cat.jpg", "coffee.jpg")}


def assert_stored(folder, expected):
    stored = tenure.load_features(folder)
    assert stored.keys() == expected.keys()
    # Pillow rounds some resized pixels the other way.
    assert all(relative_error(stored[name], expected[name]) < 2e-2 for name in expected)


def test_a_timm_name_gives_its_features_and_a_second_call_skips_them(photos, tmp_path):
    done = tenure.embed("resnet18.a1_in1k", photos, tmp_path / "out", budget="32MiB")
    assert (done.embedded, list(done.failed), done.shape) == (2, ["empty.jpg"], (512,)) and done.planned_bytes <= 2**25
    assert_stored(
        tmp_path / "out", features_by_timm(timm.create_model("resnet18.a1_in1k", True, num_classes=0), photos)
    )
    assert tenure.embed("resnet18.a1_in1k", photos, tmp_path / "out", batch=1)[:2] == (0, 2)


def test_a_module_takes_its_own_preprocessing_and_a_store_only_its_weights(photos, tmp_path):
    module, changes = convolutions(), {"input_size": (3, 40, 40), "mean": (0.5, 0.4, 0.1)}
    module.pretrained_cfg = {"crop_pct": 0.6, "interpolation": "bilinear"}
    tenure.embed(module, photos, tmp_path / "out", preprocess=changes)
    assert module.training
    assert_stored(tmp_path / "out", features_by_timm(module, photos, **changes))
    module[0].bias.data += 1
    with pytest.raises(tenure.FileError, match="other weights"):
        tenure.embed(module, photos, tmp_path / "out", preprocess=changes)


def test_an_inner_layer_and_a_module_that_mixes_its_rows(photos, tmp_path):
    module, small = torchvision.models.squeezenet1_1(), {"input_size": (3, 32, 32)}
    assert tenure.embed(module, photos, tmp_path / "inner", output="features.0", preprocess=small).shape == (64, 15, 15)
    mixing = Function(lambda x: x.mean((2, 3)).cumsum(0))
    with pytest.raises(tenure.TraceError, match="batch=1"):
        tenure.embed(mixing, photos, tmp_path / "out", preprocess=small)
    tenure.embed(mixing, photos, tmp_path / "out", preprocess=small, batch=1)
    assert_stored(tmp_path / "out", features_by_timm(mixing, photos, **small))


def test_ctrl_c_stores_what_is_done(tmp_path, monkeypatch):
    for count in range(40):
        Image.fromarray(np.full((8, 8, 3), count, np.uint8)).save(tmp_path / f"{count}.png")
    embed, options = tenure._native.embed, {"preprocess": {"input_size": (3, 8, 8)}, "batch": 4}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(
            tenure._native,
            "embed",
            lambda *it: embed(*it[:-1], lambda done, _: done == 10 and signal.raise_signal(signal.SIGINT)),
        )
        tenure.embed(convolutions(), tmp_path, tmp_path / ".out", **options)
    done = tenure.embed(convolutions(), tmp_path, tmp_path / ".out", **options)
    assert 8 <= done.skipped < 20 and done.embedded + done.skipped == 40


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("no_such_net", {}, "timm cannot make `no_such_net`"),
        (Function(lambda x: (x, x + 1)), {}, "a store holds one tensor"),
        (nn.Flatten(), {"preprocess": {"size": 3}}, "no entry `size`"),
        (nn.Flatten(), {"batch": 0}, "from 1 up"),
    ],
)
def test_what_cannot_be_embedded_is_refused(model, options, message, photos, tmp_path):
    with pytest.raises(tenure.InputError, match=message):
        tenure.embed(model, photos, tmp_path / "out", **options)


def test_the_command_sends_other_timm_names_to_python(photos, tmp_path):
    assert 'tenure.embed("convnext_tiny", ' in refusal("embed", "convnext_tiny", photos, "-o", tmp_path / "out")
