"""A model or a trainer that the script drops leaves the device at once, without Python's collector of cycles."""

import gc
import random
import weakref

import pytest
import tenure
import torch
from small_jobs import batch, ctrl_c_after, eager_step, mlp, same_weights, trainer_of
from torch import nn
from torch.nn import functional as F

SETTINGS = ["plain", "scaled"]


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_trainer_that_is_dropped_leaves_ordinary_trained_tensors():
    module, eager = mlp(), mlp()
    optimizer, expected = (torch.optim.Adam(it.parameters()) for it in (module, eager))
    trainer_of(module, optimizer).step(*batch()), eager_step(eager, expected, *batch())
    assert {type(it) for it in module.parameters()} == {nn.Parameter}
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])
    same_weights(module.state_dict(), eager)
    weight = weakref.ref(module[0].weight)
    del module, optimizer
    gc.collect()
    assert weight() is None


def test_a_model_that_is_dropped_is_freed_whatever_its_code_can_reach():
    class Experiment(nn.Linear):
        def forward(self, x):
            return super().forward(x) * len(SETTINGS)

        def loss(self, output, target):
            return F.mse_loss(output, target)

    def made():
        experiment = Experiment(4, 2)
        experiment.trainer = trainer_of(experiment, loss=experiment.loss)
        experiment.trainer.step(*batch(3))
        return experiment

    globals()["unnamed"] = made()
    gone, later = weakref.ref(globals()["unnamed"].trainer), made()
    del globals()["unnamed"]
    gc.collect()
    assert gone() is None and later.trainer


class Switched(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.setting, self.scale = "plain", 1.0

    def forward(self, x):
        assert self.setting in ("branches", "draws", *SETTINGS)
        if self.setting == "branches" and x.sum() > 0:
            return x
        return super().forward(x) * (random.random() if self.setting == "draws" else self.scale)


def step_or_call(rows):
    x, y = batch(rows)
    return compiled.step(x, y) if isinstance(compiled, tenure.Trainer) else compiled(x)


def call_once(_):
    step_or_call(4)


def call_with_other_batches(_):
    step_or_call(3), step_or_call(9)


def change_a_number(module):
    for module.scale in (2.0, 3.0):
        step_or_call(4)


def fail_to_trace(module):
    for module.setting in ("branches", "draws"):
        with pytest.raises(tenure.TraceError):
            step_or_call(4)


def interrupt(_):
    with pytest.raises(KeyboardInterrupt), ctrl_c_after("after_run"):
        step_or_call(4)


@pytest.mark.parametrize("use", [call_once, call_with_other_batches, change_a_number, fail_to_trace, interrupt])
@pytest.mark.parametrize("trains", [False, True])
def test_deleting_the_scripts_variable_frees_the_device(trains, use):
    # A global beside the module's class, as in a script, so that each trace passes it by.
    global compiled
    module = Switched()
    compiled = trainer_of(module) if trains else tenure.compile(module, batch()[0])
    use(module)
    assert type(module.weight) is not nn.Parameter
    gone = weakref.ref(compiled)
    del compiled
    # A weight is watched for as long as its copy is on the device.
    assert gone() is None and type(module.weight) is nn.Parameter


def test_tracing_keeps_none_of_the_callers_variables():
    def job():
        dataset = torch.zeros(3)
        trainer_of(mlp()).step(*batch())
        return weakref.ref(dataset)

    assert job()() is None
