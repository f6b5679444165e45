"""Writes opserve/_ops.py, the typed op methods, from the engine's catalogue. Run it after changing an op."""

from pathlib import Path
from typing import Any

from opserve._op_calls import method_name
from opserve_engine import catalogue

TARGET = Path(__file__).parent / "opserve" / "_ops.py"

HEAD = '''\
"""Every op as a typed method. Written by generate_ops.py from the engine's catalogue: do not edit."""
# fmt: off
# ruff: noqa: E501
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack, overload

from ._op_calls import OpMethods, Options, Size, Sizes

In = TypeVar("In")
One = TypeVar("One")
Several = TypeVar("Several")
Listed = TypeVar("Listed")


class Ops(OpMethods, Generic[In, One, Several, Listed]):
'''

SCALARS = {"boolean": "bool", "integer": "int", "number": "float", "string": "str", "null": "None"}


def annotation(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " | ".join(dict.fromkeys(map(annotation, schema["anyOf"])))
    if "enum" in schema and "float32" not in schema["enum"]:
        return f"Literal{schema['enum']}".replace("'", '"')
    if schema["type"] == "array":
        return f"Sequence[{annotation(schema.get('items') or schema['prefixItems'][0])}]"
    return SCALARS[schema["type"]]


def input_parameter(spec: dict[str, Any]) -> str:
    return f"{spec['name']}: {'Sequence[In]' if spec['list'] else 'In'}{' | None = None' * spec['optional']}"


def attr_parameter(spec: dict[str, Any]) -> str:
    kind = annotation(spec["schema"])
    if spec["as_input"]:
        kind = f"{'Sizes' if 'Sequence' in kind else 'Size'} | In{' | None' * ('None' in kind)}"
    if spec["required"]:
        return f"{spec['name']}: {kind}"
    default = tuple(spec["default"]) if isinstance(spec["default"], list) else spec["default"]
    return f"{spec['name']}: {kind} = {default!r}".replace("'", '"')


def parameters(record: dict[str, Any]) -> str:
    """Inputs, and the attrs that are required or hold sizes, may be passed by position."""
    inputs, attrs = record["inputs"], record["attrs"]
    first_optional = next((i for i, spec in enumerate(inputs) if spec["optional"]), len(inputs))
    late = [spec for spec in inputs[first_optional:] if spec["name"] == "grad" or spec["name"].startswith("grad_")]
    positional = [
        *map(input_parameter, inputs[:first_optional]),
        *(attr_parameter(spec) for spec in attrs if spec["required"]),
        *(input_parameter(spec) for spec in inputs[first_optional:] if spec not in late),
        *(attr_parameter(spec) for spec in attrs if spec["as_input"] and not spec["required"]),
    ]
    named = [*map(input_parameter, late), *(attr_parameter(s) for s in attrs if not (s["required"] or s["as_input"]))]
    if record["name"] == "range":  # By position, `range(2, 5)` would be read as limit 2 and start 5.
        positional, named = positional[:1], positional[1:] + named
    return ", ".join(["self", *positional, *(["*", *named] if named else []), "**options: Unpack[Options]"])


def method(record: dict[str, Any]) -> list[str]:
    name, outputs = record["name"], record["outputs"]
    head = f"def {method_name(name)}({parameters(record)})"
    switch = next((out["when"] for out in outputs if out["when"] in [a["name"] for a in record["attrs"]]), None)
    as_tuple = len(outputs) > 1 and not switch
    lines = []
    if switch:
        off = f"{switch}: bool = False"
        lines += ["@overload", head.replace(off, f"{switch}: Literal[False] = False") + " -> One: ..."]
        lines += ["@overload", head.replace(off, f"{switch}: Literal[True]") + " -> Several: ..."]
        lines += ["@overload", head + " -> One | Several: ..."]
        returns = "Any"
    elif any(out["list"] for out in outputs):
        returns = "Any" if as_tuple else "Listed"
    else:
        returns = "Several" if as_tuple else "One"
    listed = " ".join(out["name"] + (f":{out['when']}" if out["when"] else "") for out in outputs)
    arguments = "" if listed == "out" else f', "{listed}"' + ", as_tuple=True" * as_tuple
    doc = record["doc"] + (f" Returns ({', '.join(out['name'] for out in outputs)})." if as_tuple else "")
    return [
        *lines,
        f"{head} -> {returns}:",
        f'    """{doc} """'.replace('. """', '."""'),
        f'    return self._apply("{name}", locals(){arguments})',
    ]


def source() -> str:
    return HEAD + "".join(f"    {line}\n" for _, record in sorted(catalogue().items()) for line in method(record))


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8")
