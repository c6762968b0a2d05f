"""Whatever Python value a trace has read may change between calls, and a number may do so at every step."""

import argparse
import collections
import copy
import dataclasses
import functools
import math
import multiprocessing
import os
import pickle
import sys
import types
import weakref
from math import cos

import numpy as np
import pytest
import tenure
import torch
import torchvision
import transformers
from harness import TENURE, execute, of
from small_jobs import batch, close, eager_step, mlp, same_weights, sgd, trainer_of
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

SETTINGS = types.ModuleType("settings")
SCALE = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def in_global(monkeypatch):
    return lambda x: x * SCALE, lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)


def in_another_module(monkeypatch):
    SETTINGS.scale = 1.0
    return lambda x: x * SETTINGS.scale, lambda: setattr(SETTINGS, "scale", 3.0)


def in_closure(_):
    name = "sin"

    def change():
        nonlocal name
        name = "cos"

    return lambda x: getattr(torch, name)(x), change


def in_nested_containers(_):
    options = {"scales": [(1.0, 2.0)]}
    return lambda x: x * options["scales"][0][1], lambda: options["scales"].insert(0, (0.0, 5.0))


def in_class(_):
    config = type("Config", (), {"scale": 1.0})
    own = config()
    return lambda x: x * own.scale, lambda: setattr(config, "scale", 3.0)


def in_slot(_):
    own = Slotted()
    return lambda x: x * own.scale, lambda: setattr(own, "scale", 3.0)


def under_a_computed_name(_):
    own = argparse.Namespace(scale0=1.0)
    return lambda x: x * getattr(own, f"scale{x.ndim - 2}"), lambda: setattr(own, "scale0", 3.0)


def absent_at_first(_):
    own = argparse.Namespace()
    return lambda x: x * getattr(own, "scale", 1.0), lambda: setattr(own, "scale", 3.0)


def spread_as_keywords(_):
    own = argparse.Namespace(lambd=0.1)
    return lambda x: F.softshrink(x, **own.__dict__), lambda: setattr(own, "lambd", 0.9)


def in_partial(_):
    function = functools.partial(torch.clamp, min=0.0)
    return function, lambda: function.keywords.update(min=0.5)


def behind_a_weak_reference(_):
    own = argparse.Namespace(scale=1.0)
    reference = weakref.ref(own)
    return lambda x: x * reference().scale, lambda: setattr(own, "scale", 3.0)


def in_array(_):
    scales = np.ones(4, np.float32)
    return lambda x: x * torch.from_numpy(scales), lambda: scales.fill(3)


def in_set(_):
    active = {"a"}
    return lambda x: x * len(active), lambda: active.add("b")


def in_the_order_of_a_dict(_):
    scales = {"a": 1.0, "b": 3.0}
    return lambda x: x * next(iter(scales.values())), lambda: scales.update(a=scales.pop("a"))


def in_the_order_of_an_ordered_dict(_):
    scales = collections.OrderedDict(a=1.0, b=3.0)
    return lambda x: x * next(iter(scales.values())), lambda: scales.move_to_end("a")


def in_environment(monkeypatch):
    return lambda x: x * float(os.environ.get("TEST_SCALE", "1")), lambda: monkeypatch.setenv("TEST_SCALE", "3")


def in_float_tensor(_):
    scales = torch.ones(4)
    return lambda x: x * scales, lambda: scales.mul_(3)


def in_integer_tensor(_):
    order = torch.arange(4)
    return lambda x: x[:, order], lambda: order.copy_(order.flip(0))


def in_flag_tensor(_):
    flag = torch.tensor(True)
    return lambda x: x * 2 if flag else x, flag.logical_not_


def in_shared_memory(_):
    own = multiprocessing.Value("d", 1.0)
    return lambda x: x * own.value, lambda: setattr(own, "value", 3.0)


def on_a_tensor(_):
    scales = torch.ones(4)
    return lambda x: x * scales * getattr(scales, "mask", 1), lambda: setattr(scales, "mask", torch.arange(4.0))


def replaced_class(_):
    layer = nn.Tanh()
    return layer, lambda: setattr(layer, "__class__", nn.Sigmoid)


def reloaded_code(_):
    def function(x):
        return x.sin()

    return function, lambda: setattr(function, "__code__", (lambda x: x.cos()).__code__)


def patched_layer(monkeypatch):
    return nn.Tanh(), lambda: monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.cos())


def patched_function(monkeypatch):
    return nn.ReLU(), lambda: monkeypatch.setattr(F, "relu", lambda x, inplace: x.cos())


def replaced_layer(_):
    layers = nn.Sequential(nn.Tanh())
    return layers, lambda: layers.__setitem__(0, nn.Sigmoid())


