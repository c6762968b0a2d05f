"""Artifacts in headless Chromium, from the packed package, against PyTorch."""

import numpy as np
import onnx
import pytest
import tenure
import torch
import transformers
import web_site
from harness import MIB, ROOT, TINY, exported, relative_error
from harness import tenure as tenure_command
from torch import nn
from torch.nn import functional as F
from web_pages import Tiny, load, run, state

ANY_BATCH = {"input_names": ["input"], "dynamic_shapes": ({0: torch.export.Dim("batch")},)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def convnet():
    blocks = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*blocks, nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 100))


def assert_close(got, expected, tolerance=1e-4):
    assert relative_error(got, expected.detach()) < tolerance


@pytest.mark.parametrize("options", [[], ["--target", "portable-cpu"], ["--budget", "400KiB"]], ids=str)
def test_a_convolutional_network_takes_any_batch_in_its_planned_memory(options, page, site):
    module = convnet()
    source = site.exported("convnet", module, (torch.randn(2, 3, 16, 16),), **ANY_BATCH)
    url, report = site.compile(source, "--batch", 8, *options)
    model = load(page, url)
    assert model["inputs"] == [{"name": "input", "dtype": "f32", "shape": ["batch", 3, 16, 16]}]
    assert (model["outputs"], model["state"], model["labels"]) == (["output"], [], None)
    for x in (torch.randn(batch, 3, 16, 16) for batch in (8, 1, 19)):
        assert_close(run(page, input=x)["output"], module(x))
    assert page.evaluate("meter.gpuPeak") == model["totalBytes"] == report["planned_bytes"]
    if "--budget" in options:
        assert model["totalBytes"] <= 400 * 1024 < model["hostBytes"]


