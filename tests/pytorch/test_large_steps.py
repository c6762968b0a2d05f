"""Steps whose state, or whose one sample, is far above the budget."""

import copy
import json
import sys

import large_steps
import peft
import pytest
import tenure
import torch
import unet
from harness import MIB, ROOT, execute, relative_error
from large_steps import Step, eager_step, next_token_loss
from transformers import AutoModelForCausalLM, LlamaConfig


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=3001, num_hidden_layers=1, tie_word_embeddings=True, use_cache=False, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def texts(*shapes):
    return [(it[:, :-1], it[:, 1:]) for it in (torch.randint(3001, (rows, tokens + 1)) for rows, tokens in shapes)]


def weights(module):
    return torch.cat([it.detach().flatten().float() for it in module.state_dict().values()])


def has(trainer, *words):
    return all(any(word in measure for measure in trainer.plan.measures) for word in words)


@pytest.mark.slow
def test_a_language_model_trains_and_predicts_with_its_state_on_the_host():
    module, batches = llama(), texts((2, 48), (2, 48), (1, 48), (2, 48), (2, 48), (2, 48))
    eager, first = copy.deepcopy(module), weights(module)
    optimizer, eager_optimizer = (torch.optim.AdamW(it.parameters(), 1e-3, eps=1e-4) for it in (module, eager))
    options = {"loss": next_token_loss, "optimizer": optimizer, "clip_grad_norm": 0.5, "accumulate": 2, "budget": MIB}
    trainer = tenure.Trainer(module, batches[0], **options)
    planned = trainer.plan.total_bytes
    assert has(trainer, "state stay on the host", "tiles") and planned <= MIB < trainer.plan.host_bytes
    for number, (x, labels) in enumerate(batches, 1):
        with pytest.raises(tenure.InputError, match="label"):
            trainer.step(x, labels + 3001)
        loss = next_token_loss(eager(x), labels)
        (loss / 2).backward()
        if number % 2 == 0:
            torch.nn.utils.clip_grad_norm_(eager.parameters(), 0.5)
            eager_optimizer.step()
            eager_optimizer.zero_grad()
        assert trainer.step(x, labels) == pytest.approx(loss.item(), rel=1e-5)
        if number == 4:
            assert relative_error(trainer.predict(x).logits, eager(x).logits.detach()) < 1e-4
    assert relative_error(weights(module) - first, weights(eager) - first) < 1e-3
    assert trainer.plan.total_bytes == planned


def test_a_unet_trains_in_tiles_on_batches_that_vary():
    torch.manual_seed(0)
    module = unet.UNet(width=8, depth=1)
    batches = [(torch.randn(rows, 1, 96, 32), torch.randint(3, (rows, 96, 32))) for rows in (2, 1, 2)]
    own, eager = (
        Step(it, unet.loss, torch.optim.SGD(it.parameters(), 0.1), batches) for it in (module, copy.deepcopy(module))
    )
    trainer = tenure.Trainer(module, **own.arguments(), budget="600KiB")
    assert has(trainer, "tiles", "wait on the host")
    for batch in batches:
        assert trainer.step(*batch) == pytest.approx(eager_step(eager, *batch), rel=1e-4)
    assert relative_error(weights(module), weights(eager.module)) < 1e-4


@pytest.mark.slow
def test_the_backend_pauses_with_its_activations_on_the_host():
    torch.manual_seed(0)
    module, x, labels = unet.UNet(width=8, depth=1), torch.randn(1, 1, 128, 32), torch.randint(3, (1, 128, 32))
    eager = copy.deepcopy(module)
    module.compile(backend="tenure", options={"budget": "400KiB"})
    for it in module, eager:
        unet.loss(it(x), labels).backward()
    got, expected = (torch.cat([it.grad.flatten() for it in own.parameters()]) for own in (module, eager))
    assert relative_error(got, expected) < 1e-3


