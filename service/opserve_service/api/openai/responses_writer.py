"""From a generator's events to OpenAI's response and its stream."""

import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from opserve_engine.generation import Sample

from ...tasks import TextModel
from ...tasks.generate import Call, Content, Json, Reasoning, Text, Usage
from ..blocks import Block, BlockWriter
from .chat import token_logprobs


def usage_of(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ResponseWriter(BlockWriter):
    """Reasoning is both an item's summary and its content: LangChain shows only the first, and pydantic-ai sends an
    item back only if it has the second."""

    def __init__(self, model: TextModel, settings: Json, namespaced: Mapping[str, Json], has_logprobs: bool) -> None:
        """`namespaced` has the `namespace` and `name` of each tool that the model knows by both."""
        super().__init__()
        self._vocabulary, self._namespaced, self._has_logprobs = model.tokenizer.vocabulary, namespaced, has_logprobs
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json = {}
        self._logprobs: list[Json] = []
        self.reply = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            **settings,
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _in_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def open(self, block: Block) -> Iterator[Json]:
        match block:
            case Content():
                item: Json = {"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []}
            case Reasoning():
                item = {"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []}
            case Call():
                item = {"id": _new_id("fc"), "type": "function_call", "call_id": block.id, "arguments": ""}
                item |= self._namespaced.get(block.name, {"name": block.name})
        self._item, self._logprobs = item | {"status": "in_progress"}, []
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if isinstance(block, Content):
            yield self._in_item("content_part.added", content_index=0, part=self._output_text(""))
        if isinstance(block, Reasoning):
            part = {"type": "summary_text", "text": ""}
            yield self._in_item("reasoning_summary_part.added", summary_index=0, part=part)

    def _output_text(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def add(self, block: Block, text: str, samples: list[Sample]) -> Iterator[Json]:
        match block:
            case Content():
                logprobs = token_logprobs(samples, self._vocabulary) if self._has_logprobs else []
                self._logprobs += logprobs
                yield self._in_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
            case Reasoning():
                yield self._in_item("reasoning_summary_text.delta", summary_index=0, delta=text)
            case Call():
                yield self._in_item("function_call_arguments.delta", delta=text)

    def close(self, block: Block, text: str, is_cut: bool) -> Iterator[Json]:
        match block:
            case Content():
                self._item["content"] = [part := self._output_text(text)]
                yield self._in_item("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
                yield self._in_item("content_part.done", content_index=0, part=part)
            case Reasoning():
                summary, part = {"type": "summary_text", "text": text}, {"type": "reasoning_text", "text": text}
                self._item |= {"summary": [summary], "content": [part]}
                yield self._in_item("reasoning_summary_text.done", summary_index=0, text=text)
                yield self._in_item("reasoning_summary_part.done", summary_index=0, part=summary)
                yield self._in_item("content_part.added", content_index=0, part=part | {"text": ""})
                yield self._in_item("reasoning_text.delta", content_index=0, delta=text)
                yield self._in_item("reasoning_text.done", content_index=0, text=text)
                yield self._in_item("content_part.done", content_index=0, part=part)
            case Call():
                self._item["arguments"] = text
                if not is_cut:  # some clients run the tool at this event
                    yield self._in_item("function_call_arguments.done", name=self._item["name"], arguments=text)
        self._item["status"] = "incomplete" if is_cut else "completed"
        yield self._event("output_item.done", output_index=len(self._output), item=self._item)
        self._output.append(self._item)

    def end(self, last: Text, usage: Usage) -> Iterator[Json]:
        if last.finish == "length" and usage.completion_tokens:
            self.reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.reply |= {"status": "completed", "completed_at": int(time.time())}
        self.reply["usage"] = usage_of(usage)
        yield self._event(self.reply["status"], response=self.reply)

    def fail(self, error: Json) -> Iterator[Json]:
        """Some clients watch for the first event. OpenAI's own raises only at one that has an `error`."""
        detail = error["error"]
        code = "invalid_prompt" if detail["type"] == "invalid_request_error" else "server_error"
        self.reply |= {"status": "failed", "error": detail | {"code": code}}
        yield self._event("failed", response=self.reply)
        yield detail | error | {"type": "error", "sequence_number": next(self._numbers)}
