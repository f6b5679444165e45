"""A GGUF file's metadata as a config.json, and as sentence-transformers' files. Other keys are refused by name."""

from typing import Any, NamedTuple

from gguf import MODEL_ARCH, PoolingType

from ...errors import Invalid
from .checkpoint import GgufCheckpoint
from .file import Metadata


class Architecture(NamedTuple):
    tensor_names: MODEL_ARCH
    is_causal: bool = True
    is_rotary: bool = True  # and so of Llama's kind, with RMS norms and grouped key heads
    pairs_rows: bool = False  # whether the rows of q and k that turn together were made neighbours


# By "general.architecture", which for each of these is its family's `model_type` too.
ARCHITECTURES = {
    "llama": Architecture(MODEL_ARCH.LLAMA, pairs_rows=True),
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen3": Architecture(MODEL_ARCH.QWEN3),
    "gpt2": Architecture(MODEL_ARCH.GPT2, is_rotary=False),
    "bert": Architecture(MODEL_ARCH.BERT, is_causal=False, is_rotary=False),
}
_HARMLESS = (
    *("vocab_size", "feed_forward_length", "classifier.output_labels"),  # the tensors show these
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),  # these scale nothing by themselves
    *("use_parallel_residual", "attention.layer_norm_*"),  # converters write these where they have no meaning
)
_POOLINGS = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def model_files(name: str, model: Metadata, checkpoint: GgufCheckpoint) -> dict[str, Any]:
    """`model` has the keys under the architecture's name."""
    architecture = ARCHITECTURES[name]
    width, heads = model.size("embedding_length"), model.size("attention.head_count")
    head_size = width // heads
    config = {
        "model_type": name,
        "architectures": ["ForCausalLM" if architecture.is_causal else "Model"],
        "hidden_size": width,
        "num_hidden_layers": model.size("block_count"),
        "num_attention_heads": heads,
        "max_position_embeddings": model.size("context_length"),
        **dict.fromkeys(["tie_word_embeddings", "attention_bias", "mlp_bias"], True),  # the tensors show which hold
    }
    if architecture.is_rotary:
        head_size = model.size("attention.key_length", head_size)
        config |= {
            "head_dim": head_size,
            "num_key_value_heads": model.size("attention.head_count_kv", heads),
            "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon", above=0),
            "rope_theta": model.number("rope.freq_base", 10_000, above=1),
            "rope_scaling": _rope_scaling(model, checkpoint),
        }
    else:
        epsilon = model.number("attention.layer_norm_epsilon", above=0)
        config |= {"layer_norm_eps": epsilon, "layer_norm_epsilon": epsilon}
    if architecture.pairs_rows:
        checkpoint.unpair_rows(head_size)
    if name == "llama" and (window := model.size("attention.sliding_window", 0, least=0)):
        config |= {"model_type": "mistral", "sliding_window": window}
    files = {"config.json": config} | _embedder_files(model, architecture)
    implied = {
        "attention.causal": architecture.is_causal,
        "attention.head_count_kv": heads,
        **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], head_size),
        **dict.fromkeys(["expert_count", "expert_used_count", "attention.sliding_window"], 0),
        **dict.fromkeys(["rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"], 1),
    }
    model.refuse_the_rest(*_HARMLESS, **implied, tensor_data_layout="Meta AI original pth")
    return files


def _rope_scaling(model: Metadata, checkpoint: GgufCheckpoint) -> dict[str, Any]:
    kind = model.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0, least=0), least=0) or 1
    trained = model.size("rope.scaling.original_context_length", 0, least=0) or model.size("context_length")
    if kind == "yarn":
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            "beta_fast": model.number("rope.scaling.yarn_beta_fast", 0, least=0),
            "beta_slow": model.number("rope.scaling.yarn_beta_slow", 0, least=0),
            "truncate": model.get("rope.scaling.yarn_truncate", True),
        }
    factor = 1 if kind == "none" else factor
    if kind == "longrope":
        checkpoint.numbers("rope_factors_long.weight")  # for after the trained length, where the context ends
        if not (divisors := checkpoint.numbers("rope_factors_short.weight")):
            raise Invalid("the file's positions are scaled by longrope, but it has no rope_factors_short.weight")
    elif divisors := checkpoint.numbers("rope_freqs.weight"):  # as Llama 3's scaling is written
        trained = model.size("context_length")
    else:
        return {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "longrope",
        "short_factor": [divisor * factor for divisor in divisors],
        "original_max_position_embeddings": trained,
        "attention_factor": model.number("rope.scaling.attn_factor", 1, above=0),
    }


def _embedder_files(model: Metadata, architecture: Architecture) -> dict[str, Any]:
    """A file does not say whether its embeddings are normalised. llama.cpp's server makes them so."""
    pooling = model.get("pooling_type", 0) or (0 if architecture.is_causal else PoolingType.MEAN)
    if not pooling:
        return {}
    if pooling not in _POOLINGS:
        model.expect(pooling_type=None)
    kinds = "Transformer", "Pooling", "Normalize"
    return {
        "modules.json": [{"type": kind, "path": "" if kind == "Transformer" else kind} for kind in kinds],
        "Pooling/config.json": {"pooling_mode": _POOLINGS[PoolingType(pooling)]},
    }
