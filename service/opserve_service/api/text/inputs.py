"""Reads a body's texts and images, within the server's limits. They are counted before any of them is looked at."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from opserve.errors import Invalid, TooLarge
from opserve.wire.numbers import LongList
from opserve_engine import described

from ...settings import Settings
from ...tasks.images import FORM, Image

T = TypeVar("T", bound=str | Image)

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/\s-]{256}|[\w+/\s-]{32,255}=*\Z", re.ASCII)  # which a path or a URL seldom looks like
_SLOT = "{}"


def texts(given: Any, settings: Settings) -> list[str]:
    return _within_limit([_string(item, where) for where, item in _inputs(given, settings)], settings)


def texts_and_images(given: Any, settings: Settings) -> list[str | Image]:
    return _within_limit([_text_or_image(item, where, "text") for where, item in _inputs(given, settings)], settings)


def with_pairs(given: Any, settings: Settings) -> tuple[list[str | Image], list[str | None]]:
    """Each text or image, and the text that it is paired with, if any."""
    firsts, seconds = [], list[str | None]()
    for where, item in _inputs([given] if isinstance(given, dict) else given, settings):
        firsts.append(_text_or_image(item, where, "text", "text_pair"))
        second = item.get("text_pair") if isinstance(item, dict) else None
        seconds.append(None if second is None else _string(second, f"{where}.text_pair"))
    return _within_limit(firsts, settings, filter(None, seconds)), seconds


def labels_and_sentences(given: Any, template: str, settings: Settings) -> tuple[list[str], list[str]]:
    """The candidate labels, and each in its place in the template."""
    items = _listed(given, "candidate_labels", settings)
    if not (labels := [_string(item, f"candidate_labels[{index}]") for index, item in enumerate(items)]):
        raise Invalid("candidate_labels must have at least one label", "candidate_labels")
    if template.count(_SLOT) != 1:
        raise Invalid(f"hypothesis_template must have {_SLOT} once, where a label goes", "hypothesis_template")
    _within_limit(labels, settings, [template] * len(labels))
    return labels, [template.replace(_SLOT, label) for label in labels]


def documents(given: Any, query: str, settings: Settings) -> list[str]:
    items = _listed(given, "documents", settings)
    found = [_text_field(item, f"documents[{index}]") for index, item in enumerate(items)]
    return _within_limit(found, settings, [query])


def _inputs(given: Any, settings: Settings) -> Iterator[tuple[str, Any]]:
    """The items of `input`, each after its place."""
    if _holds_token_ids(given):
        reason = "input must be text, not token ids, which may be another tokenizer's"
        raise Invalid(f"{reason}. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False", "input")
    is_one = isinstance(given, str) or (isinstance(given, dict) and "image" in given)
    items = _listed([given] if is_one else given, "input", settings)
    return ((f"input[{index}]", item) for index, item in enumerate(items))


def _text_or_image(item: Any, where: str, *fields: str) -> str | Image:
    """An object for a text may have these fields."""
    if isinstance(item, dict) and item.keys() == {"image"}:
        return _image(item["image"], where)
    if isinstance(item, dict) and not item.keys() <= set(fields):
        names = " and ".join(f'"{name}"' for name in fields)
        raise Invalid(f"{where} may have only the field{'s' * (len(fields) > 1)} {names}, or be {FORM}", where)
    return _text_field(item, where)


def _image(given: Any, where: str) -> Image:
    if isinstance(given, bytes | memoryview) or (
        isinstance(given, str) and (_DATA_URL.match(given) or _BASE64.match(given))
    ):
        return Image(given, where)
    rule = f"{where}.image must hold the file itself, as in {FORM}"
    raise Invalid(f"{rule}; the server fetches no URL and opens no path", f"{where}.image")


def _holds_token_ids(given: Any) -> bool:
    if isinstance(given, list) and given:
        return type(given[0]) is int or _holds_token_ids(given[0])
    return isinstance(given, LongList)


def _listed(given: Any, where: str, settings: Settings) -> list[Any]:
    if not isinstance(given, list):
        raise Invalid(f"{where} must be a list of texts", where)
    if len(given) > settings.max_texts:
        raise TooLarge(
            f"{where} has {len(given):,} texts, but the limit is {settings.max_texts:,} (--max-texts)", where
        )
    return given


def _text_field(item: Any, where: str) -> str:
    return _string(item.get("text"), f"{where}.text") if isinstance(item, dict) else _string(item, where)


def _string(item: Any, where: str) -> str:
    if not isinstance(item, str):
        found = "null or missing" if item is None else described(item)
        raise Invalid(f"{where} must be a string, but is {found}", where)
    return item


def _within_limit(found: list[T], settings: Settings, more: Iterable[str] = ()) -> list[T]:
    written = [item for item in found if isinstance(item, str)]
    if (count := len(found) - len(written)) > settings.max_images:
        raise TooLarge(f"input has {count:,} images, but the limit is {settings.max_images:,} (--max-images)", "input")
    if (count := sum(map(len, written)) + sum(map(len, more))) > (limit := settings.max_text_chars):
        raise TooLarge(f"the texts have {count:,} characters, but the limit is {limit:,} (--max-text-chars)")
    return found
