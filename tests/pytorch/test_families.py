"""Each family of models through the backend, for a forward pass and a step, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
from families import FAMILIES, make
from harness import relative_error

RATE = 1e-3
# Of scores, gradients and weights. Rounding flips some ReLUs, which gradients show more than values do.
TOLERANCE = (1e-4, 3e-2, 1e-4)


def flat(tensors):
    return torch.cat([it.detach().flatten() for it in tensors if it is not None and it.is_floating_point()])


def after_a_step(module, run):
    scores, loss = run(module.train())
    loss.backward()
    torch.optim.SGD(module.parameters(), RATE).step()
    return flat([scores]), flat(it.grad for it in module.parameters()), flat(module.state_dict().values())


def errors(got, expected):
    return np.array(list(map(relative_error, got, expected)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_forward_pass_and_a_step(family):
    torch.compiler.reset()
    module, run = make(family)
    expected = after_a_step(copy.deepcopy(module), run)
    rounding = errors(expected, after_a_step(copy.deepcopy(module).double(), run))
    module.compile(backend="tenure")
    found = errors(after_a_step(module, run), expected)
    print(f"\n| {family} |", *(f"{ours:.0e} ({theirs:.0e}) |" for ours, theirs in zip(found, rounding)))
    # Some untrained networks magnify rounding so much that PyTorch's own answer in f32 is past the tolerance.
    assert all(found < np.maximum(TOLERANCE, 3 * rounding))