def replaced_method(_):
    layer = nn.Tanh()
    return layer, lambda: setattr(layer, "forward", torch.sigmoid)


def added_hook(_):
    layer = nn.Tanh()
    return layer, lambda: layer.register_forward_hook(lambda _, __, y: -y)


def tied_later(_):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    return lambda x: second(first(x)), lambda: setattr(second, "weight", first.weight)


def pruned(_):
    layer = nn.Linear(4, 4)
    return layer, lambda: prune.l1_unstructured(layer, "weight", 0.5)


def parametrized(_):
    layer = nn.Linear(4, 4)
    return layer, lambda: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())


@pytest.mark.parametrize(
    "case",
    [
        *(in_global, in_another_module, in_closure, in_nested_containers, in_class, in_slot, under_a_computed_name),
        *(absent_at_first, spread_as_keywords, in_partial, behind_a_weak_reference, in_array, in_set, in_environment),
        *(in_the_order_of_a_dict, in_the_order_of_an_ordered_dict),
        *(in_float_tensor, in_integer_tensor, in_flag_tensor, in_shared_memory, on_a_tensor),
        *(replaced_class, reloaded_code, patched_layer, patched_function),
        *(replaced_layer, replaced_method, added_hook, tied_later, pruned, parametrized),
    ],
)
def test_a_change_counts_from_the_next_call(case, monkeypatch, traces):
    (function, change), x = case(monkeypatch), batch()[0]
    model = tenure.compile(of(function), x)
    before, planned = model(x), model.plan.total_bytes
    assert len(traces) <= 2
    change()
    close(model(x), function(x).detach())
    assert not torch.allclose(model(x), before) and model.plan.total_bytes == planned
    traces.clear(), model(x)
    assert not traces


def test_a_target_file_is_read_once(tmp_path):
    card, own, x = tmp_path / "card.json", argparse.Namespace(function=torch.relu), batch()[0]
    card.write_text(execute(TENURE, "devices", "--describe").stdout)
    model = tenure.compile(of(lambda x: own.function(x)), x, target=card)
    close(model(x), x.relu())
    card.unlink()
    own.function = torch.tanh
    close(model(x), x.tanh())


def test_a_set_that_replaced_an_equal_one_is_followed(traces):
    own, x = argparse.Namespace(active={"a"}), batch()[0]
    model = tenure.compile(of(lambda x: x * len(own.active)), x)
    model(x), traces.clear()
    own.active = {"a"}
    close(model(x), x)
    assert not traces
    own.active.add("b")
    close(model(x), 2 * x)


def test_a_function_that_torch_wraps_while_tracing_has_not_changed(traces):
    trainer = trainer_of(mlp(torchvision.ops.StochasticDepth(0.1, "row")))
    traces.clear(), trainer.step(*batch()), trainer.predict(batch()[0])
    assert not traces


def test_a_model_runs_as_under_no_grad():
    x = batch()[0]
    close(tenure.compile(of(lambda x: -x if torch.is_grad_enabled() else x), x)(x), x)


def test_a_number_that_turns_into_a_float_keeps_its_fraction():
    own, x = argparse.Namespace(halvings=1), batch()[0]
    model = tenure.compile(of(lambda x: x * torch.tensor(2**-own.halvings)), x)
    for own.halvings in (0, 1, 2):
        close(model(x), x / 2**own.halvings)


def test_a_table_that_forward_makes_anew_for_each_length():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) != x.shape[1]:
                self.table = torch.arange(x.shape[1]).cos()
            return x * self.table

    model = tenure.compile(Cached(), torch.ones(2, 8), dims={"seq": (1, 8)})
    for length in (8, 6, 6, 4, 4, 8):
        close(model(torch.ones(2, length)), Cached()(torch.ones(2, length)))


def test_a_layer_that_only_another_batch_trains():
    class Choosing(nn.ModuleList):
        def forward(self, x):
            return self[len(x) % 2](x)

    module, eager = (Choosing([mlp(), mlp()]) for _ in range(2))
    trainer = trainer_of(module)
    for rows in (4, 3, 4, 3):
        close(trainer.step(*batch(rows)), eager_step(eager, sgd(eager), *batch(rows)))
    same_weights(module.state_dict(), eager)


def test_a_refused_call_with_a_new_shape_leaves_the_model_usable():
    scales, x = torch.ones(4), batch()[0].numpy()
    model = tenure.compile(of(lambda x: x.mul_(scales) if len(x) == 3 else -x), x)
    with pytest.raises(tenure.InputError, match="read-only"):
        model(np.broadcast_to(x[0], [3, 4]))
    close(model(x), -x)


def test_what_no_code_reads_costs_no_trace(traces):
    module = mlp()
    module.history, trainer = [], trainer_of(module)
    traces.clear()
    for module.epoch in range(3):
        module.history.append(trainer.step(*batch()))
    assert not traces


