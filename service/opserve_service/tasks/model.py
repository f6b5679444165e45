"""A loaded text model: one version's compiled graph, with all else that its tasks need. It lasts as long as that."""

import logging
import threading
import weakref
from dataclasses import dataclass, fields
from typing import cast

from opserve.errors import Invalid, OpserveError, TooLarge
from opserve.text import TextConfig
from opserve_engine.generation import Sampling

from ..scheduler import Scheduler
from ..scheduler.generation import Generator, PagedModel
from ..settings import Settings
from ..store import Model
from .chats import Chats
from .grammars import Grammars
from .images import ImageDecoder
from .templates import ChatTemplate
from .tokenizer import Tokenizer

log = logging.getLogger("opserve")

_MODELS_OWN = {field.name for field in fields(Sampling)} - {"logit_bias", "seed", "logprobs"}


@dataclass(frozen=True, eq=False)
class TextModel(Model):
    text: TextConfig
    own_tokenizer: Tokenizer | None
    template: ChatTemplate | None
    decoding: "Decoding | None"
    """For the tasks `generate` and `transcribe`."""
    scheduler: Scheduler
    settings: Settings
    image_decoder: ImageDecoder

    @property
    def tokenizer(self) -> Tokenizer:
        if self.own_tokenizer is None:
            raise Invalid(f'"{self.name}" takes images, not text', "input")
        return self.own_tokenizer

    @property
    def sampling(self) -> Sampling:
        """What holds where a request does not say."""
        return Sampling(**{name: value for name, value in self.text.sampling.items() if name in _MODELS_OWN})

    @property
    def max_tokens(self) -> int:
        """The longest text that this server can take, which for a generator must fit the KV cache."""
        return self.decoding.max_tokens if self.decoding else self.text.max_tokens


class Decoding:
    """What a model generates with: on each device a decoder and its cache, its grammars, and its chats."""

    def __init__(self, model: Model, config: TextConfig, scheduler: Scheduler) -> None:
        self._config = config
        self._paged: dict[Generator, PagedModel] = {}
        self._refusal: OpserveError | None = None
        self._grammars: Grammars | None = None
        self.chats: Chats | None = None
        """Once its template has been probed."""
        self._indexing = threading.Lock()
        draft = cast(TextModel | None, model.draft)
        try:
            for generator in scheduler.generators:
                device = generator.worker.engine.device
                drafting = (draft.compiled.get(device), draft.text.max_tokens) if draft else (None, 0)
                self._paged[generator] = paged = generator.load(model.compiled[device], *drafting)
                weakref.finalize(self, generator.forget, paged).atexit = False
        except (Invalid, TooLarge) as error:  # it can still run as a graph of tensors
            self._refusal = type(error)(error.message, error.where)
        self.max_tokens = min([config.max_tokens, *(paged.max_tokens for paged in self._paged.values())])
        if self.max_tokens < config.max_tokens:
            message = "the KV cache holds %d of the model's %d tokens of context; raise --kv-cache-bytes for more"
            log.warning(message, self.max_tokens, config.max_tokens, extra={"fields": {"graph": model.name}})

    def least_busy(self) -> tuple[Generator, PagedModel]:
        if refusal := self._refusal:
            raise type(refusal)(refusal.message, refusal.where)
        generator = min(self._paged, key=lambda generator: generator.worker.load)
        return generator, self._paged[generator]

    def grammars(self, logits: int, chats: Chats | None) -> Grammars:
        """The first call indexes the vocabulary, which takes a few tenths of a second."""
        with self._indexing:
            config, symbols = self._config, chats.symbols if chats else {}
            self._grammars = self._grammars or Grammars(config.tokenizer, logits, config.eos_token_ids, symbols)
            return self._grammars
