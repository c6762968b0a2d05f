"""What `forward` and its hooks write is written by each call, and what cannot be followed is refused."""

import collections
import copy
import functools
import itertools
import logging
import pickle
import random
import time

import numpy as np
import pytest
import tenure
import torch
from harness import of
from small_jobs import batch, close, eager_step, mlp, same_weights, sgd, trainer_of
from torch import nn
from torch.nn import functional as F


def test_hooks_collect_real_features_at_each_call(traces):
    module, listed, named = mlp(), [], {}
    module[0].register_forward_hook(lambda _, __, y: listed.append(y.detach()))
    module[1].register_forward_hook(lambda _, x, y: named.update(pair=(x[0], y)))
    model = tenure.compile(module, batch()[0])
    assert listed == [] and named == {}
    for count, rows in enumerate([4, 4, 6, 4, 7], 1):
        traces.clear(), model(x := batch(rows, count)[0])
        expected = F.linear(x, module[0].weight, module[0].bias).detach()
        torch.testing.assert_close([listed[-1], named["pair"]], [expected, (expected, expected.tanh())])
        assert len(listed) == count and (count < 4 or not traces)


@pytest.mark.parametrize("make", [lambda: collections.defaultdict(list), lambda: [[], []]])
def test_lists_in_a_container_are_appended_to_without_a_trace(make, traces):
    module, log, x = mlp(), make(), batch()[0]
    for key in (0, 1):
        module[key].register_forward_hook(lambda _, __, y, key=key: log[key].append(y))
    model = tenure.compile(module, x)
    model(x), model(x), traces.clear(), model(x), module(x)
    torch.testing.assert_close([log[0][:3], log[1][:3]], [log[0][3:] * 3, log[1][3:] * 3])
    assert not traces