USES = {
    "arithmetic": lambda y, it: (it * y + (1 - it) * y.square() - y / (it + 1) + 2**it).abs() ** it,
    "math": lambda y, it: y * (math.exp(-it) + cos(it) + np.sqrt(np.clip(it, 0.2, 0.8)) + float(it) + min(it, 1.0)),
    "bounds": lambda y, it: y.clamp(-0.4, it) + torch.where(y > it, it, y) + y.masked_fill(y < 0, it),
    "literals": lambda y, it: y * torch.tensor([it, 1 - it]) + torch.full_like(y, it) + y.add(y, alpha=it),
    "layers": lambda y, it: F.leaky_relu(y, it) + F.cross_entropy(y, (y[:, 0] > 0).long(), label_smoothing=it),
    "checked": lambda y, it: y * it if isinstance(it, float) and it > 0 else y,
}


@pytest.mark.parametrize("use", USES)
def test_a_number_that_changes_at_every_step_costs_one_more_trace(use, traces):
    def loss(output, target):
        return F.mse_loss(USES[use](output, share), target)

    module, eager, share = mlp(), mlp(), 0.5
    trainer = trainer_of(module, loss=loss)
    for step, share in enumerate(np.linspace(0.1, 0.9, 5).tolist()):
        close(trainer.step(*batch()), eager_step(eager, sgd(eager), *batch(), loss))
        assert step == 0 or not traces
        traces.clear()
    same_weights(module.state_dict(), eager)


@pytest.mark.parametrize("where", ["target", "closure"])
def test_mixup(where, traces):
    def loss(output, target):
        labels, share, order = target if where == "target" else (target, *mixing)
        return share * F.cross_entropy(output, labels) + (1 - share) * F.cross_entropy(output, labels[order])

    module, eager, generator, trainer = mlp(), mlp(), np.random.default_rng(0), None
    for step, rows in enumerate([4, 4, 3, 4, 3, 4, 3, 4]):
        x, labels = batch(rows, step)[0], torch.arange(rows) % 2
        mixing = float(generator.beta(1, 1)), torch.tensor(generator.permutation(rows))
        target = (labels, *mixing) if where == "target" else labels
        trainer = trainer or tenure.Trainer(module, (x, target), loss=loss, optimizer=sgd(module))
        traces.clear()
        close(trainer.step(x, target), eager_step(eager, sgd(eager), x, target, loss))
        assert step < 5 or not traces
    same_weights(module.state_dict(), eager)


def test_a_scheduled_dropout_and_momentum_cost_one_more_trace(traces):
    module, x = nn.Sequential(nn.BatchNorm1d(500), nn.Dropout(0.1)), torch.randn(8, 500)
    norm = nn.BatchNorm1d(500)
    trainer = tenure.Trainer(module, (x, None), loss=torch.mean, optimizer=sgd(module, lr=0.0))
    for step, chance in enumerate([0.2, 0.5, 0.8]):
        module[1].p = module[0].momentum = norm.momentum = chance
        output, expected = trainer.step(x, return_output=True)[1], norm(x).detach() / (1 - chance)
        close(output[output != 0], expected[output != 0])
        assert abs((output == 0).float().mean() - chance) < 0.04 and (step == 0 or not traces)
        traces.clear()
    same_weights(module[0].state_dict(), norm)


def test_code_that_can_tell_a_stand_in_gets_the_number():
    own, x = argparse.Namespace(scale=1.0), batch()[0]
    model = tenure.compile(of(lambda x: x * own.scale if type(own.scale) is float else x), x)
    for own.scale in (2.0, 3.0):
        close(model(x), x * own.scale)


def test_a_step_that_would_be_traced_for_ever_is_refused(monkeypatch):
    monkeypatch.setattr(tenure._session, "PATIENCE", 2)
    module = mlp(nn.LayerNorm(8))
    trainer = trainer_of(module)
    with pytest.raises(tenure.TraceError, match="needed a new trace, because `1.eps` has changed.*\n.*leave it out"):
        for module[1].eps in np.linspace(0.1, 0.9, 6).tolist():
            trainer.step(*batch())
    eager = copy.deepcopy(module)
    close(trainer.step(*batch()), eager_step(eager, sgd(eager), *batch()))


def test_a_model_that_is_traced_at_every_call_says_why(monkeypatch):
    monkeypatch.setattr(tenure._session, "PATIENCE", 2)
    own, x = argparse.Namespace(name="sin"), batch()[0]
    model = tenure.compile(of(lambda x: getattr(torch, own.name)(x)), x)
    for own.name in ("cos", "exp"):
        model(x)
    own.name = "neg"
    with pytest.warns(match=rf"own.name` has changed\n  at {__file__}:\d+: model = ") as warned:
        close(model(x), -x)
    assert warned[-1].filename == __file__


