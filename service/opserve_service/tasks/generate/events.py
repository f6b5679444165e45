"""What a generator tells. A whole reply is these events, collected."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from opserve_engine.generation import Sample

from ..chats.chat import Arguments, Call, Content, Piece, Reasoning

Finish = Literal["stop", "length", "tool_calls"]


class Text(NamedTuple):
    """More of one choice. A stream has one for each token, so that events too are the same under any load."""

    choice: int
    pieces: list[Piece]
    """No piece is empty. They may lag behind the tokens, by part of a character, a marker or a stop string."""
    samples: list[Sample]
    """The tokens, with any log-probabilities."""
    offsets: list[int]
    """Where each of them starts in all that the choice's tokens spell."""
    finish: Finish | None = None
    stop: str | None = None
    """The request's stop string that has ended it, if one has."""

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Content))

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Reasoning))

    @property
    def calls(self) -> list[Call]:
        return [piece for piece in self.pieces if isinstance(piece, Call)]


class Usage(NamedTuple):
    """The last event. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    """These are among the completion's."""


Event: TypeAlias = Text | Usage


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Each run of content or of reasoning as one piece, and each call with its arguments."""
    runs: list[tuple[Piece, list[str]]] = []
    for piece in pieces:
        if isinstance(piece, Call):
            runs.append((piece, [piece.arguments]))
        elif runs and isinstance(piece, Arguments | type(runs[-1][0])):
            runs[-1][1].append(piece.text)
        else:
            runs.append((piece, [piece.text]))
    return [
        replace(first, arguments="".join(texts)) if isinstance(first, Call) else type(first)("".join(texts))
        for first, texts in runs
    ]


async def collect(events: AsyncGenerator[list[Event], None]) -> tuple[list[Text], Usage]:
    """Each choice as one event, in their order, with its pieces joined."""
    wholes: dict[int, Text] = {}
    async with aclosing(events):
        async for some in events:
            for event in some:
                if isinstance(event, Usage):
                    usage = event
                    continue
                whole = wholes.setdefault(event.choice, Text(event.choice, [], [], []))
                whole.pieces.extend(event.pieces)
                whole.samples.extend(event.samples)
                whole.offsets.extend(event.offsets)
                if event.finish:
                    pieces = joined(whole.pieces)
                    wholes[event.choice] = whole._replace(pieces=pieces, finish=event.finish, stop=event.stop)
    return [wholes[choice] for choice in sorted(wholes)], usage
