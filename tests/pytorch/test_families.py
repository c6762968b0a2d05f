"""Each family of models through the backend, for a forward pass and a step, against eager PyTorch."""

import copy

import pytest
import torch
from families import FAMILIES, make
from harness import relative_error

RATE = 1e-3


def flat(tensors):
    return torch.cat([it.detach().flatten() for it in tensors if it is not None and it.is_floating_point()])


def after_a_step(module, run):
    scores, loss = run(module.train())
    loss.backward()
    torch.optim.SGD(module.parameters(), RATE).step()
    return flat([scores]), flat(it.grad for it in module.parameters()), flat(module.state_dict().values())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_forward_pass_and_a_step(family):
    torch.compiler.reset()
    module, run = make(family)
    eager = copy.deepcopy(module)
    module.compile(backend="tenure")
    scores, gradients, weights = map(relative_error, after_a_step(module, run), after_a_step(eager, run))
    print(f"\n| {family} | {scores:.0e} | {gradients:.0e} | {weights:.0e} |")
    # Rounding flips some ReLUs, which gradients show more than values do.
    assert scores < 1e-4 and weights < 1e-4 and gradients < 3e-2
