"""`module.compile(backend="tenure")` against the same module in eager PyTorch."""

import copy
import gc
import pickle
import weakref

import pytest
import tenure
import torch
from small_jobs import Function, batch, close, eager_step, mlp, same_weights, sgd
from tenure import _native
from tenure._torch.backend import scope
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def runs(monkeypatch):
    """Gains the name of each method that runs a plan, and the bytes of each program that is made."""
    names, native = [], _native.Runner

    class Counting:
        def __init__(self, *arguments):
            self.runner = native(*arguments)
            names.append(self.runner.plan().total_bytes)

        def __getattr__(self, name):
            names.extend({name} & {"run", "forward", "backward"})
            return getattr(self.runner, name)

        def succeed(self, earlier):
            self.runner.succeed(earlier.runner)

    snapshot = _native.Snapshot
    monkeypatch.setattr(_native, "Runner", Counting)
    monkeypatch.setattr(_native, "Snapshot", lambda values, it: snapshot(values, it and it.runner))
    return names


def methods(runs):
    return [it for it in runs if isinstance(it, str)]


def sizes(runs):
    return [it for it in runs if isinstance(it, int)]


def compiled(module, **options):
    twin = copy.deepcopy(module)
    twin.compile(backend="tenure", options=options)
    return twin


def assert_as_eager(module, script, tolerance=1e-4, **options):
    """What the script gives, and the state and gradients that it leaves."""
    found = []
    for each in compiled(module, **options), module:
        torch.manual_seed(1)
        found.append([script(each), each.state_dict(), {name: it.grad for name, it in each.named_parameters()}])
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance / 10)


def one_step(*arguments):
    def script(module):
        output = module(*arguments)
        output.square().sum().backward()
        return output

    return script


