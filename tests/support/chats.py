"""A template for each way of writing tool calls, and a model's part in a chat, played by a script or by chance."""

import json

import numpy as np

from opserve import TextConfig
from opserve_engine.generation import Sample
from opserve_service.scheduler.generation import Token
from opserve_service.tasks.chats import Chats
from opserve_service.tasks.generate import Chat, GenerationRequest, Message, Text, joined
from opserve_service.tasks.generate.replies import Replies
from opserve_service.tasks.grammars import Grammars
from opserve_service.tasks.templates import ChatTemplate
from opserve_service.tasks.tokenizer import Tokenizer
from tests.support.models import byte_pairs
from tests.tasks.harness import finish

END = 3
MARKERS = """<tool_call> </tool_call> <|tool_call> <tool_call|> <|"|> [TOOL_CALLS] [ARGS] [CALL_ID] <|tool_call_start|>
<|tool_call_end|> <think> </think> [THINK] [/THINK] <|channel> <channel|> <tool_response> </tool_response>""".split()  # noqa: SIM905
# Tokens that reach over the edge of a marker, a name or a value, as real vocabularies have.
STRADDLERS = [">\n", ">[", ">{", "><", '{"', ' {"', '"}', '"}}', '",', '":', "(x", "()", ")]", "),", "]x", "\n\n", ">x"]

_GEMMA_VALUES = """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}\
{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' * (not loop.last) }}{% endfor %}{{ '}' }}{% elif v is sequence %}[\
{% for x in v %}{{ show(x) }}{{ ',' * (not loop.last) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}\
{% endmacro %}"""
_NAMED = """{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}"""
# What opens the calls, each of them, what is between two, and what closes them.
CALLS = {
    "Hermes": ("", "<tool_call>\n" + _NAMED + "}\n</tool_call>", "\n", ""),
    "Hermes, on one line": ("", "<tool_call>" + _NAMED + "}</tool_call>", "", ""),
    "XML": (
        "",
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "Gemma": ("", "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>", "", ""),
    "bare JSON": ("", _NAMED.replace("arguments", "parameters", 1) + "}", "", ""),
    "Mistral": ("", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "", ""),
    "Mistral, with ids": ("", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}", "", ""),
    "Mistral, as a list": ("[TOOL_CALLS][", _NAMED + ', "id": "{{ call.id }}"}', ", ", "]"),
    "Python": (
        "<|tool_call_start|>[",
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}"
        "{{ ', ' * (not loop.last) }}{% endfor %})",
        ", ",
        "]<|tool_call_end|>",
    ),
}


def template(calls="Hermes", thinking=("<think>", "</think>"), opening=""):
    """`calls` is one of CALLS, or like one. `opening` follows the header of the reply."""
    first, each, between, last = CALLS.get(calls, calls)
    reasoning = "{% if m.reasoning_content %}A\n{{ m.reasoning_content }}\nZ\n\n{% endif %}"
    return (
        _GEMMA_VALUES + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '' }}"
        + (reasoning.replace("A", thinking[0]).replace("Z", thinking[1]) if thinking else "")
        + "{{ m.content }}{% if m.tool_calls %}"
        + first
        + "{% for call in m.tool_calls %}{% set f = call.function %}"
        + each
        + f"{{{{ {between!r} * (not loop.last) }}}}{{% endfor %}}{last}"
        + "{% endif %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% endif %}"
    )


def tokenizer_with(markers):
    """They are "special", "added" or "plain"."""
    library = byte_pairs(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    library.add_tokens(STRADDLERS if markers == "plain" else [])
    {"special": library.add_special_tokens, "added": library.add_tokens, "plain": len}[markers](MARKERS)
    return library


class Speaker:
    """Everything between a chat and its reply but the model. It stands in for a loaded one, and for its decoding."""

    def __init__(self, sandbox, source, markers="special", library=None, **text):
        self.library = library or tokenizer_with(markers)
        self.tokenizer, self.logits = Tokenizer(self.library), self.library.get_vocab_size()
        self.text = TextConfig("generate", "", 9999, chat_template=source, **text)
        self.chats = Chats(ChatTemplate(self.text, self.tokenizer, sandbox), self.text)
        self.decoding, self._grammars, self._ends = self, None, self.text.eos_token_ids or [END]
        self.names = [self.tokenizer.vocabulary.name(token) for token in range(self.logits)]
        self._closing = np.array([name in MARKERS or name in [*"\"'])},>\n0"] for name in self.names])

    def grammars(self, logits, chats):
        self._grammars = self._grammars or Grammars(self.library.to_str(), logits, self._ends, chats.symbols)
        return self._grammars

    def tokens(self, chat):
        return finish(self.chats.prompt(chat, "messages", 1 << 20))[0].tolist()

    def prompt(self, chat):
        return self.library.decode(self.tokens(chat), skip_special_tokens=False)

    def turn(self, message):
        """What the template writes of an assistant's message."""
        return self.prompt(Chat([Message("user", "hi"), message])).split("assistant\n", 1)[1].split("<|im_end|>")[0]

    def reply(self, chat, choose, max_tokens=600, **fields):
        """The whole reply, checked as the task checks it. `choose` is given a flag for each token that may come."""
        start = finish(self.chats.prompt(chat, "messages", 1 << 20))[1]
        alike = Replies(self, GenerationRequest({}, **fields), self.chats, self.logits)
        replies = finish(alike.to_chat(chat, start))
        guide, self.choice, pieces = replies.constraint(), replies.choice(0), []
        while not self.choice.finish:
            mask = guide and guide.allowed()
            bits = np.ones(self.logits) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")
            assert bits.any() and not bits[self.logits :].any()
            token = choose(bits[: self.logits].astype(bool))
            ends = (is_end := token in self._ends) or (guide and guide.accept(token))
            reason = "stop" if ends else "length" if self.choice.tokens + 1 == max_tokens else None
            event = self.choice.add(Token(None, Sample(token, None, []), reason, is_end, 0))
            pieces += event.pieces
        for call in self.choice.calls:
            replies.check_call(call)
        if event.finish == "stop" and self.choice.content is not None:
            replies.check_content(self.choice.content)
        return Text(0, joined(pieces), [], [], event.finish, event.stop)

    def saying(self, text, then=None):
        """Says the text in the longest tokens that it may. If it may not, it fails, unless `then` takes over."""
        rest = text.encode()
        spellings = [self.tokenizer.vocabulary[token] or name.encode() for token, name in enumerate(self.names)]
        longest_first = sorted(range(self.logits), key=lambda token: -len(spellings[token]))

        def choose(allowed):
            nonlocal rest
            fitting = (token for token in longest_first if allowed[token] and rest.startswith(spellings[token]))
            if (token := next(fitting, None)) is not None:
                rest = rest[len(spellings[token]) :]
                return token
            assert then or (allowed[END] and not rest), f"it may not go on with {rest}"
            rest = b""
            return then(allowed) if then else END

        return choose

    def at_random(self, seed):
        """With a liking for tokens that end something, and for the closing tags that are plain text."""
        random, coming = np.random.default_rng(seed), []
        closers = [self.library.encode(text).ids for text in ("\n</parameter>", '<|"|>', "</think>")]

        def choose(allowed):
            nonlocal coming
            if not (coming and allowed[coming[0]]):
                coming = list(closers[random.integers(len(closers))]) if random.random() < 0.2 else []
            if coming and allowed[coming[0]]:
                return coming.pop(0)
            closing = allowed & self._closing
            return int(random.choice(np.flatnonzero(closing if closing.any() and random.random() < 0.4 else allowed)))

        return choose


def called(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]
