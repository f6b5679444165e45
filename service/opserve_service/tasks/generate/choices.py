"""A choice is one sequence as its caller sees it: reasoning, content and calls, and a reason to end."""

from collections.abc import Iterator

from ...scheduler.generation import Token
from ..chats import IN_A_CALL, Phase, Plan, ReplyReader
from ..chats.chat import Call, Content, Piece, Reasoning
from .detokenizer import Detokenizer
from .events import Finish, Text
from .stops import StopStrings, StopWatcher


class Choice:
    def __init__(self, index: int, detokenizer: Detokenizer, plan: Plan, stops: StopStrings, keeps_text: bool) -> None:
        self._index, self._detokenizer, self._reader = index, detokenizer, ReplyReader(plan)
        self._stops, self._watcher = stops, StopWatcher(stops)
        self.content: list[str] | None = [] if keeps_text else None
        self.tokens = self._tokens_to_reasonings_end = 0
        self.last_token_time = 0.0
        self.finish: Finish | None = None

    @property
    def calls(self) -> list[Call]:
        """The whole ones."""
        return self._reader.calls

    @property
    def reasoning_tokens(self) -> int:
        return self._tokens_to_reasonings_end * self._reader.has_reasoned

    def add(self, token: Token) -> Text:
        """A token that ends the text is no part of it, unless it is a marker too."""
        self.tokens, self.last_token_time = self.tokens + 1, token.time
        reader, detokenizer, number = self._reader, self._detokenizer, token.sample.token
        offset, before = detokenizer.length, reader.phase
        is_read = not token.is_end or number in detokenizer.alphabet.markers
        pieces = reader.read(detokenizer.add(number)) if is_read else []
        if Phase.REASONING in (before, reader.phase) and reader.phase not in IN_A_CALL:
            self._tokens_to_reasonings_end = self.tokens
        return self._tell(Text(self._index, pieces, [token.sample], [offset], token.finish))

    def cut(self) -> Text:
        return self._tell(Text(self._index, [], [], [], "length"))

    def _tell(self, event: Text) -> Text:
        reader, pieces = self._reader, event.pieces
        if event.finish:
            pieces = pieces + reader.read(self._detokenizer.end()) + reader.end()
        pieces = [piece for piece in self._watched(pieces, bool(event.finish)) if isinstance(piece, Call) or piece.text]
        if self._watcher.met is not None:
            self.finish = "stop"
        elif event.finish and reader.phase in IN_A_CALL:
            self.finish = "length"
        else:
            self.finish = "tool_calls" if event.finish == "stop" and reader.calls else event.finish
        if self.content is not None:
            self.content += (piece.text for piece in pieces if isinstance(piece, Content))
        return event._replace(pieces=pieces, finish=self.finish, stop=self._watcher.met or None)

    def _watched(self, pieces: list[Piece], is_last: bool) -> Iterator[Piece]:
        """Only content has stop strings: one in the reasoning or in a call would leave the caller with nothing."""
        meanings, watcher = self._detokenizer.alphabet.meanings, self._watcher
        for piece in pieces:
            if isinstance(piece, Content):
                yield Content(watcher.add(piece.text.translate(meanings)))
            elif isinstance(piece, Reasoning):
                yield Reasoning(self._stops.without_symbols(piece.text.translate(meanings)))
            else:
                yield from (Content(watcher.end()), piece)
            if watcher.met is not None:
                return
        if is_last:
            yield Content(watcher.end())
