"""The soak's responses, messages and decisions. A reply must be what the same request got from an idle server."""

import re
from functools import partial

import numpy as np

from .kinds import repeating, request, words

# What differs between two replies to one request: ids, times, and how much of the prompt was cached.
_VARYING = re.compile(r'"(?:\w*id|\w+_at|\w*input_tokens|cached_tokens)":("[^"]*"|\d+)')
_SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["rain", "sun"]}}, "required": ["sky"]}


def response(text, seed):
    tools = [{"type": "function", "name": "look", "parameters": _SCHEMA}]
    body = {"input": text, "tools": tools, "tool_choice": "required", "max_output_tokens": 20 + 4 * seed}
    return "/v1/responses", body | {"seed": seed, "stream": bool(seed % 2)}


def message(text, seed):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4 + seed, "stop_sequences": ["never said"]}
    body |= {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}} if seed % 3 else {}
    return "/v1/messages", body | {"seed": seed, "stream": bool(seed % 2)}


def decision(text, seed):
    choices = [{"value": value} for value in ("rain", "rain and sun", "sun")]
    questions = [{"type": "choice", "instructions": f"day {day}", "choices": choices} for day in range(1 + seed)]
    return "/v1/decisions", {"input": text, "questions": questions}


def dialect_kinds(server, variants):
    def ask(make, seed, user):
        route, body = make(words(np.random.default_rng(seed), 1 + 4 * seed), seed)
        return _VARYING.sub("", request(server, "POST", route, json=body | {"model": "chat", "user": user}).text)

    return [repeating(make.__name__, 3, partial(ask, make), variants) for make in (response, message, decision)]
