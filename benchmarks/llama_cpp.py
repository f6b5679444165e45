"""llama.cpp's server as a peer, and the Q8_0 file that it reads.

Build `llama-server` on the machine that is measured: packaged builds leave out most of a processor's instructions.
"""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import gguf
from numpy.typing import NDArray

import opserve

from .servers import KEY, Running, server

Q8_0 = gguf.GGMLQuantizationType.Q8_0
# Each figure takes the best of these. Flash attention is faster for some work, and slower for other.
SETTINGS = [["--flash-attn", "on"], ["--flash-attn", "off"]]


def llama_server(
    program: str, model: Path, threads: int, slots: int, context: int, settings: list[str]
) -> AbstractContextManager[Running]:
    """It is spared the copy that it would otherwise keep of every prompt."""
    sizes = {"--threads": threads, "--parallel": slots, "--ctx-size": slots * context, "--cache-ram": 0}
    flags = [word for name, size in sizes.items() for word in (name, str(size))]
    flags += ["--model", str(model), "--host", "127.0.0.1", "--api-key", KEY, *settings]
    return server(flags, program, health="/health")


def write_gguf(folder: Path, file: Path) -> Path:
    """For a Llama with SmolLM2's kind of tokenizer."""
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    config = json.loads((folder / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for add, value in {
        writer.add_context_length: config["max_position_embeddings"],
        writer.add_block_count: config["num_hidden_layers"],
        writer.add_embedding_length: config["hidden_size"],
        writer.add_feed_forward_length: config["intermediate_size"],
        writer.add_head_count: config["num_attention_heads"],
        writer.add_head_count_kv: config["num_key_value_heads"],
        writer.add_layer_norm_rms_eps: config["rms_norm_eps"],
        writer.add_rope_dimension_count: head_size,
        writer.add_rope_freq_base: config["rope_theta"],
    }.items():
        add(value)
    _add_tokenizer(writer, folder)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in opserve.from_pretrained(folder).constants.items():
        if not (renamed := names.get_name(name, try_suffixes=[".weight"])):
            continue
        weight = stored.astype("float32")
        if renamed.endswith(("attn_q.weight", "attn_k.weight")):
            weight = _with_rotated_pairs_adjacent(weight, head_size)
        if weight.ndim == 2:
            writer.add_tensor(renamed, gguf.quantize(weight, Q8_0), raw_dtype=Q8_0)
        else:
            writer.add_tensor(renamed, weight)
    for finish in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        finish()
    writer.close()
    return file


def _with_rotated_pairs_adjacent(weight: NDArray[Any], head_size: int) -> NDArray[Any]:
    """The checkpoint has each pair half a head apart."""
    order = [first + half * head_size // 2 for first in range(head_size // 2) for half in (0, 1)]
    return weight.reshape(-1, head_size, weight.shape[1])[:, order].reshape(weight.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    kinds |= {added["id"]: gguf.TokenType.CONTROL for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[number] for number in range(len(texts))])
    writer.add_token_types([kinds[number] for number in range(len(texts))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
