"""What the tests of scripts share: small modules, and the eager steps that they are compared with."""

import contextlib
import signal
import subprocess
import sys

import pytest
import tenure
import torch
from torch import nn
from torch.nn import functional as F


class Function(nn.Module):
    """A module that calls a function of its input."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(got), torch.as_tensor(expected), rtol=tolerance, atol=tolerance / 10)


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 2))


def batch(rows=4, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, generator=generator), torch.randn(rows, 2, generator=generator)


def sgd(module, lr=0.1, **options):
    return torch.optim.SGD(module.parameters(), lr=lr, **options)


def trainer_of(module, optimizer=None, loss=F.mse_loss, **options):
    return tenure.Trainer(module, batch(), loss=loss, optimizer=optimizer or sgd(module), **options)


def least_budget(make):
    with pytest.raises(tenure.errors.BudgetError) as refusal:
        make(1)
    return refusal.value.min_budget_bytes


def eager_step(module, optimizer, x, y, loss=F.mse_loss):
    optimizer.zero_grad()
    value = loss(module(x), y)
    value.backward()
    optimizer.step()
    return value.item()


def same_weights(got, module):
    torch.testing.assert_close(dict(got), dict(module.state_dict()), rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def ctrl_c_after(place):
    """Presses it once, as the first function of that name returns."""

    def interrupt(frame, event, _):
        if frame.f_code.co_name == place and event == "return":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(interrupt)
    try:
        yield
    finally:
        sys.setprofile(None)


def script(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=230, check=False)
    assert done.returncode == 0, done.stderr[-1000:]
