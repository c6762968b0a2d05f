"""Transformers as people export and download them."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from harness import relative_error, tenure
from huggingface_hub import hf_hub_download

slow = pytest.mark.slow


def run(model, inputs, folder, *options):
    for name, array in inputs.items():
        np.save(folder / f"{name}.npy", array)
    report = tenure("run", model, *(f"{name}={folder / name}.npy" for name in inputs), "-o", folder / "out", *options)
    return np.load(folder / "out" / f"{next(iter(report['outputs']))}.npy")


def minilm(file):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")


@pytest.mark.parametrize(("file", "tolerance"), [("model", 1e-4), ("model_quantized", 0.15)])
@pytest.mark.parametrize("length", [pytest.param(7, marks=slow), pytest.param(64, marks=slow), 150])
def test_minilm_matches_onnx_runtime(file, tolerance, length, tmp_path):
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, length))
    mask = (np.arange(length) < np.array([[length], [length // 2]])).astype(np.int64)
    inputs = {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": 0 * mask}
    expected = onnxruntime.InferenceSession(minilm(file)).run(None, inputs)[0]
    error = relative_error(run(minilm(file), inputs, tmp_path), expected)
    print(f"{file}, {length} tokens: {error:.1e}")
    assert error < tolerance


def test_minilms_arena_is_linear_in_the_length():
    plans = [tenure("plan", minilm("model"), "--dim", f"sequence_length={length}") for length in (128, 256, 512)]
    arenas = [plan["arena_bytes"] for plan in plans]
    print(arenas)
    assert arenas[2] <= 2.05 * arenas[1] and arenas[1] <= 2.05 * arenas[0]
    assert not any("Softmax" in tensor["name"] for tensor in plans[2]["tensors"])


class First(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def dinov2():
    return First(transformers.AutoModel.from_pretrained("facebook/dinov2-small")), torch.randn(1, 3, 224, 224)


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    # Without a mask, the older exporter meets an operator that it lacks.
    return First(model, use_cache=False, attention_mask=torch.ones(1, 24, dtype=torch.int64)), torch.randint(
        50000, (1, 24)
    )


def whisper_encoder():
    return First(transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder), torch.randn(1, 80, 3000)


@slow
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("build", [dinov2, distilgpt2, whisper_encoder])
def test_either_exporters_file_matches_pytorch(build, dynamo, tmp_path):
    torch.manual_seed(0)
    model, x = build()
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model.eval(), (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False, **names)
    with torch.no_grad():
        error = relative_error(run(tmp_path / "model.onnx", {"x": x}, tmp_path), model(x))
    print(f"{build.__name__}, dynamo={dynamo}: {error:.1e}")
    assert error < 1e-4
