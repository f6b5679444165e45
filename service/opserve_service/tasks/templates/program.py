"""The sandbox's program that renders templates.

Jinja's own sandbox keeps a template from Python's objects, but not from `10 ** 10 ** 10` or a string of a terabyte.
"""

import itertools
import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_FIRST_STAND_IN = 0x20000  # rare ideographs, which no filter or test of a template treats apart


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=32)
def _compile(source: str) -> Template:
    """With the settings and functions that templates expect of transformers."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return jinja.from_string(source)


def _render(source: str, variables: dict[str, Any], max_chars: int) -> str:
    pieces = []
    for piece in _compile(source).generate(variables):
        pieces.append(piece)
        if (max_chars := max_chars - len(piece)) < 0:
            _refuse("it writes far more text than the messages hold")
    return "".join(pieces).encode(errors="replace").decode()


def _masked(value: Any, masks: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {_masked(key, masks): _masked(item, masks) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, masks) for item in value]
    for telltale, mask in masks.items() if isinstance(value, str) else ():
        value = value.replace(telltale, mask)
    return value


def answer(
    source: str, own: dict[str, Any], given: dict[str, Any], telltales: list[str], max_chars: int
) -> tuple[str, str | None, dict[str, str]]:
    """The text; that with a stand-in for the first character of each telltale in `given`; and their originals."""
    text = _render(source, own | given, max_chars)
    taken = set(json.dumps([source, own, given], ensure_ascii=False)) if telltales else set()
    unused = (letter for letter in map(chr, itertools.count(_FIRST_STAND_IN)) if letter not in taken)
    stand_ins = {first: next(unused) for first in sorted({telltale[0] for telltale in telltales})}
    masked = _masked(given, {telltale: stand_ins[telltale[0]] + telltale[1:] for telltale in telltales})
    if masked == given:
        return text, None, {}
    masked_text = _render(source, own | masked, max_chars)
    for stand_in in stand_ins.values():  # as `tojson(ensure_ascii=true)` writes it
        masked_text = masked_text.replace(json.dumps(stand_in)[1:-1], stand_in)
    return text, masked_text, {stand_in: first for first, stand_in in stand_ins.items()}
