"""Generating text with small random models, beside transformers."""

import gc
import json
import weakref

import numpy as np
import pytest
import tenure
import tokenizers
import torch
import transformers
from harness import TENURE, execute, relative_error
from language_models import TEMPLATE, byte_tokenizer, chat_ids, edit, greedy, saved
from safetensors.torch import load_file, save_file
from small_jobs import script

# More than one chunk of a prompt.
LONG = "Ünïcödé 文字 and 🙂, " * 6
SLIDING = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 5000.0}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "dtype": torch.float64},
    "llama 3": {"rope_parameters": LLAMA3 | ORIGINAL, "tie_word_embeddings": True, "dtype": torch.bfloat16},
    "mistral": {"sliding_window": 40, "head_dim": 24, "dtype": torch.float16, "shard": "40KB"},
    "mistral, linear": {"sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": SLIDING | {"vocab_size": 2100, "habits": {"repetition_penalty": 1.5}, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL},
}


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *saved(folder)


@pytest.mark.parametrize("target", ["device", "portable"])
@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_transformers_tokens(name, target, tmp_path):
    model, tokenizer = saved(tmp_path, name.split()[0].strip(","), **MODELS[name])
    generator, ids = tenure.Generator(tmp_path, target=target), chat_ids(tokenizer, LONG)
    assert generator.tokens(LONG) == ids and len(ids) > 128
    reply, expected = generator.generate(LONG, max_tokens=30), greedy(model, ids, 30)
    assert "".join(reply) == reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.tokens == expected

    penalise = transformers.RepetitionPenaltyLogitsProcessor(model.generation_config.repetition_penalty or 1.0)
    for length in [1, 2, 129, 130, 50]:
        expected = penalise(torch.tensor([ids[:length]]), logits(model, ids[:length])[-1:])[0]
        assert relative_error(generator.scores(ids[:length]), expected) < 2e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 0.01), ("q8", 0.04), ("q4", 0.5)])
def test_fewer_bits_stay_near_and_a_budget_changes_nothing(precision, tolerance, tmp_path):
    model, tokenizer = saved(tmp_path, "qwen3", tie_word_embeddings=True, hidden_size=128, vocab_size=4000, head_dim=16)
    ids, options = chat_ids(tokenizer, LONG), {"precision": precision, "context": 200}
    whole = tenure.Generator(tmp_path, **options)
    assert whole.plan.cache_bytes == 2 * 2 * 2 * 200 * 16 * 2
    budget = whole.plan.cache_bytes + whole.plan.weight_bytes * 3 // 4
    streamed = tenure.Generator(tmp_path, budget=budget, **options)
    assert streamed.plan.total_bytes <= budget and streamed.plan.host_bytes > 0
    for length in [len(ids) - 1, len(ids)]:
        assert relative_error(whole.scores(ids[:length]), logits(model, ids)[length - 1]) < tolerance
        assert relative_error(streamed.scores(ids[:length]), whole.scores(ids[:length])) < 5e-3


def test_an_older_config_and_files_saved_on_windows_give_the_same(tmp_path):
    model, tokenizer = saved(tmp_path, rope_parameters=LLAMA3 | ORIGINAL)
    older = {
        "rope_parameters": None,
        "rope_theta": 5000,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64},
    }
    # The files decide the weights' type.
    edit(tmp_path / "config.json", **older, dtype=None, torch_dtype="bfloat16", head_dim=None)
    edit(tmp_path / "tokenizer_config.json", bos_token={"content": "<s>"})
    for file in [*tmp_path.glob("*.json"), *tmp_path.glob("*.jinja")]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    generator, ids = tenure.Generator(tmp_path), chat_ids(tokenizer, LONG)
    assert generator.tokens(LONG) == ids
    assert relative_error(generator.scores(ids), logits(model, ids)[-1]) < 2e-5


def test_a_chat_keeps_its_cache_and_another_prompt_is_not_misled_by_it(small):
    folder, model, tokenizer = small
    generator, messages = tenure.Generator(folder), [{"role": "system", "content": "Be brief."}]
    for question, is_cached in [("First?", False), ("Second?", True), ("Third?", True)]:
        earlier = len(generator.tokens(messages))
        messages.append({"role": "user", "content": question})
        reply = generator.generate(messages, max_tokens=8)
        messages.append({"role": "assistant", "content": "".join(reply)})
        assert reply.tokens == greedy(model, chat_ids(tokenizer, messages[:-1]), 8)
        assert (reply.cached_tokens > earlier - 50 > 0) == is_cached
    for text in ["Other", "Other", "O"]:
        reply = generator.generate(text, raw=True, max_tokens=8)
        assert list(reply) and reply.tokens == greedy(model, tokenizer.encode(text), 8)


