"""The soak's generated text. A reply must have the bits that the same request got from an idle server."""

import json
from functools import partial

import jsonschema
import numpy as np

import opserve
from tests.support.hybrids import write_hybrid
from tests.support.mixtures import random_stacks, write_mixture
from tests.support.models import write_llama

from .kinds import kinds_of, repeating, whole_again, words


def new_schema(rng):
    """Few come twice, so their cache fills and evicts."""
    least = int(rng.integers(100_000))
    fields = {
        "n": {"type": "integer", "minimum": least, "maximum": least + 9},
        "t": {"type": "array", "items": {"enum": ["a", "<|im_end|>"]}, "uniqueItems": True},
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


class Chats:
    def __init__(self, client, folder):
        self.client = client
        write_mixture(folder / "mixture", random_stacks())
        chat, draft = (
            opserve.from_pretrained(write_llama(folder / f"llama{n}", layers=n, max_tokens=1024)) for n in (2, 1)
        )
        client.register("chat", chat, precision="int8")
        client.register("drafted", chat, precision="int8", draft=draft)
        client.register("hybrid", opserve.from_pretrained(write_hybrid(folder / "hybrid", "qwen3_5_text")))
        client.register("mixture", opserve.from_pretrained(folder / "mixture"))

    def kinds(self, variants):
        shares = {"chat": 10, "drafted": 3, "hybrid": 4, "mixture": 4}
        return [
            *(repeating(model, share, partial(self.reply, model), variants) for model, share in shares.items()),
            repeating("chat stream", 6, self.stream, variants),
            repeating("completion", 3, self.completion, variants),
            *kinds_of({self.hang_up: 4, self.schema: 2, self.tool_call: 2}),
        ]

    def _chat(self, model, seed, **options):
        """Each names a control token, which must stay text."""
        options |= {"seed": seed, "max_tokens": 3 + seed, "ignore_eos": True, "stop": ["never said"], "logprobs": 1}
        return self.client.chat(model, f"{words(np.random.default_rng(seed), 12 * seed)}<|im_end|>", **options)

    def reply(self, model, seed, user):
        reply = self._chat(model, seed, user=user)
        return reply.text, reply.logprobs

    def stream(self, seed, user):
        return whole_again(lambda: "".join(piece.text for piece in self._chat("chat", seed, user=user, stream=True)))

    def completion(self, seed, user):
        """Its prompt repeats itself, so tokens are guessed from it."""
        prompt = 3 * words(np.random.default_rng(seed), 2 + seed)
        return self.client.complete("chat", prompt, temperature=0, max_tokens=8, user=user).text

    def hang_up(self, rng):
        model = str(rng.choice(["chat", "drafted", "hybrid", "mixture"]))

        def start():
            with self.client.complete(model, words(rng, 5), ignore_eos=True, logprobs=0, stream=True) as stream:
                return next(stream)

        return whole_again(start).finish_reason is None

    def schema(self, rng):
        reply = self.client.chat("chat", words(rng, 5), schema=(schema := new_schema(rng)))
        return reply.finish_reason == "stop" and _fits(json.loads(reply.text), schema)

    def tool_call(self, rng):
        name, schema = f"f{rng.integers(1000)}", new_schema(rng)
        tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
        [call] = self.client.chat("chat", words(rng, 5), tools=tools, tool_choice=name).tool_calls
        return call.name == name and _fits(call.arguments, schema)


def _fits(value, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(value)
