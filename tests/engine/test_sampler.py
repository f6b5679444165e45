"""Sampling, against distributions worked out by sorting."""

import numpy as np
import pytest

from opserve_engine import Invalid
from opserve_engine.generation import Sampler, Sampling

from .graphs import normal

VOCABULARY = 1003


def logits_of(spread=3.0):
    return normal(VOCABULARY) * np.float32(spread)


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(1024), tokens), bitorder="little").view(np.int32)


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights[top_k or len(weights) :] = 0
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    weights[weights < min_p] = 0
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize("allowed", [None, range(5, VOCABULARY, 7)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 2.0, "top_k": 200},
        {"top_p": 0.7},
        {"temperature": 1.8, "top_p": 0.95},
        {"min_p": 0.05},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=str,
)
def test_tokens_follow_their_distribution(options, allowed):
    logits, draws, mask = logits_of(), 4000, allowed and mask_of(allowed)
    sampler = Sampler(VOCABULARY, [], Sampling(**options, seed=7))
    counts = np.bincount([sampler.sample(logits, mask).token for _ in range(draws)], minlength=VOCABULARY)
    visible = np.isin(np.arange(VOCABULARY), allowed or range(VOCABULARY))
    expected = draws * distribution(np.where(visible, logits, -np.inf), **options)
    assert not counts[expected == 0].any()
    # Pearson's test, with the rare tokens as one: its statistic has a mean of `bins` and twice that variance.
    rare = expected < 10
    seen, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    bins = len(seen)
    assert ((seen - expected) ** 2 / expected.clip(1)).sum() < bins + 4 * (2 * bins) ** 0.5


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}], ids=str)
def test_greedy_takes_the_first_of_the_likeliest(options):
    logits = logits_of()
    logits[[70, 1002]] = 20
    assert Sampler(VOCABULARY, [], Sampling(**options)).sample(logits).token == 70
    assert Sampler(VOCABULARY, [], Sampling(**options)).sample(logits, mask_of([3, 1002])).token == 1002


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"min_p": 1}], ids=str)
def test_extreme_settings_leave_the_likeliest(options):
    assert Sampler(VOCABULARY, [], Sampling(**options)).sample(logits_of()).token == logits_of().argmax()


def test_a_seed_decides_the_tokens():
    def tokens(seed):
        sampler = Sampler(VOCABULARY, [], Sampling(seed=seed))
        return [sampler.sample(logits_of(1)).token for _ in range(20)]

    assert tokens(1) == tokens(1) != tokens(2) != tokens(-2)


def test_penalties_and_bias_follow_their_definitions():
    logits, prompt, bias = logits_of() - 7, np.argsort(-logits_of())[:6:2].tolist(), {9: 8.0, 11: -100.0}
    sampling = Sampling(0, repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.25, logit_bias=bias)
    sampler, counts = Sampler(VOCABULARY, prompt, sampling), np.zeros(VOCABULARY)
    for _ in range(80):
        repeated = (counts > 0) | np.isin(np.arange(VOCABULARY), prompt)
        adjusted = np.where(repeated, np.where(logits > 0, logits / 1.3, logits * 1.3), logits)
        adjusted = adjusted - 0.4 * (counts > 0) - 0.25 * counts
        adjusted[list(bias)] += list(bias.values())
        assert sampler.sample(logits).token == adjusted.argmax()
        counts[adjusted.argmax()] += 1
    assert counts.max() > 2 and (counts > 0).sum() > 5


@pytest.mark.parametrize("count", [0, 1, 20, 2000])
def test_log_probabilities_are_the_models_own(count):
    logits = logits_of()
    expected = np.log(distribution(logits))
    sample = Sampler(VOCABULARY, [], Sampling(0.5, top_k=3, logprobs=count)).sample(logits, mask_of([4, 5]))
    assert sample.token in (4, 5) and sample.logprob == pytest.approx(expected[sample.token], abs=1e-5)
    assert [token for token, _ in sample.top] == np.argsort(-logits)[:count].tolist()
    np.testing.assert_allclose([logprob for _, logprob in sample.top], np.sort(expected)[::-1][:count], atol=1e-5)


