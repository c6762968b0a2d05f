"""llama.cpp as a peer: writes its files from a Llama model of the Hub, and runs its programs on the Vulkan driver."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

# Without these it refuses a software driver, or takes matrix units that the driver only emulates.
SETTINGS = {"GGML_VK_VISIBLE_DEVICES": "0", "GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, env=os.environ | SETTINGS, check=True, capture_output=True, text=True)


def write_files(model: Path, folder: Path) -> dict[str, Path]:
    """The model in F16, Q8_0 and Q4_0. llama.cpp's own program rounds the last two."""
    files = {kind: folder / f"{kind}.gguf" for kind in ["F16", "Q8_0", "Q4_0"]}
    write_halves(model, files["F16"])
    for kind in ["Q8_0", "Q4_0"]:
        run("llama-quantize", files["F16"], files[kind], kind)
    return files


def read_weights(file: Path, config: dict[str, int]) -> dict[str, np.ndarray]:
    """The values that a file's codes stand for, by llama.cpp's names, with the rows in transformers' order."""
    tensors = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in gguf.GGUFReader(file).tensors}
    return {name: reordered(name, values, config, to_pairs=False) for name, values in tensors.items()}


def own_name(name: str, config: dict[str, int]) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return str(names.get_name(name, try_suffixes=[".weight"]))


def write_halves(model: Path, file: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    add_vocabulary(writer, model)
    for name, tensor in load_file(model / "model.safetensors").items():
        own = own_name(name, config)
        values = reordered(own, tensor.float().numpy(), config, to_pairs=True)
        writer.add_tensor(own, values.astype(np.float16) if values.ndim == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: gguf.GGUFWriter, model: Path) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(len(ids))]
    )
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer)


def reordered(name: str, values: np.ndarray, config: dict[str, int], to_pairs: bool) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, and transformers rows that are half a head apart."""
    if "attn_q." not in name and "attn_k." not in name:
        return values
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    within = (2, half) if to_pairs else (half, 2)
    return values.reshape(-1, *within, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
