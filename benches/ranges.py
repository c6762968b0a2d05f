#!/usr/bin/env python3
"""Times a plan for a range of lengths against one for the greatest length alone. It needs the package.

Each ratio is the median over rounds of calls that take turns, so that a busy machine slows them alike.
"""

from __future__ import annotations

import copy
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import tenure
import torch
import torchvision
import transformers
from tenure._dims import Dims

ROUNDS = 15
NEW_LENGTHS = 9
BATCH = 2
VOCABULARY = 1000
Arguments = dict[str, torch.Tensor]


class Workload(NamedTuple):
    module: Callable[[], torch.nn.Module]
    # For a length.
    arguments: Callable[[int], Arguments]
    dims: dict[str, tuple[int, int]]

    @property
    def greatest(self) -> int:
        return max(greatest for _, greatest in self.dims.values())


def tokens(length: int) -> Arguments:
    ids = torch.randint(1, VOCABULARY, (BATCH, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


BERT = transformers.BertConfig(
    vocab_size=VOCABULARY, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
)
T5 = transformers.T5Config(vocab_size=VOCABULARY, d_model=256, d_ff=1024, num_layers=2, num_heads=4, use_cache=False)
WORKLOADS = {
    "bert": Workload(lambda: transformers.BertForSequenceClassification(BERT), tokens, {"seq": (1, 512)}),
    "t5": Workload(
        lambda: transformers.T5ForConditionalGeneration(T5),
        lambda length: tokens(length) | {"decoder_input_ids": tokens(-(-length // 4))["input_ids"]},
        {"seq": (1, 512), "decoder_input_ids.1": (1, 128)},
    ),
    "resnet18": Workload(
        torchvision.models.resnet18,
        lambda length: {"x": torch.randn(BATCH, 3, 128, length)},
        {"width": (32, 512)},
    ),
}


def loss(output: Any) -> torch.Tensor:
    scores: torch.Tensor = output if isinstance(output, torch.Tensor) else output.logits
    return scores.square().mean()


def compiled(module: torch.nn.Module, example: Arguments, trains: bool, **options: Any) -> Callable[[Arguments], Any]:
    if trains:
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-4)
        return tenure.Trainer(module, (example, None), loss=loss, optimizer=optimizer, **options).step
    model = tenure.compile(module, example, **options)
    return lambda arguments: model(**arguments)


def milliseconds(call: Callable[[Arguments], Any], arguments: Arguments) -> float:
    start = time.perf_counter()
    call(arguments)
    return 1e3 * (time.perf_counter() - start)


def report(name: str, trains: bool) -> None:
    workload = WORKLOADS[name]
    module, whole, eighth = workload.module(), *map(workload.arguments, (workload.greatest, workload.greatest // 8))
    varying = compiled(module, whole, trains, dims=workload.dims)
    # Not even its batch varies.
    with patch.object(Dims, "batch", None):
        fixed = compiled(copy.deepcopy(module), whole, trains)
        fixed(whole)
    varying(eighth)
    least = max(least for least, _ in workload.dims.values())
    lengths = [least, *random.Random(0).sample(range(least + 1, workload.greatest // 2), NEW_LENGTHS - 1)]
    thrice = [[milliseconds(varying, it) for _ in range(3)] for it in map(workload.arguments, lengths)]
    firsts, noise = [first - second for first, second, _ in thrice], max(abs(it[1] - it[2]) for it in thrice)
    calls = [(fixed, whole), (varying, whole), (varying, eighth)]
    rounds = [[milliseconds(*call) for call in calls] for _ in range(ROUNDS)]
    ratios = [(plain, greatest / plain, short / greatest) for plain, greatest, short in rounds]
    plain, greatest, short = map(statistics.median, zip(*ratios))
    print(
        f"{name}, {'training' if trains else 'inference'}: a fixed plan takes {plain:.0f} ms; the greatest length "
        f"{greatest:.2f} of that, and an eighth {short:.2f} of the greatest; a new length takes "
        f"{statistics.median(firsts):.0f} ms more than its second call, and at most {max(firsts):.0f}, "
        f"where a second and a third differ by up to {noise:.0f}",
        flush=True,
    )


if __name__ == "__main__":
    for chosen in sys.argv[1:] or WORKLOADS:
        for is_training in (False, True):
            report(chosen, is_training)
