"""From a folder to a graph: chooses the family and the task, and describes the model's text."""

import os
from dataclasses import replace
from posixpath import join

from tokenizers import Tokenizer

from .._graph import Graph, Value
from ..errors import Invalid, Unreachable
from ..text import TASKS, Scores, Task, TextConfig
from .checkpoint import Checkpoint
from .families import FAMILIES
from .folder import Folder, open_folder
from .modules import Modules
from .settings import Settings, unsupported
from .tokenizer import TokenizerFiles
from .transformer import Transformer

# By how the name of config.json's architecture ends.
_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    "Model": "embed",
}
_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}


def from_pretrained(source: str | os.PathLike[str], *, task: Task | None = None) -> Graph:
    """Read a model's folder, or `hf://org/name[@revision]`, as a graph that carries its tokenizer and task.

    The task is read from the folder, unless `task` gives it. The weights are mapped from their files, not copied.
    """
    if task not in (None, *TASKS):
        raise Invalid(f"task must be one of {', '.join(TASKS)}, but is {task!r}", "task")
    folder = open_folder(source)
    try:
        return _Loader(folder, task).graph()
    except Invalid as error:
        if folder.is_offline:
            cause = "the Hugging Face Hub cannot be reached, and the copy in its cache may be incomplete"
            raise Unreachable(f"{source}: {cause}: {error.message}") from None
        raise Invalid(f"{source}: {error.message}") from None


class _Loader:
    """Reads the small files first, so that most refusals come before the weights are downloaded."""

    def __init__(self, folder: Folder, task: Task | None) -> None:
        self._folder = folder
        self._modules = modules = Modules(folder)
        name = join(modules.directory, "config.json")
        if name not in folder and "adapter_config.json" in folder:
            raise unsupported("An adapter on its own", "Merge it into its base model, and save that.")
        self._config = config = Settings(folder.json(name), name)
        model_type = config.choice("model_type", FAMILIES)
        self._family = FAMILIES[model_type]
        self._check_config()
        self._architecture = next(iter(config.items("architectures", str)), "")
        self._task, self._task_is_given = task or self._task_of_folder(), task is not None
        self._files = TokenizerFiles(folder, modules.directory, model_type)
        self._tokenizer: Tokenizer = self._files.tokenizer(modules.transformer.get("do_lower_case", False))
        self._chat_template = self._files.chat_template()
        self._generation = folder.settings(join(modules.directory, "generation_config.json"))

    def graph(self) -> Graph:
        graph = Graph()
        model = self._family(graph, self._config, Checkpoint(self._folder, self._modules.directory))
        hidden = graph.name("last_hidden_state", model.hidden_states())
        side = self._files.config.choice("truncation_side", ["left", "right"], "right")
        text = TextConfig(
            task=self._task,
            tokenizer=self._tokenizer.to_str(),
            max_tokens=self._max_tokens(model),
            truncation_side="left" if side == "left" else "right",
            hub_id=self._folder.hub_id,
            revision=self._folder.revision,
        )
        head = {"embed": self._embedder, "generate": self._generator}.get(self._task, self._classifier)
        graph.text = head(model, hidden, text)
        return graph

    def _check_config(self) -> None:
        config, causal = self._config, self._family.causal
        if any(name.startswith("AutoModel") for name in config.section("auto_map").data):
            raise unsupported(f'A model with code of its own ("auto_map" in {config.where})')
        if "quantization_config" in config:
            raise unsupported("A quantized checkpoint", "Use the unquantized model, with a precision.")
        config.expect(add_cross_attention=False, pruned_heads=None, is_causal=causal)
        config.expect(**{"use_bidirectional_attention" if causal else "is_decoder": False})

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
        stated = self._files.config.size("model_max_length", model.max_tokens)
        return min(self._modules.transformer.size("max_seq_length", stated), model.max_tokens)

    def _embedder(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules = self._modules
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
        if modules.kind == "CrossEncoder" and modules.prompts.get(modules.default_prompt_name or ""):
            raise unsupported("A cross-encoder with a default prompt")
        if task == "classify" and len(labels) == 1 and not self._task_is_given:
            task = "rerank"
        if task == "rerank" and len(labels) != 1:
            raise Invalid(f"a reranker gives one score, but this model has {len(labels)} labels")
        model.graph.output("logits", logits)
        return replace(text, task=task, labels=labels, scores=self._scores(task, len(labels)))

    def _scores(self, task: Task, label_count: int) -> Scores:
        problem = self._config.get("problem_type", "")
        if task == "classify" and problem == "regression":
            return "raw"
        return "sigmoid" if task != "tag" and (label_count == 1 or problem.startswith("multi_label")) else "softmax"

    def _generator(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        model.graph.output("logits", model.next_token_logits(hidden))
        generation, special = self._generation, self._files.special_tokens
        ends = generation.items("eos_token_id", int) or self._config.items("eos_token_id", int)
        if not ends and "eos_token" in special:
            ends = self._tokenizer.encode(special["eos_token"], add_special_tokens=False).ids
        return replace(
            text,
            chat_template=self._chat_template,
            special_tokens=special,
            eos_token_ids=ends,
            sampling={key: generation.required(key, kind) for key, kind in _SAMPLING.items() if key in generation},
        )
