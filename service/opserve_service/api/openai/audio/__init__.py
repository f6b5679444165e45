"""OpenAI's transcriptions and translations."""

from .handlers import routes

__all__ = ["routes"]
