"""Models that take or give gradients themselves, and recurrent ones, in a trainer against eager PyTorch."""

import copy

import pytest
import tenure
import torch
from small_jobs import batch, close, eager_step, least_budget, mlp, same_weights, sgd
from torch import nn
from torch.autograd import Function, grad
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint


class Around(nn.Module):
    """Calls `function(inner, ...)`."""

    def __init__(self, function, inner):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *arguments):
        return self.function(self.inner, *arguments)


def mean_square(output, _):
    return output.square().mean()


def assert_trains_as_eager(module, *calls, **options):
    eager = copy.deepcopy(module)
    optimizer = sgd(eager)
    trainer = tenure.Trainer(module, (calls[0], None), loss=mean_square, optimizer=sgd(module), **options)
    for call in calls * 2:
        optimizer.zero_grad()
        expected = mean_square(eager(*(it.clone() for it in call)), None)
        expected.backward()
        optimizer.step()
        close(trainer.step(call), expected.detach())
    same_weights(module.state_dict(), eager)
    close(trainer.predict(calls[0]), eager.eval()(*(it.clone() for it in calls[0])).detach())
    return trainer


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient.clamp(-0.05, 0.05), None


class Sign(Function):
    @staticmethod
    def forward(x):
        return x.sign(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.5] = 0
        return gradient


class Pair(Function):
    """Its backward reads a result, and leaves a sum to autograd."""

    @staticmethod
    def forward(ctx, x, bias):
        first = (x + bias).exp()
        ctx.save_for_backward(first, x)
        return first, x * x

    @staticmethod
    def backward(ctx, first, second):
        result, x = ctx.saved_tensors
        return first * result + 3 * second * x, first * result if ctx.needs_input_grad[1] else None


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


reverse = Reverse.apply


def in_place(it, x):
    hidden = it[0](x)
    InPlace.apply(hidden)
    return it[2](hidden)


def penalty(inner, x, function=lambda it, x: it(x)):
    x = x.detach().requires_grad_()
    output = function(inner, x)
    (slope,) = grad(output, x, torch.ones_like(output), create_graph=True)
    return slope.flatten(1).norm(dim=1, keepdim=True) - 1 + output


def twins(it, x):
    """Two tensors that are computed alike, and one that is not used."""
    first, second, unused = it[0](x), it[0](x), it[0](x)
    slope, none = grad((first * second.tanh()).sum(), [first, unused], create_graph=True, allow_unused=True)
    assert none is None
    return slope


def curvature(it, x):
    x = x.clone().requires_grad_()
    (slope,) = grad(it(x).sum(), x, create_graph=True)
    return grad(slope[:, 0].sum(), x, create_graph=True)[0] + grad(it(x).sum(), it[0].weight)[0].sum()


