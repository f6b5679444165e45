"""Runs or reads what a model's author or a caller has written, held to a time and a size whatever it does."""

from .pool import Refused, Sandbox

__all__ = ["Refused", "Sandbox"]
