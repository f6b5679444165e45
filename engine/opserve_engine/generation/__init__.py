"""Generating text: a decoder that keeps its keys and values in a paged cache, and a sampler."""

from .decoder import Chunk, Decoder, DecoderStep, KVCache
from .sampler import Sample, Sampler, Sampling

__all__ = ["Chunk", "Decoder", "DecoderStep", "KVCache", "Sample", "Sampler", "Sampling"]
