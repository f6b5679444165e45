"""From a caller's file to the pixels that a model reads. Pillow does that in a sandbox, whatever the file holds."""

from .decoder import FORM, Image, ImageDecoder

__all__ = ["FORM", "Image", "ImageDecoder"]
