"""OpenAI's chat completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from opserve.errors import Invalid, TooLarge

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks import Vocabulary
from ...tasks.generate import MAX_MESSAGES, MAX_PARTS, Chat, Message, Text
from .bodies import Open, read_body
from .errors import error_form
from .generation_calls import GenerationCall, TopCount
from .generation_replies import Form, Json, answer, finite
from .models import find_text_model
from .reply_schemas import ChatCompletion

routes = Routes[Service]("Generation", error_form)


class TextPart(Open):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "text"):
            raise ValueError(f"should be text, since parts of the type {str(data['type'])[:40]!r} are not supported")
        return data


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class ChatMessage(Open):
    role: Literal["system", "developer", "user", "assistant"]
    """A template sees `developer` as `system`."""
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]
    """Parts are joined with line breaks. An assistant's may be null."""
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_replayed(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in "tool_calls", "tool_call_id", "function_call", "audio":
            if data.get(name):
                raise ValueError(f"should have no {name}, which is not supported")
        return data | {"content": ""} if data.get("role") == "assistant" and data.get("content") is None else data

    def as_message(self) -> Message:
        content = "\n".join(part.text for part in self.content)
        return Message("system" if self.role == "developer" else self.role, content, self.name)


def _count_parts(messages: object) -> object:
    """Before any is made an object."""
    contents = (each.get("content") for each in messages if type(each) is dict) if type(messages) is list else ()
    if (count := sum(len(content) for content in contents if type(content) is list)) > MAX_PARTS:
        raise TooLarge(f"the messages have {count:,} parts, but the limit is {MAX_PARTS:,}", "messages")
    return messages


class ChatCall(GenerationCall):
    ignored: ClassVar = GenerationCall.ignored | {"parallel_tool_calls", "prediction"}
    unsupported: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "verbosity": (),
        "web_search_options": (),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_count_parts)]
    logprobs: bool = False
    """Report each token's log-probability."""
    top_logprobs: TopCount = 0
    """With `logprobs`, also those of this many of the likeliest tokens."""
    chat_template_kwargs: dict[str, bool | int | float | str | None] = Field(default={}, max_length=64)
    """Further variables for the chat template, such as Qwen3's `enable_thinking`."""
    reasoning_effort: Literal["none"] | None = None
    """Sets the template's `enable_thinking` to false."""


@routes.add("POST", "/v1/chat/completions", Role.INFER, body=ChatCall, reply=ChatCompletion, streams=True)
async def chat(service: Service, request: Request) -> Reply | EventStream:
    """Answer a conversation, as OpenAI's route does."""
    body = await read_body(request, ChatCall)
    if body.top_logprobs and not body.logprobs:
        raise Invalid("top_logprobs needs logprobs to be true", "top_logprobs")
    model = await find_text_model(service, request, body.model, "generate")
    variables = ({"enable_thinking": False} if body.reasoning_effort else {}) | body.chat_template_kwargs
    prompts = {"messages": Chat([message.as_message() for message in body.messages], variables)}
    return await answer(request, model, body, prompts, body.top_logprobs if body.logprobs else None, _FORM)


def _text(text: str, is_chunk: bool) -> Json:
    return {"delta": {"content": text}} if is_chunk else {"message": {"role": "assistant", "content": text}}


def _logprobs(text: Text, vocabulary: Vocabulary) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": vocabulary.name(token), "logprob": finite(logprob), "bytes": list(vocabulary[token])}

    content = [
        entry(sample.token, sample.logprob) | {"top_logprobs": [entry(*top) for top in sample.top]}
        for sample in text.samples
    ]
    return {"content": content}


# The role comes alone, since OpenAI's client would count a log-probability beside it twice.
_OPENING = {"delta": {"role": "assistant", "content": ""}}
_FORM = Form("chatcmpl", "chat.completion", "chat.completion.chunk", _text, _logprobs, _OPENING)
