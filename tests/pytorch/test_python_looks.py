"""However a script looks at its tensors it sees the present values, and they move only then."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import tenure
import torch
from small_jobs import batch, close, ctrl_c_after, eager_step, mlp, same_weights, script, sgd, trainer_of
from torch import nn
from torch.nn import functional as F


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def becomes_data(tensor):
    other = nn.Parameter(torch.empty(0))
    other.data = tensor
    return other.data


LOOKS = {
    "data": lambda it: it[0].weight.data,
    "tensor": lambda it: torch.tensor(it[0].weight),
    "as_tensor": lambda it: torch.as_tensor(it[0].weight, dtype=torch.float64).float(),
    "parameter": lambda it: nn.Parameter(it[0].weight),
    "becomes data": lambda it: becomes_data(it[0].weight),
    "list": lambda it: torch.tensor(it[0].weight.tolist()),
    "keyword": lambda it: torch.cat(tensors=[it[0].weight]),
    "deepcopy": lambda it: copy.deepcopy(it)[0].weight,
    "buffer": lambda it: copy.deepcopy(it[1].running_var),
    "pickle": lambda it: pickle.loads(pickle.dumps(it))[1].running_mean,
    "save": lambda it: saved(it)[0].weight,
    "safetensors": lambda it: safetensors.torch.load(safetensors.torch.save(it.state_dict()))["0.weight"],
    "average": lambda it: torch.optim.swa_utils.AveragedModel(it).module[0].weight,
    "double": lambda it: it.double()[0].weight,
    "forward": lambda it: it.eval()(batch()[0]),
    "export": lambda it: torch.export.export(it.eval(), batch()[:1]).module()(batch()[0]),
    "dynamo": lambda it: torch.compile(it.eval(), backend="eager")(batch()[0]),
    "compile": lambda it: tenure.compile(it, batch()[0])(batch()[0]),
    "inference_mode": lambda it: torch.inference_mode()(it[0].weight.clone)(),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("look", LOOKS)
def test_a_look_sees_the_trained_values(look):
    module, eager = mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8))
    trainer = trainer_of(module)
    trainer.step(*batch()), eager_step(eager, sgd(eager), *batch())
    got, expected = LOOKS[look](module), LOOKS[look](eager)
    close(got.detach(), expected.detach())
    assert type(got) is type(expected)


EDITS = {
    "data": lambda it: it.weight.data.mul_(2),
    "assigned data": lambda it: setattr(it.weight, "data", torch.ones(8, 4)),
    "numpy": lambda it: np.negative(it.weight.detach().numpy(), out=it.weight.detach().numpy()),
    "init": lambda it: nn.init.eye_(it.weight),
    "foreach": lambda it: torch.no_grad()(torch._foreach_mul_)([*it.parameters()], 0.5),
    "out": lambda it: torch.no_grad()(torch.ones)(8, out=it.bias),
    "replaced": lambda it: it.load_state_dict({"weight": torch.ones(8, 4), "bias": torch.ones(8)}, assign=True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts_from_the_next_call_and_needs_no_trace(edit, traces):
    module, eager, (x, y) = mlp(), mlp(), batch()
    optimizer, trainer, model = sgd(eager), trainer_of(module), tenure.compile(module, x)
    trainer.step(x, y), eager_step(eager, optimizer, x, y), model(x), traces.clear()
    EDITS[edit](module[0]), EDITS[edit](eager[0])
    close(model(x), eager(x).detach())
    assert not traces
    close(trainer.step(x, y), eager_step(eager, optimizer, x, y))
    close(model(x), eager(x).detach())
    same_weights(module.state_dict(), eager)


def from_numpy(layer):
    layer.weight = nn.Parameter(torch.from_numpy(array := layer.weight.detach().numpy().copy()))
    return array


@pytest.mark.parametrize(
    "hold",
    [
        lambda it: it.weight.data,
        lambda it: it.weight.detach().numpy(),
        lambda it: it.weight.detach()[2:],
        from_numpy,
        lambda it: becomes_data(it.weight),
        lambda it: torch.from_dlpack(torch.utils.dlpack.to_dlpack(it.weight)),
    ],
)
def test_another_holder_of_the_memory_is_kept_in_step(hold):
    module, eager, (x, y) = mlp(), mlp(), batch()
    trainer = None if hold is from_numpy else trainer_of(module)
    held, expected = hold(module[0]), hold(eager[0])
    trainer = trainer or trainer_of(module)
    for _ in range(2):
        close(trainer.step(x, y), eager_step(eager, sgd(eager), x, y))
        close(held, expected)
        held[0] = expected[0] = 1


class Positioned(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp(nn.BatchNorm1d(8)))
        self.register_buffer("table", torch.ones(8, 2).view(1, 8, 2))
        self.register_buffer("order", torch.arange(2).expand(1, -1))

    def forward(self, x):
        return super().forward(x)[:, self.order[0]] + self.table[0, : len(x)]


def test_a_loop_that_never_looks_moves_nothing(moved, tmp_path):
    module, (x, y) = Positioned(), batch()
    safetensors.torch.save_file(module[0].state_dict(), tmp_path / "first.safetensors")
    module[0].load_state_dict(safetensors.torch.load_file(tmp_path / "first.safetensors"), assign=True)
    module[3].weight.detach().numpy()
    optimizer = torch.optim.AdamW(module.parameters())
    schedule, trainer = torch.optim.lr_scheduler.StepLR(optimizer, 1), trainer_of(module, optimizer)
    moved.clear()
    for rows in (4, 3, 4):
        module.train(), optimizer.zero_grad()
        trainer.step(x[:rows].to(next(module.parameters()).device), y[:rows]), schedule.step()
        module.eval(), trainer.predict(x)
    assert moved == []
    module[0].bias.sum(), trainer.step(x, y)
    assert "0.bias" in moved


def test_only_what_is_looked_at_moves_and_only_while_it_is_held(moved):
    module, (x, y) = mlp(), batch()
    trainer = trainer_of(module)
    trainer.step(x, y), moved.clear()
    held = module[0].bias.data
    trainer.step(x, y)
    del held
    trainer.step(x, y)
    assert set(moved) == {"0.bias"}
    moved.clear(), trainer.step(x, y)
    assert moved == []


def test_a_trainers_state_dict_is_a_copy():
    module = mlp()
    trainer = trainer_of(module)
    first = trainer.state_dict()
    trainer.step(*batch())
    same_weights(first, mlp())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_eager_gradients_reach_a_watched_weight():
    module = mlp()
    model = tenure.compile(module, batch()[0])
    Doubled.apply(module[0].bias).sum().backward()
    model(batch()[0])
    torch.as_tensor(module[0].bias, dtype=torch.float64).sum().backward()
    close(module[0].bias.grad, torch.full([8], 3.0))


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_clipping_that_is_left_in_is_refused_with_its_line(when, is_held):
    module = mlp()
    held, optimizer = is_held and module.state_dict(), sgd(module)
    trainer = trainer_of(module, optimizer)
    if when == "after":
        trainer.step(*batch())
    optimizer.zero_grad(), module.zero_grad(), optimizer.step()
    with pytest.raises(tenure.TraceError, match=rf"read or clipped\n  at {__file__}:\d+: nn.utils.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    with pytest.raises(tenure.TraceError, match="gradients never leave the device"):
        module[0].weight.grad.norm()
    del held


def test_a_gan_of_two_trainers_follows_eager_pytorch(traces):
    def losses(make_step):
        torch.manual_seed(0)
        generator, critic = mlp(), nn.Sequential(nn.Linear(2, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
        first, second = (torch.optim.Adam(it.parameters(), 0.01, (0.5, 0.9), 1e-3) for it in (generator, critic))
        fool = make_step(generator, first, lambda fake, _: F.softplus(-critic(fake).square()).mean(), batch())
        judge = make_step(
            critic, second, lambda real, z: (critic(generator(z).detach()) ** 3 - real.sin()).mean(), batch()[::-1]
        )
        found = []
        for seed in range(4):
            made = len(traces)
            found += [judge(*batch(seed=seed)[::-1]), fool(*batch(seed=seed))]
        assert len(traces) == made
        return found, {**generator.state_dict(prefix="g."), **critic.state_dict()}

    got = losses(lambda it, own, loss, example: tenure.Trainer(it, example, loss=loss, optimizer=own).step)
    expected = losses(lambda it, own, loss, _: lambda x, y: eager_step(it, own, x, y, loss))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


def test_a_thread_that_reads_the_weights_meanwhile_changes_nothing():
    module, eager, is_done = mlp(), mlp(), threading.Event()
    trainer = trainer_of(module)

    def read():
        while not is_done.wait(0.0005):
            [it.detach().norm() for it in module.parameters()]

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            for seed in range(100):
                trainer.step(*batch(seed=seed)), eager_step(eager, sgd(eager), *batch(seed=seed))
        finally:
            is_done.set()
        reading.result()
    same_weights(module.state_dict(), eager)


@pytest.mark.parametrize("place", ["changed_on", "count_step", "_swap_with", "_stop"])
def test_ctrl_c_in_the_middle_of_the_bookkeeping_loses_nothing(place):
    module, eager = mlp(), mlp()
    optimizer, expected = (torch.optim.Adam(it.parameters(), 0.01) for it in (module, eager))
    trainer = trainer_of(module, optimizer)
    module.state_dict()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(place):
        trainer.step(*batch()), module.state_dict()
    trainer.step(*batch())
    for _ in range(2):
        eager_step(eager, expected, *batch())
    same_weights(module.state_dict(), eager)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


def test_a_signals_handler_can_save_a_checkpoint_and_never_hangs():
    script("""
