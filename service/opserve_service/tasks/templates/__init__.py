"""From messages to a prompt's tokens, through a model's own template."""

from .controls import Rendering
from .template import ChatTemplate, template_sandbox

__all__ = ["ChatTemplate", "Rendering", "template_sandbox"]
