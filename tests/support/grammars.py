"""A model's part in a grammar, played by a given text or by chance."""

import json

import numpy as np

from opserve_service.tasks.grammars import Grammars, schema_text
from opserve_service.tasks.vocabulary import Vocabulary
from tests.support.models import byte_pairs

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


class Writer:
    def __init__(self, tokenizer=None, logits=None, end_ids=(1, 3)):
        tokenizer = tokenizer or byte_pairs(SPECIAL)
        self.end_ids, logits = end_ids, logits or tokenizer.get_vocab_size()
        self.grammars = Grammars(tokenizer.to_str(), logits, list(end_ids))
        self.spellings = list(map(Vocabulary(tokenizer).__getitem__, range(logits)))
        closing = b'"', b"]", b"}", b",", b"@", b":", b"0", b""
        self._closing = np.array([spelling in closing for spelling in self.spellings])

    def compile(self, schema):
        return self.grammars.compile(schema_text(schema))

    def allowed(self, constraint):
        bits = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little").astype(bool)
        assert not bits[len(self.spellings) :].any()
        return bits[: len(self.spellings)]

    def write(self, schema, choose, max_tokens):
        """The finished text, or None. `choose` gets the text so far, and the tokens that are allowed."""
        constraint, text = self.compile(schema).start(), b""
        for _ in range(max_tokens):
            if (token := choose(text, self.allowed(constraint))) is None:
                return None
            assert self.spellings[token] or token in self.end_ids
            text += self.spellings[token]
            if token in self.end_ids or constraint.accept(token):
                return text.decode()
        return None

    def walks(self, schema, count=8, max_tokens=300):
        """Finished texts of tokens that are drawn evenly, except for a liking for those that end something."""
        random = np.random.default_rng(0)

        def choose(_, allowed):
            closing = allowed & self._closing
            return int(random.choice(np.flatnonzero(closing if closing.any() and random.random() < 0.3 else allowed)))

        texts = [text for _ in range(count) if (text := self.write(schema, choose, max_tokens)) is not None]
        assert texts
        return texts

    def can_write(self, schema, value, dumps=lambda value: json.dumps(value, ensure_ascii=False)):
        wanted = dumps(value).encode()

        def choose(text, allowed):
            rest = wanted[len(text) :]
            tokens = ((int(token), self.spellings[token]) for token in np.flatnonzero(allowed))
            return next((token for token, part in tokens if (part and rest.startswith(part)) or part == rest), None)

        return self.write(schema, choose, len(wanted) + 1) == wanted.decode()
