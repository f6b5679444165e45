"""The routes, from an upload to a reply."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from time import perf_counter

import orjson

from opserve import wire

from ....http.auth import Role
from ....http.events import EventStream, event
from ....http.replies import Reply
from ....http.request import Request
from ....http.routing import Routes
from ....scheduler import NO_DEADLINE
from ....service import Service
from ....tasks.audio import Recording
from ....tasks.transcribe import Finished, Segment, transcribe
from ...form import FORM, read_form
from ..errors import error_form
from ..generation_replies import DONE
from ..models import find_text_model
from .schemas import Transcript, TranscriptionCall
from .writer import Writer

routes = Routes[Service]("Speech", error_form)

Events = AsyncGenerator[Segment | Finished, None]

_PLAIN = "text/plain; charset=utf-8"
_TEXT_TYPES = {"text": _PLAIN, "srt": _PLAIN, "vtt": "text/vtt; charset=utf-8"}


@routes.add(
    "POST", "/v1/audio/transcriptions", Role.INFER, body=TranscriptionCall, reply=Transcript, raw=[FORM], streams=True
)
async def transcribe_speech(service: Service, request: Request) -> Reply | EventStream:
    """Write down what a recording says, as OpenAI's route does."""
    return await _answer(service, request, translate=False)


@routes.add(
    "POST", "/v1/audio/translations", Role.INFER, body=TranscriptionCall, reply=Transcript, raw=[FORM], streams=True
)
async def translate_speech(service: Service, request: Request) -> Reply | EventStream:
    """Write down in English what a recording says, as OpenAI's route does."""
    return await _answer(service, request, translate=True)


async def _answer(service: Service, request: Request, translate: bool) -> Reply | EventStream:
    context, settings = request.context, request.settings
    async with AsyncExitStack() as held:
        form = await held.enter_async_context(read_form(request, settings.max_audio_bytes))
        call, uploading = TranscriptionCall.from_form(form.fields), perf_counter() - context.arrived

        def allow_time(minutes: float) -> None:
            context.timeout = min(uploading + settings.max_seconds * max(1, minutes), NO_DEADLINE)
            context.limit_time(call.timeout_ms)

        allow_time(1)
        model = await find_text_model(service, request, call.model, "transcribe")
        recording = await held.enter_async_context(Recording(form.file, context, settings.max_audio_hours))
        allow_time(recording.seconds / 60)
        events = transcribe(model, recording, call.as_request(translate, request.caller), context)
        await held.enter_async_context(aclosing(events))
        writer = Writer(call, translate, model.tokenizer.vocabulary)
        if call.stream:
            return await EventStream.begin(_stream(events, writer, held.pop_all()))
        async for each in events:
            if isinstance(each, Finished):
                finished = each
            elif each.text.strip():
                writer.add(each)
    if media := _TEXT_TYPES.get(call.response_format):
        return Reply([(writer.text + "\n" * (call.response_format == "text")).encode()], media)
    return Reply([orjson.dumps(writer.whole(finished))], wire.JSON)


async def _stream(events: Events, writer: Writer, held: AsyncExitStack) -> AsyncGenerator[bytes, None]:
    async with held:
        async for each in events:
            if isinstance(each, Finished):
                yield b"".join(map(event, writer.last_events(each))) + DONE
            elif each.text.strip():
                yield event(writer.add(each))
