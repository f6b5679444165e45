"""A PEFT LoRA adapter, as a folder and a checkpoint that lie over its base model's.

The graph keeps the base's weights as they are, and adds the adapter's products to them. The engine works those sums
out as it packs the weights, so they cost a call nothing, and the store holds only the adapter's own small matrices.
"""

import math
import re
from os.path import isfile
from pathlib import Path
from posixpath import basename, join
from typing import Any

import numpy as np

from ..errors import Invalid, NotFound
from .checkpoint import ADAPTER, Checkpoint, FolderCheckpoint, Weight, has_weights
from .folder import Folder
from .settings import Settings
from .sources import locate

CONFIG = "adapter_config.json"
_BASE = "base_model_name_or_path"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HEADS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "FEATURE_EXTRACTION": "Model",
}
# Settings that are read, that the tensors show, or that matter only in training. Any other must be off.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", _BASE, "revision"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("r", "rank_pattern", "use_dora", "fan_in_fan_out", "bias", "modules_to_save", "ensure_weight_tying"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("merge_weights", "unsloth_fixed"),
}
_STARTS = True, False, "gaussian", "eva", "orthogonal"  # the others change the base's weights too
_STACKS = ".gate_up_proj", ".down_proj"  # of experts, in the order that transformers has them
_VOCABULARIES = "tokenizer.json", "vocab.txt", "vocab.json", "spm.model"
_OF_A_TOKENIZER = re.compile(r"tokenizer|vocab\.|merges\.|spm\.|added_tokens|special_tokens|chat_template|tool_use")
_LORA = re.compile(r"(?P<layer>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.weight)?")
_NOT_OF_THE_TEXT_BODY = re.compile(r"vision|visual|audio|multi_modal|pooler\.|^(lm_head|score|(pre_)?classifier|cls)\.")


def _refused(what: str) -> Invalid:
    return Invalid(f"{what} is not supported. Merge the adapter into its base with PEFT, and push that model.")


class AdapterFolder(Folder):
    """The adapter's own files, and its base's for the rest."""

    def __init__(self, own: Folder, directory: str) -> None:
        self.hub_id, self.revision, self.presumed_absent = own.hub_id, own.revision, own.presumed_absent
        self._own, self._directory = own, directory
        config = own.settings(join(directory, CONFIG))
        _check(config)
        is_beside = join(directory, "config.json") in own and has_weights(own, directory)
        self.base, self.base_directory = (own, directory) if is_beside else (_named_base(own, directory, config), "")
        self._has_tokenizer = any(join(directory, name) in own for name in _VOCABULARIES)
        task = config.optional("task_type", str)
        self._head = _HEADS[task] if task else config.section("auto_mapping").optional("base_model_class", str)
        self._weights = _weights(FolderCheckpoint(own, directory, "adapter_model.safetensors"), config)

    def over(self, base: Checkpoint) -> "AdaptedCheckpoint":
        return AdaptedCheckpoint(base, self._weights)

    def json(self, name: str) -> Any:
        data = super().json(name)
        if name != join(self._directory, "config.json"):
            return data
        return self._with_own_head(Settings(data, self.title(name)))

    def title(self, name: str) -> str:
        return name if self._holder(name)[0] is self._own else f"the base model's {basename(name)}"

    def _with_own_head(self, model: Settings) -> dict[str, Any]:
        """The base's config knows nothing of a head that was trained with the adapter."""
        data = model.data | ({"architectures": [self._head]} if self._head else {})
        names = (f"{ADAPTER}{layer}.weight" for layer in ("score", "classifier", "classifier.out_proj"))
        for weight in filter(None, map(self._weights.get, names)):
            if weight.shape[:1] != (len(model.section("id2label").data),):
                data |= {"id2label": None, "num_labels": math.prod(weight.shape[:1])}
        return data

    def _has_another_head(self) -> bool:
        """As a classifier has that was trained on an embedder, whose pooling it does not use."""
        if not self._head or self._head.endswith("Model"):
            return False
        return not any(x.endswith(self._head) for x in self.base.settings("config.json").items("architectures", str))

    def _holder(self, name: str) -> tuple[Folder, str]:
        is_own = name in self._own or (self._has_tokenizer and _OF_A_TOKENIZER.match(basename(name)))
        if is_own or self.base is self._own or (name == "modules.json" and self._has_another_head()):
            return self._own, name
        return self.base, name.removeprefix(join(self._directory, ""))

    def _has(self, name: str) -> bool:
        folder, name = self._holder(name)
        return name in folder

    def _fetch(self, name: str) -> Path:
        folder, name = self._holder(name)
        return folder.path(name)

    def require_absent(self, name: str) -> None:
        self.base.require_absent(name)


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, own: dict[str, Weight]) -> None:
        self._base, self._own, self._read = base, own, set[str]()

    def __contains__(self, name: str) -> bool:
        return name in (self._own if name.startswith(ADAPTER) else self._base)

    def __getitem__(self, name: str) -> Weight:
        self._read.add(name)
        return self._own[name] if name.startswith(ADAPTER) else self._base[name]

    def refuse_unread(self) -> None:
        """The task may have no use for a weight, nor for what the adapter adds to it."""
        for name in sorted(self._own.keys() - self._read):
            changed = name.removeprefix(ADAPTER).partition(".lora_")[0]
            if changed in self._read:
                raise Invalid(f"the adapter has {name.removeprefix(ADAPTER)}, but no lora_A for that weight")
            if changed not in self._base and not _NOT_OF_THE_TEXT_BODY.search(changed):
                raise Invalid(f"the adapter changes {changed[:120]}, which its base model does not have")


