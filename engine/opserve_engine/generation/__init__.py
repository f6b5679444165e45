"""Generating text: a decoder that keeps its keys and values in a paged cache, and a sampler."""

from ..compiler.paging import LayerKind
from .decoder import Chunk, Decoder, DecoderStep, KVCache
from .sampler import Sample, Sampler, Sampling

__all__ = ["Chunk", "Decoder", "DecoderStep", "KVCache", "LayerKind", "Sample", "Sampler", "Sampling"]
