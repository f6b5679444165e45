"""The chat template by which a cross-encoder reads a query and a document."""

import json
import re

from ...errors import Invalid
from ..modules import Modules
from ..settings import unsupported

_PAIR_ROLE = re.compile(r"""["'](query|document)["']""")
_USER_ROLE = re.compile(r"""["']user["']""")
_CONVERSATION = re.compile(r"""["'](user|assistant)["']|add_generation_prompt""")
# sentence-transformers gives a content as a list of parts to a template that has any of these.
_READS_PARTS = "content[0]", "message.content[", ".type", "'type'", '"type"'
_SWITCHES = "add_generation_prompt", "enable_thinking"


def pair_template(template: str | None, modules: Modules, is_language_model: bool) -> str | None:
    """One that takes the two texts as messages with the roles "query" and "document", or None if they are joined.

    The variable `given_instruction` takes the place of the model's default prompt, which is the system's message.
    """
    if not _is_used(template, modules, is_language_model):
        return None
    if template is None:
        raise Invalid(f'{modules.transformer.where} calls for a chat template ("message"), but the model has none')
    if not _has_pair_roles(template) and _USER_ROLE.search(template):
        advice = "Use a release of the model for sentence-transformers' CrossEncoder, which has the reranker's prompt."
        raise unsupported('Reranking by a chat template that lacks the roles "query" and "document"', advice)
    stated = modules.transformer.section("modality_config").section("message")
    form = stated.choice("format", ["flat", "structured", "auto"], "auto")
    as_parts = form == "structured" or (form == "auto" and any(sign in template for sign in _READS_PARTS))

    def message(role: str, text: str) -> str:
        content = f'[{{"type": "text", "text": {text}}}]' if as_parts else text
        return f'[{{"role": "{role}", "content": {content}}}]'

    system = f"({message('system', 'given_instruction')} if given_instruction else [])"
    pair = " + ".join(message(role, f"messages[{at}].content") for at, role in enumerate(["query", "document"]))
    variables = _switches(modules) | {
        "given_instruction": f"given_instruction | default({json.dumps(modules.default_prompt, ensure_ascii=False)})",
        "messages": f"{system} + {pair}",
    }
    return "".join(f"{{% set {name} = {value} %}}\n" for name, value in variables.items()) + template


def _switches(modules: Modules) -> dict[str, str]:
    """The template's variables that the folder sets."""
    options = modules.transformer.section("processing_kwargs")
    options.expect(**{key: None for key in options.data if key != "chat_template"})
    given = options.section("chat_template")
    given.expect(**{key: None for key in given.data if key not in _SWITCHES})
    return {key: json.dumps(given.required(key, bool)) for key in _SWITCHES if key in given}


def _is_used(template: str | None, modules: Modules, is_language_model: bool) -> bool:
    """A folder with no modules.json does not say. A classifier's template for conversations is then its base's."""
    if modules.are_listed:
        return modules.uses_chat_template
    return template is not None and (
        is_language_model or _has_pair_roles(template) or not _CONVERSATION.search(template)
    )


def _has_pair_roles(template: str) -> bool:
    return len(set(_PAIR_ROLE.findall(template))) == 2
