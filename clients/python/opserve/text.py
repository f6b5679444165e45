"""What a server needs, beside a model's graph, to serve it text or images."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeAlias, get_args

from .errors import Invalid

Task: TypeAlias = Literal[
    "embed", "embed_sparse", "embed_tokens", "rerank", "classify", "tag", "generate", "transcribe"
]
Scores: TypeAlias = Literal["softmax", "sigmoid", "raw"]
Joins: TypeAlias = Literal["mean", "max", "sum"]
Side: TypeAlias = Literal["left", "right"]
Filter: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]  # in Pillow's order
TASKS: tuple[Task, ...] = get_args(Task)

# In `attention_mask`: a token that is attended to, but left out of the embedding's pool.
NOT_POOLED = 2
# And a token that gets a vector, but that no token attends to.
NOT_ATTENDED = 3

FEATURES = "input_features"  # the input of a model that transcribes: a log-mel spectrogram, [batch, bins, 3000]
ALIGNMENT = "alignment"  # a value of its graph: where some heads attend, [batch, heads, length, 1500]

PIXELS = "pixels"  # the input of a model that takes images: uint8 [batch, height, width, 3], in RGB


@dataclass(frozen=True)
class ImageConfig:
    """How an image is resized, if at all, and then cropped."""

    crop: list[int]  # a height and a width, taken from the middle. A smaller image gets a black border
    patches: int  # which count as its tokens
    size: list[int] = field(default_factory=list)  # a height and a width, or the length of the shorter side
    filter: Filter = "bilinear"


@dataclass(frozen=True)
class TextConfig:
    """A model's task, tokenizer and limits. A graph made by `from_pretrained` holds one as its `text`."""

    task: Task
    # The text of a tokenizer.json that neither truncates nor pads. Any lower-casing is part of it.
    # It is empty if the model takes only images.
    tokenizer: str = field(repr=False)
    max_tokens: int  # special tokens included; for `generate`, the context's length
    truncation_side: Side = "right"
    hub_id: str | None = None
    revision: str | None = None  # the Hub's commit

    # rerank, classify and tag
    labels: list[str] = field(default_factory=list)  # one for each logit
    scores: Scores = "softmax"

    # The three tasks that embed. A text with the prompt "query" is a query, and any other is a document.
    prompts: dict[str, str] = field(default_factory=dict)  # by name, what is put before a text
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # if not, a prompt's tokens are given as NOT_POOLED
    normalizes: bool = False
    max_query_tokens: int | None = None  # if that is not `max_tokens`

    # embed and classify
    image: ImageConfig | None = None
    # If it embeds both texts and images: from the cosine of two vectors to the logit that `scores` reads.
    logit_scale: float = 1
    logit_bias: float = 0
    fills_up: bool = False  # each text to `max_tokens`, with the filler below

    # embed_sparse. A graph with the output `query_weights` gives a query just its own tokens, with those weights.
    joins: Joins = "mean"  # the vectors of a long text's windows
    max_values: int | None = None  # only so many of the largest are kept

    # embed_tokens
    min_query_tokens: int = 0  # a shorter query is filled up
    filler_id: int = 0
    attends_filler: bool = False  # if not, it is given as NOT_ATTENDED
    skipped_ids: dict[str, list[int]] = field(default_factory=dict)  # of a "query" or a "document": they get no vector
    averages_matches: bool = False  # over a query's tokens, where a score is otherwise their sum

    # generate, and rerank if a pair is written by a template, as messages with the roles "query" and "document"
    chat_template: str | None = field(default=None, repr=False)
    special_tokens: dict[str, str] = field(default_factory=dict)  # the template's variables, such as `bos_token`

    # generate
    eos_token_ids: list[int] = field(default_factory=list)
    # What holds where a request does not say.
    sampling: dict[str, Any] = field(default_factory=dict)  # by the names of the fields of the engine's `Sampling`
    stop: list[str] = field(default_factory=list)
    max_new_tokens: int | None = None
    response_template: dict[str, Any] | None = None  # how the checkpoint says that its replies are to be read

    # transcribe, which also reads `sampling`
    mel_bins: int = 80
    languages: list[str] = field(default_factory=list)  # the codes of its tokens, or none if it knows only English
    language: str | None = None  # that which a fine-tune is made for
    aligns: bool = False  # whether its graph has the value ALIGNMENT

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Checks the names of the fields. A server checks their values."""
        _check_names(cls, data, "text")
        if not isinstance(image := data.get("image"), Mapping):
            return cls(**data)
        _check_names(ImageConfig, image, "text.image")
        return replace(cls(**data), image=ImageConfig(**image))

    @property
    def image_output(self) -> str:
        """The name of the graph's output that serves an image."""
        return "image_embedding" if self.tokenizer else output_of(self.task)


def _check_names(kind: type[Any], data: Mapping[str, Any], where: str) -> None:
    known = [item.name for item in fields(kind)]
    if unknown := [key for key in data if key not in known]:
        raise Invalid(f"{where} has no field {unknown[0]!r}. It has {', '.join(known)}.", where)
    if missing := [x.name for x in fields(kind) if x.default is x.default_factory is MISSING and x.name not in data]:
        raise Invalid(f'{where} needs the field "{missing[0]}"', where)


def output_of(task: Task) -> str:
    """The name of the graph's output that serves it."""
    return "embedding" if task.startswith("embed") else "logits"


def encodable(value: Any) -> Any:
    """UTF-8 has no form for half of a surrogate pair. It becomes U+FFFD, as when the server finds one in JSON."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {key: encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value
