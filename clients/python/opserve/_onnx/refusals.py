"""The refusal of a model that needs what we lack, with what to do instead."""

import re
from collections.abc import Collection

from ..errors import Invalid

# The first pattern that an item starts with gives its advice.
_ADVICE = {
    r"com\.microsoft\.(nchwc\.|Nhwc)|com\.ms\.internal|Memcpy|com\.microsoft\.EPContext": (
        "ONNX Runtime saved this file for one processor: push the file that it loaded, or save it at the level "
        "ORT_ENABLE_EXTENDED"
    ),
    r"com\.microsoft\.(\w*Search|Sampling)\b": (
        "To generate text, push the model's Hugging Face folder; else export its encoder and its decoder apart"
    ),
    r"com\.microsoft\.": "Push the file as it was before ONNX Runtime's tools rewrote it",
    r".*\(before opset": "Raise the model to opset 11 or later with onnx.version_converter, or export it again",
    r".*\(as of opset": "Export the model with an earlier opset",
    r".*\(not part of opset": "Export the model again with an opset that has its ops",
    r".*\(training mode": "Export the model in evaluation mode",
    r"an input of unknown rank": "Give each input a shape, with a name for each size that varies",
    r"the dtype string|ai\.onnx\.contrib\.|String|RegexFullMatch|TfIdf": (
        "Export the model without its tokenizer and send it token ids, or push its Hugging Face folder"
    ),
    r"the dtype (u?int[24]|uint16|float[468])": (
        "Quantize to int8 or uint8, or push the float model with a precision of int8"
    ),
    r"the dtype|sparse tensors": "Export the model with dense tensors of floats, signed integers, uint8 or bool",
    r"(Loop|Scan|Sequence\w*|\w+Sequence|Optional\w*|sequence values|optional values)\b": (
        "Export by tracing, which unrolls loops and lists, or push the loop's body and call it from a loop of your own"
    ),
    r"Random|Bernoulli|Multinomial": "Draw random numbers in the caller, and send them as an input",
    r"": (
        "Cut the model around the other ops with onnx.utils.extract_model and run those in the caller, or write them "
        "with the ops that opserve has"
    ),
}


def refusal(lacking: Collection[str]) -> Invalid:
    items = sorted(lacking)
    chosen = {next(pattern for pattern in _ADVICE if re.match(pattern, item)) for item in items}
    advice = " ".join(f"{text}." for pattern, text in _ADVICE.items() if pattern in chosen)
    return Invalid(f"the model needs what opserve lacks: {', '.join(items)}. {advice}")
