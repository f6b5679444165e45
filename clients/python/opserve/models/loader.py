"""From a folder to a graph: chooses the family and the task, and describes the model's text."""

import os
from collections.abc import Callable
from dataclasses import replace
from posixpath import join

from .._graph import Graph, Value
from ..errors import Invalid, Unreachable
from ..text import TASKS, Task, TextConfig
from .adapters import CONFIG as ADAPTER_CONFIG
from .adapters import AdapterFolder
from .checkpoint import Checkpoint, FolderCheckpoint
from .families import families, family_of
from .families.whisper import Whisper
from .folder import Folder
from .generation import GenerationSettings
from .heads import HEADS, task_of
from .image_loader import ImageLoader
from .modules import Modules
from .settings import Settings
from .sources import locate
from .tokenizer import TokenizerFiles
from .towers import ImageTower
from .transformer import Transformer

# From a folder, the weights' directory in it, and any name that the config states for their file.
OpenCheckpoint = Callable[[Folder, str, str | None], Checkpoint]


def from_pretrained(source: str | os.PathLike[str], *, task: Task | None = None) -> Graph:
    """Read a model as a graph that carries its tokenizer and task.

    `source` is a folder, a GGUF file, `hf://org/name[@revision]` or `hf://org/name/file.gguf[@revision]`.
    The task is read from the model, unless `task` gives it. The weights are mapped from their files, not copied.
    """
    if task not in (None, *TASKS):
        raise Invalid(f"task must be one of {', '.join(TASKS)}, but is {task!r}", "task")
    return read_model(source, task, FolderCheckpoint)


def read_model(source: str | os.PathLike[str], task: Task | None, open_checkpoint: OpenCheckpoint) -> Graph:
    folder, file = locate(source)
    try:
        return _from_gguf(folder, file, task) if file else _from_folder(folder, task, open_checkpoint)
    except Invalid as error:
        if folder.presumed_absent:
            cause = "HF_HUB_OFFLINE is set, and the copy in the Hub's cache may be incomplete"
            raise Unreachable(f"{source}: {cause}: {error.message}") from None
        raise Invalid(f"{source}: {error.message}") from None


def _from_gguf(around: Folder, name: str, task: Task | None) -> Graph:
    from .gguf import GgufFolder  # slow to import

    known = {x: family for family in families() if issubclass(family, Transformer) for x in family.gguf}
    folder = GgufFolder(around, name, known)
    return _from_folder(folder, task, lambda *_: folder.checkpoint)


def _from_folder(folder: Folder, task: Task | None, open_checkpoint: OpenCheckpoint) -> Graph:
    """Reads the small files first, so that most refusals come before the weights are downloaded."""
    modules = Modules(folder)
    if join(modules.directory, ADAPTER_CONFIG) in folder:
        folder = AdapterFolder(folder, modules.directory)
        modules = Modules(folder)  # which may be the base's
    name = join(modules.directory, "config.json")
    config = Settings(folder.json(name), folder.title(name))
    family = family_of(config)
    loader: _Loader | ImageLoader
    if issubclass(family, ImageTower):
        loader = ImageLoader(folder, modules, family, config, task)
    else:
        assert issubclass(family, Transformer)
        loader = _Loader(folder, modules, family, config, task)
    stated = config.optional("transformers_weights", str)
    if isinstance(folder, AdapterFolder):
        checkpoint: Checkpoint = folder.over(open_checkpoint(folder.base, folder.base_directory, stated))
    else:
        checkpoint = open_checkpoint(folder, modules.directory, stated)
    graph = loader.graph(checkpoint)
    checkpoint.refuse_unread()
    return graph


class _Loader:
    def __init__(
        self, folder: Folder, modules: Modules, family: type[Transformer], config: Settings, task: Task | None
    ) -> None:
        self._folder, self._modules, self._family = folder, modules, family
        self._config = config = self._family.read_config(config)
        self._family.check_config(config)
        self._task = task or task_of(modules, config)
        if (self._task == "transcribe") != (family is Whisper):
            raise Invalid(f"a {config.required('model_type', str)} model cannot have the task {self._task}")
        if self._task.startswith("embed") and not modules.are_listed:
            folder.require_absent("modules.json")
        self._files = TokenizerFiles(folder, modules.directory, config)
        self._tokenizer, self._side = self._files.read(modules.transformer.get("do_lower_case", False))
        if self._task == "generate":
            self._generation = GenerationSettings(folder, modules.directory, config)

    def graph(self, checkpoint: Checkpoint) -> Graph:
        graph = Graph()
        model = self._family(graph, self._config, checkpoint)
        head = None
        if self._task in HEADS:
            head = HEADS[self._task](self._folder, self._modules, self._config, self._files, self._tokenizer)
            head.prepare(model)
        hidden = graph.name("last_hidden_state", model.hidden_states())
        if (highest := max(self._tokenizer.encode("", "").ids, default=0)) >= model.vocabulary:
            raise Invalid(f"the tokenizer adds the token {highest} to a text, but the model has {model.vocabulary:,}")
        text = TextConfig(
            task=self._task,
            tokenizer=self._tokenizer.to_str(),
            max_tokens=self._max_tokens(model),
            truncation_side=self._side,
            hub_id=self._folder.hub_id,
            revision=self._folder.revision,
        )
        graph.text = (head.add if head else self._generator)(model, hidden, text)
        return graph

    def _max_tokens(self, model: Transformer) -> int:
        if self._task == "generate":
            return model.max_tokens
        stated = self._files.max_tokens(model.max_tokens)
        return min(self._modules.transformer.size("max_seq_length", stated), model.max_tokens)

    def _generator(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        model.graph.output("logits", model.next_token_logits(hidden))
        generation, special = self._generation, self._files.special_tokens
        stated = self._files.config.data.get("response_template")
        ends = generation.end_tokens(model.vocabulary, self._tokenizer.token_to_id(special.get("eos_token", "")))
        return replace(
            text,
            chat_template=self._files.chat_template(),
            response_template=stated if isinstance(stated, dict) else None,
            special_tokens=special,
            eos_token_ids=ends,
            sampling=generation.sampling(model.vocabulary, ends),
            stop=generation.stop,
            max_new_tokens=generation.max_new_tokens,
        )
