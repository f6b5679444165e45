"""The bodies and replies of the text routes. `inputs` checks the texts, and the replies' models only document them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from ..openai.bodies import OpenAIBody
from ..openai.chat_calls import ChatFields, Messages
from ..schemas import Body, described_as

Texts = Annotated[Any, described_as(str | list[str])]


class TextPair(Body):
    text: str
    text_pair: str | None = None


class Text(Body):
    text: str


class Image(Body):
    image: str
    """A file, as "data:image/png;base64,...". In msgpack it may also be the file's bytes."""


class Document(BaseModel):
    text: str


class EncoderBody(OpenAIBody):
    truncate: bool | None = None
    """True cuts a text that is over the model's limit, and false refuses it. By default it is read in windows."""
    device: str | None = None
    """A device such as "cuda:1", or a kind such as "cuda". By default, the kind that the server lists first."""


class EmbedBody(EncoderBody):
    input: Annotated[Any, described_as(str | Image | list[str | Text | Image])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keeps the first so many values, and normalises them again if the model normalises. Of a sparse vector, it keeps
    the largest."""
    prompt_name: str | None = None
    """Which of the model's prompts, such as "query", is put before each text. "query" also marks a query."""


class RerankBody(EncoderBody):
    ignored: ClassVar = OpenAIBody.ignored | {"priority"}
    unsupported: ClassVar = {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1,)}

    query: str
    documents: Annotated[Any, described_as(list[str | Document])]
    instruction: str | None = None
    """Says what counts as relevant, in place of the model's own prompt. Only a model with a prompt takes it."""
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1)
    raw_scores: bool = False
    """Give each logit, and not its sigmoid. A MaxSim is always given as it is."""


class ClassifyBody(EncoderBody):
    input: Annotated[Any, described_as(str | Image | list[str | TextPair | Image])]
    top_k: int | None = Field(None, ge=1)
    """How many labels each input gets. By default, all."""
    candidate_labels: Annotated[Any, described_as(list[str])] = None
    """The labels to score, for a model such as CLIP, which embeds images and texts into one space."""
    hypothesis_template: str = "This is a photo of {}."
    """The sentence that each candidate label is read in, in place of the braces."""


class TokenizeBody(OpenAIBody, ChatFields):
    input: Texts = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    """In place of `input`: a chat, whose prompt is tokenized as /v1/chat/completions would with the same fields."""


class TextUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class TextReply(BaseModel):
    model: str
    version: int
    usage: TextUsage


class SparseVector(BaseModel):
    indices: list[int]
    values: list[float]


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str | SparseVector | list[list[float]] = Field(
        description="A vector, the base64 of its little-endian float32 values, a sparse vector, or one for each token."
    )


class Embeddings(TextReply):
    object: Literal["list"]
    data: list[Embedding]


class Rank(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(TextReply):
    id: str
    results: list[Rank] = Field(description="The best first.")


class Label(BaseModel):
    label: str
    score: float


class Entity(Label):
    text: str
    start: int = Field(description="In characters (code points).")
    end: int


class Classified(BaseModel):
    index: int
    labels: list[Label] | None = Field(None, description="The best first.")
    entities: list[Entity] | None = Field(None, description="From a `tag` model, in place of the labels.")


class Classification(TextReply):
    data: list[Classified]


class TokenIds(BaseModel):
    index: int
    ids: list[int]


class Tokenization(TextReply):
    data: list[TokenIds]
