"""The chat template by which a cross-encoder reads a query and a document."""

import json
import re

from ..errors import Invalid
from .modules import Modules

_PAIR_ROLE = re.compile(r"""["'](query|document)["']""")
_CONVERSATION = re.compile(r"""["'](user|assistant)["']|add_generation_prompt""")
# sentence-transformers gives a content as a list of parts to a template that has any of these.
_READS_PARTS = "content[0]", "message.content[", ".type", "'type'", '"type"'


def pair_template(template: str | None, modules: Modules) -> str | None:
    """One that takes the two texts as messages with the roles "query" and "document", or None if they are joined."""
    if not _is_used(template, modules):
        return None
    if template is None:
        raise Invalid(f'{modules.transformer.where} calls for a chat template ("message"), but the model has none')
    stated = modules.transformer.section("modality_config").section("message")
    form = stated.choice("format", ["flat", "structured", "auto"], "auto")
    as_parts = form == "structured" or (form == "auto" and any(sign in template for sign in _READS_PARTS))
    contents = {"query": "messages[0].content", "document": "messages[1].content"}
    if prompt := modules.default_prompt:
        contents = {"system": json.dumps(prompt, ensure_ascii=False), **contents}
    elif not as_parts:
        return template
    if as_parts:
        contents = {role: f'[{{"type": "text", "text": {text}}}]' for role, text in contents.items()}
    messages = ", ".join(f'{{"role": "{role}", "content": {content}}}' for role, content in contents.items())
    return f"{{% set messages = [{messages}] %}}\n{template}"


def _is_used(template: str | None, modules: Modules) -> bool:
    """A folder with no modules.json does not say. There, a template for conversations is left over from its base."""
    if modules.are_listed:
        return modules.uses_chat_template
    return template is not None and (len(set(_PAIR_ROLE.findall(template))) == 2 or not _CONVERSATION.search(template))