def test_the_command_chats_line_by_line(small):
    folder, model, tokenizer = small
    result = execute(
        TENURE, "generate", folder, "--max-tokens", 6, "--system", "Be", "--json", input="\ufeffA\r\n\nB\n"
    )
    messages = [{"role": "system", "content": "Be"}]
    for question, turn in zip("AB", json.loads(result.stdout)["turns"], strict=True):
        messages.append({"role": "user", "content": question})
        assert turn["tokens"] == greedy(model, chat_ids(tokenizer, messages), 6)
        messages.append({"role": "assistant", "content": turn["text"]})
    assert turn["cached_tokens"] > 20


def sentencepiece():
    """With how many of its ids spell a few letters and one accent."""
    pieces = ["<s>", "</s>", "▁", *"abcd", *(f"▁{letter}" for letter in "abcd"), "<0xC3>", "<0xA9>"]
    known, pieces = len(pieces), list(dict.fromkeys([*pieces, *(f"<0x{byte:02X}>" for byte in range(256))]))
    merges = [("▁", letter) for letter in "abcd"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({it: id for id, it in enumerate(pieces)}, merges, byte_fallback=True)
    )
    inner.pre_tokenizer, steps = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first"), tokenizers.decoders
    inner.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return inner, known


def test_a_tokenizer_of_the_sentencepiece_kind_keeps_spaces_and_whole_characters(tmp_path):
    inner, known = sentencepiece()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    saved(tmp_path, tokenizer=tokenizer, vocab_size=known)
    generator, texts = tenure.Generator(tmp_path), []
    for seed in range(200):
        # It has no chat template, and so continues the text.
        reply = generator.generate("ab c", temperature=100, max_tokens=12, seed=seed)
        texts.append("".join(reply))
        whole = tokenizer.decode(tokenizer.encode("ab c") + reply.tokens, skip_special_tokens=True)
        assert "�" in whole or "ab c" + texts[-1] == whole
    assert any("é" in text for text in texts) and any(text.startswith(" ") for text in texts)
    with pytest.raises(tenure.Error, match="no chat template"):
        generator.generate("a", system="b")


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_tokenizer_adds_spaces_where_transformers_does(options, tmp_path):
    inner, steps = sentencepiece()[0], tokenizers.normalizers
    inner.normalizer, inner.pre_tokenizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")]), None
    saved(tmp_path, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>"))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", unk_token="</s>", **options)
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(tmp_path), tenure.Generator(tmp_path)
    for text in ["a b</s>c", " a  é</s> d", "</s>a"]:
        assert generator.tokens(text, raw=True) == tokenizer.encode(text)


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_models_file_may_have_its_last_layer_too(is_copy, tmp_path):
    saved(tmp_path, "qwen3", tie_word_embeddings=True)
    plain, tensors = tenure.Generator(tmp_path).plan.weight_bytes, load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if is_copy else -1)
    save_file(tensors, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    generator, model = tenure.Generator(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(generator.scores([5, 6]), logits(model, [5, 6])[-1]) < 2e-5
    assert (generator.plan.weight_bytes == plain) == is_copy


def test_a_template_may_use_what_those_of_the_families_use(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = """\
{%- if tools is iterable and tools | length > 0 %}tools{% endif %}{% if date_string is not defined %}
    {{- strftime_now("%Y") + '\\n' }}{% endif %}
{%- set ns = namespace(last=messages | length - 1) %}
{%- for message in messages[::-1] %}{% if message.role == "user" %}{% set ns.last = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{%- for message in messages | selectattr("role", "ne", "system") | list %}
    {%- if message.content is string and not message.content.startswith("<") and loop.index0 <= ns.last %}
        {%- generation %}{{ message.content.split("</think>")[-1].lstrip("\\n") | trim }}{% endgeneration %}
    {%- endif %}
    {{- message.content | tojson if message.tool_calls is defined else (loop.index0 % 2 == 0) != true }}
{% endfor %}"""
    saved(tmp_path, tokenizer=tokenizer)
    texts = [("system", "a"), ("user", " b "), ("assistant", "<think>c</think>"), ("user", "c</think>\nd")]
    messages = [{"role": role, "content": text} for role, text in texts]
    assert tokenizer.decode(tenure.Generator(tmp_path).tokens(messages)) == tokenizer.decode(
        chat_ids(tokenizer, messages)
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 0, "top_p": 0.8}, {"top_k": 5}])
def test_first_tokens_are_drawn_as_transformers_weighs_them(options, tmp_path):
    model, tokenizer = saved(tmp_path, habits={"do_sample": True, "temperature": 0.7})
    ids = tokenizer.encode("a")
    settings = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True, "top_k": 50} | options
    expected = model.generate(torch.tensor([ids]), **settings).scores[0][0].softmax(0).numpy()
    generator, counts = tenure.Generator(tmp_path), np.zeros(len(expected))
    for seed in range(1000):
        reply = generator.generate("a", raw=True, max_tokens=1, seed=seed, **options)
        list(reply)
        counts[reply.tokens] += 1
    assert not counts[expected == 0].any() and np.abs(counts / 1000 - expected).max() < 0.05
    first, again, other = ("".join(generator.generate("a", seed=seed, max_tokens=20)) for seed in [1, 1, 2])
    assert first == again != other