def test_going_back_to_a_setting_needs_no_trace_and_no_more_memory(traces):
    module, eager = mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8))
    trainer = trainer_of(module)
    planned = trainer.plan.total_bytes
    for step in range(5):
        module.train(step % 2 == 0), eager.train(step % 2 == 0), traces.clear()
        close(trainer.step(*batch()), eager_step(eager, sgd(eager), *batch()))
        close(trainer.predict(batch()[0]), copy.deepcopy(eager).eval()(batch()[0]).detach())
        assert (step == 1 or not traces) and trainer.plan.total_bytes == planned and module.training == eager.training


def test_what_eval_does_to_weights_holds_for_the_trace_alone():
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            if mode == self.is_merged:
                self.weight.data += -1 if mode else 1
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else x.sum(1, keepdim=True))

    module, x = Merging(4, 2), batch()[0]
    eager, model = copy.deepcopy(module), tenure.compile(module, x)
    close(model(x), eager(x).detach())
    same_weights(module.state_dict(), eager)
    module.eval()
    close(model(x), eager(x).detach())


def test_a_batch_norm_without_momentum_averages_all_batches():
    module, eager = (mlp(nn.BatchNorm1d(8, momentum=None)) for _ in range(2))
    trainer = trainer_of(module)
    for seed in range(3):
        close(trainer.step(*batch(seed=seed)), eager_step(eager, sgd(eager), *batch(seed=seed)))
    same_weights(module.state_dict(), eager)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.size(0) == 7 else x,
        lambda x: x * 2 if len(x) > 8 else x,
        lambda x: x * 2 if len(x) == 1 else x,
        lambda x: x + x.size(0) // 8,
        lambda x: x[:8],
        lambda x: x.sum(1, keepdim=True).squeeze(),
        lambda x: (x, len(x)),
    ],
)
def test_each_batch_takes_its_own_branch_and_an_artifact_takes_no_other(function):
    model = tenure.compile(of(function), batch()[0])
    saved = pickle.loads(pickle.dumps(model))
    for x in (batch(rows)[0] for rows in (4, 7, 1, 9)):
        torch.testing.assert_close(model(x), function(x))
        try:
            torch.testing.assert_close(saved(x), function(x))
        except tenure.InputError as error:
            assert len(x) != 4 and "batch" in str(error)


@pytest.mark.parametrize("function", [lambda x: x.view(len(x), 2, -1), lambda x: x[:, :1].squeeze()])
def test_code_that_only_passes_the_batch_on_is_saved_for_other_batches(function):
    saved = pickle.loads(pickle.dumps(tenure.compile(of(function), batch()[0])))
    torch.testing.assert_close(saved(batch(11)[0]), function(batch(11)[0]))


def test_an_artifact_is_the_module_as_it_is_when_saved(tmp_path):
    own, module, x = argparse.Namespace(scale=1.0), mlp(), batch(6)[0]
    module.append(of(lambda x: x * own.scale))
    model, trainer = tenure.compile(module, x[:4]), trainer_of(module)
    own.scale = 2.0
    model(x), trainer.step(*batch()), model.save(tmp_path / "m.tenure")
    expected, own.scale = module(x).detach(), 3.0
    trainer.step(*batch())
    close(tenure.load(tmp_path / "m.tenure")(x), expected)


def test_an_artifact_refuses_another_order_of_keys_only_where_it_counts():
    parts = {"a": torch.zeros(2, 1), "b": torch.ones(2, 1)}
    joined, named = (
        pickle.loads(pickle.dumps(tenure.compile(of(it), (parts,))))
        for it in (lambda x: torch.cat([*x.values()], 1), lambda x: x["a"] - x["b"])
    )
    close(named(dict(reversed(parts.items()))), -torch.ones(2, 1))
    close(joined(parts), [[0.0, 1.0]] * 2)
    with pytest.raises(tenure.InputError, match="order of its keys; give them as x, a, b"):
        joined(dict(reversed(parts.items())))


def test_a_default_llama_trains_and_gives_its_cache(traces):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    eager, ids = copy.deepcopy(module), torch.randint(50, [2, 6])
    tokens = {"input_ids": ids, "labels": ids}
    trainer = tenure.Trainer(module, (tokens, None), optimizer=sgd(module))
    traces.clear()
    for _ in range(2):
        close(trainer.step(tokens), eager_step(lambda x: eager(**x), sgd(eager), tokens, None, lambda it, _: it.loss))
    got, expected = trainer.predict(tokens), eager(**tokens)
    close(got.logits, expected.logits.detach())
    close(got[2].layers[1].keys, expected[2].layers[1].keys.detach())
    same_weights(module.state_dict(), eager)
    assert not traces
