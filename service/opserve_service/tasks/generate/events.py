"""What a generator tells. A whole reply is these events, collected."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple, TypeAlias

from opserve_engine.generation import Sample

from ...scheduler.generation import Finish


class Text(NamedTuple):
    """More of one choice. A stream has one for each token, so that events too are the same under any load."""

    choice: int
    text: str
    """It may lag behind the tokens, by part of a character or what could become a stop string."""
    samples: list[Sample]
    """The tokens, with any log-probabilities."""
    offsets: list[int]
    """Where each of them starts in the choice's whole text."""
    finish: Finish | None


class Usage(NamedTuple):
    """The last event. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


Event: TypeAlias = Text | Usage


async def collect(events: AsyncGenerator[list[Event], None]) -> tuple[list[Text], Usage]:
    """Each choice as one event, in their order."""
    texts: dict[int, list[str]] = {}
    wholes: dict[int, Text] = {}
    async with aclosing(events):
        async for some in events:
            for event in some:
                if isinstance(event, Usage):
                    usage = event
                    continue
                texts.setdefault(event.choice, []).append(event.text)
                whole = wholes.setdefault(event.choice, Text(event.choice, "", [], [], None))
                whole.samples.extend(event.samples)
                whole.offsets.extend(event.offsets)
                if event.finish:
                    wholes[event.choice] = whole._replace(text="".join(texts.pop(event.choice)), finish=event.finish)
    return [wholes[choice] for choice in sorted(wholes)], usage
