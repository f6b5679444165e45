"""What sentence-transformers adds to a model's folder: the modules after the transformer, prompts and a length."""

import re
from collections.abc import Callable, Collection
from posixpath import join
from typing import NamedTuple

from .._graph import Graph, Value
from ..errors import Invalid
from ..text import NOT_POOLED
from . import pooling
from .checkpoint import FolderCheckpoint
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
_CONFIGS = {"Transformer": _TRANSFORMER_CONFIGS, "Router": ["router_config.json", "config.json"]}
_RENAMED = {
    **dict.fromkeys(["MLMTransformer", "CLIPModel"], "Transformer"),
    "Asym": "Router",
    "IDF": "SparseStaticEmbedding",
}
_MODEL_TYPES = "SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder", "ColBERT"
# By the module that follows a Transformer: what that may compute, and the types of model that may have the two.
_TRANSFORMER_TASKS = {
    "": ["feature-extraction", "sequence-classification"],
    "SpladePooling": ["fill-mask"],
    "LogitScore": ["text-generation"],
}
_LIBRARY_CLASSES = {"Pooling": _MODEL_TYPES, "SpladePooling": _MODEL_TYPES, "LogitScore": ["CrossEncoder"]}
_SEQUENCES = re.compile(
    "(Transformer (Pooling (Dense |LayerNorm |Normalize )*(SparseAutoEncoder )?"
    "|(Dense |Normalize |MultiVectorMask )*|SpladePooling |LogitScore ))?"
)
_KNOWN_SEQUENCES = (
    "After a Transformer may come a Pooling, with Dense, LayerNorm, Normalize and a last SparseAutoEncoder; or Dense, "
    "Normalize and MultiVectorMask; or a SpladePooling; or a LogitScore."
)
_LOADER_OPTIONS = "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"
_HOW_IT_RUNS = "trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "device_map", "padding_side"


class Module(NamedTuple):
    kind: str
    directory: str
    config: Settings
    folder: Folder

    def layers(self, graph: Graph) -> Layers:
        return Layers(graph, FolderCheckpoint(self.folder, self.directory), namespace=f"{self.directory}.")


