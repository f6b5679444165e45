"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Iterable
from typing import ClassVar

from opserve.errors import Invalid
from opserve_engine.generation import Sample

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks import Vocabulary
from ...tasks.generate import Arguments, Call, Json, Text, joined
from .bodies import read_body
from .chat_calls import ChatFields, Messages
from .errors import error_form
from .generation_calls import GenerationCall, TopCount
from .generation_replies import Form, answer, finite
from .models import find_text_model
from .reply_schemas import ChatCompletion

routes = Routes[Service]("Generation", error_form)


class ChatCall(GenerationCall, ChatFields):
    ignored: ClassVar = GenerationCall.ignored | {"prediction"}
    unsupported: ClassVar = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "web_search_options": (),
    }

    messages: Messages
    logprobs: bool = False
    """Report each token's log-probability."""
    top_logprobs: TopCount = 0
    """With `logprobs`, also those of this many of the likeliest tokens."""


@routes.add("POST", "/v1/chat/completions", Role.INFER, body=ChatCall, reply=ChatCompletion, streams=True)
async def chat(service: Service, request: Request) -> Reply | EventStream:
    """Answer a conversation, as OpenAI's route does."""
    body = await read_body(request, ChatCall)
    if body.top_logprobs and not body.logprobs:
        raise Invalid("top_logprobs needs logprobs to be true", "top_logprobs")
    model = await find_text_model(service, request, body.model, "generate")
    # The role comes alone, since OpenAI's client would count a log-probability beside it twice.
    opening = {"delta": {"role": "assistant", "content": None if body.tools else ""}}
    write = _Deltas(bool(body.tools)).write if body.stream else _message
    form = Form("chatcmpl", "chat.completion", "chat.completion.chunk", write, _logprobs, opening)
    prompts = {"messages": body.as_chat(body.messages)}
    return await answer(request, model, body, prompts, body.top_logprobs if body.logprobs else None, form)


def _message(text: Text) -> Json:
    message: Json = {"role": "assistant", "content": text.text or (None if text.calls else "")}
    more = {"reasoning_content": text.reasoning, "tool_calls": list(map(_call, text.calls))}
    return {"message": message | {name: value for name, value in more.items() if value}}


def _call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _Deltas:
    """A client joins whatever strings are repeated, so only a call's first delta has its id and its name."""

    def __init__(self, may_call: bool) -> None:
        """If a reply may call, it has no content until it shows some, or ends without a call."""
        self._may_call, self._calls = may_call, Counter[int]()

    def write(self, text: Text) -> Json:
        calls = []
        for piece in joined(text.pieces):
            self._calls[text.choice] += isinstance(piece, Call)
            if isinstance(piece, Call | Arguments):
                call = _call(piece) if isinstance(piece, Call) else {"function": {"arguments": piece.text}}
                calls.append({"index": self._calls[text.choice] - 1} | call)
        fields = {"reasoning_content": text.reasoning, "content": text.text, "tool_calls": calls}
        delta = {name: value for name, value in fields.items() if value}
        is_text = not self._calls[text.choice] and (text.finish or not (delta or self._may_call))
        return {"delta": ({"content": ""} if is_text else {}) | delta}


def token_logprobs(samples: Iterable[Sample], vocabulary: Vocabulary) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": vocabulary.name(token), "logprob": finite(logprob), "bytes": list(vocabulary[token])}

    return [
        entry(sample.token, sample.logprob) | {"top_logprobs": [entry(*top) for top in sample.top]}
        for sample in samples
    ]


def _logprobs(text: Text, vocabulary: Vocabulary) -> Json:
    return {"content": token_logprobs(text.samples, vocabulary)}
