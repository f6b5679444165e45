"""From a generator's events to Anthropic's message and its stream."""

import secrets
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from opserve_engine.generation import Sample

from ...tasks import TextModel
from ...tasks.generate import Call, Content, GenerationRequest, Json, Reasoning, Text, Usage
from ...telemetry.record import Timings
from ..blocks import Block, BlockWriter
from .content import signature


def _usage(usage: Usage) -> Json:
    """Anthropic counts the cached tokens apart from the input's."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class MessageWriter(BlockWriter):
    def __init__(self, model: TextModel, asked: GenerationRequest, timings: Timings, shows_thinking: bool) -> None:
        super().__init__()
        self._window, self._asked, self._timings = model.max_tokens, asked, timings
        self._shows_thinking = shows_thinking
        self._content: list[Json] = []
        self._opened: Json = {}
        self.reply = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _in_block(self, step: str, **fields: Any) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._content), **fields}

    def begin(self) -> Iterator[Json]:
        so_far = Usage(self._timings.input_tokens, self._timings.cached_tokens, 0, 0)
        yield {"type": "message_start", "message": self.reply | {"usage": _usage(so_far)}}

    def open(self, block: Block) -> Iterator[Json]:
        match block:
            case Content():
                self._opened = {"type": "text", "text": ""}
            case Reasoning():
                self._opened = {"type": "thinking", "thinking": "", "signature": ""}
            case Call():
                self._opened = {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
        yield self._in_block("start", content_block=self._opened)

    def add(self, block: Block, text: str, samples: list[Sample]) -> Iterator[Json]:
        match block:
            case Content():
                yield self._in_block("delta", delta={"type": "text_delta", "text": text})
            case Reasoning() if self._shows_thinking:
                yield self._in_block("delta", delta={"type": "thinking_delta", "thinking": text})
            case Call():
                yield self._in_block("delta", delta={"type": "input_json_delta", "partial_json": text})

    def close(self, block: Block, text: str, is_cut: bool) -> Iterator[Json]:
        match block:
            case Content():
                self._opened["text"] = text
            case Reasoning():
                shown, hidden = (text, "") if self._shows_thinking else ("", text)
                self._opened |= {"thinking": shown, "signature": (signed := signature(hidden))}
                yield self._in_block("delta", delta={"type": "signature_delta", "signature": signed})
            case Call():  # of a cut one, what a client makes of the stream
                self._opened["input"] = from_json(text or "{}", allow_partial=True)
        yield self._in_block("stop")
        self._content.append(self._opened)

    def end(self, last: Text, usage: Usage) -> Iterator[Json]:
        reason = self._stop_reason(last, usage)
        ending = {"stop_reason": reason, "stop_sequence": last.stop if reason == "stop_sequence" else None}
        self.reply |= ending | {"usage": _usage(usage)}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def _stop_reason(self, last: Text, usage: Usage) -> str:
        if last.finish == "length":
            is_full = usage.prompt_tokens + usage.completion_tokens >= self._window
            is_own_limit = usage.completion_tokens == self._asked.max_tokens
            return "model_context_window_exceeded" if is_full and not is_own_limit else "max_tokens"
        if last.finish == "tool_calls":
            return "tool_use"
        return "stop_sequence" if last.stop in self._asked.stop else "end_turn"