def test_a_reply_ends_with_an_end_token_or_the_context(tmp_path):
    model, tokenizer = saved(tmp_path)
    ids = chat_ids(tokenizer, "Hi")
    expected = greedy(model, ids, 6)
    reply = tenure.generate(tmp_path, "Hi", context=len(ids) + 5)
    with pytest.warns(match="context is full"):
        list(reply)
    assert (reply.tokens, reply.ending) == (expected, "context")
    with pytest.raises(tenure.InputError, match=rf"has {len(ids)} tokens, and the context holds {len(ids) - 1}\b"):
        tenure.generate(tmp_path, "Hi", context=len(ids) - 1)
    edit(tmp_path / "generation_config.json", eos_token_id=[1, expected[2]])
    reply = tenure.generate(tmp_path, "Hi")
    assert "".join(reply) == tokenizer.decode(expected[:2]) and (reply.tokens, reply.ending) == (
        expected[:3],
        "end_token",
    )


def test_a_reply_frees_its_model_and_says_when_it_was_replaced(small):
    generator = tenure.Generator(small[0])
    first, second = generator.generate("a", max_tokens=3), generator.generate("b", max_tokens=3)
    with pytest.raises(tenure.InputError, match="newer prompt"):
        next(first)
    alive = weakref.ref(generator)
    gc.disable()
    try:
        del generator, first
        assert list(second) and alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"model_type": "gemma"}, "`model_type` is .gemma.*llama, mistral"),
        ("config.json", {"architectures": ["LlamaForSequenceClassification"]}, "`architectures`"),
        ("config.json", {"hidden_act": "gelu"}, "`hidden_act`"),
        ("config.json", {"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ("config.json", {"rope_interleaved": True}, "`rope_interleaved`"),
        ("config.json", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("config.json", {"rope_parameters": {"rope_type": "longrope"}}, "`rope_type`"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 2}}, "`mscale`"),
        ("config.json", {"num_attention_heads": 0}, "`num_attention_heads`"),
        ("config.json", {"num_key_value_heads": 3}, "`num_key_value_heads`"),
        ("config.json", {"hidden_size": "64"}, "`hidden_size`"),
        ("config.json", {"num_hidden_layers": 1}, "no place for `model.layers.1"),
        ("config.json", {"num_hidden_layers": 3}, "no values for `model.layers.2"),
        ("config.json", {"intermediate_size": 64}, "proj.weight` is f32.* but the model needs"),
        ("generation_config.json", {"num_beams": 4}, "`num_beams`"),
        ("generation_config.json", {"repetition_penalty": -1}, "`repetition_penalty`"),
        ("tokenizer.json", {"model": None}, "`tokenizer.json`"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(file, changes, words, tmp_path):
    saved(tmp_path)
    edit(tmp_path / file, **changes)
    with pytest.raises(tenure.Error, match=words):
        list(tenure.generate(tmp_path, "Hi", max_tokens=1))


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "empty"),
        (["Hi"], {}, "a list of messages"),
        ([{"role": "tool", "content": "Hi"}], {}, "no such role"),
        ("Hi", {"raw": True, "system": "Be"}, "no system message"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 2}, "top-p"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"context": 513}, "1 to 512 tokens"),
        ("Hi", {"budget": "64KiB"}, "cannot fit.*\n(.*\n)*.*smaller context"),
    ],
)
def test_a_bad_request_names_its_cause(prompt, options, words, small):
    with pytest.raises(tenure.Error, match=words):
        tenure.generate(small[0], prompt, **options)


def test_a_message_is_never_read_as_a_template(small):
    folder, _, tokenizer = small
    assert tenure.Generator(folder).tokens(TEMPLATE) == chat_ids(tokenizer, TEMPLATE)


def test_damaged_weights_give_an_error_and_no_token(tmp_path):
    model, _ = saved(tmp_path)
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = float("nan")
    model.save_pretrained(tmp_path)
    with pytest.raises(tenure.Error, match="NaN"):
        list(tenure.generate(tmp_path, "Hi", max_tokens=1))


def test_torch_still_loads_after_a_reply(small):
    script(f"""
import tenure
list(tenure.generate({str(small[0])!r}, "Hi", max_tokens=8))
import torch
torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
""")
