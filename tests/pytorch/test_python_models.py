"""Real architectures from Python, against eager PyTorch."""

import pytest
import tenure
import timm
import torch
import transformers
from harness import relative_error
from torchvision import models
from workloads import Workload, load

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "build",
    [
        models.resnet18,
        pytest.param(models.mobilenet_v3_small, marks=slow),
        pytest.param(models.vgg11_bn, marks=slow),
        pytest.param(models.efficientnet_b0, marks=slow),
        pytest.param(models.densenet121, marks=slow),
        # At its default of 1e-6, the layer scale would hide every block.
        pytest.param(lambda: models.convnext_tiny(layer_scale=0.3), id="convnext_tiny", marks=slow),
        pytest.param(lambda: timm.create_model("vit_tiny_patch16_224"), id="vit_tiny", marks=slow),
    ],
)
def test_vision_models(build, traces):
    module, x = load(Workload(build)), torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        expected = module(x)
    assert relative_error(expected[0], expected[1]) > 1e-2
    error = relative_error(tenure.compile(module, x)(x), expected)
    print(f"error {error:.1e}")
    assert error < 1e-4 and len(traces) == 1


def test_bert_with_keywords_at_several_lengths():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    bert, tokenizer = transformers.BertModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = [["A short one.", "And one that goes on for a good while longer."], ["One.", "Two of them.", "Three."]]
    batches = [tokenizer(text, padding=True, return_tensors="pt") for text in texts]
    model = tenure.compile(bert, batches[0], dims={"seq": (1, 96)})
    planned = model.plan.total_bytes
    for tokens in batches:
        with torch.no_grad():
            got, expected = model(**tokens), bert(**tokens)
        errors = [relative_error(got.last_hidden_state, expected[0]), relative_error(got[1], expected.pooler_output)]
        print(f"error {max(errors):.1e}")
        assert max(errors) < 1e-4
    assert model.plan.total_bytes == planned
    with pytest.raises(tenure.InputError, match="axis 1 of the input `input_ids` is 102, .* `seq`, 1 to 96"):
        model(**tokenizer("word " * 100, return_tensors="pt"))