def adapted(folder, dtype):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    module = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.SGD([it for it in module.parameters() if it.requires_grad], 0.1)
    return Step(
        module, lambda output, labels: next_token_loss(output, labels).float(), optimizer, texts(*[(1, 32)] * 3)
    )


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [*(pytest.param(it, 1e-3, marks=pytest.mark.slow) for it in ("f16", "q8")), ("q4", 1e-2)],
)
def test_adapters_train_on_a_streamed_base(tmp_path, precision, tolerance):
    llama().save_pretrained(tmp_path)
    own, eager = (adapted(tmp_path, torch.float32) for _ in range(2))
    trainer = tenure.Trainer(own.module, **own.arguments(), budget="256KiB", precision=precision)
    bits = {"f16": 16, "q8": 8.5, "q4": 4.5}[precision]
    assert 0 < trainer.plan.streamed_bytes < 4 * bits / 8 * sum(it.numel() for it in own.module.parameters())
    for batch in own.batches:
        assert trainer.step(*batch) == pytest.approx(eager_step(eager, *batch), rel=tolerance)


def test_weights_that_are_mapped_from_a_file_are_lent_and_still_followed(tmp_path, monkeypatch):
    from tenure._torch import loans, mirror

    llama().save_pretrained(tmp_path)
    own, eager = (adapted(tmp_path, torch.float32) for _ in range(2))
    offers = []
    monkeypatch.setattr(mirror, "offer", lambda it: offers.append(len(result := loans.offer(it))) or result)
    trainer = tenure.Trainer(own.module, **own.arguments(), budget="256KiB", precision="f32")
    # The table, and seven matrices of the layer.
    assert offers.count(3) == 8
    for number, batch in enumerate(own.batches):
        offers.clear()
        if number == 1:
            for it in own, eager:
                it.module.get_input_embeddings().weight.data.mul_(2)
        assert trainer.step(*batch) == pytest.approx(eager_step(eager, *batch), rel=1e-5)
        assert offers.count(3) == (number == 1)
    del trainer
    assert not loans._open


@pytest.mark.slow
@pytest.mark.parametrize("name", large_steps.PLANNED)
def test_it_fits(name):
    make, budget = large_steps.PLANNED[name]
    step, is_unet = make(), name.startswith("U-Net")
    plan = tenure.plan(step.module, **step.arguments(), budget=budget * MIB)
    assert plan.fits and plan.total_bytes <= budget * MIB
    assert plan.recomputed_flops <= (1.0 if is_unet else 0.6) * (plan.flops - plan.recomputed_flops)
    assert not is_unet or plan.host_bytes <= 16 * 2**30


@pytest.mark.slow
def test_the_smallest_plan_of_a_deep_model_is_its_step_and_below_a_budget_that_it_meets():
    make, budget = large_steps.PLANNED["Llama 7B with LoRA"]
    step = make()
    plan = tenure.plan(step.module, **step.arguments(), budget=MIB)
    assert not plan.fits and plan.min_budget_bytes < budget * MIB and plan.gradient_bytes > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", large_steps.RUN)
def test_it_has_pytorchs_losses_on_a_driver_with_only_its_budget(name):
    command, budget = [sys.executable, large_steps.__file__, name], large_steps.RUN[name][1]
    eager = execute(*command)
    metered = execute(ROOT / "reference" / "gpu-meter", "--cap", budget + 16, *command, f"{budget}MiB")
    assert eager.returncode == metered.returncode == 0, eager.stderr + metered.stderr
    expected, got, counts = map(json.loads, (eager.stdout, metered.stdout, metered.stderr.splitlines()[-1]))
    error = max(abs(a / b - 1) for a, b in zip(got["losses"], expected["losses"], strict=True))
    print(f"\n{name}: error {error:.1e}, peak {counts['peak_bytes'] / MIB:.1f} MiB")
    assert error < 1e-4 and any("sweeps" in it for it in got["measures"])
