"""The program that renders one chat template. It imports nothing of the server's.

Jinja's sandbox keeps a template from Python's objects, but not from `10 ** 10 ** 10` or a string of a terabyte. Only a
process of its own can be held to a time and a size whatever it does.

It reads a line of JSON with the template and its limits, and then answers each line of variables with a line.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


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


@cache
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


def main() -> None:
    source, seconds, max_bytes = json.loads(sys.stdin.buffer.readline())
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it counts CPU time, and its signal ends the process
        try:
            answer = {"text": _render(source, *json.loads(line))}
        except MemoryError:
            answer = {"error": f"it needs over {max_bytes:,} bytes of memory"}
        except Exception as error:
            answer = {"error": ascii(str(error)[:500])[1:-1]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
