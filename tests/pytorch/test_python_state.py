"""The ways in which a module reaches, changes and hides its tensors, beside eager PyTorch."""

import pytest
import tenure
import torch
from torch import nn, optim


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layer = function, nn.Linear(4, 4)
        self.register_buffer("centre", torch.ones(4))
        self.register_buffer("queue", torch.ones(3, 4))
        self.listed, self.average, self.calls = [self.layer.weight, self.centre], torch.ones(4), 0

    def forward(self, x):
        return self.function(self, x, self.layer(x))


def assigned_buffer(self, x, y):
    earlier = self.centre
    if self.training:
        self.centre = 0.5 * self.centre + y.mean(0).detach()
    return [y * self.centre, earlier]


def listed_tensors(self, x, y):
    if self.training:
        self.listed[1].mul_(0.5)
    return [y + x @ self.listed[0] + self.centre]


def queue_without_gradient(self, x, y):
    local = torch.zeros_like(y)
    with torch.no_grad():
        local[1:] = y[:-1]
        if self.training:
            self.queue[:2] = y[:2]
    return [(y + local) @ self.queue.clone().T]


def written_through_data(self, x, y):
    if self.training:
        self.centre.data.add_(y.mean(0))
        self.queue.data = self.queue * 0.5 + y[0]
    return [y - self.centre + self.queue.sum(0)]


def inference_mode(self, x, y):
    with torch.inference_mode():
        target = self.layer(2 * x)
    return [y - target.clone()]


def no_grad_under_autocast(self, x, y):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        target = self.layer(2 * x)
    return [y - target]


def loss(outputs, _):
    return outputs[0].square().mean()


def trainer_of(module, x):
    return tenure.Trainer(module, (x, None), loss=loss, optimizer=optim.SGD(module.parameters(), 0.05))


@pytest.mark.parametrize(
    "function",
    [
        assigned_buffer,
        listed_tensors,
        queue_without_gradient,
        written_through_data,
        inference_mode,
        no_grad_under_autocast,
    ],
)
def test_steps_follow_eager_ones(function):
    eager, x = Stateful(function), torch.randn(5, 4)
    trainer, optimizer = trainer_of(Stateful(function), x), optim.SGD(eager.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        loss(expected := eager(x), None).backward()
        optimizer.step()
        torch.testing.assert_close(trainer.step(x, return_output=True)[1], expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(trainer.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


def clamped_weight(self, x, y):
    with torch.no_grad():
        self.layer.weight.clamp_(-0.2, 0.2)
    return [y]


def frozen_for_a_while(self, x, y):
    target = self.layer.requires_grad_(False)(2 * x)
    self.layer.requires_grad_(True)
    return [y - target]


@pytest.mark.parametrize(
    ("function", "view", "message"),
    [
        (clamped_weight, None, "`layer.weight` is trained, and `forward` also changes it"),
        (frozen_for_a_while, None, "requires_grad changes during the step.*\n.*requires_grad_"),
        (lambda self, x, y: [y @ self.view], lambda it: it.T, "`view` share memory"),
        (lambda self, x, y: [y @ self.view], lambda it: nn.Parameter(it.T), "`view` .*share memory"),
    ],
)
def test_what_the_device_cannot_follow_is_refused(function, view, message):
    module = Stateful(function)
    module.view = view and view(module.layer.weight)
    with pytest.raises(tenure.TraceError, match=message):
        trainer_of(module, torch.zeros(5, 4))


def test_weights_side_by_side_in_one_storage_are_trained():
    module, x = Stateful(lambda self, x, y: [y]), torch.randn(5, 4)
    nn.utils.vector_to_parameters(torch.randn(20), module.parameters())
    expected = loss(module(x), None).item()
    assert trainer_of(module, x).step(x) == pytest.approx(expected, 1e-5)


def test_attributes_that_forward_assigns_follow_eager_ones():
    def function(self, x, y):
        self.centre, self.average, self.calls, self.queue = self.centre + 1, self.average * 2, self.calls + 1, x[:3]
        return y * self.average + self.centre * self.calls

    module, eager = Stateful(function), Stateful(function)
    model = tenure.compile(module, torch.zeros(5, 4))
    assert module.calls == 0 and module.centre is module.listed[1]
    for x in torch.randn(3, 5, 4):
        torch.testing.assert_close(model(x), eager(x).detach())
    torch.testing.assert_close([module.state_dict(), module.average], [eager.state_dict(), eager.average])
    assert module.calls == 3
