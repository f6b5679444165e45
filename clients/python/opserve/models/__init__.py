"""Reading Hugging Face models as graphs, with no PyTorch and none of a folder's code."""

from .loader import from_pretrained

__all__ = ["from_pretrained"]