class With(nn.Module):
    """Calls `function(self, ...)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        for name, layer in layers.items():
            self.register_buffer(name, layer) if isinstance(layer, torch.Tensor) else self.add_module(name, layer)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def test_a_backward_that_follows_its_forward_computes_nothing_again(runs):
    def script(module):
        optimizer = sgd(module, momentum=0.9)
        for seed in range(3):
            x, y = batch(seed=seed)
            optimizer.zero_grad()
            F.mse_loss(module(x), y).backward()
            optimizer.step()

    assert_as_eager(mlp(nn.BatchNorm1d(8)), script)
    assert methods(runs) == ["forward", "backward"] * 3 and len(sizes(runs)) == 1


def test_several_forwards_before_a_backward_update_each_buffer_once():
    def script(module):
        outputs = [module(batch(seed=seed)[0]) for seed in range(3)]
        (outputs[0] * outputs[2]).sum().backward()
        outputs[1].sum().backward()

    assert_as_eager(mlp(nn.BatchNorm1d(8), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))), script)


def test_a_replay_draws_the_same_numbers():
    module, x = compiled(With(lambda self, x: F.dropout(x, 0.5))), torch.ones(64, 4, requires_grad=True)
    first, second = module(x), module(x)
    first.sum().backward()
    assert torch.equal(x.grad, first) and not torch.equal(first, second)


def test_a_replay_sees_the_weights_and_inputs_as_they_were():
    module, x = mlp(), batch()[0]
    twin, given = compiled(module), x.clone()
    output = twin(given)
    given.zero_()
    twin[0].weight.data.zero_()
    twin(given)
    output.sum().backward()
    module(x).sum().backward()
    close(twin[0].weight.grad, module[0].weight.grad)


def test_retain_graph_allows_a_second_backward_and_its_absence_does_not():
    def script(module):
        x = batch()[0].requires_grad_()
        output = module(x)
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            output.sum().backward()
        return x.grad

    assert_as_eager(mlp(), script)


def test_a_kept_loss_holds_no_input_after_its_backward():
    module, x = compiled(mlp()), batch()[0].requires_grad_() * 2
    module(x).sum().backward(retain_graph=True)
    gc.collect()
    loss, alive = module(x).sum(), weakref.ref(x)
    loss.backward()
    del x
    assert alive() is None and loss.grad_fn


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_a_result_has_no_history_and_follows_the_weights(mode):
    def script(module):
        with mode():
            first = module.eval()(batch()[0])
        module[0].weight.data.mul_(2)
        module[1].running_mean.add_(1)
        with mode():
            second = module(batch()[0])
        assert not second.requires_grad
        return first, second

    assert_as_eager(mlp(nn.BatchNorm1d(8)), script)


def test_an_output_without_a_gradient_leaves_its_weights_none():
    def script(module):
        module(batch()[0])[0].sum().backward()
        assert module.b.weight.grad is None

    assert_as_eager(With(lambda self, x: (self.a(x), self.b(x).log(), x.argmax(1))), script)


def test_frozen_weights_and_stops_get_no_gradient():
    def forward(self, x):
        with torch.no_grad():
            fixed = self.b(x)
        return self.a(x) * fixed + self.b(x).detach() + self.c(self.a(x)) + self.b.weight.data.sum()

    assert_as_eager(With(forward, c=nn.Linear(4, 4).requires_grad_(False)), one_step(batch()[0]))


def test_autocast_gives_its_types():
    def script(module):
        with torch.autocast("cpu"):
            output = module(batch()[0])
        output.float().sum().backward()
        return output, module(batch()[0])

    assert_as_eager(mlp(), script, 0.1)


@pytest.mark.parametrize(
    "middle",
    [
        [nn.LeakyReLU(0.2), nn.LayerNorm(8)],
        [nn.GELU(), nn.Softplus(), nn.SiLU(), nn.ELU(), nn.Mish()],
        [nn.BatchNorm1d(8), nn.Softmax(1)],
    ],
    ids=["norm", "smooth", "batch"],
)
def test_a_gradient_penalty_has_its_gradient(middle):
    def script(module):
        x = batch()[0].requires_grad_()
        output = module(x)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        ((slope.norm(dim=1) - 1).square().mean() + output.mean()).backward()
        return x.grad

    assert_as_eager(mlp(*middle), script)


def test_a_third_derivative():
    def script(module):
        x = batch()[0].requires_grad_()
        value = module(x)
        for _ in range(3):
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        return value

    assert_as_eager(mlp(), script)


def branching(self, x):
    hidden = self.a(x)
    if hidden.sum() > -100:
        hidden.relu_()
    torch._dynamo.graph_break()
    return self.b(hidden) + hidden


def breaking_in_a_loop(self, x):
    for layer in self.a, self.b, self.norm:
        x = layer(x).tanh()
        if x.sum() > 1e9:
            break
    return x


def filling(self, x):
    rows = torch.zeros(2, *x.shape)
    torch._dynamo.graph_break()
    rows[0] = self.a(x)
    second = rows[1]
    torch._dynamo.graph_break()
    second += self.b(x)
    return rows


def caching(self, x):
    first = self.cache[:2].t()
    torch._dynamo.graph_break()
    first.add_(x[:, :2])
    torch._dynamo.graph_break()
    return self.a(x + self.cache)


def viewing(self, x):
    turned = (self.a(x).t() * 2, self.b(x))
    torch._dynamo.graph_break()
    return turned[0].t().view(-1) + turned[1].view(-1)


def mapping(self, x):
    return torch.vmap(lambda row: self.a(row) * row.sum())(x)


@pytest.mark.parametrize("forward", [branching, breaking_in_a_loop, filling, caching, viewing, mapping])
def test_the_pieces_of_a_module_compute_as_it_does(forward):
    module = With(forward, norm=nn.LayerNorm(4), cache=torch.zeros(4, 4))
    assert_as_eager(module, lambda it: [one_step(batch(seed=seed)[0])(it) for seed in range(2)])


def test_a_weight_that_forward_changes_needs_a_graph_break():
    def forward(self, x, breaks):
        self.b.weight.data.clamp_(-0.1, 0.1)
        hidden = self.a(x)
        if breaks:
            torch._dynamo.graph_break()
        return self.b(hidden)

    with pytest.raises(tenure.TraceError, match=r"(?s)`b.weight` is trained.*graph_break"):
        compiled(With(forward))(batch()[0], False)
    assert_as_eager(With(forward), one_step(batch()[0], True))


def test_a_state_that_forward_detaches_ends_its_history():
    def script(module):
        state = torch.zeros(4, 4)
        for seed in range(3):
            state = one_step(batch(seed=seed)[0], state)(module)
        return state

    assert_as_eager(With(lambda self, x, state: (self.a(x) + self.b(state.detach())).tanh()), script)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_gradient_goes_through_a_buffer_that_was_just_written(breaks):
    def forward(self, x):
        self.mean.mul_(0.9).add_(self.a(x).mean(0), alpha=0.1)
        if breaks:
            torch._dynamo.graph_break()
        return self.a(x) - self.mean

    assert_as_eager(With(forward, mean=torch.zeros(4)), one_step(batch()[0]))


def test_statistics_that_gather_a_history_do_no_harm():
    def forward(self, x):
        self.mean.add_((output := self.a(x)).mean(0))
        return output

    assert_as_eager(With(forward, mean=torch.zeros(4)), lambda it: [one_step(batch()[0])(it) for _ in range(3)])


def test_the_gradient_of_an_inner_result_needs_a_graph_break():
    def forward(self, x, breaks):
        hidden = self.a(x)
        if breaks:
            torch._dynamo.graph_break()
        return self.b(hidden), hidden

    def script(module, breaks=True):
        output, hidden = module(batch()[0], breaks)
        hidden.retain_grad()
        output.sum().backward()
        return hidden.grad

    assert_as_eager(With(forward), script)
    with pytest.raises(tenure.TraceError, match="graph_break"):
        script(compiled(With(forward)), False)


def test_a_write_that_another_argument_would_miss_is_refused():
    def forward(self, x):
        return self.a(x.add_(1) + self.cache[0])

    module = compiled(With(forward, cache=torch.zeros(4, 4)))
    with pytest.raises(tenure.InputError, match="shares its memory"):
        module(module.cache[:2])


def test_pieces_share_one_budget(runs):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)

    def half():
        return nn.Sequential(*(it for _ in range(3) for it in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())))

    module, x = With(forward, first=half(), second=half()), torch.randn(8, 8, 32, 32)
    one_step(x)(compiled(module))
    budget = sizes(runs)[-1] // 3
    runs.clear()
    assert_as_eager(module, one_step(x), 1e-3, budget=budget)
    assert max(sizes(runs)) <= budget


def test_weights_beyond_the_budget_stay_on_the_host(runs):
    module = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    assert_as_eager(module, one_step(torch.randn(2, 256)), budget="1MiB")
    assert max(sizes(runs)) <= 2**20


def test_a_budget_that_cannot_be_met_names_one_that_can():
    with pytest.raises(tenure.BudgetError) as refusal:
        compiled(mlp(), budget=1)(batch()[0])
    assert_as_eager(mlp(), one_step(batch()[0]), budget=refusal.value.min_budget_bytes)


def test_sizes_that_keep_changing_need_few_plans(runs):
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Softmax(1))
    shapes = [(4, 16), (3, 15), *((2 + count % 2, 2 + count) for count in range(14))]
    assert_as_eager(module, lambda it: [one_step(torch.randint(9, shape))(it) for shape in shapes])
    assert len(sizes(runs)) == 2


def test_any_batch_of_inference_runs_in_the_same_memory(runs):
    with torch.no_grad():
        assert_as_eager(mlp(), lambda it: [it(batch(rows)[0]) for rows in (16, 15, 60, 2, 33, 1)])
    assert len(set(sizes(runs)[1:])) == 1


def test_numbers_that_change_are_inputs_and_keep_their_precision(runs):
    def forward(self, x, share, count):
        self.total += share
        self.calls += 1
        return self.a(x) * share + (1 - share) ** 2 * count

    def script(module):
        module.total, module.calls = 0.0, 0
        outputs = [one_step(batch()[0], 0.07 * count, count)(module) for count in range(2, 14)]
        assert module.total == sum(0.07 * count for count in range(2, 14)) and module.calls == 12
        return outputs

    assert_as_eager(With(forward), script)
    assert len(sizes(runs)) <= 3


class OnTheCpu(TorchDispatchMode):
    """Counts PyTorch's own products."""

    supports_higher_order_operators, count = True, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket in scope.LAYER_OPERATORS
        return func(*args, **(kwargs or {}))


