"""Modules that write a cache in place while they are evaluated."""

import copy

import pytest
import tenure
import torch
import transformers
from harness import relative_error
from language_models import SIZES
from torch import nn

ROWS = 4096


class Remembering(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.linear = write, nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(2, ROWS, 8))

    def forward(self, x, positions):
        self.write(self.cache, positions, self.linear(x))
        return self.cache[:, :16].sum(1)


def by_index_copy(cache, positions, rows):
    cache.index_copy_(1, positions, rows)


def by_assignment(cache, positions, rows):
    cache[:, positions] = rows


@pytest.mark.parametrize("write", [by_index_copy, by_assignment])
def test_a_run_writes_only_its_rows_and_the_cache_can_be_reset(write):
    module = Remembering(write).eval()
    twin, x = copy.deepcopy(module), torch.randn(2, 3, 8)
    compiled = tenure.compile(module, (x, torch.arange(3)))
    assert compiled.plan.arena_bytes < module.cache.nbytes / 2
    with torch.no_grad():
        for positions in [[0, 1, 2], [5, 3, ROWS - 1], None, [2, 7, 8], [1, 9, 2]]:
            if positions is None:
                module.cache.zero_(), twin.cache.zero_()
                continue
            arguments = torch.randn(2, 3, 8), torch.tensor(positions)
            assert relative_error(compiled(*arguments), twin(*arguments)) < 1e-5
        assert relative_error(module.cache, twin.cache) < 1e-5
        with pytest.raises(tenure.Error, match="outside an axis"):
            compiled(x, torch.tensor([0, 1, ROWS]))
        assert not module.cache[:, -1].any()


def test_transformers_static_cache_gives_its_scores():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, **SIZES)
    ).eval()
    model.generation_config.update(cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 32})
    module = transformers.TorchExportableModuleWithStaticCache(model).eval()
    ids = torch.randint(100, (1, 12))
    with torch.no_grad():
        expected = model(ids).logits
        compiled = tenure.compile(
            module, {"input_ids": ids[:, :7], "cache_position": torch.arange(7)}, dims={"seq": (1, 16)}
        )
        for _ in range(2):
            for start, end in [(0, 7), *((at, at + 1) for at in range(7, 12))]:
                got = compiled(input_ids=ids[:, start:end], cache_position=torch.arange(start, end))
                assert relative_error(got, expected[:, start:end]) < 1e-5
            module.static_cache.reset()


def test_a_static_cache_that_the_script_holds_gives_its_scores():
    class Stepping(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.cache = model, transformers.StaticCache(model.config, max_cache_len=32)
            self.cache.early_initialization(1, 2, 16, torch.float32, torch.device("cpu"))

        def forward(self, ids):
            return self.model(ids, past_key_values=self.cache, use_cache=True).logits

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, **SIZES))
    module, ids = Stepping(model).eval(), torch.randint(100, (1, 12))
    with torch.no_grad():
        expected, compiled = model(ids).logits, tenure.compile(module, ids[:, :7], dims={"seq": (1, 16)})
        for _ in range(2):
            for start, end in [(0, 7), *((at, at + 1) for at in range(7, 12))]:
                assert relative_error(compiled(ids[:, start:end]), expected[:, start:end]) < 1e-5
            module.cache.reset()
