"""Generating text: a decoder that keeps its keys, values and recurrent states in a paged cache, and a sampler."""

from ..compiler.cache_layout import NOT_KEPT, LayerKind
from .decoder import Chunk, Decoder, DecoderStep, KVCache
from .sampler import Sample, Sampler, Sampling

__all__ = ["NOT_KEPT", "Chunk", "Decoder", "DecoderStep", "KVCache", "LayerKind", "Sample", "Sampler", "Sampling"]
