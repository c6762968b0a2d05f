"""What a trainer does between the loss and the next step, against the same loop in eager PyTorch."""

import copy

import pytest
import tenure
import torch
from small_jobs import batch, close, eager_step, mlp, same_weights, sgd, trainer_of
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

OPTIMIZERS = {
    "adadelta": lambda it: optim.Adadelta(it, weight_decay=0.1),
    "adafactor": lambda it: optim.Adafactor(it, weight_decay=0.1),
    "adagrad": lambda it: optim.Adagrad(it, 0.1, lr_decay=0.1, initial_accumulator_value=0.2),
    "adamax": lambda it: optim.Adamax(it, 0.01, maximize=True),
    "asgd": lambda it: optim.ASGD(it, 0.1, lambd=0.1, t0=3),
    "nadam": lambda it: optim.NAdam(it, 0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": lambda it: optim.RAdam(it, 0.05, foreach=True),
    "rmsprop": lambda it: optim.RMSprop(it, 0.01, momentum=0.9, centered=True),
    "rprop": optim.Rprop,
}


class Scaled(nn.Module):
    """With a weight of no axes, and one that gets no gradient."""

    def __init__(self):
        super().__init__()
        self.layers, self.scale, self.unused = mlp(nn.LayerNorm(8)), nn.Parameter(torch.tensor(1.5)), nn.Linear(2, 2)

    def forward(self, x):
        return self.layers(x) * self.scale + self.unused(x[:, :2]).detach()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_updates_by_its_own_rule_under_a_schedule(name, traces):
    modules = [Scaled(), Scaled()]
    optimizers = [OPTIMIZERS[name](it.parameters()) for it in modules]
    schedulers = [optim.lr_scheduler.ExponentialLR(it, 0.9) for it in optimizers]
    trainer = trainer_of(modules[0], optimizers[0])
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] *= 0.7
    for seed in range(8):
        close(trainer.step(*batch(seed=seed)), eager_step(modules[1], optimizers[1], *batch(seed=seed)))
        for scheduler in schedulers:
            scheduler.step()
    same_weights(trainer.state_dict(), modules[1])
    torch.testing.assert_close(*(it.state_dict()["state"] for it in optimizers), rtol=1e-3, atol=1e-5)
    # RAdam and ASGD change their formula once.
    assert len(traces) == (3 if name in ("radam", "asgd") else 2)


def test_muon_follows_within_the_rounding_of_its_bfloat16():
    modules, first = [mlp(), mlp()], mlp()
    optimizers = [optim.Muon([it[0].weight, it[2].weight], 0.02) for it in modules]
    trainer = trainer_of(modules[0], optimizers[0])
    for seed in range(3):
        trainer.step(*batch(16, seed))
        eager_step(modules[1], optimizers[1], *batch(16, seed))
    for at in 0, 2:
        got, expected = (it[at].weight - first[at].weight for it in modules)
        assert (got - expected).norm() < 0.03 * expected.norm()


def test_a_traced_optimizer_resumes_from_a_checkpoint_and_survives_a_failed_step():
    modules = [mlp(), mlp()]
    optimizers = [optim.NAdam(it.parameters(), 0.01) for it in modules]
    trainer = trainer_of(modules[0], optimizers[0])
    for _ in range(2):
        eager_step(modules[1], optimizers[1], *batch())
    modules[0].load_state_dict(modules[1].state_dict())
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    with pytest.raises(tenure.InputError, match="NaN"):
        trainer.step(batch()[0] * torch.nan, batch()[1])
    trainer.step(*batch())
    eager_step(modules[1], optimizers[1], *batch())
    same_weights(trainer.state_dict(), modules[1])


@pytest.mark.parametrize("kind", [optim.LBFGS, type("Own", (optim.SGD,), {})])
def test_other_optimizers_are_sent_to_the_backend(kind):
    module = mlp()
    with pytest.raises(tenure.TraceError, match=f'(?s){kind.__name__}.*backend="tenure"'):
        trainer_of(module, kind(module.parameters()))


