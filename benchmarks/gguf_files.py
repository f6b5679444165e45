"""A checkpoint as the GGUF files that llama.cpp reads, and such a file's weights under the checkpoint's names."""

import json
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import opserve

from .checkpoints import Checkpoint
from .prepared import prepared

FORMATS = ["Q8_0", "Q4_K_M", "Q4_0"]
_ROTATED = ("attn_q.weight", "attn_k.weight")


def can_write(model: Checkpoint) -> bool:
    """Only a Llama with SmolLM2's tokenizer: llama.cpp knows how to split a text by its tokenizer's name alone."""
    config = _config(model)
    return (config["model_type"], config["vocab_size"]) == ("llama", 49152)


def in_float16(model: Checkpoint) -> Path:
    return prepared(f"{model.key}/F16.gguf", lambda file: _write(model, file))


def quantised(model: Checkpoint, format: str, llama_server: str) -> Path:
    program = Path(llama_server).with_name("llama-quantize")

    def write(file: Path) -> None:
        done = subprocess.run([program, in_float16(model), file, format], capture_output=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"llama-quantize failed:\n{done.stderr[-2000:]}")

    return prepared(f"{model.key}/{format}.gguf", write)


def dequantised(file: Path, model: Checkpoint, names: Iterable[str]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """The file's values for those of the checkpoint's weights that it holds."""
    tensors, order = {x.name: x for x in gguf.GGUFReader(file).tensors}, np.argsort(_pairs_adjacent(model))
    for name, renamed in _gguf_names(model, names).items():
        weight = gguf.dequantize(tensors[renamed].data, tensors[renamed].tensor_type)
        yield name, _reordered_in_heads(weight, order) if renamed.endswith(_ROTATED) else weight


def bytes_for_a_token(file: Path) -> int:
    """Embeddings are read whole only where they are also the output's matrix."""
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors}
    return sum(sizes.values()) - sizes["token_embd.weight"] * ("output.weight" in sizes)


def _config(model: Checkpoint) -> Any:
    return json.loads((model.folder / "config.json").read_bytes())


def _gguf_names(model: Checkpoint, names: Iterable[str]) -> dict[str, str]:
    known = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, _config(model)["num_hidden_layers"])
    return {name: renamed for name in names if (renamed := known.get_name(name, try_suffixes=[".weight"]))}


def _pairs_adjacent(model: Checkpoint) -> NDArray[Any]:
    """llama.cpp's order for a head's features. The checkpoint has each rotated pair half a head apart."""
    config = _config(model)
    return np.arange(config["hidden_size"] // config["num_attention_heads"]).reshape(2, -1).T.ravel()


def _reordered_in_heads(weight: NDArray[Any], order: NDArray[Any]) -> NDArray[Any]:
    return weight.reshape(-1, len(order), weight.shape[1])[:, order].reshape(weight.shape)


def _write(model: Checkpoint, file: Path) -> None:
    writer, config, order = gguf.GGUFWriter(file, "llama"), _config(model), _pairs_adjacent(model)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for add, value in {
        writer.add_context_length: config["max_position_embeddings"],
        writer.add_block_count: config["num_hidden_layers"],
        writer.add_embedding_length: config["hidden_size"],
        writer.add_feed_forward_length: config["intermediate_size"],
        writer.add_head_count: config["num_attention_heads"],
        writer.add_head_count_kv: config["num_key_value_heads"],
        writer.add_layer_norm_rms_eps: config["rms_norm_eps"],
        writer.add_rope_dimension_count: len(order),
        writer.add_rope_freq_base: config["rope_theta"],
    }.items():
        add(value)
    add_tokenizer(writer, model.folder)

    weights = opserve.from_pretrained(model.folder).constants
    for name, renamed in _gguf_names(model, weights).items():
        weight = weights[name].astype(np.float32)
        if renamed.endswith(_ROTATED):
            weight = _reordered_in_heads(weight, order)
        writer.add_tensor(renamed, weight.astype(np.float16) if weight.ndim == 2 else weight)
    for finish in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        finish()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    kinds |= {added["id"]: gguf.TokenType.CONTROL for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[number] for number in range(len(texts))])
    writer.add_token_types([kinds[number] for number in range(len(texts))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
