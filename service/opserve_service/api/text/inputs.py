"""Reads a body's texts, within the server's limits. They are counted before any of them is looked at."""

from collections.abc import Iterable
from typing import Any

from opserve.errors import Invalid, TooLarge
from opserve.wire.numbers import LongList
from opserve_engine import described

from ...settings import Settings


def texts(given: Any, settings: Settings) -> list[str]:
    if _holds_token_ids(given):
        reason = "input must be text, not token ids, which may be another tokenizer's"
        raise Invalid(f"{reason}. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False", "input")
    items = _listed([given] if isinstance(given, str) else given, "input", settings)
    return _within_limit([_string(item, f"input[{index}]") for index, item in enumerate(items)], settings)


def texts_and_pairs(given: Any, settings: Settings) -> tuple[list[str], list[str | None]]:
    """Each text, and the one that it is paired with, if any."""
    firsts, seconds = [], list[str | None]()
    for index, item in enumerate(_listed([given] if isinstance(given, str | dict) else given, "input", settings)):
        where = f"input[{index}]"
        if isinstance(item, dict) and not item.keys() <= {"text", "text_pair"}:
            raise Invalid(f'{where} may have only the fields "text" and "text_pair"', where)
        firsts.append(_text_field(item, where))
        second = item.get("text_pair") if isinstance(item, dict) else None
        seconds.append(None if second is None else _string(second, f"{where}.text_pair"))
    return _within_limit(firsts, settings, filter(None, seconds)), seconds


def documents(given: Any, query: str, settings: Settings) -> list[str]:
    items = _listed(given, "documents", settings)
    found = [_text_field(item, f"documents[{index}]") for index, item in enumerate(items)]
    return _within_limit(found, settings, [query])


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


def _within_limit(found: list[str], settings: Settings, more: Iterable[str] = ()) -> list[str]:
    if (count := sum(map(len, found)) + sum(map(len, more))) > (limit := settings.max_text_chars):
        raise TooLarge(f"the texts have {count:,} characters, but the limit is {limit:,} (--max-text-chars)")
    return found
