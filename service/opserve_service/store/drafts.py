"""A version's draft: a smaller generator that guesses its tokens. It is sent and stored as `{graph, name?}`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from opserve.errors import Invalid, NotFound, TooLarge

from . import text
from .model import Options

DRAFT_PRECISION = "int8"  # Only a draft's speed matters. Weights that come quantised stay as they are.
OPTIONS = text.with_text_defaults(Options(precision=DRAFT_PRECISION))

Draft: TypeAlias = dict[str, Any]


def draft_of(graph: object, name: str | None) -> Draft:
    return {"graph": graph} | ({"name": name} if name else {})


def summary(draft: Draft) -> dict[str, Any]:
    fields = text.summary(draft["graph"]["text"])
    return {"name": draft.get("name", fields["hub_id"])} | fields


def check_tasks(graph: dict[str, Any], draft: Draft) -> None:
    for role, each in {"the model": graph, "the draft": draft["graph"]}.items():
        if (task := each.get("text", {}).get("task")) != "generate":
            found = f"has the task {task}" if task else "is not a text model"
            raise Invalid(f"a draft and its model must both have the task generate, but {role} {found}", "draft")


@contextmanager
def blaming_draft() -> Iterator[None]:
    """For code that is written for a model's own graph."""
    try:
        yield
    except (Invalid, NotFound, TooLarge) as error:
        raise type(error)(f"the draft: {error.message}", f"draft.{error.where}" if error.where else "draft") from None
