"""Text that is made token by token equals the tokenizer's own decoding of them all."""

import random
import sys
from collections import Counter

import pytest
from tokenizers import Tokenizer, decoders, models

from opserve_service.tasks import Vocabulary
from opserve_service.tasks.generate.detokenizer import Alphabet, Detokenizer
from opserve_service.tasks.generate.stops import StopStrings, StopWatcher
from tests.support.models import byte_pairs

BYTE_LEVEL = byte_pairs(["<s>"])


def sentence_piece():
    """As Llama 2's and Mistral's, which spell a rare character in bytes."""
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁the", "▁cat", "s", "é", "\ufffd"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def pieces_of(tokenizer, tokens, stops=(), starts_text=True):
    vocabulary = Vocabulary(tokenizer)
    strings, pieces = StopStrings(stops, (), vocabulary.special), []
    detokenizer, watcher = Detokenizer(Alphabet(vocabulary, strings.symbols, {}), starts_text), StopWatcher(strings)
    while len(pieces) < len(tokens) and watcher.met is None:
        pieces.append(watcher.add(detokenizer.add(tokens[len(pieces)])))
    if watcher.met is None:
        pieces[-1] += watcher.add(detokenizer.end()) + watcher.end()
    assert watcher.met in (None, *stops)
    return pieces


def test_a_character_is_held_until_it_is_whole():
    assert pieces_of(BYTE_LEVEL, BYTE_LEVEL.encode("a🙂é").ids) == ["a", "", "", "", "🙂", "", "é"]
    assert pieces_of(BYTE_LEVEL, BYTE_LEVEL.encode("a🙂").ids[:-1]) == ["a", "", "", "\ufffd"]
    assert Vocabulary(BYTE_LEVEL).name(BYTE_LEVEL.encode("🙂").ids[0]) == "bytes:\\xf0"


def test_any_tokens_read_as_the_tokenizer_decodes_them():
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.choices(range(BYTE_LEVEL.get_vocab_size() + 3), k=20)
        assert "".join(pieces_of(BYTE_LEVEL, tokens)) == BYTE_LEVEL.decode(tokens)


@pytest.mark.parametrize(("starts_text", "space"), [(True, ""), (False, " ")])
def test_sentence_pieces_first_space_is_kept_only_after_a_prompt(starts_text, space):
    tokenizer = sentence_piece()
    names = "<s>", "▁the", "▁cat", "s", "▁", "<0xE6>", "<0x9D>", "<0xB1>", "<0x0A>", "é", "\ufffd"
    tokens = list(map(tokenizer.token_to_id, names))
    assert "".join(pieces_of(tokenizer, tokens, starts_text=starts_text)) == space + tokenizer.decode(tokens)


def test_only_a_real_prefix_of_a_stop_string_is_held_back():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices([" the", " a", "t", "h", "é"], k=12))
        stops = ["".join(rng.choices(" theaé", k=rng.randrange(1, 5))) for _ in range(2)]
        tokens = BYTE_LEVEL.encode(text).ids
        pieces = pieces_of(BYTE_LEVEL, tokens, stops)
        for count in range(1, len(pieces)):
            known, sent = BYTE_LEVEL.decode(tokens[:count]).rstrip("\ufffd"), "".join(pieces[:count])
            starts = (at for at in range(len(known) + 1) if any(stop.startswith(known[at:]) for stop in stops))
            assert sent == known[: next(starts)]
        known = BYTE_LEVEL.decode(tokens[: len(pieces)])
        assert "".join(pieces) == min((known.partition(stop)[0] for stop in stops), key=len)
        assert known == text or any(stop in known for stop in stops)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<s>", "a b"), ("b<s>", "a "), ("<s>c", "a b"), ("<s>d", "a bc"), ("s", "a bc"), ("bc", "a ")],
)
def test_a_stop_string_may_name_a_special_token(stop, expected):
    assert "".join(pieces_of(BYTE_LEVEL, BYTE_LEVEL.encode("a b<s>c").ids, [stop])) == expected


def test_matching_stop_strings_takes_a_few_steps_for_each_letter_whatever_they_are():
    stops, steps = StopStrings(["=" * 1023 + "x", *(f"={number}" for number in range(31))], (), {}), Counter()
    watcher = StopWatcher(stops)

    def trace(frame, event, argument):
        steps[event] += 1
        return trace

    sys.settrace(trace)
    try:
        text = "".join([watcher.add("=") for _ in range(2000)])
    finally:
        sys.settrace(None)
    assert text == "=" * (2000 - 1023) and steps["line"] < 40 * 2000
