"""Questions for /v1/decisions, and their probabilities worked out one answer and one token at a time."""

from functools import cache

import numpy as np

_LISTED = "Answer with one of these options:"
_CITIES = "New York", "New York City", "New Delhi", "paris", "paris, france"
# Each question, the words in which the model is asked it, and those of its answers.
QUESTIONS = [
    (
        {"type": "predicate", "name": "wet", "instructions": "Is it wet?"},
        "Is it wet?\nAnswer Yes or No.",
        ["Yes", "No"],
    ),
    (
        {"type": "choice", "instructions": "Where?", "choices": [{"value": city} for city in _CITIES]},
        "\n- ".join([f"Where?\n{_LISTED}", *(f'"{city}"' for city in _CITIES)]),
        [f'"{city}' for city in _CITIES],
    ),
    (
        {"type": "choice", "instructions": "", "choices": [{"value": True, "description": "so"}, {"value": "true"}]},
        f'{_LISTED}\n- true: so\n- "true"',
        ["true", '"true'],
    ),
    (
        {"type": "score", "instructions": "How is it?", "levels": [{"label": x} for x in ("bad", "good", "very good")]},
        f'How is it?\n{_LISTED}\n- "bad"\n- "good"\n- "very good"',
        ['"bad', '"good', '"very good'],
    ),
]


def expected_probabilities(text, tokens_of, logits_after):
    """`tokens_of` is given the user's message and the start of the assistant's."""

    @cache
    def next_token(ids):
        logits = np.asarray(logits_after(list(ids)), np.float64)
        return (weights := np.exp(logits - logits.max())) / weights.sum()

    def probability(own, answers):
        found = 1
        for at in range(len(own) + 1):
            ways = {other[at] if other[at:] else None for other in answers if other[:at] == own[:at]}
            if len(ways) > 1:
                chances = next_token(tuple(own[:at]))
                taken = chances[list(ways - {None})].sum()
                found *= 1 - taken if at == len(own) else chances[own[at]] / (1 if None in ways else taken)
        return found

    for _, words, answers in QUESTIONS:
        wholes = [tokens_of(f"{text}\n\nQuestion: {words}", f"Answer: {answer}") for answer in answers]
        yield [probability(own, wholes) for own in wholes]


def probabilities_of(answer):
    if answer.type == "predicate":
        return [answer.probability, 1 - answer.probability]
    return [each.probability for each in answer.probabilities]
