"""The smallest member of each family of models, with a small example. Dropout is off, since Tenure draws other numbers."""

import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F

TORCHVISION = {
    "alexnet": 64,
    "convnext_tiny": 32,
    "densenet121": 64,
    "efficientnet_b0": 64,
    "googlenet": 64,
    "mnasnet0_5": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "regnet_y_400mf": 64,
    "resnet18": 64,
    "shufflenet_v2_x0_5": 64,
    "squeezenet1_1": 64,
    "swin_t": 64,
    "vgg11": 32,
}
TIMM = {
    "cait_xxs24_224": 64,
    "coat_lite_tiny": 64,
    "convmixer_768_32": 28,
    "deit_tiny_patch16_224": 64,
    "edgenext_xx_small": 64,
    "efficientvit_b0": 64,
    "ghostnet_100": 64,
    "mixer_s32_224": 64,
    "mobilevit_xxs": 64,
    "nf_regnet_b0": 64,
    "poolformer_s12": 64,
    "pvt_v2_b0": 64,
    "repvgg_a0": 64,
    "xcit_nano_12_p16_224": 64,
}
SMALL = {
    "vocab_size": 300,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 300, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
BOTH_WAYS = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("ffn_dim", 128), ("attention_heads", 4))
}
# Their smallest published members take too long on a software driver, so each has two narrow layers.
TRANSFORMERS = {
    "albert": ("MaskedLM", SMALL),
    "bart": ("Seq2SeqLM", SEQ2SEQ | BOTH_WAYS),
    "bert": ("MaskedLM", SMALL),
    "bloom": ("CausalLM", {"vocab_size": 300, "hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "deberta-v2": ("MaskedLM", SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "distilbert": ("MaskedLM", {"vocab_size": 300, "dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 128}),
    "gemma2": ("CausalLM", DECODER),
    "gpt2": ("CausalLM", {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4}),
    "gpt_neox": ("CausalLM", SMALL),
    "llama": ("CausalLM", DECODER),
    "mamba": ("CausalLM", {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 8}),
    "modernbert": ("MaskedLM", SMALL | {"pad_token_id": 0}),
    "opt": ("CausalLM", SMALL | {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "phi3": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "roberta": ("MaskedLM", SMALL),
    "t5": ("Seq2SeqLM", SEQ2SEQ | {"d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}),
}
FAMILIES = [
    f"{library}/{name}"
    for library, names in {"torchvision": TORCHVISION, "timm": TIMM, "transformers": TRANSFORMERS}.items()
    for name in names
]


def make(family):
    """The module, and a function that gives its scores and its loss."""
    torch.manual_seed(0)
    library, name = family.split("/")
    if library == "transformers":
        return language_model(name)
    if library == "torchvision":
        options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
        module, side = torchvision.models.get_model(name, num_classes=10, **options), TORCHVISION[name]
    else:
        side = TIMM[name]
        has_size = timm.get_pretrained_cfg(name).fixed_input_size or name.startswith(("coat", "mixer"))
        module = timm.create_model(name, num_classes=10, drop_rate=0.0, **{"img_size": side} if has_size else {})
        # Some start with a last layer of zeros, which would hide every other layer.
        module.reset_classifier(10)
    for layer in module.modules():
        if isinstance(layer, nn.Dropout | torchvision.ops.StochasticDepth):
            layer.p = 0.0
    x, labels = torch.randn(4, 3, side, side), torch.randint(10, (4,))
    return module, lambda it: (scores := it(x.to(next(it.parameters()).dtype)), F.cross_entropy(scores, labels))


def language_model(name):
    head, sizes = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    module, tokens = getattr(transformers, f"AutoModelFor{head}").from_config(config), torch.randint(3, 300, (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()

    def run(module):
        output = module(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
        return output.logits, output.loss

    return module, run
