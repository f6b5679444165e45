"""Logits for labels: of a text, of a query and a document, or of each token."""

from dataclasses import replace

from ..._graph import Value
from ...errors import Invalid
from ...text import Scores, TextConfig
from .. import pooling
from ..modules import Modules
from ..settings import Settings, unsupported
from ..transformer import Transformer
from .head import Head, architecture
from .pair_template import pair_template

_PROBLEMS = "regression", "single_label_classification", "multi_label_classification"


class Tagger(Head):
    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        self.refuse_chat_template()
        model.graph.output("logits", model.token_logits(hidden))
        return replace(text, labels=model.labels)


class Classifier(Head):
    @staticmethod
    def label_count(modules: Modules, config: Settings) -> int:
        if modules.last("LogitScore"):
            return 1
        if modules.kind == "CrossEncoder" and modules.pooling:
            if not (dense := modules.last("Dense")):
                raise unsupported("A cross-encoder that pools, and whose last module is not Dense,")
            return dense.config.size("out_features")
        return len(config.section("id2label").data) or config.size("num_labels", 2)

    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        self.refuse_chat_template()
        if self.modules.kind == "CrossEncoder" and self.modules.default_prompt:
            raise unsupported("A classifier with a default prompt")
        self.modules.transformer.expect(processing_kwargs=None)
        return self._with_logits(model, hidden, text)

    def _with_logits(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules = self.modules
        if answers := self._answers(text):
            labels, logits = ["LABEL_0"], _answered(model, hidden, answers)
        elif modules.kind == "CrossEncoder" and modules.pooling:
            labels = [f"LABEL_{index}" for index in range(self.label_count(modules, self.config))]
            logits = modules.pooled(model, hidden, "mean")
        else:
            labels, logits = model.labels, model.sequence_logits(hidden)
        if text.task == "rerank" and len(labels) != 1:
            raise Invalid(f"a reranker gives one score, but this model has {len(labels)} labels")
        model.graph.output("logits", logits)
        return replace(text, labels=labels, scores=self._scores(text, len(labels)))

    def _answers(self, text: TextConfig) -> list[int]:
        """The tokens by which a language model says yes and perhaps no, if that is how it scores."""
        if module := self.modules.last("LogitScore"):
            module.config.expect(module_input_name="causal_logits")
            keys = ["true_token_id", *["false_token_id"] * ("false_token_id" in module.config)]
            return [module.config.size(key, least=0) for key in keys]
        if text.task != "rerank" or self.modules.pooling or not architecture(self.config).endswith("ForCausalLM"):
            return []
        yes, no = map(self.tokenizer.token_to_id, ("yes", "no"))
        if yes is None or no is None:
            raise Invalid('a language model reranks by its tokens "yes" and "no", but this tokenizer lacks one')
        return [yes, no]

    def _scores(self, text: TextConfig, label_count: int) -> Scores:
        activation, scores = self.modules.score_activation(self.config), scores_of(self.config, label_count)
        if text.task == "classify" and scores == "raw":
            return "raw"
        return "sigmoid" if label_count == 1 or scores == "sigmoid" or activation == "Sigmoid" else "softmax"


class Reranker(Classifier):
    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules, text = self.modules, self._with_logits(model, hidden, text)
        if template := pair_template(self.files.chat_template(), modules, bool(self._answers(text))):
            return replace(text, chat_template=template, special_tokens=self.files.special_tokens)
        modules.transformer.expect(processing_kwargs=None)
        if modules.kind == "CrossEncoder" and modules.default_prompt:
            return replace(text, prompts=modules.prompts, default_prompt_name=modules.default_prompt_name)
        return text


def scores_of(config: Settings, label_count: int) -> Scores:
    """As transformers' pipelines choose."""
    problem = config.choice("problem_type", _PROBLEMS, "single_label_classification")
    if problem == "regression":
        return "raw"
    return "sigmoid" if label_count == 1 or problem.startswith("multi") else "softmax"


def _answered(model: Transformer, hidden: Value, answers: list[int]) -> Value:
    """How much likelier the next token is to be the first answer than any second, as a logit."""
    if max(answers) >= model.vocabulary:
        raise Invalid(f"the model scores by the token {max(answers)}, but has only {model.vocabulary:,}")
    logits = model.next_token_logits(pooling.last(hidden, model.graph.cast(model.mask, "bool")), answers)
    return logits[:, :1] - logits[:, 1:] if answers[1:] else logits
