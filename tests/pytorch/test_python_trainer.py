"""`tenure.Trainer` beside the same steps in eager PyTorch."""

import copy
import re

import pytest
import tenure
import torch
from harness import relative_error
from torch import nn, optim
from torch.nn import functional as F


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(72, 6)]
    return nn.Sequential(*layers)


def batch(rows=8):
    return torch.randn(rows, 3, 12, 12), torch.randint(3, [rows])


def supervised_contrast(output, labels):
    rows, is_self = F.normalize(output), torch.eye(len(labels), dtype=torch.bool)
    scores = (rows @ rows.T / 0.5).masked_fill(is_self, -1e9).log_softmax(1)
    is_pair = (labels[:, None] == labels) & ~is_self
    return -(scores * is_pair).sum() / is_pair.sum().clamp(min=1)


def eager_step(module, optimizer, loss, x, target):
    optimizer.zero_grad()
    value = loss(module(x), target)
    value.backward()
    optimizer.step()
    return value.item()


def assert_same_state(trainer, module, tolerance=1e-3):
    state, expected = trainer.state_dict(), module.state_dict()
    assert list(state) == list(expected)
    for name, tensor in expected.items():
        assert state[name].dtype == tensor.dtype
        assert torch.equal(state[name], tensor) or relative_error(state[name], tensor) < tolerance, name


def groups(module):
    return [{"params": module[:4].parameters(), "weight_decay": 0.1}, {"params": module[4:].parameters(), "lr": 0.003}]


OPTIMIZERS = {
    "sgd": lambda module: optim.SGD(groups(module), 0.05, momentum=0.9, dampening=0.2),
    "nesterov": lambda module: optim.SGD(groups(module), 0.05, momentum=0.9, nesterov=True),
    "adam": lambda module: optim.Adam(groups(module), 0.01, (0.8, 0.9), eps=1e-4, amsgrad=True),
    "adamw": lambda module: optim.AdamW(groups(module), 0.01),
}


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_with_batch_norm_a_coupled_loss_and_a_schedule(name):
    modules = [network(), network()]
    for module in modules:
        module[1].weight.requires_grad = False
    own, eager = (OPTIMIZERS[name](module) for module in modules)
    # It changes the momentum too.
    schedules = [optim.lr_scheduler.OneCycleLR(it, [0.05, 0.02], total_steps=8) for it in (own, eager)]
    trainer = tenure.Trainer(modules[0], batch(), loss=supervised_contrast, optimizer=own)
    planned = trainer.plan.total_bytes
    for rows in (8, 8, 5, 8, 8):
        x, labels = batch(rows)
        expected = eager_step(modules[1], eager, supervised_contrast, x, labels)
        assert trainer.step(x, labels) == pytest.approx(expected, rel=1e-4)
        for schedule in schedules:
            schedule.step()
    assert_same_state(trainer, modules[1])
    modules[0].load_state_dict(trainer.state_dict(), strict=True)
    x = batch(40)[0]
    assert relative_error(trainer.predict(x), modules[1].eval()(x).detach()) < 1e-3
    assert trainer.plan.total_bytes == planned and modules[0].training


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, output, labels):
        return F.cross_entropy(output * self.scale, labels)


def test_training_moves_from_torch_to_the_device_and_back():
    def setup():
        module, loss = network(), Learned()
        module[5].eval()
        return module, optim.Adam([*module.parameters(), *loss.parameters()], 0.01), loss

    own, eager, batches = setup(), setup(), [batch() for _ in range(4)]
    expected = [eager_step(*eager, *it) for it in batches]
    losses = [eager_step(*own, *batches[0])]
    trainer = tenure.Trainer(own[0], batches[0], loss=own[2], optimizer=own[1])
    losses.append(trainer.step(*batches[1]))
    with pytest.raises(tenure.InputError, match="a label is not one of the classes"):
        trainer.step(batches[1][0], batches[1][1] + 6)
    with pytest.raises(tenure.InputError, match="the loss is NaN"):
        trainer.step(batches[1][0] * torch.nan, batches[1][1])
    trainer.write_back()
    losses += [eager_step(*own, *it) for it in batches[2:]]
    assert losses == pytest.approx(expected, rel=1e-4)


