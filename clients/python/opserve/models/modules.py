"""What sentence-transformers adds to a model's folder: pooling, the modules after it, prompts and a length."""

from collections.abc import Callable, Collection
from posixpath import join
from typing import NamedTuple

from .._graph import Value
from ..errors import Invalid
from ..text import NOT_POOLED
from . import pooling
from .checkpoint import SafetensorsCheckpoint
from .folder import Folder
from .layers import ACTIVATIONS, Layers
from .settings import Settings, unsupported
from .transformer import Transformer

# Each mode, in the order in which they are joined, and the flag that chose it before sentence-transformers 5.4.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TORCH_ACTIVATIONS = {
    "Identity": "linear",
    **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")},
}
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_LOADER_OPTIONS = "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"
_HOW_IT_RUNS = "trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "device_map", "padding_side"


class _Module(NamedTuple):
    kind: str
    directory: str
    config: Settings


class Modules:
    """A folder with no modules.json is a Transformer alone."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        listed = folder.json("modules.json") if "modules.json" in folder else []
        if not isinstance(listed, list):
            raise Invalid("modules.json must be a list")
        modules = [self._read(Settings(item, "a module in modules.json")) for item in listed]
        kinds = [module.kind for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"][: len(kinds)] or not set(kinds[2:]) <= _AFTER_POOLING.keys():
            known = f"After a Transformer and a Pooling may come {', '.join(_AFTER_POOLING)}."
            raise unsupported(f"The sequence of modules {', '.join(kinds)}", known)
        self.are_listed = bool(modules)
        self.directory = modules[0].directory if modules else ""  # the Transformer's
        self.transformer = modules[0].config if modules else Settings({}, _TRANSFORMER_CONFIGS[0])
        self.pooling = modules[1].config if modules[1:] else None
        self._after_pooling = [module for module in modules[2:] if module.kind != "Dropout"]
        name = "config_sentence_transformers.json"
        self.config = folder.settings(name) if modules else Settings({}, name)
        self.kind = self.config.choice("model_type", ["SentenceTransformer", "CrossEncoder"], "SentenceTransformer")
        self._check_transformer()

    @property
    def pools_prompt(self) -> bool:
        return not self.pooling or self.pooling.get("include_prompt", True)

    @property
    def normalizes(self) -> bool:
        return [module.kind for module in self._after_pooling[-1:]] == ["Normalize"]

    @property
    def prompts(self) -> dict[str, str]:
        prompts = self.config.section("prompts")
        return {name: prompts.get(name, "") for name in prompts.data}

    @property
    def default_prompt_name(self) -> str | None:
        name = self.config.optional("default_prompt_name", str)
        if name is not None and name not in self.prompts:
            raise Invalid(f'{self.config.where} has no prompt "{name}", which it names as the default')
        return name

    @property
    def default_prompt(self) -> str:
        return self.prompts[self.default_prompt_name] if self.default_prompt_name is not None else ""

    @property
    def uses_chat_template(self) -> bool:
        return "message" in self.transformer.section("modality_config")

    def output(self, model: Transformer, hidden: Value, default_pooling: str) -> Value:
        g, mask = model.graph, model.mask
        pooled = g.cast(mask, "bool") if self.pools_prompt else g.cast(mask, "bool") & (mask != NOT_POOLED)
        poolers = {
            # Spelt as an index where it can be, so that the engine computes the last layer for that token alone.
            "cls": pooling.first if model.causal or not self.pools_prompt else lambda hidden, _: hidden[:, 0],
            "max": pooling.maximum,
            "mean": pooling.mean,
            "mean_sqrt_len_tokens": pooling.total_over_root_count,
            "weightedmean": lambda hidden, pooled: pooling.mean_weighted_by_position(hidden, pooled, mask),
            "lasttoken": pooling.last,
        }
        modes = _pooling_modes(self.pooling) if self.pooling else [default_pooling]
        parts = [poolers[mode](hidden, pooled) for mode in modes]
        x = g.concat(parts, axis=1) if parts[1:] else parts[0]
        for module in self._after_pooling:
            scores = self.kind == "CrossEncoder" and module is self._after_pooling[-1]
            module.config.expect(module_input_name="sentence_embedding")
            module.config.expect(module_output_name="scores" if scores else "sentence_embedding")
            x = _AFTER_POOLING[module.kind](x, module, self._folder)
        return x[:, : self.config.size("truncate_dim")] if "truncate_dim" in self.config else x

    def score_count(self) -> int:
        """Of a cross-encoder that pools."""
        if [module.kind for module in self._after_pooling[-1:]] != ["Dense"]:
            raise unsupported("A cross-encoder that pools, and whose last module is not Dense,")
        return self._after_pooling[-1].config.size("out_features")

    def score_activation(self, model: Settings) -> str:
        """What a cross-encoder applies to its logits, from wherever a release of the library has put it."""
        places = (self.config, "activation_fn"), (model.section("sentence_transformers"), "activation_fn")
        for config, key in (*places, (model, "sbert_ce_default_activation_function")):
            if key in config:
                return _torch_class(config, key, "", ["Identity", "Sigmoid", "Softmax"])
        return "Identity"

    def _read(self, entry: Settings) -> _Module:
        """Classes have moved between releases, so only the library's name and the class's own count."""
        path, directory = entry.required("type", str), entry.get("path", "")
        kind = path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path
        names = [join(directory, name) for name in (_TRANSFORMER_CONFIGS if kind == "Transformer" else ["config.json"])]
        found = next((name for name in names if name in self._folder), None)
        if not found and kind in ("Pooling", "Dense"):
            raise Invalid(f"the model has no {names[0]}, which modules.json calls for")
        return _Module(kind, directory, self._folder.settings(found or names[0]))

    def _check_transformer(self) -> None:
        config = self.transformer
        config.choice("transformer_task", ["feature-extraction", "sequence-classification"], "feature-extraction")
        config.expect(processing_kwargs=None, query_length=None, document_length=None, query_expansion=None)
        config.expect(tokenizer_name_or_path=None)
        for options in map(config.section, _LOADER_OPTIONS):
            options.expect(**{key: None for key in options.data if key not in _HOW_IT_RUNS})
        for call in map(config.section("modality_config").section, ("text", "message")):
            call.expect(method="forward")
            if self.pooling:
                call.expect(method_output_name="last_hidden_state")


def _pooling_modes(config: Settings) -> list[str]:
    named = [config.one_of("pooling_mode", mode, _POOLING_FLAGS) for mode in config.items("pooling_mode", str)]
    flags = [key for key in config.data if key.startswith("pooling_mode_")]
    config.expect(**{flag: False for flag in flags if flag not in _POOLING_FLAGS.values()})
    return named or [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag, False)] or ["mean"]


def _torch_class(config: Settings, key: str, default: str, choices: Collection[str]) -> str:
    path = config.get(key, default)
    return config.one_of(key, path.rpartition(".")[2] if path.startswith("torch.") else path, choices)


def _layers(x: Value, module: _Module, folder: Folder) -> Layers:
    return Layers(x.graph, SafetensorsCheckpoint(folder, module.directory), namespace=f"{module.directory}.")


def _dense(x: Value, module: _Module, folder: Folder) -> Value:
    config, layers = module.config, _layers(x, module, folder)
    act = ACTIVATIONS[_TORCH_ACTIVATIONS[_torch_class(config, "activation_function", "Tanh", _TORCH_ACTIVATIONS)]]
    out = act(layers.linear(x, "linear"))
    if config.get("use_residual", False):
        out += layers.linear(x, "residual") if layers.has("residual.weight") else x
    return out


_AFTER_POOLING: dict[str, Callable[[Value, _Module, Folder], Value]] = {
    "Dense": _dense,
    "LayerNorm": lambda x, module, folder: _layers(x, module, folder).layer_norm(x, "norm", 1e-5),
    "Normalize": lambda x, *_: x.graph.lp_normalization(x),
    "Dropout": lambda x, *_: x,
}