def _check(config: Settings) -> None:
    def refuse(key: str) -> None:
        raise _refused(f"{config.shown(key)} in {config.where}")

    if config.required("peft_type", str) != "LORA":
        refuse("peft_type")
    if config.get("task_type", "CAUSAL_LM") not in _HEADS:
        refuse("task_type")
    if config.data.get("init_lora_weights", True) not in _STARTS:
        refuse("init_lora_weights")
    for key, value in config.data.items():
        if value and key not in _KNOWN:
            refuse(key)


def local_base(adapter: Path) -> Path | None:
    """The folder that an adapter names as its base, if that is one of this machine's."""
    if not (name := Folder(adapter).settings(CONFIG).get(_BASE, "")):
        return None
    around = adapter.resolve().parent
    moved = [] if _HUB_ID.fullmatch(name) else [around / Path(name).name]  # it was trained on another machine
    return next((x for x in (Path(name), adapter / name, around / name, *moved) if isfile(x / "config.json")), None)


def _named_base(own: Folder, directory: str, config: Settings) -> Folder:
    """An adapter from the Hub is never given a folder of this machine."""
    if not (name := config.get(_BASE, "")):
        raise Invalid(f'{config.where} has no "{_BASE}", and no base model is in its folder')
    if not own.hub_id and (place := local_base(own.root / directory)):
        base = Folder(place)
    elif _HUB_ID.fullmatch(name):
        base, _ = locate(f"hf://{name}" + (f"@{config.required('revision', str)}" if "revision" in config else ""))
    else:
        advice = f'Put that folder next to the adapter\'s, or change "{_BASE}" in {config.where}.'
        raise NotFound(f"the adapter's base model {name} is not here. {advice}")
    if CONFIG in base:
        raise _refused(f"A base model that has an adapter of its own ({name})")
    return base


def _weights(file: FolderCheckpoint, config: Settings) -> dict[str, Weight]:
    """By the names that `Layers` looks for: that of the weight which each replaces, or adds a part to."""
    weights = {}
    for key in sorted(file.names()):
        name, weight = re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.", "", key), file[key]
        if lora := _LORA.fullmatch(name):
            layer, part = lora["layer"], lora["part"]
            parameter = _parameter(config, layer, key.count(".base_layer."))
            name = f"{parameter or f'{layer}.weight'}.{part}"
            if parameter and parameter.endswith(_STACKS):
                weight = _by_expert(weight, name, int(_for_target(config, "rank_pattern", "r", parameter)))
            if part.endswith("B") and weight.data.ndim > 1 and weight.data.size:
                alpha, rank = _for_target(config, "alpha_pattern", "lora_alpha", parameter or layer), weight.shape[-1]
                scale = alpha / (math.sqrt(rank) if config.get("use_rslora", False) else rank)
                weight = weight._replace(data=weight.data.astype(np.float32) * np.float32(scale))
        if ".original_module." not in name:
            weights[ADAPTER + name] = weight
    return weights


def _parameter(config: Settings, layer: str, depth: int) -> str | None:
    """The weight that is adapted by name, if any. A layer is wrapped once for each, and the first lies deepest."""
    targets = tuple(f".{target}" for target in config.items("target_parameters", str))
    weights = _STACKS if layer.endswith(".experts") else [".weight"]
    names = [layer + own for own in weights if f".{layer}{own}".endswith(targets)]
    return names[-1 - depth] if depth < len(names) else None


def _by_expert(weight: Weight, name: str, rank: int) -> Weight:
    """PEFT saves all experts' factors as two matrices: A goes expert by expert, and in B they take turns."""
    is_a = name.endswith("A")
    if weight.data.ndim != 2 or not weight.data.size or rank < 1 or weight.shape[0 if is_a else 1] % rank:
        raise Invalid(f"the adapter's {name} is {list(weight.shape)}, which does not fit experts of rank {rank}")
    rows, columns = weight.shape
    stack = weight.data.reshape(-1, rank, columns) if is_a else weight.data.reshape(rows, rank, -1).transpose(2, 0, 1)
    return weight._replace(data=np.ascontiguousarray(stack), shape=stack.shape)


def _for_target(config: Settings, patterns: str, usual: str, target: str) -> float:
    """A setting, which the first pattern that matches overrides."""
    listed = config.section(patterns)
    try:
        pattern = next((key for key in listed.data if re.fullmatch(rf"(.*\.)?({key})", target)), None)
    except re.error as error:
        raise Invalid(f"{listed.where} has a key that is no regular expression: {error}") from None
    return config.number(usual, 8) if pattern is None else listed.number(pattern)
