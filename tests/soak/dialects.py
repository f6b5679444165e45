"""The soak's responses, messages and decisions. A reply must be what the same request got from an idle server."""

import itertools
import re
import time

import httpx
import numpy as np

from .texts import words

REPEATED = 6  # requests of each kind
ATTEMPTS = 2000
# What differs between two replies to one request: ids, times, and how much of the prompt was cached.
_VARYING = re.compile(r'"(?:\w*id|\w+_at|\w*input_tokens|cached_tokens)":("[^"]*"|\d+)')
_SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["rain", "sun"]}}, "required": ["sky"]}


def response(text, seed):
    tools = [{"type": "function", "name": "look", "parameters": _SCHEMA}]
    body = {"input": text, "tools": tools, "tool_choice": "required", "max_output_tokens": 20 + 8 * seed}
    return "/v1/responses", body | {"seed": seed, "stream": bool(seed % 2)}


def message(text, seed):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4 + seed, "stop_sequences": ["never said"]}
    body |= {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}} if seed % 3 else {}
    return "/v1/messages", body | {"seed": seed, "stream": bool(seed % 2)}


def decision(text, seed):
    choices = [{"value": value} for value in ("rain", "rain and sun", "sun")]
    questions = [{"type": "choice", "instructions": f"day {day}", "choices": choices} for day in range(1 + seed)]
    return "/v1/decisions", {"input": text, "questions": questions}


class Dialects:
    def __init__(self, server):
        self._http = server.http
        repeated = itertools.product([response, message, decision], range(REPEATED))
        self._alone = {key: self._ask(*key, "") for key in repeated}
        assert all(status == 200 for status, _ in self._alone.values()), self._alone

    def _ask(self, make, seed, user):
        """It asks again, as stock clients do, if the server is busy or its process is killed."""
        route, body = make(words(np.random.default_rng(seed), 1 + 4 * seed), seed)
        for _ in range(ATTEMPTS):
            try:
                reply = self._http.post(route, json=body | {"model": "chat", "user": user})
                if reply.status_code not in (429, 503):
                    return reply.status_code, _VARYING.sub("", reply.text)
            except httpx.TransportError:
                pass
            time.sleep(0.05)
        return None

    def other_dialect(self, rng):
        key = list(self._alone)[rng.integers(len(self._alone))]
        return self._ask(*key, str(rng.choice([0, rng.integers(1 << 30)]))) == self._alone[key]