def test_a_list_in_a_dict_is_followed_where_it_is_read_too():
    def function(x):
        log["sums"].append(x.sum())
        return x * len(same["sums"])

    log = same = {"sums": []}
    model = tenure.compile(of(function), torch.ones(1))
    assert [model(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


def test_a_functions_cache_keeps_no_tensor_of_the_trace():
    triangle = functools.cache(lambda size: torch.ones(size, size).tril())
    module, x = of(lambda x: x @ triangle(4)), batch()[0]
    close(tenure.compile(module, x)(x), x @ torch.ones(4, 4).tril())
    assert type(module(x)) is torch.Tensor


def test_a_loss_reads_what_a_hook_has_collected(traces):
    def run(make_step):
        module, seen = mlp(), []
        module[0].register_forward_hook(lambda _, __, y: seen.append(y))

        def loss(output, target):
            return F.mse_loss(output, target) + seen.pop().square().mean()

        step = make_step(module, loss)
        traces.clear()
        return [step(*batch(seed=seed)) for seed in range(3)], seen

    got = run(lambda module, loss: trainer_of(module, loss=loss).step)
    assert not traces
    torch.testing.assert_close(
        got, run(lambda it, loss: lambda x, y: eager_step(it, sgd(it), x, y, loss)), rtol=1e-4, atol=0
    )


class Keeping(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layer, self.cell = function, nn.Linear(4, 2), nn.LSTMCell(4, 2)
        self.state, self.steps, self.recent = None, 0, collections.deque([torch.zeros(4, 2)] * 2, maxlen=2)
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        return self.function(self, x, self.layer(x))


def recurrent(self, x, y):
    hidden, cell = self.cell(x, self.state)
    self.state = hidden.detach(), cell.detach()
    return y + hidden


def warming_up(self, x, y):
    self.steps += 1
    return y * min(1.0, self.steps / 3)


def distribution(self, x, y):
    self.state = torch.distributions.Normal(y, 1.0, validate_args=False)
    return self.state.log_prob(x[:, :2])


def windowed(self, x, y):
    self.recent.append(y.detach())
    return y + sum(self.recent)


def initialised_from_data(self, x, y):
    if not self.is_ready:
        self.state = y.detach().mean(0)
        self.is_ready.fill_(True)
    return y - self.state


def talkative(self, x, y):
    start = time.time()
    logging.getLogger("model").warning("a batch of %d", len(x))
    print(f"{time.time() - start:.1f} s", np.random.RandomState(0).rand())
    return y


@pytest.mark.parametrize("function", [recurrent, warming_up, distribution, windowed, initialised_from_data, talkative])
def test_state_in_attributes_follows_eager_pytorch(function, traces):
    module, eager = Keeping(function), Keeping(function)
    trainer = trainer_of(module)
    for seed in range(6):
        traces.clear()
        close(trainer.step(*batch(seed=seed)), eager_step(eager, sgd(eager), *batch(seed=seed)))
        assert seed < 4 or not traces
    kept = [(getattr(it.state, "loc", it.state), it.steps, [*it.recent], it.state_dict()) for it in (module, eager)]
    torch.testing.assert_close(*kept, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_weights_that_hooks_compute_are_trained(norm):
    def made():
        module = mlp()
        norm(module[0])
        return module

    module, eager = made(), made()
    trainer = trainer_of(module)
    for _ in range(3):
        close(trainer.step(*batch()), eager_step(eager, sgd(eager), *batch()))
    close(module[0].weight.detach(), eager[0].weight.detach())
    same_weights(module.state_dict(), eager)


def test_a_step_that_fails_writes_nothing():
    module, (x, y) = Keeping(warming_up), batch()
    optimizer = torch.optim.Adam(module.parameters())
    trainer = trainer_of(module, optimizer)
    with pytest.raises(tenure.InputError, match="NaN"):
        trainer.step(x * torch.nan, y)
    assert module.steps == 0 and not optimizer.state
    trainer.step(x, y)
    assert module.steps == 1 and list(optimizer.state) == [*module.layer.parameters()]


def test_an_artifact_refuses_state_that_it_has_no_place_for():
    with pytest.raises(tenure.TraceError, match="keeps state in `steps`"):
        pickle.dumps(tenure.compile(Keeping(warming_up), batch()[0]))


def written(x):
    x["sum"] = x.pop("part").relu_() + x["list"][0]
    x["list"].append(x["sum"] * 2)
    return x["sum"] + 1


@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy])
def test_writes_to_arguments_reach_the_caller_also_from_an_artifact(kind):
    def given(kind):
        part = kind(batch()[0])
        return part, {"part": part, "list": [kind(batch(seed=2)[0])]}

    model, expected = tenure.compile(of(written), given(kind)[1:]), given(torch.clone)
    written(expected[1])
    for same in (model, pickle.loads(pickle.dumps(model))):
        first = (got := given(kind))[1]["list"][0]
        same(got[1])
        assert got[1]["list"][0] is first
        torch.testing.assert_close(torch.utils._pytree.tree_map(torch.as_tensor, got), expected)


def test_a_write_to_arguments_that_share_memory_is_refused():
    x = batch()[0]
    model = tenure.compile(of(lambda it: it[0].relu_() + it[1]), [x, x])
    with pytest.raises(tenure.InputError, match="changes `x.0` in place, and `x.1` shares its memory"):
        model([x, x])


GENERATOR, OWN, COUNTER = np.random.default_rng(0), random.Random(0), itertools.count()
draw = random.random
UNFOLLOWED = {
    "random.uniform": lambda y: y * random.uniform(0, 1),
    "np.random.permutation": lambda y: y[np.random.permutation(4)],
    "GENERATOR.normal": lambda y: y + GENERATOR.normal(),
    "OWN.choice": lambda y: OWN.choice([y, -y]),
    "draw": lambda y: y if draw() < 0.999 else -y,
    "default_rng": lambda y: y + np.random.default_rng().normal(),
    "time.time": lambda y: y * (time.time() % 1),
    "next": lambda y: y * next(COUNTER),
    "manual_seed": lambda y: (torch.manual_seed(0), F.dropout(y))[1],
    "generator=": lambda y: y + torch.randn(4, 2, generator=torch.default_generator),
    "backward": lambda y: (y.sum().backward(), y)[1],
    "register_hook": lambda y: (y.register_hook(torch.neg), y)[1],
}


@pytest.mark.parametrize("words", UNFOLLOWED)
def test_what_cannot_be_followed_is_refused_with_its_line_and_a_way_out(words):
    with pytest.raises(tenure.TraceError, match=rf"\n  at {__file__}:\d+: .{words}.: lambda.*\n  \w+"):
        trainer_of(mlp().append(of(UNFOLLOWED[words])))


@pytest.mark.parametrize(
    "add",
    [
        lambda module, _, hook: module[0].bias.register_hook(hook),
        lambda module, _, hook: module[0].bias.register_post_accumulate_grad_hook(hook),
        lambda module, _, hook: module[2].register_full_backward_hook(hook),
        lambda module, _, hook: module[2].register_full_backward_pre_hook(hook),
        lambda _, optimizer, hook: optimizer.register_step_post_hook(hook),
    ],
)
def test_a_gradient_hook_is_refused_for_as_long_as_it_is_there(add):
    module, eager = mlp(), mlp()
    trainer = trainer_of(module, optimizer := sgd(module))
    handle = add(module, optimizer, lambda *_: None)
    with pytest.raises(tenure.TraceError, match=rf"has a hook.*\n  at {__file__}:\d+: handle = add"):
        trainer.step(*batch())
    handle.remove()
    close(trainer.step(*batch()), eager_step(eager, sgd(eager), *batch()))


def test_a_weight_of_the_optimisers_that_is_used_before_the_step_is_refused():
    module, (x, y) = mlp(), batch()
    module.gate = torch.ones(2)
    trainer = trainer_of(module, loss=lambda output, target: F.mse_loss(output * module.gate, target))
    with pytest.raises(tenure.TraceError, match=rf"`input` comes from a weight.*\n  at {__file__}.*\n.*detach it"):
        trainer.step(x @ module[0].weight[:4], y)
    module.gate = module[2].bias.sigmoid()
    with pytest.raises(tenure.TraceError, match="`gate` comes from a weight"):
        trainer.step(x, y)


@pytest.mark.parametrize("where", ["before the step", "in the loss"])
def test_another_optimiser_is_refused_only_where_it_would_miss_the_steps_gradients(where):
    other, (x, y) = nn.Linear(2, 2), batch()
    optimizer, is_before = sgd(other), where == "before the step"
    trainer = trainer_of(mlp(), loss=F.mse_loss if is_before else lambda it, target: F.mse_loss(other(it), target))
    trainer.step(x, other(y) if is_before else y)
    eager_step(other, optimizer, y, y)
    optimizer.zero_grad(), trainer.step(x, other(y) if is_before else y)
    with pytest.raises(tenure.TraceError, match=rf"has no gradients.*\n  at {__file__}:\d+: optimizer.step"):
        optimizer.step()


def test_a_resumed_run_with_dropout_is_the_unbroken_one():
    def start():
        module = mlp(nn.Dropout(0.5))
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        return module, optimizer, trainer_of(module, optimizer)

    module, optimizer, trainer = start()
    trainer.step(*batch())
    checkpoint = copy.deepcopy((module.state_dict(), optimizer.state_dict(), torch.get_rng_state()))
    unbroken = [trainer.step(*batch()) for _ in range(3)]
    module, optimizer, trainer = start()
    module.load_state_dict(checkpoint[0]), optimizer.load_state_dict(checkpoint[1]), torch.set_rng_state(checkpoint[2])
    assert [trainer.step(*batch()) for _ in range(3)] == unbroken


def test_a_step_that_draws_nothing_leaves_torchs_generator_alone():
    trainer = trainer_of(mlp())
    before = torch.get_rng_state()
    trainer.step(*batch())
    assert torch.equal(torch.get_rng_state(), before)