class Modules:
    """A folder with no modules.json is a Transformer alone."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        listed = folder.json("modules.json") if "modules.json" in folder else []
        if not isinstance(listed, list):
            raise Invalid("modules.json must be a list")
        entries = [Settings(item, "a module in modules.json") for item in listed]
        modules = [self._read(entry.required("type", str), entry.get("path", "")) for entry in entries]
        self.query_table: Module | None = None  # a weight for each token, by which queries bypass the model
        if modules and modules[0].kind == "Router":
            modules[:1] = self._routed(modules[0])
        kinds = [module.kind for module in modules if module.kind != "Dropout"]
        if not _SEQUENCES.fullmatch("".join(f"{kind} " for kind in kinds)):
            raise unsupported(f"The sequence of modules {', '.join(kinds)}", _KNOWN_SEQUENCES)
        self.are_listed = bool(modules)
        self.directory = modules[0].directory if modules else ""  # the Transformer's
        self.transformer = modules[0].config if modules else Settings({}, _TRANSFORMER_CONFIGS[0])
        self.after = [module for module in modules[1:] if module.kind != "Dropout"]
        self.pooling = self.after[0].config if kinds[1:2] == ["Pooling"] else None
        self.are_sparse = bool(self.last("SpladePooling") or self.last("SparseAutoEncoder"))
        if self.query_table and not self.last("SpladePooling"):
            raise unsupported("A SparseStaticEmbedding for queries, without a SpladePooling for documents,")
        name = "config_sentence_transformers.json"
        self.config = folder.settings(name) if modules else Settings({}, name)
        self.kind = self.config.choice("model_type", _MODEL_TYPES, "SentenceTransformer")
        if self.kind == "SentenceTransformer" and "query_prefix" in self.config:  # as PyLate's first releases saved it
            self.kind = "ColBERT"
        self._check_transformer()

    def last(self, kind: str) -> Module | None:
        """The last module, if it is of this kind."""
        return self.after[-1] if self.after and self.after[-1].kind == kind else None

    @property
    def pools_prompt(self) -> bool:
        return not self.pooling or self.pooling.get("include_prompt", True)

    @property
    def normalizes(self) -> bool:
        return bool(self.pooling and self.last("Normalize"))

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

    def pooled(self, model: Transformer, hidden: Value, default_pooling: str) -> Value:
        """A vector for each text, after the modules that work on it."""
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
        for module in self.after if self.pooling else []:
            if module.kind in _ON_VECTORS:
                scores = self.kind == "CrossEncoder" and module is self.after[-1]
                module.config.expect(module_input_name="sentence_embedding")
                module.config.expect(module_output_name="scores" if scores else "sentence_embedding")
                x = _ON_VECTORS[module.kind](x, module)
        return x

    def by_token(self, x: Value) -> Value:
        """A vector for each token. The modules that follow any pooling work on these instead."""
        for module in self.after:
            if module.kind in _ON_VECTORS:
                if self.kind == "MultiVectorEncoder":
                    # A Normalize that does not say so looks for a vector of the whole text, and finds none.
                    if module.kind == "Normalize" and module.config.get("module_input_name", "") != "token_embeddings":
                        continue
                    module.config.expect(module_input_name="token_embeddings", module_output_name="token_embeddings")
                x = _ON_VECTORS[module.kind](x, module)
        return x

    def truncated(self, x: Value) -> Value:
        return x[..., : self.config.size("truncate_dim")] if "truncate_dim" in self.config else x

    def score_activation(self, model: Settings) -> str:
        """What a cross-encoder applies to its logits, from wherever a release of the library has put it."""
        places = (self.config, "activation_fn"), (model.section("sentence_transformers"), "activation_fn")
        for config, key in (*places, (model, "sbert_ce_default_activation_function")):
            if key in config:
                return _torch_class(config, key, "", ["Identity", "Sigmoid", "Softmax"])
        return "Identity"

    def _read(self, path: str, directory: str) -> Module:
        """Classes have moved between releases, so only the library's name and the class's own count."""
        kind = path.rpartition(".")[2] if path.startswith(("sentence_transformers.", "pylate.")) else path
        implied = {"transformer_task": "fill-mask"} if kind == "MLMTransformer" else {}
        kind = _RENAMED.get(kind, kind)
        names = [join(directory, name) for name in _CONFIGS.get(kind, ["config.json"])]
        found = next((name for name in names if name in self._folder), None)
        if not found and kind in ("Pooling", "Dense", "Router", "LogitScore", "SparseAutoEncoder"):
            raise Invalid(f"the model has no {names[0]}, which modules.json calls for")
        config = self._folder.settings(found or names[0])
        return Module(kind, directory, Settings(implied | config.data, config.where), self._folder)

    def _routed(self, router: Module) -> list[Module]:
        """The modules for documents. Queries must take the same ones, or a table."""
        types, routes = router.config.section("types"), router.config.section("structure")
        router.config.section("parameters").expect(route_mappings=None)
        if routes.data.keys() != {"query", "document"}:
            raise unsupported(
                f"A Router with the routes {', '.join(routes.data)}", 'It may have "query" and "document".'
            )
        queries, documents = (
            [self._read(types.required(name, str), join(router.directory, name)) for name in routes.items(route, str)]
            for route in ("query", "document")
        )
        if [module.kind for module in queries] == ["SparseStaticEmbedding"]:
            self.query_table = queries[0]
        elif routes.data["query"] != routes.data["document"]:
            raise unsupported("A Router that gives queries modules of their own, other than a SparseStaticEmbedding,")
        return documents

    def _check_transformer(self) -> None:
        config = self.transformer
        first = self.after[0].kind if self.after else ""
        tasks = _TRANSFORMER_TASKS.get(first, ["feature-extraction"])
        config.choice("transformer_task", tasks, "feature-extraction")
        if first and self.kind not in (kinds := _LIBRARY_CLASSES.get(first, ["MultiVectorEncoder", "ColBERT"])):
            raise unsupported(f"A {first} after the Transformer of a {self.kind}", f"It may be in: {', '.join(kinds)}.")
        config.expect(tokenizer_name_or_path=None)
        for options in map(config.section, _LOADER_OPTIONS):
            options.expect(**{key: None for key in options.data if key not in _HOW_IT_RUNS})
        for call in map(config.section("modality_config").section, ("text", "message")):
            call.expect(method="forward")
            if self.pooling or self.kind == "MultiVectorEncoder":
                call.expect(method_output_name="last_hidden_state")


def _pooling_modes(config: Settings) -> list[str]:
    named = [config.one_of("pooling_mode", mode, _POOLING_FLAGS) for mode in config.items("pooling_mode", str)]
    flags = [key for key in config.data if key.startswith("pooling_mode_")]
    config.expect(**{flag: False for flag in flags if flag not in _POOLING_FLAGS.values()})
    return named or [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag, False)] or ["mean"]


def _torch_class(config: Settings, key: str, default: str, choices: Collection[str]) -> str:
    path = config.get(key, default)
    return config.one_of(key, path.rpartition(".")[2] if path.startswith("torch.") else path, choices)


def _dense(x: Value, module: Module) -> Value:
    config, layers = module.config, module.layers(x.graph)
    act = ACTIVATIONS[_TORCH_ACTIVATIONS[_torch_class(config, "activation_function", "Tanh", _TORCH_ACTIVATIONS)]]
    outputs = config.size("out_features", layers.rows("linear.weight"))
    out = act(layers.linear(x, "linear", outputs))
    if config.get("use_residual", False):
        out += layers.linear(x, "residual", outputs) if layers.has("residual.weight") else x
    return out


_ON_VECTORS: dict[str, Callable[[Value, Module], Value]] = {
    "Dense": _dense,
    "LayerNorm": lambda x, module: module.layers(x.graph).layer_norm(x, "norm", 1e-5),
    "Normalize": lambda x, _: x.graph.lp_normalization(x),
}
