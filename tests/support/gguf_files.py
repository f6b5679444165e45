"""GGUF files of the tiny models in models.py, written with the `gguf` package."""

import json
import re

import gguf
import numpy as np
import safetensors.numpy
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from tests.support.models import write_files, write_llama

# By how a layer's name ends in a checkpoint. The first that fits holds.
_NAMES = {
    "token_embd": "embed_tokens|wte|word_embeddings",
    "position_embd": "wpe|position_embeddings",
    "token_types": "token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "output": "lm_head",
    "output_norm": "model.norm|ln_f",
    "attn_norm": "input_layernorm|ln_1",
    "ffn_norm": "post_attention_layernorm|ln_2",
    "attn_q": "q_proj|query",
    "attn_k": "k_proj|key",
    "attn_v": "v_proj|value",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_qkv": "c_attn",
    "attn_output": "o_proj|attn.c_proj|attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "layer_output_norm": "output.LayerNorm",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj|c_fc|intermediate.dense",
    "ffn_down": "down_proj|mlp.c_proj|output.dense",
}
_TYPES = {bool: "BOOL", int: "INT64", float: "FLOAT32", str: "STRING", list: "ARRAY"}


def write_decoder(folder, family, *, width=64, tied=False, **options):
    """`write_llama`'s folder, with the weights of another family."""
    write_llama(folder, width=width, model_type=family, tie_word_embeddings=tied, **options)
    weights, random = safetensors.numpy.load_file(folder / "model.safetensors"), np.random.default_rng(1)

    def add(name, *shape, mean=0):
        weights[name] = random.normal(mean, 0.15, shape).astype(np.float32)

    for layer in (f"model.layers.{index}.self_attn" for index in range(2)):
        for part in "qkv" if family == "qwen2" else "qkvo" if options.get("attention_bias") else "":
            add(f"{layer}.{part}_proj.bias", len(weights[f"{layer}.{part}_proj.weight"]))
        for part in "qk" if family == "qwen3" else "":
            add(f"{layer}.{part}_norm.weight", width // 4, mean=1)
    if family == "gpt2":
        weights = {"wte.weight": weights["lm_head.weight"]}
        add("wpe.weight", 512, width)
        sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        for name, (inputs, outputs) in ((f"h.{index}.{x}", sizes[x]) for index in range(2) for x in sizes):
            add(f"{name}.weight", inputs * width, outputs * width)
            add(f"{name}.bias", outputs * width)
        for name in ("ln_f", *(f"h.{index}.ln_{number}" for index in range(2) for number in (1, 2))):
            add(f"{name}.weight", width, mean=1)
            add(f"{name}.bias", width)
    elif tied:  # the head, whose logits are of a trained model's size
        weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    return write_files(folder, {"model.safetensors": weights})


def converted(folder):
    """A folder's metadata and tensors, as a GGUF file has them."""
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"].replace("mistral", "llama")
    model = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
    }
    if family in ("gpt2", "bert"):
        model["attention.layer_norm_epsilon"] = 1e-5 if family == "gpt2" else 1e-12
    else:
        model["attention.head_count_kv"] = config["num_key_value_heads"]
        model["attention.layer_norm_rms_epsilon"] = config.get("rms_norm_eps", 1e-6)
        model["rope.freq_base"] = config.get("rope_theta")
    metadata = {"general.architecture": family} | {f"{family}.{key}": value for key, value in model.items()}
    metadata |= vocabulary_of(json.loads((folder / "tokenizer.json").read_text()))
    template = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
    tensors = {}
    for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if family == "gpt2" and ".c_" in name:
            array = array.T
        if family == "llama" and re.search(r"[qk]_proj", name):
            array = array[paired_rows(len(array), config["hidden_size"] // config["num_attention_heads"])]
        if "pooler" not in name:
            tensors[own_name(name)] = array
    return metadata | {"tokenizer.chat_template": template}, tensors


def own_name(name):
    layer, _, kind = name.rpartition(".")
    own = next(own for own, endings in _NAMES.items() if re.search(f"({endings})$", layer))
    return "".join(f"blk.{index}." for index in re.findall(r"\.(\d+)\.", name)) + f"{own}.{kind}"


def paired_rows(rows, head_size):
    """Which of a checkpoint's rows each of the file's is."""
    half = head_size // 2
    return [head + place // 2 + place % 2 * half for head in range(0, rows, head_size) for place in range(head_size)]


def vocabulary_of(form):
    """The metadata for a tokenizer.json of one of the three kinds in models.py."""
    model, added = form["model"], {token["content"]: token for token in form["added_tokens"]}
    ids = model["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = {text: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED for text, token in added.items()}
    types |= {token: TokenType.BYTE for token in tokens if re.fullmatch("<0x..>", token)}
    own = {"tokens": tokens, "token_type": [int(types.get(token, TokenType.NORMAL)) for token in tokens]}
    if model["type"] == "WordPiece":
        own["tokens"] = [x if x in added else x[2:] if x.startswith("##") else f"▁{x}" for x in tokens]
        own |= {"model": "bert", "unknown_token_id": 1, "cls_token_id": 2, "seperator_token_id": 3}
    elif model["byte_fallback"]:
        ranks = {"".join(merge): rank for rank, merge in enumerate(model["merges"])}
        own |= {"model": "llama", "pre": "default", "scores": [-float(ranks.get(x, len(ranks))) for x in tokens]}
    else:
        own |= {"model": "gpt2", "pre": "gpt-2", "merges": list(map(" ".join, model["merges"]))}
        own |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": form["post_processor"] is not None}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def write_gguf(path, metadata, tensors, **options):
    """A None leaves its key or tensor out. A tensor is an array of floats, or its bytes with their type's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, GGUFValueType[_TYPES[type(value)]])
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
