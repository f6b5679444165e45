"""RoBERTa, XLM-R and CamemBERT: BERT with one token type, and positions that start after the pad token's id."""

from functools import cached_property

from ..._graph import Value
from .bert import Bert


class Roberta(Bert, model_types=["roberta", "xlm-roberta", "camembert"]):
    prefix = "roberta."

    @property
    def pad_id(self) -> int:
        return self.config.size("pad_token_id", 1, least=0)

    @property
    def max_tokens(self) -> int:
        return self.config.size(self.positions_key, least=self.pad_id + 2) - self.pad_id - 1

    @cached_property
    def positions(self) -> Value:
        counted = self.graph.cast(self.graph.cast(self.mask, "bool") & (self.ids != self.pad_id), "int64")
        return self.graph.cum_sum(counted, 1) * counted + self.pad_id

    def token_types(self) -> Value:
        return self.first_token_type()

    def sequence_logits(self, hidden: Value) -> Value:
        return self.classifier(self.graph.tanh(self.linear(hidden[:, 0], "classifier.dense")), "classifier.out_proj")
