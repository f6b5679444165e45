"""What a family reads of a GGUF file, to make its config.json. Keys that it does not read are refused by name."""

from collections.abc import Callable
from typing import Any, TypeVar

from gguf import PoolingType

from ...errors import Invalid
from .checkpoint import GgufCheckpoint
from .file import Metadata

_T = TypeVar("_T")
_HARMLESS = (
    *("vocab_size", "feed_forward_length", "classifier.output_labels"),  # the tensors show these
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),  # these scale nothing by themselves
    *("use_parallel_residual", "attention.layer_norm_*"),  # converters write these where they have no meaning
)
_POOLINGS = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


class GgufModel:
    def __init__(self, architecture: str, metadata: Metadata, tensors: GgufCheckpoint) -> None:
        """`metadata` has the keys under the architecture's name."""
        self.architecture, self.metadata, self.tensors = architecture, metadata, tensors
        self.harmless = list(_HARMLESS)  # patterns of keys that change no result
        self.implied: dict[str, Any] = {  # the only value that each of these keys may have, unless it is read
            **dict.fromkeys(["expert_count", "expert_used_count", "attention.sliding_window"], 0),
            **dict.fromkeys(["rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"], 1),
            "tensor_data_layout": "Meta AI original pth",
        }
        self.files: dict[str, Any] = {}  # more of the folder's, or others in place of an embedder's usual ones

    def sizes(self) -> dict[str, Any]:
        """The settings that every family has."""
        return {
            "hidden_size": self.metadata.size("embedding_length"),
            "num_hidden_layers": self.metadata.size("block_count"),
            "num_attention_heads": self.metadata.size("attention.head_count"),
            "max_position_embeddings": self.metadata.size("context_length"),
            **dict.fromkeys(["tie_word_embeddings", "attention_bias", "mlp_bias"], True),  # the tensors show which hold
        }

    def for_each_layer(self, key: str, kind: type[_T], default: _T) -> list[_T]:
        """A setting that is one value for all layers, or a list."""
        values, depth = self.metadata.items(key, kind) or [default], self.metadata.size("block_count")
        if len(values) not in (1, depth):
            raise Invalid(f"{self.metadata.quoted(key)} has {len(values):,} items, for {depth:,} layers")
        return values * (depth // len(values))

    def rope_scaling(self) -> dict[str, Any]:
        model, checkpoint = self.metadata, self.tensors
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
        # Phi-3's files show their kind of scaling only by these tensors.
        if (long := checkpoint.numbers("rope_factors_long.weight")) or kind == "longrope":
            if not (divisors := checkpoint.numbers("rope_factors_short.weight")):
                raise Invalid("the file's positions are scaled by longrope, but it has no rope_factors_short.weight")
        elif divisors := checkpoint.numbers("rope_freqs.weight"):  # as Llama 3's scaling is written
            trained = model.size("context_length")
        else:
            return {"rope_type": "linear", "factor": factor}
        return {
            "rope_type": "longrope",
            "short_factor": [divisor * factor for divisor in divisors],
            "long_factor": [divisor * factor for divisor in long] or None,
            "original_max_position_embeddings": trained,
            "attention_factor": model.number("rope.scaling.attn_factor", 1, above=0),
        }

    def folder_files(self, read_config: Callable[["GgufModel"], dict[str, Any]], is_causal: bool) -> dict[str, Any]:
        config: dict[str, Any] = {"architectures": ["ForCausalLM" if is_causal else "Model"]} | read_config(self)
        files = {"config.json": config} | self._embedder_files(is_causal) | self.files
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim", config["hidden_size"] // heads)
        implied = {
            "attention.causal": is_causal,
            "attention.head_count_kv": heads,
            **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], head_size),
        }
        self.metadata.refuse_the_rest(*self.harmless, **implied | self.implied)
        return files

    def _embedder_files(self, is_causal: bool) -> dict[str, Any]:
        """A file does not say whether its embeddings are normalised. llama.cpp's server makes them so."""
        pooling = self.metadata.get("pooling_type", 0) or (0 if is_causal else PoolingType.MEAN)
        if not pooling:
            return {}
        if pooling not in _POOLINGS:
            self.metadata.expect(pooling_type=None)
        kinds = "Transformer", "Pooling", "Normalize"
        return {
            "modules.json": [{"type": kind, "path": "" if kind == "Transformer" else kind} for kind in kinds],
            "Pooling/config.json": {"pooling_mode": _POOLINGS[PoolingType(pooling)]},
        }
