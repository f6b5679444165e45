"""Makes a text model of a version that the store has compiled, and checks that its parts fit together."""

from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import tokenizers

from opserve.errors import Invalid
from opserve.text import TextConfig
from opserve.wire import Array
from opserve_engine import CompiledGraph

from ..scheduler import Scheduler
from ..settings import Settings
from ..store import Model, blaming_draft
from .model import Decoding, TextModel
from .sample import sample_calls
from .templates import ChatTemplate, template_sandbox
from .tokenizer import Tokenizer
from .vocabulary import Vocabulary

_NEEDED_INPUTS = {"input_ids", "attention_mask"}
_KNOWN_INPUTS = {*_NEEDED_INPUTS, "token_type_ids"}


class Loader:
    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self._settings, self._scheduler = settings, scheduler
        self._sandbox = template_sandbox()
        # By ref. The versions of a model share their tokenizer, which can take hundreds of megabytes.
        self._tokenizers = WeakValueDictionary[str, Tokenizer]()

    def sample(self, config: TextConfig, tokenizer_ref: str) -> list[dict[str, Array]]:
        return sample_calls(self._tokenizer(config, tokenizer_ref), config.max_tokens)

    def check_draft(self, config: TextConfig, tokenizer_ref: str, draft: TextConfig) -> None:
        if draft.tokenizer == config.tokenizer:
            return
        with blaming_draft():
            theirs = _spellings(_read(draft.tokenizer))
        ours = _spellings(self._tokenizer(config, tokenizer_ref))
        if differing := {token for token, _ in ours.items() ^ theirs.items()}:
            token = min(differing)
            mine, other = (repr(each[token][:80]) if token in each else "nothing" for each in (ours, theirs))
            difference = f"token {token} spells {mine} for the model, and {other} for the draft"
            raise Invalid(f"the draft has another tokenizer: {difference}", "draft.graph.text.tokenizer")

    def load(self, model: Model, config: TextConfig, tokenizer_ref: str, draft: TextConfig | None) -> TextModel:
        tokenizer = self._tokenizer(config, tokenizer_ref)
        _check_signature(config, model.signature)
        text_model = partial(TextModel, tokenizer=tokenizer, scheduler=self._scheduler, settings=self._settings)
        if draft and model.draft:
            with blaming_draft():
                _check_signature(draft, model.draft.signature)
            model = replace(model, draft=text_model(**vars(model.draft), text=draft, template=None, decoding=None))
        return text_model(
            **vars(model),
            text=config,
            template=ChatTemplate(config, tokenizer, self._sandbox) if config.chat_template else None,
            decoding=Decoding(model, config, self._scheduler) if config.task == "generate" else None,
        )

    def _tokenizer(self, config: TextConfig, ref: str) -> Tokenizer:
        tokenizer = self._tokenizers[ref] = self._tokenizers.get(ref) or _read(config.tokenizer)
        _check_config(config, tokenizer)
        return tokenizer

    def close(self) -> None:
        self._sandbox.close()


def _read(source: str) -> Tokenizer:
    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(source))
    except Exception as error:  # the library raises nothing narrower
        raise Invalid(f"the tokenizer cannot be read: {error}", "graph.text.tokenizer") from None


def _spellings(tokenizer: Tokenizer) -> dict[int, str]:
    """What the tokens read as, however the tokenizer's file writes them, and whichever of them it calls special."""
    vocabulary = Vocabulary(tokenizer.library)  # not the tokenizer's own, which would keep them all
    return {token: vocabulary.name(token) for token in tokenizer.library.get_vocab().values()}


def _check_config(config: TextConfig, tokenizer: Tokenizer) -> None:
    if config.max_tokens <= (special := tokenizer.library.num_special_tokens_to_add(is_pair=True)):
        message = f"max_tokens must be over the {special} special tokens of a pair, but is {config.max_tokens}"
        raise Invalid(message, "graph.text.max_tokens")
    if config.default_prompt_name not in (None, *config.prompts):
        message = f"the default prompt {config.default_prompt_name!r} is not one of the prompts"
        raise Invalid(message, "graph.text.default_prompt_name")


def _check_signature(config: TextConfig, graph: CompiledGraph) -> None:
    if not _NEEDED_INPUTS <= graph.inputs.keys() <= _KNOWN_INPUTS:
        rule = "a text model takes input_ids, attention_mask and perhaps token_type_ids"
        raise Invalid(f"{rule}, but this one takes {', '.join(graph.inputs)}", "graph.inputs")
    name = "embedding" if config.task == "embed" else "logits"
    if name not in graph.outputs:
        raise Invalid(f'a model for the task {config.task} needs the output "{name}"', "graph.outputs")
    shape, rank = graph.outputs[name]["shape"], 3 if config.task in ("tag", "generate") else 2
    if shape is None or len(shape) != rank:
        raise Invalid(f'for the task {config.task}, "{name}" must have {rank} axes, but is {shape}', "graph.outputs")
    wanted = {"rerank": 1, "classify": len(config.labels), "tag": len(config.labels)}.get(config.task)
    if wanted not in (None, shape[-1]):
        raise Invalid(f"the model has {wanted} labels, but gives {shape[-1]} logits", "graph.text.labels")