def test_the_ninth_variant_of_a_frame_runs_on_the_device_too(runs):
    module = With(lambda self, x, word: self.a(x) * len(word))
    assert_as_eager(module, lambda it: [one_step(batch()[0], "x" * count)(it) for count in range(12)])
    assert methods(runs) == ["forward", "backward"] * 12
    assert torch._dynamo.config.recompile_limit == 8 and not torch._dynamo.config.allow_rnn


def test_a_module_that_never_settles_is_refused(monkeypatch):
    monkeypatch.setattr("tenure._torch.backend.program.PATIENCE", 3)
    module = compiled(With(lambda self, x, word: self.a(x) * len(word)))
    with pytest.raises(tenure.TraceError, match="each of the last 3 calls"):
        for count in range(5):
            module(batch()[0], "x" * count)


def plain_steps(self, x, _):
    return self.layer(x)[0]


def packed_steps(self, x, lengths):
    rows, state = self.layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(rows, batch_first=True)[0] + state[0][0].sum()


@pytest.mark.parametrize("forward", [plain_steps, packed_steps])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_run_on_the_device(kind, forward):
    module = With(forward, layer=kind(4, 6, 2, batch_first=True, bidirectional=True))
    calls = [(torch.randn(3, length, 4), torch.tensor([2, length, 3])) for length in (5, 6, 4)]
    assert_as_eager(module, lambda it: [one_step(*call)(it) for call in calls])
    with OnTheCpu() as products:
        one_step(*calls[0])(compiled(module))
    assert products.count == 0