@pytest.mark.parametrize(
    ("logit", "allowed", "message"),
    [(np.nan, None, "NaN"), (np.inf, None, "infinity"), (0, mask_of([1020]), "no token is allowed")],
)
def test_logits_that_make_no_distribution_are_refused(logit, allowed, message):
    logits = logits_of()
    logits[-1] = logit
    with pytest.raises(Invalid, match=message):
        Sampler(VOCABULARY, [], Sampling()).sample(logits, allowed)


def test_a_bias_for_an_unknown_token_is_refused():
    with pytest.raises(Invalid, match="the token 1003 is not in the vocabulary"):
        Sampler(VOCABULARY, [], Sampling(logit_bias={1003: 1}))


def ranked_tokens(prompt, count, **options):
    """Of a model that always likes a lower id better."""
    sampler = Sampler(VOCABULARY, prompt, Sampling(0, **options))
    return [sampler.sample(-np.arange(VOCABULARY, dtype=np.float32)).token for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"suppress_tokens": [0, 1]}, [2, 2, 2, 2, 2]),
        ({"begin_suppress_tokens": [0]}, [1, 0, 0, 0, 0]),
        ({"bad_words_ids": [[1, 0], [1, 1], [2, 0, 0], [7, 7, 7, 7, 0]]}, [2, 0, 1, 2, 0]),
        ({"bad_words_ids": [[0]]}, [1, 1, 1, 1, 1]),
        ({"no_repeat_ngram_size": 1}, [2, 3, 4, 5, 6]),
        ({"no_repeat_ngram_size": 2}, [0, 0, 2, 0, 3]),
        ({"no_repeat_ngram_size": 4}, [0, 0, 0, 0, 1]),
        ({"min_new_tokens": 2, "end_tokens": [0]}, [1, 1, 0, 0, 0]),
        ({"min_length": 5, "end_tokens": [0]}, [1, 1, 1, 0, 0]),
    ],
    ids=str,
)
def test_bans(options, expected):
    assert ranked_tokens([0, 1], 5, **options) == expected


def test_bans_never_leave_a_grammar_no_token():
    sampler = Sampler(VOCABULARY, [], Sampling(2.0, suppress_tokens=[4, 5]))
    assert {sampler.sample(logits_of(0.1), mask_of([4, 5, 6])).token for _ in range(30)} == {6}
    assert {sampler.sample(logits_of(0.1), mask_of([4, 5, 1020])).token for _ in range(30)} == {4, 5}


@pytest.mark.parametrize("options", [{"suppress_tokens": [-1]}, {"bad_words_ids": [[1, 1003]]}], ids=str)
def test_a_ban_of_an_unknown_token_is_refused(options):
    with pytest.raises(Invalid, match="not in the vocabulary"):
        Sampler(VOCABULARY, [], Sampling(**options))


@pytest.mark.parametrize(("top_k", "count"), [(2.0, 2), (-1.0, 3)])
def test_top_k_as_stored_versions_hold_it(top_k, count):
    sampler = Sampler(3, [], Sampling(top_k=top_k))
    assert len({sampler.sample(np.float32([0.2, 0.1, 0])).token for _ in range(50)}) == count


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 40}])
def test_a_similar_model_with_the_same_noise_mostly_guesses_the_token(options):
    """With noise of its own it would agree about one time in ten."""
    draw, sampler, agreed = np.random.default_rng(0), Sampler(VOCABULARY, [], Sampling(**options, seed=3)), 0
    for _ in range(100):
        rows = 2.5 * draw.standard_normal((3, VOCABULARY), np.float32)
        similar = rows + 0.3 * draw.standard_normal(rows.shape, np.float32)
        guesses = [sampler.guess(row, ahead)[0] for ahead, row in enumerate(similar)]
        agreed += sum(guess == sampler.sample(row).token for guess, row in zip(guesses, rows, strict=True))
    assert agreed > 0.7 * 300


def test_a_guess_may_come_from_a_wider_or_narrower_vocabulary():
    sampler = Sampler(4, [], Sampling(temperature=0))
    assert sampler.guess(np.float32([0, 0, 9, 0, 99]), 0)[0] == 2
    assert sampler.guess(np.log(np.float32([1, 3])), 0) == (1, pytest.approx(0.75))
