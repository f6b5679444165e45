"""What the heads share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from ..._graph import Value
from ...text import TextConfig
from ..folder import Folder
from ..modules import Modules
from ..settings import Settings, unsupported
from ..tokenizer import TokenizerFiles
from ..transformer import Transformer


@dataclass
class Head(ABC):
    folder: Folder
    modules: Modules
    config: Settings
    files: TokenizerFiles
    tokenizer: Tokenizer

    def prepare(self, model: Transformer) -> None:  # noqa: B027
        """Before the model's hidden states are made, and its tokenizer is saved."""

    @abstractmethod
    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        """Makes the graph's outputs, and completes the description of its text."""

    def with_prompts(self, model: Transformer, text: TextConfig, lengths: Settings) -> TextConfig:
        """An embedder's, with any limits that `lengths` sets for queries and for documents."""
        self.refuse_chat_template()
        self.modules.transformer.expect(processing_kwargs=None)
        for_documents, for_queries = (
            min(lengths.size(key, text.max_tokens), model.max_tokens) for key in ("document_length", "query_length")
        )
        return replace(
            text,
            prompts=self.modules.prompts,
            default_prompt_name=self.modules.default_prompt_name,
            max_tokens=for_documents,
            max_query_tokens=None if for_queries == for_documents else for_queries,
        )

    def refuse_chat_template(self) -> None:
        if self.modules.uses_chat_template:
            raise unsupported(f'Passing texts through a chat template ("message" in {self.modules.transformer.where})')


def architecture(config: Settings) -> str:
    return next(iter(config.items("architectures", str)), "")