def test_a_product_that_dynamo_gives_up_is_refused_with_its_line():
    def forward(self, x):
        for _ in range(2):
            x = x @ self.a.weight
            print(x.sum().item())
        return x

    with pytest.raises(tenure.TraceError, match=r"(?s)outside the device.*x @ self.a.weight.*a function of its own"):
        compiled(With(forward))(batch()[0])


def test_what_the_script_leaves_to_pytorch_runs_there_with_a_warning():
    @torch.compiler.disable
    def left(layer, x):
        return layer(x)

    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert_as_eager(With(lambda self, x: left(self.b, self.a(x))), one_step(batch()[0]))


def test_an_operator_that_the_device_lacks_is_named_with_its_line():
    with pytest.raises(tenure.TraceError, match=r"(?s)linalg.*torch.linalg.inv\(self.a\(x\)\)"):
        compiled(With(lambda self, x: torch.linalg.inv(self.a(x))))(batch()[0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient.clamp(-1, 1) * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.b(Reversed.apply(self.a(x) * 3, 0.5)),
        lambda self, x: torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=False),
        lambda self, x: torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=True),
    ],
    ids=["own", "checkpoint", "reentrant"],
)
def test_functions_with_their_own_backward(forward):
    assert_as_eager(With(forward), one_step(batch()[0]))


def test_a_failed_check_changes_no_buffer():
    module = compiled(nn.Sequential(nn.Embedding(3, 4), nn.BatchNorm1d(4)))
    before = copy.deepcopy(module)
    with pytest.raises(tenure.InputError, match="index"):
        module(torch.tensor([0, 1, 7]))
    same_weights(module.state_dict(), before)


def test_modules_of_one_class_keep_their_own_weights():
    modules = [Function(nn.Linear(4, 2)) for _ in range(2)]
    twins, x = [compiled(it) for it in modules], batch()[0]
    close(torch.stack([it(x) for it in twins * 2]), torch.stack([it(x) for it in modules * 2]))


def test_a_wrapped_module_a_copy_of_it_and_a_function(runs):
    module, x = mlp(), batch()[0]
    wrapped = torch.compile(module, backend="tenure", options={"budget": "1MiB"})
    function = torch.compile(lambda x: module(x) + 0, backend="tenure", fullgraph=True)
    for each in wrapped, copy.deepcopy(wrapped), function:
        close(each(x), module(x))
    assert methods(runs) == ["forward"] * 3
    close(pickle.loads(pickle.dumps(compiled(module)))(x), module(x))


@pytest.mark.parametrize(
    ("options", "message"), [({"budgte": 1}, "no option `budgte`; it has budget"), ({"budget": "lots"}, "512MiB")]
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(tenure.InputError, match=message):
        mlp().compile(backend="tenure", options=options)


@pytest.mark.parametrize("compile", [compiled, lambda it: torch.compile(it, backend="tenure")])
def test_the_devices_memory_goes_with_the_module(compile):
    def programs():
        gc.collect()
        return sum(type(it) is scope.Program for it in gc.get_objects())

    before, module = programs(), compile(mlp())
    one_step(batch()[0])(module)
    assert programs() == before + 1
    del module
    assert programs() == before


def test_a_compiled_module_can_be_given_to_a_trainer():
    module, eager = compiled(mlp()), mlp()
    module(batch()[0])
    trainer = tenure.Trainer(module, batch(), loss=F.mse_loss, optimizer=sgd(module))
    close(trainer.step(*batch()), eager_step(eager, sgd(eager), *batch()))
    del trainer
    close(module(batch()[0]).detach(), eager(batch()[0]).detach())
