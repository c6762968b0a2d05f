"""Random sequences of what scripts do between steps, applied to a trainer and to eager PyTorch."""

import copy
import random

import pytest
import tenure
import torch
from small_jobs import batch, eager_step
from torch import nn, optim
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.heads = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])
        self.task, self.temperature, self.mask, self.steps = 0, 1.0, torch.ones(8), 0

    def forward(self, x):
        self.steps += self.training
        return self.heads[self.task](self.body(x) * self.mask) / (self.temperature + self.steps / 100)


class Script:
    """Each edit takes a number from 0 to 1."""

    def __init__(self, seed, is_eager):
        self.module, self.penalty, self.held, self.is_eager = Net(), 0.0, {}, is_eager
        kind, options = [(optim.SGD, {"momentum": 0.9, "dampening": 0.1}), (optim.AdamW, {"eps": 1e-3})][seed % 2]
        self.optimizer = kind([*self.module.body.parameters(), *self.module.heads[0].parameters()], 0.02, **options)
        self.optimizer.add_param_group({"params": self.module.heads[1].parameters()})
        self.save(0)
        if not is_eager:
            self.trainer = tenure.Trainer(self.module, batch(), loss=self.loss, optimizer=self.optimizer)
            self.model = tenure.compile(self.module, batch()[0])

    def loss(self, output, target):
        return F.mse_loss(output, target) + self.penalty * output.square().mean()

    def step(self, number):
        x, y = batch(3 if number < 0.2 else 4, int(number * 100))
        return eager_step(self.module, self.optimizer, x, y, self.loss) if self.is_eager else self.trainer.step(x, y)

    def step_eagerly(self, _):
        return eager_step(self.module, self.optimizer, *batch(), self.loss)

    def evaluate(self, number):
        if self.is_eager:
            return copy.deepcopy(self.module).eval()(batch()[0]).detach()
        return (self.model if number < 0.5 else self.trainer.predict)(batch()[0])

    def look(self, _):
        return copy.deepcopy((self.module.state_dict(), self.optimizer.state_dict()["state"], self.module.steps))

    def hold(self, number):
        self.held = self.module.state_dict() if number < 0.6 else {}

    def use_what_is_held(self, number):
        return [it.mul_(1 + number / 10).clone() for it in self.held.values() if it.is_floating_point()]

    def save(self, _):
        self.checkpoint = self.look(0)[0], copy.deepcopy(self.optimizer.state_dict())

    def load(self, _):
        self.module.load_state_dict(self.checkpoint[0])
        self.optimizer.load_state_dict(copy.deepcopy(self.checkpoint[1]))

    def edit_weight(self, number):
        self.module.body[0].weight.data.clamp_(-number, number + 0.2)

    def edit_buffer(self, number):
        self.module.body[1].running_mean = torch.full([8], number)

    def edit_mask(self, number):
        self.module.mask[int(number * 8)] = number

    def edit_state(self, number):
        for state in self.optimizer.state.values():
            state.get("exp_avg", state.get("momentum_buffer")).mul_(number)

    def clear_state(self, number):
        self.optimizer.state.clear() if number < 0.5 else self.optimizer.state.pop(self.module.body[0].weight, None)

    def set_mode(self, _):
        self.module.train(not self.module.training)

    def freeze(self, _):
        self.module.body[0].requires_grad_(not self.module.body[0].weight.requires_grad)

    def switch_task(self, _):
        self.module.task = 1 - self.module.task

    def set_numbers(self, number):
        self.module.temperature, self.penalty, self.optimizer.param_groups[0]["lr"] = 1 + number, number, number / 20


EDITS = [name for name in vars(Script) if not name.startswith("_") and name not in ("loss", "step")]


@pytest.mark.parametrize("seed", [0, 1, 2, 3, *(pytest.param(it, marks=pytest.mark.slow) for it in range(4, 40))])
def test_any_sequence_of_edits_gives_eager_pytorchs_results(seed):
    own, eager, choices, done = Script(seed, is_eager=False), Script(seed, is_eager=True), random.Random(seed), []
    for name in [*choices.choices([*EDITS, "step"], [1] * len(EDITS) + [10], k=50), "look"]:
        done.append((name, number := choices.random()))
        got, expected = (getattr(it, name)(number) for it in (own, eager))
        torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-4, msg=lambda text: f"{text}\nafter {done}")
