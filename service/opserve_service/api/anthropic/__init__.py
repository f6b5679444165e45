"""Anthropic's dialect: its messages, and its errors."""

from .messages import routes

__all__ = ["routes"]