def test_a_contrastive_loss_takes_two_passes_under_a_budget():
    def info_nce(maps, _):
        first, second = F.normalize(maps["fine"].flatten(1)).chunk(2)
        return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))

    class Encoder(nn.Sequential):
        def forward(self, x):
            return {"fine": super().forward(x)}

    torch.manual_seed(0)
    module = Encoder(nn.Conv2d(3, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3), nn.GELU(), nn.Conv2d(32, 4, 3, 2))
    eager, x = copy.deepcopy(module), torch.randn(24, 3, 32, 32)
    trainer = tenure.Trainer(module, (x, None), loss=info_nce, optimizer=optim.SGD(module.parameters(), 1), budget=2e6)
    assert trainer.plan.total_bytes <= 2e6
    assert re.search(r"`\w+ at test_python_trainer.py:\d+` needs all rows", "".join(trainer.plan.measures))
    assert trainer.step(x) == pytest.approx(
        eager_step(eager, optim.SGD(eager.parameters(), 1), info_nce, x, None), 1e-4
    )
    assert_same_state(trainer, eager, 1e-4)


def test_tied_weights_keywords_and_a_loss_that_reads_the_weights():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head, self.unused = nn.Embedding(11, 8), nn.Linear(8, 11), nn.Linear(2, 2)
            self.head.weight = self.words.weight

        def forward(self, ids, mask):
            return self.head(self.words(ids).cumsum(1) * mask[..., None])

    def loss_of(module):
        return lambda scores, ids: F.cross_entropy(scores.transpose(1, 2), ids) + module.head.weight.square().mean()

    def tokens(length):
        return {"ids": torch.randint(11, [3, length]), "mask": torch.rand(3, length) > 0.2}, torch.randint(
            11, [3, length]
        )

    module = Tied()
    eager = copy.deepcopy(module)
    own, other = (optim.AdamW(it.parameters(), 0.01) for it in (module, eager))
    trainer = tenure.Trainer(module, tokens(5), loss=loss_of(module), optimizer=own, dims={"seq": (2, 16)})
    for x, target in map(tokens, (5, 16, 5)):
        expected = eager_step(lambda x: eager(**x), other, loss_of(eager), x, target)
        assert trainer.step(x, target) == pytest.approx(expected, rel=1e-4)
    assert_same_state(trainer, eager)


def under_no_grad(teacher, student):
    with torch.no_grad():
        teacher.lerp_(student, 0.5)


def through_data(teacher, student):
    teacher.data.mul_(0.5).add_(student.data, alpha=0.5)


def by_assignment(teacher, student):
    teacher.data = (teacher.data + student.data) / 2


@pytest.mark.parametrize("update", [under_no_grad, through_data, by_assignment])
def test_a_teacher_that_follows_its_student(update):
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

        def forward(self, x):
            update(self.teacher.weight, self.student.weight)
            return (self.student(x) - self.teacher(x) - self.student(x.cos()).data).square().mean()

    module, x = Distilled(), torch.randn(5, 4)
    eager = copy.deepcopy(module)
    trainer = tenure.Trainer(module, (x, None), optimizer=optim.SGD(module.parameters(), 0.1))
    for _ in range(3):
        expected = eager_step(eager, optim.SGD(eager.parameters(), 0.1), lambda loss, _: loss, x, None)
        assert trainer.step(x) == pytest.approx(expected, rel=1e-4)
    assert_same_state(trainer, eager)
    module.teacher.requires_grad_()
    with pytest.raises(tenure.TraceError, match="`teacher.weight` is trained, and `forward` also changes it"):
        trainer.step(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": lambda y, _: (y.data.clamp_(0), y.sum())[1]}, "behind autograd's back.*\n.*y.data.clamp_"),
        ({"loss": lambda y, _: (torch.no_grad()(y.clamp_)(0), y.sum())[1]}, "behind autograd's back"),
        ({"loss": lambda y, _: y.sum(1)}, r"one float, not of shape \[8\]"),
        ({"optimizer": optim.SGD(network().parameters())}, "that the module lacks"),
        ({"budget": "4KiB"}, r'cannot fit in 4.0 KiB(.|\n)*try budget="\d+'),
    ],
)
def test_what_cannot_be_trained_is_named(change, message):
    module = network()
    with pytest.raises(tenure.Error, match=message):
        tenure.Trainer(
            module, batch(), **{"loss": F.cross_entropy, "optimizer": optim.SGD(module.parameters())} | change
        )
