"""The encoders' routes: OpenAI's embeddings, Cohere's reranking, and classifying and tokenizing in their style."""

from .routes import routes

__all__ = ["routes"]
