"""From a folder to a graph: chooses the family and the task, and describes the model's text."""

import os
from collections.abc import Callable
from dataclasses import replace
from posixpath import join

from .._graph import Graph, Value
from ..errors import Invalid, Unreachable
from ..text import TASKS, Scores, Task, TextConfig
from .adapters import CONFIG as ADAPTER_CONFIG
from .adapters import AdapterFolder
from .checkpoint import Checkpoint, SafetensorsCheckpoint
from .families import families, family_of
from .folder import Folder
from .generation import GenerationSettings
from .modules import Modules
from .pair_template import pair_template
from .settings import Settings, unsupported
from .sources import locate
from .tokenizer import TokenizerFiles
from .transformer import Transformer

# By how the name of config.json's architecture ends.
_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForCausalLM": "generate",
    "ForConditionalGeneration": "generate",  # of which the text model is read
    "LMHeadModel": "generate",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    "Model": "embed",
}
_PROBLEMS = "regression", "single_label_classification", "multi_label_classification"

# From a folder, the weights' directory in it, and any name that the config states for their file.
OpenCheckpoint = Callable[[Folder, str, str | None], Checkpoint]


def from_pretrained(source: str | os.PathLike[str], *, task: Task | None = None) -> Graph:
    """Read a model as a graph that carries its tokenizer and task.

    `source` is a folder, a GGUF file, `hf://org/name[@revision]` or `hf://org/name/file.gguf[@revision]`.
    The task is read from the model, unless `task` gives it. The weights are mapped from their files, not copied.
    """
    if task not in (None, *TASKS):
        raise Invalid(f"task must be one of {', '.join(TASKS)}, but is {task!r}", "task")
    return read_model(source, task, SafetensorsCheckpoint)


def read_model(source: str | os.PathLike[str], task: Task | None, open_checkpoint: OpenCheckpoint) -> Graph:
    folder, file = locate(source)
    try:
        return _from_gguf(folder, file, task) if file else _Loader(folder, task).graph(open_checkpoint)
    except Invalid as error:
        if folder.presumed_absent:
            cause = "HF_HUB_OFFLINE is set, and the copy in the Hub's cache may be incomplete"
            raise Unreachable(f"{source}: {cause}: {error.message}") from None
        raise Invalid(f"{source}: {error.message}") from None


def _from_gguf(around: Folder, name: str, task: Task | None) -> Graph:
    from .gguf import GgufFolder  # slow to import

    folder = GgufFolder(around, name, {x: family for family in families() for x in family.gguf})
    return _Loader(folder, task).graph(lambda *_: folder.checkpoint)


class _Loader:
    """Reads the small files first, so that most refusals come before the weights are downloaded."""

    def __init__(self, folder: Folder, task: Task | None) -> None:
        modules = Modules(folder)
        if join(modules.directory, ADAPTER_CONFIG) in folder:
            folder = AdapterFolder(folder, modules.directory)
            modules = Modules(folder)  # which may be the base's
        self._folder, self._modules = folder, modules
        name = join(modules.directory, "config.json")
        config = Settings(folder.json(name), folder.title(name))
        self._family = family_of(config)
        self._config = config = self._family.read_config(config)
        self._family.check_config(config)
        self._architecture = next(iter(config.items("architectures", str)), "")
        self._task, self._task_is_given = task or self._task_of_folder(), task is not None
        if self._task == "embed" and not modules.are_listed:
            folder.require_absent("modules.json")
        self._files = TokenizerFiles(folder, modules.directory, config)
        self._tokenizer, self._side = self._files.read(modules.transformer.get("do_lower_case", False))
        if self._task == "generate":
            self._generation = GenerationSettings(folder, modules.directory, config)

    def graph(self, open_checkpoint: OpenCheckpoint) -> Graph:
        graph, checkpoint = Graph(), self._checkpoint(open_checkpoint)
        model = self._family(graph, self._config, checkpoint)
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
        head = {"embed": self._embedder, "generate": self._generator}.get(self._task, self._classifier)
        graph.text = head(model, hidden, text)
        checkpoint.refuse_unread()
        return graph

    def _checkpoint(self, open_checkpoint: OpenCheckpoint) -> Checkpoint:
        folder, stated = self._folder, self._config.optional("transformers_weights", str)
        if isinstance(folder, AdapterFolder):
            return folder.over(open_checkpoint(folder.base, folder.base_directory, stated))
        return open_checkpoint(folder, self._modules.directory, stated)

    def _task_of_folder(self) -> Task:
        if self._modules.kind == "CrossEncoder":
            return "classify"
        if self._modules.pooling or not self._architecture:
            return "embed"
        for ending, task in _TASKS.items():
            if self._architecture.endswith(ending):
                return task
        raise unsupported(f"The head of {self._architecture}", 'With the task "embed", its body is read alone.')

    def _max_tokens(self, model: Transformer) -> int:
        if self._task == "generate":
            return model.max_tokens
        stated = self._files.max_tokens(model.max_tokens)
        return min(self._modules.transformer.size("max_seq_length", stated), model.max_tokens)

    def _embedder(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules = self._modules
        self._refuse_chat_template()
        default_pooling = "lasttoken" if self._architecture.endswith("ForCausalLM") else "mean"
        model.graph.output("embedding", modules.output(model, hidden, default_pooling))
        return replace(
            text,
            prompts=modules.prompts,
            default_prompt_name=modules.default_prompt_name,
            pools_prompt=modules.pools_prompt,
            normalizes=modules.normalizes,
        )

    def _classifier(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules, task, labels = self._modules, self._task, model.labels
        if task == "tag":
            logits = model.token_logits(hidden)
        elif modules.kind == "CrossEncoder" and modules.pooling:
            labels = [f"LABEL_{index}" for index in range(modules.score_count())]
            logits = modules.output(model, hidden, "mean")
        else:
            logits = model.sequence_logits(hidden)
        if task == "classify" and len(labels) == 1 and not self._task_is_given:
            task = "rerank"
        if task == "rerank" and len(labels) != 1:
            raise Invalid(f"a reranker gives one score, but this model has {len(labels)} labels")
        model.graph.output("logits", logits)
        text = replace(text, task=task, labels=labels, scores=self._scores(task, len(labels)))
        if task == "rerank" and (template := pair_template(self._files.chat_template(), modules)):
            return replace(text, chat_template=template, special_tokens=self._files.special_tokens)
        self._refuse_chat_template()
        if modules.kind == "CrossEncoder" and modules.default_prompt:
            raise unsupported("A cross-encoder with a default prompt and no chat template")
        return text

    def _refuse_chat_template(self) -> None:
        if self._modules.uses_chat_template:
            raise unsupported(f'Passing texts through a chat template ("message" in {self._modules.transformer.where})')

    def _scores(self, task: Task, label_count: int) -> Scores:
        if task == "tag":
            return "softmax"
        activation = self._modules.score_activation(self._config)
        problem = self._config.choice("problem_type", _PROBLEMS, "single_label_classification")
        if task == "classify" and problem == "regression":
            return "raw"
        return "sigmoid" if label_count == 1 or problem.startswith("multi") or activation == "Sigmoid" else "softmax"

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
