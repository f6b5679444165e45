"""The soak's calls with text. A reply must have the bits that the same request got from an idle server."""

import itertools
import json
import time

import jsonschema
import numpy as np

import opserve
from tests.support.models import WORDS, write_bert, write_llama

REPEATED = 12  # requests of each kind


def words(rng, count):
    return " ".join(rng.choice(WORDS, count))


class Texts:
    def __init__(self, client, folder):
        self.client = client
        client.register("chat", opserve.from_pretrained(write_llama(folder / "chat")), precision="int8")
        for task in "embed", "rerank", "tag":
            client.register(task, opserve.from_pretrained(write_bert(folder / task, task)))
        repeated = itertools.product([self._chat, self._long_text], range(REPEATED))
        self._alone = {(make, seed): make(seed) for make, seed in repeated}

    def _chat(self, seed, **options):
        """Each names a control token, which must stay text."""
        rng = np.random.default_rng(seed)
        options |= {"seed": seed, "max_tokens": 4 + seed, "ignore_eos": True, "stop": ["never said"], "logprobs": 1}
        return self.client.chat("chat", f"{words(rng, 8 * seed)}<|im_end|>", **options)

    def _long_text(self, seed):
        text = words(np.random.default_rng(seed), 200 * (1 + seed))
        if seed % 3 == 0:
            return self.client.embed("embed", text).tolist()
        return self.client.rerank("rerank", "the cat", [text]) if seed % 3 == 1 else self.client.classify("tag", text)

    def long_text(self, rng):
        seed = int(rng.integers(REPEATED))
        return self._long_text(seed) == self._alone[self._long_text, seed]

    def chat(self, rng):
        """Most are of a user who is never seen again, so the prefix cache fills and evicts."""
        seed, user = int(rng.integers(REPEATED)), str(rng.choice([0, rng.integers(1 << 30)]))
        found, alone = self._chat(seed, user=user), self._alone[self._chat, seed]
        return (found.text, found.logprobs) == (alone.text, alone.logprobs)

    def stream(self, rng):
        seed = int(rng.integers(REPEATED))
        text = _whole_again(lambda: "".join(piece.text for piece in self._chat(seed, stream=True)))
        return text == self._alone[self._chat, seed].text

    def hang_up(self, rng):
        def start():
            with self.client.complete("chat", words(rng, 5), ignore_eos=True, logprobs=0, stream=True) as stream:
                return next(stream)

        return _whole_again(start).finish_reason is None

    def schema(self, rng):
        """Few schemas come twice, so their cache fills and evicts."""
        least = int(rng.integers(100_000))
        fields = {
            "count": {"type": "integer", "minimum": least, "maximum": least + 9},
            "tags": {"type": "array", "items": {"enum": ["a", "<|im_end|>"]}, "uniqueItems": True},
        }
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        reply = self.client.chat("chat", words(rng, 5), schema=schema)
        return reply.finish_reason == "stop" and jsonschema.Draft202012Validator(schema).is_valid(
            json.loads(reply.text)
        )


def _whole_again(read):
    """The SDK does not send again a stream that the killed process has cut."""
    try:
        return read()
    except opserve.Unreachable:
        time.sleep(0.1)
        return read()
