"""A chat template gets what transformers gives it, and nothing else of the server's."""

import os
import signal
from contextlib import closing

import pytest
from tokenizers import Tokenizer

from opserve.errors import Invalid
from opserve_service.api.generation import templates
from tests.generation.helpers import HELLO, complete, refusal, text_of

CHAT = "/v1/chat/completions"


def test_a_template_has_transformers_tags_filters_and_variables(served):
    source = """{% for message in messages %}
        {% generation %}{{ message | tojson }}{% endgeneration %}{% break %}
    {% endfor %}{{ eos_token }}{{ tools is none }} {{ mood }} {{ strftime_now('%Y') | length }}"""
    served.push("templated", text={"chat_template": source})
    messages = [{"role": "user", "content": "<é>", "name": "ann"}, *HELLO]
    options = {"model": "templated", "max_tokens": 8, "chat_template_kwargs": {"mood": "good"}}
    rendered = '{"role": "user", "content": "<é>", "name": "ann"}</s>True good 4'
    tokens = Tokenizer.from_file(str(served.folder / "templated-0/tokenizer.json")).encode(rendered).ids
    reply = complete(served, CHAT, messages=messages, **options)
    assert reply["choices"][0]["message"]["content"] == text_of(served, prompt=tokens[1:], max_tokens=8)
    assert reply["usage"]["prompt_tokens"] == len(tokens) - 1


def test_a_model_with_no_template_points_to_the_other_route(served):
    served.push("base", text={"chat_template": None})
    assert "/v1/completions" in refusal(served, 422, CHAT, model="base", messages=HELLO)["message"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ [].append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a'.center(10 ** 10) }}", "memory"),
        ("{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "far more text"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "ran for over"),
        ("{{ (9 + is_bad) ** (10 ** 8) > 0 }}", "ran for over"),
    ],
)
def test_a_template_that_misbehaves_fails_that_call_alone(monkeypatch, source, cause):
    monkeypatch.setattr(templates, "_MAX_SECONDS", 0.1)
    with closing(templates.ChatTemplate(f"{{% if is_bad %}}{source}{{% endif %}}fine")) as template:
        with pytest.raises(Invalid, match=cause):
            template.render({"is_bad": True}, 0)
        assert template.render({}, 0) == "fine"


def test_a_renderer_that_was_killed_is_replaced():
    with closing(templates.ChatTemplate("{{ word }}")) as template:
        assert template.render({"word": "東京\n"}, 0) == "東京\n"
        os.kill(template._process.pid, signal.SIGKILL)
        template._process.wait()
        assert template.render({"word": "again"}, 0) == "again"
