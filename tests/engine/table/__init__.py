"""The table of cases. A new op needs a row in `rows` and a function of its name in `references`."""

from .case import DTYPES, FLOATS, INTEGERS, Case
from .rows import CASES

__all__ = ["CASES", "DTYPES", "FLOATS", "INTEGERS", "Case"]
