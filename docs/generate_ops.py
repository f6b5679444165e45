"""Writes reference/ops.md from the engine's op records."""

import json
from pathlib import Path
from typing import Any

from opserve_engine import catalogue

PAGE = Path(__file__).parent / "reference/ops.md"
FAMILIES = {
    "attention": "Attention",
    "nd4j": "ND4J's sequence ops",
    "products": "Matrix products",
    "windows": "Convolution, pooling and resizing",
    "norms": "Norms and softmax",
    "elementwise": "Elementwise",
    "reductions": "Reductions and ranking",
    "layout": "Shapes",
    "indexing": "Indexing and ranges",
}

INTRODUCTION = """# Ops

<!-- Written by docs/generate_ops.py from the op records: change those, and run `make docs`. -->

`GET /v1/ops/{op}` and `opserve ops OP` give the same, with an example call.

- Inputs come before the semicolon, and attrs after it. `?` marks an optional one, and `[]` a list of tensors. The first
  output is `out`.
- An op's data inputs share a dtype, which its outputs have. Indices and lengths are any integer dtype, and masks are
  bool or integer. float16 and bfloat16 accumulate in float32. Integers wrap around.
- An attr marked `*` may hold size names in a graph, and may instead be sent as an integer input of the same name.
- Ops that ONNX also has follow its meaning, attrs and defaults.
- An op marked ∂ has a gradient, in graphs and as the op `<op>_bp`. That takes the op's inputs and attrs, `grad` (of
  the result's shape, or one number) and, where there are `weights`, `grad_weights?`. It gives `d_<input>` for each
  floating input that was given. `_bp` ops have no gradient themselves.
- An attention head has at most 16,384 features. [Coming from ND4J](nd4j.md) lists where results differ from ND4J's.
"""


def _entry(op: dict[str, Any]) -> str:
    def marked(part: dict[str, Any]) -> str:
        return f"{part['name']}{'[]' * part['list']}{'?' * bool(part.get('optional') or part.get('when'))}"

    def setting(attr: dict[str, Any]) -> str:
        default = "" if attr["default"] is None else f"={json.dumps(attr['default'], separators=(',', ':'))}"
        return f"{attr['name']}{'*' * attr['as_input']}{'?' * (not default and not attr['required'])}{default}"

    inputs, outputs = (", ".join(map(marked, op[parts])) for parts in ("inputs", "outputs"))
    attrs = "; " + ", ".join(map(setting, op["attrs"])) if op["attrs"] else ""
    signature = f"{op['name']}({inputs}{attrs})" + f" → {outputs}" * (outputs != "out")
    return f"- `{signature}`{' ∂' * op['differentiable']}: {op['doc']}\n"


def page() -> str:
    sections = [INTRODUCTION]
    for family, title in FAMILIES.items():
        entries = "".join(_entry(op) for op in catalogue().values() if op["family"] == family)
        sections.append(f"## {title}\n\n{entries}")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
