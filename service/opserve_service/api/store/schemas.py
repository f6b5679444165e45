"""The bodies and replies of the store's routes. The replies' models only document them."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, SkipValidation, StrictBool, StrictInt, StrictStr, model_validator

from opserve import wire
from opserve.text import Task, TextConfig
from opserve_engine import GraphSpec, Schema

from ...store import Options
from ...store.tensor_file import REF
from ...store.upkeep import DAY

Ref = Annotated[StrictStr, Field(pattern=f"^{REF.pattern}$")]


class _Body(Schema):
    model_config = ConfigDict(use_attribute_docstrings=True)


class RegisteredGraph(GraphSpec):
    text: TextConfig | None = None
    """What makes it a text model. `opserve.from_pretrained` writes it."""


class Draft(_Body):
    graph: SkipValidation[RegisteredGraph]
    name: StrictStr | None = Field(None, max_length=255)
    """What listings call it. By default, its id on the Hub."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_draft(cls, data: Any) -> Any:
        if isinstance(data, dict) and any(isinstance(x, dict) and "draft" in x for x in (data, data.get("graph"))):
            raise ValueError("cannot have a draft of its own")
        return data


class _ModelSummary(_Body):
    task: Task
    max_tokens: int
    hub_id: str | None
    revision: str | None


class DraftSummary(_ModelSummary):
    name: str | None


class TextSummary(_ModelSummary):
    draft: DraftSummary | None = None


Force = Annotated[StrictBool, Field(description="Make it current even if it lacks the current version's task.")]


class Registration(_Body):
    # Each is validated by itself, so that a misspelt field gets a suggestion from its own model.
    graph: SkipValidation[RegisteredGraph]
    options: SkipValidation[Options | None] = None
    draft: Draft | None = None
    """A smaller generator with the same tokenizer, whose guesses speed this one up."""
    activate: StrictBool = True
    """Whether the version becomes the current one."""
    force: Force = False


class Release(_Body):
    version: StrictInt
    force: Force = False


class Refs(_Body):
    refs: list[Ref] = Field(max_length=1 << 16)


class Parts(Refs):
    shape: list[Annotated[int, Field(ge=1, strict=True)]] = Field(max_length=wire.MAX_RANK)
    """Of the whole."""


class Collection(_Body):
    min_age_seconds: float = Field(DAY, ge=0, strict=True)
    """Younger tensors stay, because a graph that uses them may be on its way."""


class TensorData(_Body):
    dtype: str
    shape: list[int]
    data: list[Any]


class NewTensor(_Body):
    ref: Ref


class Missing(_Body):
    missing: list[Ref]


class TensorEntry(_Body):
    ref: Ref
    dtype: str | None = None
    shape: list[int] | None = None
    bytes: int | None = None
    temporary: bool | None = None
    error: str | None = None
    """Why the file cannot be used, in place of the other fields."""


class TensorList(_Body):
    tensors: list[TensorEntry]


class Signature(_Body):
    dtype: str | None
    shape: list[int | str] | None


class Registered(_Body):
    name: str
    version: int
    inputs: dict[str, Signature]
    outputs: dict[str, Signature]


class GraphVersion(Registered):
    options: Options
    created: str
    text: TextSummary | None = None
    graph: RegisteredGraph | None = None
    """Left out for an infer key, as is `draft`."""
    draft: Draft | None = None


class VersionEntry(_Body):
    version: int | None
    inputs: dict[str, Signature] | None = None
    outputs: dict[str, Signature] | None = None
    options: Options | None = None
    created: str | None = None
    text: TextSummary | None = None
    error: str | None = None
    """Why the version cannot be used, in place of the other fields."""


class GraphEntry(VersionEntry):
    """A graph, with the fields of its current version if it has one."""

    name: str
    versions: list[int]
    precision: str | None = None
    """That of its options or, with none, the dtype that most of its weights have."""
    disk_bytes: int | None = None
    """Its tensors, and its packed weights if it is loaded. Versions and graphs may share them."""
    memory_bytes: int | None = None
    """Its weights as the answering process holds them, or null if that has not loaded it."""


class GraphList(_Body):
    graphs: list[GraphEntry]


class VersionList(_Body):
    name: str
    current: int | None
    versions: list[VersionEntry]


class Deleted(_Body):
    deleted: str | int


class Problem(_Body):
    file: str
    error: str


class Report(_Body):
    tensors: int
    versions: int
    problems: list[Problem]


class Collected(_Body):
    removed: list[Ref]
    bytes: int
    kept: list[Ref]
    """Those that no version uses, but that are younger than `min_age_seconds`."""
    kept_bytes: int
    kept_until: str | None
    """When the last of them will be old enough, in UTC."""
