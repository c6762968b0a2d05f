"""Small random language models, saved as the Hub stores real ones. As a script it writes tests/data/tiny/language."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}{{ raise_exception("no such role") }}{% endif %}
<|turn|>{{ message["role"].upper() }} {{ message.content.strip() }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>ASSISTANT {% endif %}"""
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 1}


def byte_tokenizer():
    """Each byte is a token, so most characters take several."""
    tokens = ["<s>", "</s>", "<|turn|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    inner.add_special_tokens(tokens[:3])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def saved(folder, family="llama", dtype=torch.float32, shard="1GB", tokenizer=None, habits=None, **options):
    """Gives transformers' model, in float32, and its tokenizer."""
    torch.manual_seed(0)
    tokenizer = tokenizer or byte_tokenizer()
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": len(tokenizer)} | SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    model.generation_config.update(**habits or {})
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer


def chat_ids(tokenizer, messages):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def greedy(model, ids, count):
    given = torch.tensor([ids])
    made = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
    return made[0, len(ids) :].tolist()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "data" / "tiny" / "language"
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, tokenizer = saved(folder, dtype=torch.bfloat16, tie_word_embeddings=False, **sizes)
    tokens = greedy(model, chat_ids(tokenizer, "Hello"), 24)
    expected = {"prompt": "Hello", "tokens": tokens, "text": tokenizer.decode(tokens, skip_special_tokens=True)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str())
