"""A text that is read in pieces has the tokens that the library gives it whole."""

import numpy as np
import pytest

from opserve.context import Context
from opserve.errors import TooLarge
from opserve_service.tasks import tokenizer as module
from opserve_service.tasks.tokenizer import Tokenizer
from tests.tasks.harness import finish
from tests.tasks.tokenizers_of_each_kind import KINDS, prose

RUNS = ["a" * 3000, " " * 2500, "1" * 2000, "0f" * 900, "東京" * 700, "\n" * 1100, "</s>", "[SEP]"]
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@pytest.mark.parametrize("from_end", [False, True])
def test_pieces_join_to_the_whole(monkeypatch, kind, from_end):
    monkeypatch.setattr(module, "_PIECE_CHARS", 700)
    library = KINDS[kind]()
    for seed in range(12):
        text = prose(seed, 900, RUNS[seed % 8 : seed])
        whole = library.encode(text, add_special_tokens=False)
        located = finish(Tokenizer(library).locate(text, 1 << 20, from_end))
        assert located[0].tolist() == whole.ids
        assert located[1:].T.tolist() == list(map(list, whole.offsets))


@each_kind
@pytest.mark.parametrize("run", RUNS, ids=lambda run: repr(run[:4]))
def test_the_first_and_last_tokens_are_those_of_the_whole_even_inside_a_word(kind, run):
    library, text = KINDS[kind](), f"cat{run}{prose(0, 3000)}{run}dog"
    whole = library.encode(text, add_special_tokens=False).ids
    [first], [last] = (finish(Tokenizer(library).encode([text], 20, from_end)) for from_end in (False, True))
    assert min(len(first), len(last)) >= 20 and len(first) + len(last) < 2 * len(whole)
    assert (first.tolist(), last.tolist()) == (whole[: len(first)], whole[-len(last) :])


@each_kind
def test_a_frame_is_what_the_library_puts_around_a_text_or_two(kind):
    tokenizer = Tokenizer(library := KINDS[kind]())
    for frame, texts in (tokenizer.single, ["the cat"]), (tokenizer.pair, ["the cat", "a dog sat"]):
        expected = library.encode(*texts)
        rows = frame.fill(*finish(tokenizer.encode(texts, 99)))
        np.testing.assert_array_equal(rows, [expected.ids, expected.attention_mask, expected.type_ids])


def test_a_long_text_reserves_memory_for_one_piece_at_a_time():
    class Counting(Context):
        held = peak = 0

        def reserve(self, nbytes, flops=0):
            self.held += nbytes
            self.peak = max(self.peak, self.held)

        def release(self, nbytes, flops=0):
            self.held -= nbytes

    with Counting() as context:
        [ids] = finish(Tokenizer(KINDS["word_piece"]()).encode(["東京" * 50_000], 1 << 20))
    assert len(ids) == 100_000 and 10 << 20 < context.peak < 25 << 20


def test_a_run_that_cannot_be_read_in_pieces_has_a_limit(monkeypatch):
    monkeypatch.setattr(module, "_LONGEST_RUN", 20_000)
    tokenizer = Tokenizer(KINDS["word_piece"]())
    assert len(finish(tokenizer.encode([f"cat{' ' * 19_900}dog " * 3], 99))[0]) == 6
    with pytest.raises(TooLarge, match="20,000 characters in a row"):
        finish(tokenizer.encode([f"cat{' ' * 21_000}dog"], 99))
