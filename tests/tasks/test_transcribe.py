"""Cutting a recording into windows, joining their words, and decoding them among other work."""

from itertools import combinations_with_replacement, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import opserve
from opserve.errors import Invalid, TooLarge
from opserve_service.tasks.transcribe import TranscriptionRequest, transcribe
from opserve_service.tasks.transcribe.alignment import _first_columns
from opserve_service.tasks.transcribe.splicing import splice, splice_until
from opserve_service.tasks.transcribe.transcript import TimedWord
from opserve_service.tasks.transcribe.windows import Cutter
from tests.support.models import write_bert
from tests.support.recordings import RATE, tone
from tests.support.whisper import write_whisper

from .harness import Harness


def phrases(seconds, pauses, seed=0, noise=0.0):
    """Runs of syllables with pauses whose lengths are drawn from these, and each run's start and end in frames."""
    random, parts, spans, at = np.random.default_rng(seed), [], [], 0
    while at < 100 * seconds:
        run = np.concatenate([tone(0.2, hertz=random.uniform(150, 3000)) for _ in range(random.integers(3, 20))])
        pause = np.zeros(int(100 * random.choice(pauses)) * 160, np.float32)
        parts += [run, pause]
        spans.append((at, at + len(run) // 160))
        at += (len(run) + len(pause)) // 160
    samples = np.concatenate(parts)
    return samples + random.normal(0, noise, len(samples)).astype(np.float32), spans


def windows_of(samples):
    cutter, windows = Cutter(80, needs_times=False), []
    while not cutter.is_done:
        windows += filter(None, [cutter.add(samples[cutter.samples_read :][: cutter.wanted])])
    assert cutter.samples_read == len(samples)
    for window in windows:
        assert window.length <= 3000
        np.testing.assert_array_equal(window.samples, samples[160 * window.start : 160 * window.end])
    return windows


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("seed", range(3))
def test_each_run_of_speech_is_whole_in_just_one_window(seed, noise):
    samples, spans = phrases(150, [0.4, 0.6, 1, 1, 2, 40], seed, noise)
    windows = windows_of(samples)
    assert all(first.end <= second.start for first, second in pairwise(windows))
    assert all(sum(x.start <= start and end <= x.end for x in windows) == 1 for start, end in spans)
    assert all(any(x.start <= start < x.end for start, _ in spans) for x in windows)


def test_windows_overlap_where_there_is_no_pause():
    samples = np.random.default_rng(0).normal(0, 0.1, 70 * RATE) * np.resize(np.repeat([1, 0.1], 1600), 70 * RATE)
    windows = windows_of(samples.astype(np.float32) + phrases(70, [0])[0][: 70 * RATE])
    assert (windows[0].start, windows[-1].end) == (0, 7000)
    assert all(window.is_timed for window in windows)
    assert all(300 <= first.end - second.start <= 500 for first, second in pairwise(windows))


@pytest.mark.parametrize("seconds", [0, 0.001, 0.03, 4, 30, 61])
def test_silence_and_steady_sounds_have_no_windows(seconds):
    count = int(seconds * RATE)
    hiss = np.random.default_rng(0).normal(0, 0.05, count).astype(np.float32)
    for samples in np.zeros(count, np.float32), hiss, tone(seconds, hertz=50) + hiss / 50:
        assert windows_of(samples) == []


def heard(text, start, end):
    """A bar ends a phrase."""
    words = [TimedWord(at, f" {word}") for at, phrase in enumerate(text.split("|")) for word in phrase.split()]
    for at, word in enumerate(words):
        word.start, word.end = (start + (end - start) * place // len(words) for place in (at, at + 1))
    return SimpleNamespace(words=words, start=start, end=end)


@pytest.mark.parametrize(
    ("first", "second", "start", "whole"),
    [
        ("a b c d e f g h i jx", "fx g h i j k l m", 500, "a b c d e f g h i j k l m"),
        ("a b c d e f G, h. I", "g h i j k l m n", 650, "a b c d e f G, h i j k l m n"),
        ("a b c d e f g h i j", "w x y z k l m n o p", 600, "a b c d e f g h y z k l m n o p"),
        ("k l c d e f g h i j", "i j k l m n o p q r", 800, "k l c d e f g h i j k l m n o p q r"),
        ("a b c d", "c d e f", 1000, "a b c d c d e f"),
    ],
)
def test_overlapping_windows_say_each_word_once(first, second, start, whole):
    first, second = heard(first, 0, 1000), heard(second, start, start + 1000)
    splice(first, second)
    words = first.words + second.words
    assert "".join(word.text for word in words) == f" {whole}"
    assert all(word.start <= word.end <= following.start for word, following in pairwise(words))


def test_a_phrase_that_two_windows_share_stays_one():
    first, second = heard("a b c d e | f g h i x", 0, 1000), heard("g h i j k | l m", 600, 1300)
    splice(first, second)
    assert [word.text.strip() for word in first.words] == list("abcde")
    assert [word.text.strip() for word in second.words if word.phrase == 0] == list("fghijk")


@pytest.mark.parametrize("seed", range(40))
def test_each_word_is_said_once_wherever_windows_are_heard_again_in_parts(seed):
    """Word n lasts from frame 50n to the next, and each part has just those that lie within it."""
    random, said, waiting, start = np.random.default_rng(seed), [], [], 0
    for window in range(6):
        length = random.integers(40, 60)
        end, following = start + length, start + length - random.choice([0, 8, 10])
        turns = {*start + random.integers(1, 14, 2), *end - random.integers(1, 14, 2)}
        for first, last in pairwise([start, *sorted(turns), end]):
            first = max(start, first - random.integers(3))
            waiting.append(heard(" ".join(map(str, range(first, last))), 50 * first, 50 * last))
        start = end if window == 5 else following
        if window == 5 or random.random() < 0.5:
            whole, waiting = splice_until(50 * start, waiting)
            said += [int(word.text) for transcript in whole for word in transcript.words]
    assert said == list(range(end))


@pytest.mark.parametrize("seed", range(5))
def test_tokens_begin_where_the_best_path_enters_their_rows(seed):
    gains = np.random.default_rng(seed).normal(size=(4, 7))

    def total(turns):
        return sum(
            row[start : end + 1].sum() for row, (start, end) in zip(gains, pairwise([0, *turns, 6]), strict=True)
        )

    assert _first_columns(gains).tolist() == [0, *max(combinations_with_replacement(range(7), 3), key=total)]


class Samples:
    def __init__(self, samples):
        self._rest, self.seconds = samples, len(samples) / RATE

    async def read(self, count):
        some, self._rest = np.split(self._rest, [count])
        return some


async def events(context, model, samples, **options):
    return [event async for event in transcribe(model, Samples(samples), TranscriptionRequest(**options), context)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


def test_files_share_steps_and_keep_their_bits_even_in_a_cache_that_holds_few(folder):
    files = [phrases(seconds, [0.5], seed)[0] for seed, seconds in enumerate([3, 35, 2, 5])]
    options = [{}, {"timestamps": True}, {"temperature": 0.7, "prompt": "the cat"}, {"words": True, "language": "de"}]
    with Harness(max_draft_tokens=0) as harness:
        model = harness.load(folder)
        alone = [harness.run(events, model, x, **own) for x, own in zip(files, options, strict=True)]
        source_bytes = model.decoding.least_busy()[1].decoder.kinds[1].page_bytes
    assert [len(each) > 1 for each in alone] == [True] * 4
    for sources in 20, 2.1:
        with Harness(kv_cache_bytes=int(sources * source_bytes)) as harness:
            model = harness.load(folder)
            started = [harness.start(events, model, x, **own) for x, own in zip(files, options, strict=True)]
            assert [future.result(60) for future in started] == alone
            assert max(future.timings.batch for future in started) > 1
            allocator = harness.scheduler.generators[0].batcher.allocator
            assert allocator.idle_bytes == 0


def test_a_prompt_is_text_even_where_it_names_a_control_token(folder):
    with Harness() as harness:
        model, samples = harness.load(folder), phrases(1, [0.1])[0][: 2 * RATE]
        counts = [
            harness.run(events, model, samples, prompt=x, language="en")[-1] for x in ("", "<|de|>", "cat " * 999)
        ]
    assert counts[0].input_tokens == 1
    assert counts[1].input_tokens > 2 + len("<|de|>")
    assert counts[2].input_tokens == 2 + 48 // 2 - 1


@pytest.mark.parametrize(
    ("generation", "options", "reason"),
    [
        ({}, {"language": "xx"}, "does not know the language 'xx'; it has en, de, fr, ja"),
        ({"is_multilingual": False}, {"language": "de"}, "does not know the language 'de'; it has en"),
        ({"is_multilingual": False}, {"translate": True}, "knows only English"),
        ({"alignment_heads": None}, {"words": True}, "has no alignment_heads"),
    ],
)
def test_what_a_model_cannot_do_is_refused(tmp_path, generation, options, reason):
    with Harness() as harness, pytest.raises(Invalid, match=reason):
        harness.run(events, harness.load(write_whisper(tmp_path, generation=generation)), tone(1), **options)


def test_a_cache_too_small_for_a_window_is_named(folder):
    with Harness(kv_cache_bytes=100_000) as harness, pytest.raises(TooLarge, match="--kv-cache-bytes"):
        harness.run(events, harness.load(folder), tone(1))


@pytest.mark.parametrize("stated", ["french", "<|fr|>", None])
def test_a_fine_tune_speaks_its_own_language(tmp_path, folder, stated):
    token = opserve.from_pretrained(folder).text.sampling["suppress_tokens"][5]
    generation = {"language": stated} if stated else {"forced_decoder_ids": [[1, token]]}
    with Harness() as harness:
        model = harness.load(write_whisper(tmp_path, generation=generation))
        assert harness.run(events, model, phrases(1, [0.1])[0])[-1].language == "fr"


def test_only_whisper_transcribes_and_it_does_nothing_else(tmp_path, folder):
    with pytest.raises(Invalid, match="a whisper model cannot have the task embed"):
        opserve.from_pretrained(folder, task="embed")
    with pytest.raises(Invalid, match="a bert model cannot have the task transcribe"):
        opserve.from_pretrained(write_bert(tmp_path), task="transcribe")
