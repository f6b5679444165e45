"""A choice is one sequence as its caller sees it: text, and a reason to end."""

from ...scheduler.generation import Token
from .detokenizer import Detokenizer
from .events import Content, Finish, Text


class Choice:
    def __init__(self, index: int, detokenizer: Detokenizer, keeps_text: bool) -> None:
        self._index, self._detokenizer = index, detokenizer
        self.pieces: list[str] | None = [] if keeps_text else None
        self.tokens = 0
        self.last_token_time = 0.0
        self.finish: Finish | None = None

    def add(self, token: Token) -> Text:
        """A token that ends the text is no part of it."""
        self.tokens, self.last_token_time = self.tokens + 1, token.time
        offset = self._detokenizer.length
        text = "" if token.is_end else self._detokenizer.add(token.sample.token)
        return self._tell(text, Text(self._index, [], [token.sample], [offset], token.finish))

    def cut(self) -> Text:
        return self._tell("", Text(self._index, [], [], [], "length"))

    def _tell(self, text: str, event: Text) -> Text:
        if event.finish or self._detokenizer.has_stopped:
            text = text + self._detokenizer.end()
            self.finish = "stop" if self._detokenizer.has_stopped else event.finish
            event = event._replace(finish=self.finish)
        if self.pieces is not None:
            self.pieces.append(text)
        return event._replace(pieces=[Content(text)] if text else [])
