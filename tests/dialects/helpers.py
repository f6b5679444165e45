"""What the tests of the dialects share."""

import json
from functools import cached_property

import jsonschema
import numpy as np
import safetensors.numpy

import opserve
from tests.dialects import scripted
from tests.support import Server
from tests.support.chats import END, MARKERS, template, tokenizer_with
from tests.support.models import change, write_files, write_llama

CONTEXT, PAGE_TOKENS, KEY = 4096, 16, "the-key"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "<think>\nthe user asks for the rain\n</think>\n\n"
FAILS = "\0"
"""At the end of a turn, the step fails."""


def call(name="get_weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments or {'city': 'Paris'}})}\n</tool_call>"


class ScriptedServer(Server):
    """Serves "chat", which reasons in <think> and calls tools in Hermes' format."""

    def __init__(self, folder):
        self._script, self._prompts = folder / "script", folder / "prompts"
        self.tokenizer = tokenizer_with("added")
        self.says()
        env = {"SCRIPT": str(self._script), "PROMPTS": str(self._prompts)}
        super().__init__("--api-key", KEY, data_dir=folder / "store", command=scripted.COMMAND, env=env)
        self.folder = write_llama(folder / "chat", max_tokens=CONTEXT, vocab_size=self.tokenizer.get_vocab_size())
        weights = safetensors.numpy.load_file(self.folder / "model.safetensors")
        for name in "model.embed_tokens.weight", "lm_head.weight":  # with rows for the markers
            weights[name] = np.vstack([weights[name], -weights[name][-len(MARKERS) :]])
        write_files(self.folder, {"model.safetensors": weights, "tokenizer.json": self.tokenizer.to_str()})
        change(self.folder, "tokenizer_config.json", chat_template=template())
        self.push("chat")

    def push(self, name):
        with opserve.Client(self.url, api_key=KEY) as client:
            client.register(name, opserve.from_pretrained(self.folder))

    def says(self, *turns):
        """The next replies, after which the model's own random ones come."""
        ends = [-1 if turn.endswith(FAILS) else END for turn in turns]
        tokens = [self.tokenizer.encode(turn.removesuffix(FAILS), add_special_tokens=False).ids for turn in turns]
        self._script.write_text(json.dumps([[*ids, end] for ids, end in zip(tokens, ends, strict=True)]))
        self._prompts.write_text("")

    def prompt_ids(self):
        """Of each reply since `says`."""
        return list(map(json.loads, self._prompts.read_text().splitlines()))

    def prompts(self):
        return self.tokenizer.decode_batch(self.prompt_ids(), skip_special_tokens=False)

    @cached_property
    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(base_url=self.url, api_key=KEY, max_retries=0, _strict_response_validation=True)

    def post(self, route, status=200, **body):
        reply = self.http.post(route, json={"model": "chat"} | body)
        assert reply.status_code == status, reply.text
        return reply.json()

    def events(self, route, **body):
        """Each must be named after its type."""
        reply = self.http.post(route, json={"model": "chat", "stream": True} | body)
        assert reply.status_code == 200, reply.text
        events = []
        for text in reply.text.removesuffix("\n\n").split("\n\n"):
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
        return events

    @cached_property
    def _document(self):
        return self.http.get("/openapi.json").json()

    def check_described(self, route, body, status=200):
        """The OpenAPI document must allow both the body and its reply."""
        operation = self._document["paths"][route]["post"]
        described = [(operation["responses"]["200" if status == 200 else "default"], self.post(route, status, **body))]
        for part, value in described + [(operation["requestBody"], body)] * (status == 200):
            schema = part["content"]["application/json"]["schema"] | {"components": self._document["components"]}
            jsonschema.Draft202012Validator(schema).validate(value)
