"""OpenAI's completions and chat completions, whole or streamed."""

from .routes import routes

__all__ = ["routes"]
