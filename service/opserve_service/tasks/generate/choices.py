"""A choice is one sequence as its caller sees it: text, and a reason to end."""

from ...scheduler.generation import Finish, Token
from .detokenizer import Detokenizer
from .events import Text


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
        return self._tell(Text(self._index, text, [token.sample], [offset], token.finish))

    def cut(self) -> Text:
        return self._tell(Text(self._index, "", [], [], "length"))

    def _tell(self, event: Text) -> Text:
        if event.finish or self._detokenizer.has_stopped:
            text = event.text + self._detokenizer.end()
            self.finish = "stop" if self._detokenizer.has_stopped else event.finish
            event = event._replace(text=text, finish=self.finish)
        if self.pieces is not None:
            self.pieces.append(event.text)
        return event
