"""Makes a text model of a version that the store has compiled, and checks that its parts fit together."""

import math
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import tokenizers

from opserve.errors import Invalid
from opserve.text import FEATURES, PIXELS, ImageConfig, TextConfig, output_of
from opserve.wire import Array
from opserve_engine import CompiledGraph

from ..scheduler import Scheduler
from ..settings import Settings
from ..store import Model, blaming_draft
from .images import ImageDecoder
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
        self._image_decoder = ImageDecoder(settings, scheduler.workers[0].engine.threads)
        # By ref. The versions of a model share their tokenizer, which can take hundreds of megabytes.
        self._tokenizers = WeakValueDictionary[str, Tokenizer]()

    def sample(self, config: TextConfig, tokenizer_ref: str) -> list[dict[str, Array]]:
        return sample_calls(config, self._checked_tokenizer(config, tokenizer_ref))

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
        tokenizer = self._checked_tokenizer(config, tokenizer_ref)
        _check_signature(config, model.signature)
        text_model = partial(
            TextModel,
            own_tokenizer=tokenizer,
            scheduler=self._scheduler,
            settings=self._settings,
            image_decoder=self._image_decoder,
        )
        if draft and model.draft:
            with blaming_draft():
                _check_signature(draft, model.draft.signature)
            model = replace(model, draft=text_model(**vars(model.draft), text=draft, template=None, decoding=None))
        return text_model(
            **vars(model),
            text=config,
            template=ChatTemplate(config, tokenizer, self._sandbox) if tokenizer and config.chat_template else None,
            decoding=Decoding(model, config, self._scheduler) if config.task in ("generate", "transcribe") else None,
        )

    def _checked_tokenizer(self, config: TextConfig, ref: str) -> Tokenizer | None:
        """None for a model that takes only images."""
        if config.image:
            _check_image(config, config.image, self._settings.max_image_pixels)
        return None if config.image and not config.tokenizer else self._tokenizer(config, ref)

    def _tokenizer(self, config: TextConfig, ref: str) -> Tokenizer:
        tokenizer = self._tokenizers[ref] = self._tokenizers.get(ref) or _read(config.tokenizer)
        _check_config(config, tokenizer)
        return tokenizer

    def close(self) -> None:
        self._sandbox.close()
        self._image_decoder.close()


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
    if (for_queries := config.max_query_tokens or config.max_tokens) <= tokenizer.single.size:
        message = f"max_query_tokens must be over the {tokenizer.single.size} special tokens, but is {for_queries}"
        raise Invalid(message, "graph.text.max_query_tokens")
    if config.min_query_tokens > for_queries:
        message = f"min_query_tokens must be at most a query's limit of {for_queries}, but is {config.min_query_tokens}"
        raise Invalid(message, "graph.text.min_query_tokens")
    if not 0 <= config.filler_id < 1 << 31:
        raise Invalid(f"filler_id must be a token's id, but is {config.filler_id}", "graph.text.filler_id")
    if not 8 <= config.mel_bins <= 128:
        raise Invalid(f"mel_bins must be from 8 to 128, but is {config.mel_bins}", "graph.text.mel_bins")
    if config.max_values is not None and config.max_values < 1:
        raise Invalid(f"max_values must be 1 or more, but is {config.max_values}", "graph.text.max_values")
    if config.default_prompt_name not in (None, *config.prompts):
        message = f"the default prompt {config.default_prompt_name!r} is not one of the prompts"
        raise Invalid(message, "graph.text.default_prompt_name")


def _check_image(config: TextConfig, image: ImageConfig, most_pixels: int) -> None:
    if config.task not in (tasks := ["embed"] if config.tokenizer else ["embed", "classify"]):
        raise Invalid(f"with images, the task must be {' or '.join(tasks)}, but is {config.task}", "graph.text.task")
    if len(image.size) > 2 or min(image.size, default=1) < 1:
        rule = "size must be a height and a width, or the length of the shorter side"
        raise Invalid(f"{rule}, but is {image.size[:9]}", "graph.text.image.size")
    if len(image.crop) != 2 or min(image.crop) < 1 or math.prod(image.crop) > most_pixels:
        rule = f"crop must be a height and a width, with at most {most_pixels:,} pixels (--max-image-pixels)"
        raise Invalid(f"{rule}, but is {image.crop[:9]}", "graph.text.image.crop")
    if image.patches < 1:
        raise Invalid(f"patches must be 1 or more, but is {image.patches}", "graph.text.image.patches")


def _check_pixels(config: TextConfig, image: ImageConfig, graph: CompiledGraph) -> None:
    pixels = graph.inputs.get(PIXELS, {})
    if pixels.get("dtype") != "uint8" or pixels["shape"][1:] != [*image.crop, 3]:
        height, width = image.crop
        raise Invalid(f'a model of images takes "{PIXELS}", as uint8 [batch, {height}, {width}, 3]', "graph.inputs")
    if graph.outputs.get(config.image_output) != graph.outputs.get(output_of(config.task)):
        rule = f'a model of texts and images needs the output "{config.image_output}", of the same shape as "embedding"'
        raise Invalid(rule, "graph.outputs")


def _check_signature(config: TextConfig, graph: CompiledGraph) -> None:
    if config.image:
        _check_pixels(config, config.image, graph)
    for_text = graph.inputs.keys() - {config.image and PIXELS, config.task == "transcribe" and FEATURES}
    if not (_NEEDED_INPUTS <= for_text <= _KNOWN_INPUTS if config.tokenizer else not for_text):
        rule = "a text model takes input_ids, attention_mask and perhaps token_type_ids"
        raise Invalid(f"{rule}, but this one takes {', '.join(graph.inputs)}", "graph.inputs")
    features = graph.inputs.get(FEATURES, {"dtype": None, "shape": []})
    if config.task == "transcribe" and [features["dtype"], *features["shape"][1:]] != [
        "float32",
        config.mel_bins,
        3000,
    ]:
        rule = f'a model that transcribes takes "{FEATURES}", as float32 [batch, {config.mel_bins}, 3000]'
        raise Invalid(rule, "graph.inputs")
    name = output_of(config.task)
    if name not in graph.outputs:
        raise Invalid(f'a model for the task {config.task} needs the output "{name}"', "graph.outputs")
    shape, rank = graph.outputs[name]["shape"], 2 + (config.task in ("embed_tokens", "tag", "generate", "transcribe"))
    if shape is None or len(shape) != rank:
        raise Invalid(f'for the task {config.task}, "{name}" must have {rank} axes, but is {shape}', "graph.outputs")
    by_token = graph.outputs.get("query_weights")
    if by_token and (config.task != "embed_sparse" or by_token["shape"] != graph.inputs["input_ids"]["shape"]):
        rule = 'only a model for the task embed_sparse may give "query_weights", with the shape of input_ids'
        raise Invalid(rule, "graph.outputs")
    wanted = {"rerank": 1, "classify": len(config.labels), "tag": len(config.labels)}.get(config.task)
    if wanted not in (None, shape[-1]):
        raise Invalid(f"the model has {wanted} labels, but gives {shape[-1]} logits", "graph.text.labels")