@pytest.mark.parametrize("make", [lambda it: optim.AdamW(it, 0.01), lambda it: optim.RMSprop(it, 0.003)])
def test_clipping_accumulation_and_an_average_together(make):
    modules = [mlp(nn.Tanh(), nn.BatchNorm1d(8)) for _ in range(2)]
    optimizers = [make(it.parameters()) for it in modules]
    averages = [AveragedModel(it, multi_avg_fn=get_ema_multi_avg_fn(0.7)) for it in modules]
    trainer = trainer_of(modules[0], optimizers[0], clip_grad_norm=0.5, accumulate=3, ema=averages[0])
    for count in range(1, 11):
        x, y = batch(4 if count != 5 else 7, count)
        trainer.step(x, y)
        (F.mse_loss(modules[1](x), y) / 3).backward()
        if count == 4:
            with pytest.raises(tenure.InputError, match="NaN"):
                trainer.step(x * torch.nan, y)
        if count == 7:
            # Another graph, and so another program, in the middle of a sum.
            for module in modules:
                module[2].eval()
        if count % 3 == 0:
            assert clip_grad_norm_(modules[1].parameters(), 0.5) > 0.5
            optimizers[1].step()
            optimizers[1].zero_grad()
            averages[1].update_parameters(modules[1])
    same_weights(modules[0].state_dict(), modules[1])
    same_weights(averages[0].state_dict(), averages[1])


def test_a_limit_that_is_not_reached_changes_nothing():
    module, eager = mlp(), mlp()
    trainer_of(module, clip_grad_norm=1e3).step(*batch())
    eager_step(eager, sgd(eager), *batch())
    same_weights(module.state_dict(), eager)


@pytest.mark.parametrize("options", [{}, {"avg_fn": get_ema_avg_fn(0.6), "use_buffers": True}], ids=["swa", "buffers"])
def test_an_averaged_model_moves_by_its_own_function(options):
    modules = [mlp(nn.BatchNorm1d(8).requires_grad_(False)) for _ in range(2)]
    averages, optimizer = [AveragedModel(it, **options) for it in modules], sgd(modules[1])
    trainer = trainer_of(modules[0], ema=averages[0])
    for seed in range(4):
        trainer.step(*batch(seed=seed))
        eager_step(modules[1], optimizer, *batch(seed=seed))
        averages[1].update_parameters(modules[1])
    same_weights(averages[0].state_dict(), averages[1])


def test_a_copy_with_a_decay_averages_all_floats_and_stays_on_the_device(moved):
    module, average, eager, expected = (mlp(nn.BatchNorm1d(8)) for _ in range(4))
    for each in module, average:
        each[0].register_buffer("mask", torch.tensor([0, -torch.inf]), persistent=False)
    trainer, optimizer = trainer_of(module, ema=(average, 0.8)), sgd(eager)
    for seed in range(4):
        moved.clear()
        trainer.step(*batch(seed=seed))
        eager_step(eager, optimizer, *batch(seed=seed))
        for old, new in zip(expected.state_dict().values(), eager.state_dict().values()):
            old.lerp_(new, 0.2) if old.is_floating_point() else old.copy_(new)
    assert not moved and average[0].mask.tolist() == [0, -torch.inf]
    same_weights(average.state_dict(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda it: {"accumulate": 0}, "from 1 up"),
        (lambda it: {"clip_grad_norm": -1}, "above 0"),
        (lambda it: {"ema": it}, "a copy of the module and a decay"),
        (lambda it: {"ema": (it, 0.9)}, "deepcopy"),
        (lambda it: {"ema": (mlp().bfloat16(), 0.9)}, "another type"),
    ],
)
def test_a_wrong_recipe_is_refused(options, message):
    module = mlp()
    with pytest.raises(tenure.InputError, match=message):
        trainer_of(module, **options(module))


def test_what_is_trained_cannot_change_within_a_sum():
    module = mlp()
    trainer = trainer_of(module, accumulate=2)
    trainer.step(*batch())
    module[0].requires_grad_(False)
    with pytest.raises(tenure.TraceError, match="right after an update"):
        trainer.step(*batch())


@pytest.mark.parametrize("make", [optim.AdamW, optim.RMSprop, lambda it, lr: optim.SGD(it, lr, 0.9)])
def test_a_bfloat16_module_trains_and_its_checkpoint_has_all_digits(make):
    def start():
        module = mlp().bfloat16()
        return module, make(module.parameters(), 0.01)

    steps = [[it.bfloat16() for it in batch(16, seed)] for seed in range(6)]
    (eager, optimizer), (whole, its), (resumed, own) = start(), start(), start()
    trainers = [
        tenure.Trainer(it, steps[0], loss=F.mse_loss, optimizer=of) for it, of in ((whole, its), (resumed, own))
    ]
    for count, step in enumerate(steps):
        if count == 3:
            resumed.load_state_dict(whole.state_dict())
            own.load_state_dict(copy.deepcopy(its.state_dict()))
        for trainer in trainers[: 1 + (count >= 3)]:
            trainer.step(*step)
        eager_step(eager, optimizer, *step)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    got, expected = (it[0].weight.float() - start()[0][0].weight.float() for it in (whole, eager))
    assert (got - expected).norm() < 0.15 * expected.norm()
