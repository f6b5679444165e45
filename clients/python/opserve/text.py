"""What a server needs, beside a model's graph, to serve it text."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self, TypeAlias, get_args

from .errors import Invalid

Task: TypeAlias = Literal["embed", "embed_sparse", "embed_tokens", "rerank", "classify", "tag", "generate"]
Scores: TypeAlias = Literal["softmax", "sigmoid", "raw"]
Joins: TypeAlias = Literal["mean", "max", "sum"]
Side: TypeAlias = Literal["left", "right"]
TASKS: tuple[Task, ...] = get_args(Task)

# In `attention_mask`: a token that is attended to, but left out of the embedding's pool.
NOT_POOLED = 2
# And a token that gets a vector, but that no token attends to.
NOT_ATTENDED = 3


@dataclass(frozen=True)
class TextConfig:
    """A model's task, tokenizer and limits. A graph made by `from_pretrained` holds one as its `text`."""

    task: Task
    # The text of a tokenizer.json that neither truncates nor pads. Any lower-casing is part of it.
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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Checks the names of the fields. A server checks their values."""
        known = [item.name for item in fields(cls)]
        if unknown := [key for key in data if key not in known]:
            raise Invalid(f"text has no field {unknown[0]!r}. It has {', '.join(known)}.", "text")
        if missing := [key for key in ("task", "tokenizer", "max_tokens") if key not in data]:
            raise Invalid(f'text needs the field "{missing[0]}"', "text")
        return cls(**data)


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
