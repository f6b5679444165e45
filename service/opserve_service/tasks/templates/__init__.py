"""From messages to a prompt's tokens, through a model's own template."""

from .template import ChatTemplate, template_sandbox

__all__ = ["ChatTemplate", "template_sandbox"]