FUNCTIONS = {
    "reverse": lambda it, x: it[2](Reverse.apply(it[0](x), 0.5)),
    "kept_in_a_variable": lambda it, x: it[2](reverse(it[0](x), 0.5) + it[0](x)),
    "by_keyword": lambda it, x: it[2](sum(Pair.apply(it[0](x), bias=it[0].bias))) / 9,
    "straight_through": lambda it, x: it[2](Sign.apply(it[0](x))[0]),
    "two_results": lambda it, x: it[2](sum(Pair.apply(it[0](x), it[0].bias))) / 9,
    "one_of_two_results": lambda it, x: it[2](Pair.apply(it[0](x), torch.ones(8))[1]),
    "in_place": in_place,
    "checkpoint": lambda it, x: checkpoint(it[2], it[0](x), use_reentrant=False),
    "reentrant_checkpoint": lambda it, x: checkpoint(it[2], it[0](x), use_reentrant=True),
    "penalty": penalty,
    "penalty_through_a_function": lambda it, x: penalty(it, x, lambda it, x: sum(Pair.apply(it(x), it[2].bias)) / 9),
    "twins": twins,
    "curvature": curvature,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_step_takes_the_models_own_gradients(name):
    assert_trains_as_eager(Around(FUNCTIONS[name], mlp()), batch(4)[:1], batch(3)[:1])


def test_a_gradient_goes_through_a_buffer_that_was_just_written():
    def function(it, x):
        it.mean.detach_().mul_(0.5).add_(it(x).mean(0))
        return it(x) - it.mean

    inner = mlp()
    inner.register_buffer("mean", torch.zeros(2))
    assert_trains_as_eager(Around(function, inner), batch()[:1])


def test_a_penalty_in_the_loss_under_a_budget():
    def critic():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 16, 3, 2), nn.LeakyReLU(0.2), nn.Conv2d(16, 16, 3), nn.GroupNorm(2, 16), nn.Softplus()
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1))

    def loss_for(module):
        return lambda scores, fake: scores.mean() + penalty(module, fake).square().mean()

    (module, eager), example = (critic(), critic()), tuple(torch.randn(2, 8, 3, 32, 32))
    options = {"loss": loss_for(module), "optimizer": sgd(module)}
    plain = tenure.plan(module, example, target="device", **options).total_bytes
    trainer = tenure.Trainer(module, example, budget=plain // 3, **options)
    close(trainer.step(*example), eager_step(eager, sgd(eager), *example, loss_for(eager)))
    same_weights(module.state_dict(), eager)


def test_a_backward_that_keeps_its_gradient_is_refused():
    kept = []

    class Spy(Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, gradient: (kept.append(gradient), gradient)[1])

    with pytest.raises(tenure.TraceError, match="own backward stores its gradient"):
        assert_trains_as_eager(Around(lambda it, x: Spy.apply(it(x)), mlp()), batch()[:1])


def test_a_tensor_on_the_context_that_is_changed_later_is_refused():
    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = x.exp()
            return ctx.result

        backward = staticmethod(lambda ctx, gradient: gradient * ctx.result)

    assert_trains_as_eager(Around(lambda it, x: Exp.apply(it(x)).mul(2), mlp()), batch()[:1])
    with pytest.raises(tenure.TraceError, match="`Exp` keeps a tensor on its `ctx`"):
        assert_trains_as_eager(Around(lambda it, x: Exp.apply(it(x)).mul_(2), mlp()), batch()[:1])


def with_state(layer, x):
    rows, directions = x.shape[0 if layer.batch_first else 1], layer.num_layers * (1 + layer.bidirectional)
    first = x.mean() + torch.linspace(-1, 1, directions * layer.hidden_size).view(directions, 1, -1).expand(
        -1, rows, -1
    )
    first = first.contiguous()
    output, last = layer(x, (first[..., : layer.proj_size or None], -first) if layer.mode == "LSTM" else first)
    return output + sum(it[-1].mean() * 3 + it[0].mean() for it in (last if layer.mode == "LSTM" else [last]))


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(4, 6, 2),
    "tanh": lambda: nn.RNN(4, 6, bias=False, bidirectional=True),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
    "projected": lambda: nn.LSTM(4, 6, proj_size=3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_trains(name):
    torch.manual_seed(0)
    assert_trains_as_eager(Around(with_state, LAYERS[name]()), (torch.randn(5, 7, 4),))


def outputs(layer, x):
    return layer(x)[0]


def test_a_longer_sequence_takes_no_more_kernels_and_a_range_of_lengths_one_plan(traces):
    torch.manual_seed(0)
    module = Around(outputs, LAYERS["lstm"]())
    short, long = (
        tenure.plan(module, (torch.randn(2, it, 4), None), loss=mean_square, optimizer=sgd(module)) for it in (50, 500)
    )
    assert len(long.kernels) < 1.2 * len(short.kernels)
    traces.clear()
    assert_trains_as_eager(module, *((torch.randn(3, it, 4),) for it in (9, 2, 5)), dims={"seq": (2, 9)})
    assert len(traces) <= 4


def test_a_budget_runs_a_recurrent_layer_in_chunks_and_a_saved_one_takes_any_batch(tmp_path):
    torch.manual_seed(0)
    module, x = Around(outputs, nn.LSTM(4, 32, 2, batch_first=True, bidirectional=True)), torch.randn(13, 40, 4)
    plain = tenure.plan(module, (x, None), loss=mean_square, optimizer=sgd(module), target="device").total_bytes
    trainer = assert_trains_as_eager(module, (x,), (x[:6],), budget=plain // 3)
    assert any("chunks" in it for it in trainer.plan.measures)
    tenure.compile(module, x[:2]).save(tmp_path / "model")
    close(tenure.load(tmp_path / "model")(x[:5]), module(x[:5]).detach())
    assert least_budget(lambda it: tenure.compile(module, x, budget=it)) < tenure.plan(module, x).total_bytes / 2


def packed(layer, x, lengths, total_length=None):
    rows, last = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    padded, counts = pad_packed_sequence(rows, batch_first=True, padding_value=0.5, total_length=total_length)
    return padded / counts[:, None, None] + (last[0] if layer.mode == "LSTM" else last)[-1].sum(1)[:, None, None]


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_packed_sequences_of_any_lengths_share_a_plan(name, traces):
    torch.manual_seed(0)
    calls = [(torch.randn(3, 5, 4), torch.tensor(it)) for it in ([2, 5, 3], [5, 1, 4])]
    assert_trains_as_eager(Around(packed, LAYERS[name]()), *calls)
    assert len(traces) == 2


def test_an_unpacked_length_that_depends_on_the_values_is_refused_unless_it_is_given():
    x, lengths, layer = torch.randn(3, 5, 4), torch.tensor([2, 4, 3]), LAYERS["gru"]()
    with pytest.raises(tenure.InputError, match="total_length"):
        tenure.compile(Around(packed, layer), (x, lengths))(x, lengths)
    model = tenure.compile(Around(packed, layer), (x, lengths, 6))
    close(model(x, lengths, 6), packed(layer, x, lengths, 6).detach())
    with pytest.raises(tenure.InputError, match="a length is below 1 or beyond"):
        model(x, lengths * 2, 6)


def test_the_rows_of_a_packed_sequence_are_refused():
    module = Around(lambda it, x, lengths: F.relu(pack_padded_sequence(x, lengths).data), None)
    with pytest.raises(tenure.TraceError, match="before packing or after unpacking"):
        tenure.compile(module, (torch.randn(5, 2, 4), torch.tensor([5, 3])))
