"""Text in, for encoders: embeddings, reranking, classifying and tokenizing, and the list of text models."""

from . import encoders, models

routes = [*models.routes, *encoders.routes]
