"""From a request's texts to the rows that its model reads. A text over the model's limit is cut, refused or windowed.

Each text is tokenized bare and then framed. The library's own truncation would read all of a long text, and would keep
every pair of the pieces that it cuts off.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opserve.context import checkpoint, current_context
from opserve.errors import Invalid, TooLarge
from opserve.text import NOT_ATTENDED, NOT_POOLED
from opserve.wire import Array

from ...scheduler import Steps
from ..model import TextModel
from ..tokenizer import Frame, in_groups

_HELD_BYTES_A_TOKEN = 64
_OVERLAP = 4  # windows that overlap share one part in so many
_NO_FRAME = Frame([[], []], [0, 0, 0])


class Window(NamedTuple):
    row: Array
    """As `Frame.fill` makes it."""
    tokens: range
    """Which of its text's tokens it holds."""


class Reader:
    """One request's. Each method gives the windows of each text, of which a text that fits or is cut has one."""

    def __init__(
        self, model: TextModel, field: str, truncate: bool | None, tokens: int = 0, places: Sequence[int] = ()
    ) -> None:
        """`truncate` cuts a long text if it is true, and refuses it if it is false. `tokens` were read before.

        `places` are the texts' indices in their field, if it has images among them.
        """
        self._model, self._field, self._places, self._tokenizer = model, field, places, model.tokenizer
        self._truncate = True if truncate is None and model.settings.truncate else truncate
        self._limit, self._keeps_end = model.text.max_tokens, model.text.truncation_side == "left"
        self.tokens = tokens
        """In all the rows so far."""
        self.has_template = model.template is not None

    def whole(self, texts: Sequence[str], framed: bool) -> Steps[list[Array]]:
        """The ids of all their tokens, whatever the model's limit."""
        frame, found = self._tokenizer.single if framed else _NO_FRAME, []
        for group in in_groups(list(map(len, texts))):
            encoded = yield from self._tokenizer.encode([texts[index] for index in group], self._allowance)
            found += [self._counted(frame.fill(ids))[0] for ids in encoded]
        return found

    def to_embed(
        self, texts: Sequence[str], prompt: str, is_query: bool, most_each: int | None = None
    ) -> Steps[list[list[Window]]]:
        """Windows do not overlap, and each has the prompt."""
        config, is_looked_up = self._model.text, is_query and "query_weights" in self._model.signature.outputs
        frame = _NO_FRAME if is_looked_up else self._tokenizer.single
        self._limit = (is_query and config.max_query_tokens) or self._limit
        [asked] = (yield from self._tokenizer.encode([prompt], self._allowance)) if prompt else [np.empty(0, np.int32)]

        def windows(index: int, ids: Array) -> list[Window]:
            shared = _common_start(asked, ids) if prompt else 0  # its last token may have joined the text's first
            if most_each:
                ids = np.concatenate([ids[:shared], self._kept(ids[shared:], most_each)])
            if self._is_one_window(index, len(ids) + frame.size):
                return self._cut(frame, ids)
            return self._windows(index, lambda part: frame.fill(np.concatenate([ids[:shared], part])), ids[shared:])

        found = yield from self._each([prompt + text for text in texts] if prompt else texts, windows)
        if least := self._limit if config.fills_up else is_query and config.min_query_tokens:
            return [[self._filled_up(window, least) for window in each] for each in found]
        if prompt and not config.pools_prompt:
            length = self._prompt_length(asked)
            for window in (window for windows in found for window in windows):
                window.row[1, :length] = NOT_POOLED
        return found

    def _filled_up(self, window: Window, length: int) -> Window:
        config = self._model.text
        filler = np.array([[config.filler_id], [1 if config.attends_filler else NOT_ATTENDED], [0]], np.int32)
        fillers = filler.repeat(max(0, length - window.row.shape[1]), axis=1)
        return Window(np.hstack([window.row, self._counted(fillers)]), window.tokens)

    def to_classify(self, firsts: Sequence[str], seconds: Sequence[str | None]) -> Steps[list[list[Window]]]:
        """A text whose second is None stands alone. No one way to join windows suits every classifier."""
        self._truncate = bool(self._truncate)
        single, found = self._tokenizer.single, []
        for group in in_groups([len(first) + len(second or "") for first, second in zip(firsts, seconds, strict=True)]):
            left = yield from self._encode([firsts[index] for index in group])
            right = yield from self._encode([seconds[index] or "" for index in group])
            for index, first, second in zip(group, left, right, strict=True):
                if (text_pair := seconds[index]) is None:
                    self._is_one_window(index, len(first) + single.size)
                    found.append(self._cut(single, first))
                    continue
                self._is_one_window(index, len(first) + len(second) + self._tokenizer.pair.size, " with its pair")
                if min(len(first), len(second)) > self._limit:
                    first, second = yield from self._encode([firsts[index], text_pair], whole=True)
                found.append(self._cut_pair(first, second))
        return found

    def to_rerank(
        self, query: str, documents: Sequence[str], instruction: str | None, most_each: int | None
    ) -> Steps[list[list[Window]]]:
        """Windows overlap, and each has the query."""
        if self._model.template:
            return (yield from self._by_template(query, documents, instruction, most_each))
        frame, [asked] = self._tokenizer.pair, (yield from self._encode([query], whole=bool(self._truncate)))

        def windows(index: int, ids: Array) -> list[Window]:
            ids = self._kept(ids, most_each or len(ids))
            if self._is_one_window(index, len(asked) + len(ids) + frame.size, " with the query"):
                return self._cut_pair(asked, ids)
            self._check_query(len(asked))
            return self._windows(index, lambda part: frame.fill(asked, part), ids, overlap=True)

        return (yield from self._each(documents, windows, most_each, whole=len(asked) > self._limit))

    def _by_template(
        self, query: str, documents: Sequence[str], instruction: str | None, most_each: int | None
    ) -> Steps[list[list[Window]]]:
        """The template writes all the tokens. Those that it writes after any document always stay."""
        found, probes = [], []
        for pair in (query, ""), (query, "0"), (query, "1 2 3 4"), ("0", "0"), ("1 2 3 4", "1 2 3 4"):
            probes.append((yield from self._written(*pair, instruction)))
        if np.array_equal(probes[1], probes[2]):
            raise Invalid('the model\'s chat template does not write a message with the role "document"', "model")
        if instruction and np.array_equal(probes[3], (yield from self._written("0", "0", f"{instruction} 1"))):
            raise Invalid(f'"{self._model.name}" takes no instruction', "instruction")
        # Unlike the `ending`, the `tail` has the query if that follows the document.
        alone, tail, ending = probes[0], _common_end(*probes[1:3]), _common_end(*probes[3:])
        for index, document in enumerate(documents):
            ids = yield from self._written(query, document, instruction)
            ids = ids[: len(ids) - len(tail)]
            head = _common_start(alone[: len(alone) - len(tail)], ids)
            ids = np.concatenate([ids[:head], self._kept(ids[head:], most_each or len(ids))])
            if self._is_one_window(index, len(ids) + len(tail), " with the query"):
                ids = np.concatenate([ids, tail])[: len(ids) + len(tail) - len(ending)]
                found.append(self._cut(Frame([[], ending.tolist()], [0, 0, 0]), ids))
                continue
            self._check_query(len((yield from self._encode([query]))[0]))
            frame = Frame([ids[:head].tolist(), tail.tolist()], [0, 0, 0])
            found.append(self._windows(index, frame.fill, ids[head:], overlap=True))
        return found

    def _written(self, query: str, document: str, instruction: str | None) -> Steps[Array]:
        """As in a chat, the name of a control token in any of the three is text."""
        assert self._model.template
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        given = {} if instruction is None else {"given_instruction": instruction}
        return self._model.template.prompt(messages, {"add_generation_prompt": False, **given}, self._allowance)

    def to_tag(self, texts: Sequence[str]) -> Steps[tuple[list[list[Window]], list[Array]]]:
        """Windows overlap. Also gives the start and end of each text's tokens, in two rows."""
        frame, found, offsets = self._tokenizer.single, [], []
        for index, text in enumerate(texts):
            located = yield from self._tokenizer.locate(text, self._enough(), self._reads_from_end)
            if self._is_one_window(index, located.shape[1] + frame.size):
                located = self._kept(located.T, self._limit - frame.size).T
            found.append(self._windows(index, frame.fill, located[0], overlap=True))
            offsets.append(located[1:])
        return found, offsets

    @property
    def _allowance(self) -> int:
        """So many more tokens are too many for the request."""
        return self._model.settings.max_request_tokens - self.tokens + 1

    @property
    def _reads_from_end(self) -> bool:
        return self._keeps_end and bool(self._truncate)

    def _enough(self, whole: bool = False) -> int:
        """The tokens of a text that settle what becomes of it."""
        return self._allowance if whole or self._truncate is None else self._limit + 1

    def _encode(self, texts: list[str], whole: bool = False) -> Steps[list[Array]]:
        """Two long texts of a pair are read `whole`, since the longer one keeps an odd token."""
        return self._tokenizer.encode(texts, self._enough(whole), self._reads_from_end)

    def _each(
        self,
        texts: Sequence[str],
        windows: Callable[[int, Array], list[Window]],
        most_each: int | None = None,
        whole: bool = False,
    ) -> Steps[list[list[Window]]]:
        found: list[list[Window]] = []
        for group in in_groups(list(map(len, texts))):
            enough, from_end = self._enough(whole), self._reads_from_end
            if most_each:
                enough, from_end = min(enough, most_each), self._keeps_end
            encoded = yield from self._tokenizer.encode([texts[index] for index in group], enough, from_end)
            found += map(windows, group, encoded)
        return found

    def _is_one_window(self, index: int, count: int, company: str = "") -> bool:
        """Whether a text of so many tokens fits or is to be cut. Raises if it is to be refused."""
        if count > self._limit and self._truncate is False:
            where, advice = self._place(index), "split it, or set `truncate` to true to cut it"
            raise Invalid(f"{where}{company} is over the model's limit of {self._limit} tokens; {advice}", where)
        return count <= self._limit or bool(self._truncate)

    def _place(self, index: int) -> str:
        return "query" if self._field == "query" else f"{self._field}[{self._places[index] if self._places else index}]"

    def _check_query(self, count: int) -> None:
        if 2 * count > self._limit:
            reason = f"the query is over half of the model's limit of {self._limit} tokens, and a document does not fit"
            raise Invalid(f"{reason} beside it; shorten it, or set `truncate` to true to cut both", "query")

    def _kept(self, items: Array, count: int) -> Array:
        return items[max(0, len(items) - count) :] if self._keeps_end else items[:count]

    def _cut(self, frame: Frame, ids: Array) -> list[Window]:
        ids = self._kept(ids, max(0, self._limit - frame.size))
        return [Window(self._counted(frame.fill(ids)), range(len(ids)))]

    def _cut_pair(self, first: Array, second: Array) -> list[Window]:
        """The longer text is cut first."""
        frame = self._tokenizer.pair
        room = self._limit - frame.size
        shorter = min(len(first), len(second), room // 2)
        longer = min(max(len(first), len(second)), room - shorter)
        counts = (longer, shorter) if len(first) > len(second) else (shorter, longer)
        return [Window(self._counted(frame.fill(*map(self._kept, (first, second), counts))), range(counts[1]))]

    def _windows(self, index: int, fill: Callable[[Array], Array], ids: Array, overlap: bool = False) -> list[Window]:
        """Of windows that overlap, the last is as full as the others."""
        if (room := self._limit - fill(ids[:0]).shape[1]) < 1:
            where = self._place(index)
            raise Invalid(f"the model's limit of {self._limit} tokens leaves no room for {where} in a window", where)
        if overlap:
            last = max(0, len(ids) - room)
            starts = [*range(0, last, room - room // _OVERLAP), last]
        else:
            starts = [*range(0, len(ids), room)]
        spans = (range(start, min(start + room, len(ids))) for start in starts)
        return [Window(self._counted(fill(ids[span.start : span.stop])), span) for span in spans]

    def _counted(self, row: Array) -> Array:
        checkpoint()
        self.tokens += row.shape[1]
        if self.tokens > (limit := self._model.settings.max_request_tokens):
            raise TooLarge(f"the texts have over {limit:,} tokens, the limit (--max-request-tokens)", self._field)
        current_context().reserve(_HELD_BYTES_A_TOKEN * row.shape[1])
        return row

    def _prompt_length(self, prompt: Array) -> int:
        """As sentence-transformers counts it: with the special tokens, but for one at the end."""
        ids = self._tokenizer.single.fill(prompt)[0].tolist()
        last = self._tokenizer.library.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)


def _common_end(first: Array, second: Array) -> Array:
    return first[len(first) - _common_start(first[::-1], second[::-1]) :]


def _common_start(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