import copy, faulthandler, signal, pytest, torch, tenure
faulthandler.dump_traceback_later(200, exit=True)
module, x, saved = torch.nn.Linear(1, 1), torch.ones(1, 1), []
trainer = tenure.Trainer(module, (x, None), loss=torch.sum, optimizer=torch.optim.SGD(module.parameters()))
trainer.predict(x.expand(2, 1))

def predict_through(number, timer):
    trainer.step(x)
    signal.signal(number, lambda *_: saved.append(copy.deepcopy(module.weight)))
    signal.setitimer(timer, 0.05)
    trainer.predict(x.expand(5000, 1))

predict_through(signal.SIGALRM, signal.ITIMER_REAL)
assert saved == [module.weight]
with pytest.raises(tenure.DeviceError, match="set a flag"):
    predict_through(signal.SIGPROF, signal.ITIMER_PROF)
""")


def test_a_forked_child_is_refused_whatever_needs_the_device():
    script("""
import os, sys, torch, tenure
module, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
trainer = tenure.Trainer(module, (x, None), loss=torch.sum, optimizer=torch.optim.SGD(module.parameters()))
trainer.step(x)
assert len(list(torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context="fork"))) == 2
if os.fork():
    trainer.step(x)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
for use in (lambda: trainer.step(x), module.state_dict, lambda: tenure.compile(torch.nn.ReLU(), x)):
    try:
        use()
        sys.exit("no error")
    except tenure.DeviceError as error:
        assert "spawn" in str(error)
del trainer, use
os._exit(0)
""")