def test_a_transformer_saved_from_python_takes_each_length(page, site):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
    module = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()

    def sample(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[0, (length + 1) // 2 :] = 0
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}

    tenure.compile(module, sample(2, 40), dims={"seq": (2, 40)}, target="portable").save(site.folder / "bert.tenure")
    load(page, "/bert.tenure")
    for inputs in (sample(2, 40), sample(1, 2), sample(2, 17)):
        outputs, expected = run(page, **inputs), module(**inputs)
        assert_close(outputs["last_hidden_state"], expected.last_hidden_state)
        assert_close(outputs["pooler_output"], expected.pooler_output)
    narrow = run(page, input_ids=inputs["input_ids"].int(), attention_mask=inputs["attention_mask"].bool())
    assert (narrow["pooler_output"] == outputs["pooler_output"]).all()

    script = """async (length, id) => {
      const ids = { data: new Int32Array(length).fill(id), shape: [1, length] };
      return failure(model.run({ input_ids: ids, attention_mask: ids }));
    }"""
    too_long, unknown = page.evaluate(f"Promise.all([({script})(41, 1), ({script})(5, 50)])")
    assert too_long.startswith("input: ") and too_long.endswith(
        "try compiling it again with --dim seq=2..41 to plan for it"
    )
    assert unknown.startswith("input: ") and "outside" in unknown


def train_both(page, module, optimizer, loss, sample):
    for x, target in (sample() for _ in range(4)):
        optimizer.zero_grad()
        expected = loss(module(x), target)
        expected.backward()
        optimizer.step()
        rate = np.float32(optimizer.defaults["lr"])
        assert_close(run(page, input=x, target=target, learning_rate=rate)["loss"], expected)
    for name, weight in module.named_parameters():
        assert_close(state(page, name), weight)


def test_a_training_step_from_the_command_trains_as_pytorch_does(page, site):
    options = "--dim batch=1..6 --dim height=5 --dim width=5 --loss cross-entropy --optimizer adam"
    model, module = load(page, site.compile(TINY / "model.onnx", *options.split())[0]), Tiny()
    assert set(module.state_dict()) < set(model["state"])
    batches = iter([6, 1, 4, 6])

    def sample():
        batch = next(batches)
        return torch.randn(batch, 3, 5, 5), torch.randint(10, [batch])

    train_both(page, module, torch.optim.Adam(module.parameters(), 0.05), F.cross_entropy, sample)


@pytest.mark.parametrize(("version", "tolerance"), [(1, 1e-4), (2, 1e-4), (3, 2e-3), (4, 2e-3)])
def test_a_stored_network_runs(version, tolerance, page):
    """The files of versions 3 and 4 are in half precision."""
    load(page, f"/tiny/artifact_v{version}.tenure")
    x = torch.randn(11, 3, 4, 4)
    assert_close(run(page, input=x)["output"], Tiny()(x), tolerance)


def test_a_stored_range_runs(page):
    load(page, "/tiny/artifact_v5.tenure")
    for x in (torch.randn(7, 40, 4), torch.randn(1, 6, 4)):
        rows = x.view(len(x), -1, 8)
        assert_close(run(page, x=x)["output"], rows - rows.mean(1, keepdim=True))


@pytest.mark.parametrize("version", [6, 7])
def test_a_stored_training_step_trains(version, page):
    """That of version 7 keeps its state on the host."""
    load(page, f"/tiny/artifact_v{version}.tenure")
    module = Tiny()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    train_both(page, module, optimizer, F.mse_loss, lambda: (torch.randn(2, 3, 4, 4), torch.randn(2, 10)))


def test_a_stored_language_model_fills_and_resets_its_cache(page):
    model, tokens = load(page, "/tiny/artifact_v8.tenure"), torch.randint(200, [6], dtype=torch.int32)
    expected = transformers.AutoModelForCausalLM.from_pretrained(TINY / "language").float()(tokens[None]).logits[0]
    for start, end in [(0, 4), (4, 5), (5, 6)]:
        scores = run(page, tokens=tokens[start:end], filled=torch.zeros(end, 0))["scores"]
        assert_close(scores.ravel(), expected[end - 1])
    assert state(page, model["state"][0]).any()
    page.evaluate("model.resetCaches()")
    assert not any(state(page, name).any() for name in model["state"])


def test_results_have_their_types_and_can_be_chosen(page):
    load(page, "/tiny/python-1.tenure")
    outputs = run(page, x=np.float32([[1, -2]]))
    assert outputs["scaled"].tolist() == [[3, -6]] and outputs["signs.0"].tolist() == [[True, False]]
    chosen = "async () => Object.keys(await model.run({ x: ones(1, 2) }, { outputs: ['signs.0'] }))"
    assert page.evaluate(chosen) == ["signs.0"]
    doubles = "async () => [...(await model.run({ x: { data: Float64Array.of(7, 1, 2).subarray(1), shape: [1, 2] } })).scaled.data]"
    assert page.evaluate(doubles) == [3, 6]


def arrays(case, kind):
    files = sorted(case.glob(f"*/{kind}_*.pb"), key=lambda file: int(file.stem.removeprefix(f"{kind}_")))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(str(file))) for file in files]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "portable-cpu"])
def test_the_onnx_cases_pass(target, page, site):
    for case in sorted((ROOT / "tests" / "data" / "forward").iterdir()):
        inputs, sizes = {}, {}
        for spec, x in zip(
            tenure_command("inspect", case / "model.onnx")["inputs"], arrays(case, "input"), strict=True
        ):
            inputs[spec["name"]] = x
            sizes |= {dim: size for dim, size in zip(spec["shape"], x.shape, strict=True) if isinstance(dim, str)}
        options = [f"--dim={dim}={size}" for dim, size in sizes.items()]
        load(page, site.compile(case / "model.onnx", "--target", target, *options)[0])
        for got, expected in zip(run(page, **inputs).values(), arrays(case, "output"), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-5, err_msg=case.name)
        page.evaluate("model.destroy()")


@pytest.mark.slow
def test_resnet50_takes_at_most_130_mib_while_it_loads_and_runs(page, site):
    source = exported("resnet50")
    url, _ = site.compile(source, "--batch", 1)
    loading = web_site.greatest_heap_bytes(page, f"load('{url}').then((model) => (globalThis.model = model))")
    x, expected = (np.load(source.with_suffix(f".{kind}.npy")) for kind in ("input", "output"))
    error = relative_error(run(page, input=x)["output"], expected)
    gpu, heap = page.evaluate("meter.gpuPeak") / MIB, max(loading, web_site.heap_bytes(page)) / MIB
    print(f"error {error:.1e}, GPU {gpu:.1f} MiB, heap {heap:.1f} MiB")
    assert error < 1e-4 and gpu + heap <= 130
