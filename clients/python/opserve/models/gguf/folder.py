"""The files of a model's folder, made in memory from a GGUF file."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from ..folder import Folder
from .checkpoint import GgufCheckpoint
from .file import Metadata, open_file
from .model import GgufModel
from .tokenizer import read_tokenizer, refuse_other_settings


class Family(Protocol):
    causal: ClassVar[bool]

    @classmethod
    def from_gguf(cls, file: GgufModel) -> dict[str, Any]: ...


class GgufFolder(Folder):
    def __init__(self, around: Folder, name: str, families: Mapping[str, type[Family]]) -> None:
        """`name` is the file's, in the folder `around` it. `families` are by their architectures' names."""
        self.hub_id, self.revision = around.hub_id and f"{around.hub_id}/{name}", around.revision
        self.presumed_absent = set()
        metadata, tensors = open_file(around, name)
        metadata.choice("general.type", ["model"], "model")  # and not an adapter, say
        architecture = metadata.choice("general.architecture", sorted(families))
        metadata.under("prism.").refuse_the_rest()  # which says that the weights are rotated
        model, settings = metadata.under(f"{architecture}."), metadata.under("tokenizer.ggml.")
        self.checkpoint = GgufCheckpoint(tensors, architecture, model.size("block_count"))
        if self.checkpoint.is_quantised:
            metadata.expect(**{"general.quantization_version": 2})
        family = families[architecture]
        self._files = GgufModel(architecture, model, self.checkpoint).folder_files(family.from_gguf, family.causal)
        tokenizer, vocabulary = read_tokenizer(settings, architecture)
        self._files |= {
            "tokenizer.json": tokenizer.to_str(),
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",  # which leaves tokenizer.json as it is
                "chat_template": {
                    "default": metadata.optional("tokenizer.chat_template", str),
                    "tool_use": metadata.optional("tokenizer.chat_template.tool_use", str),
                },
                **vocabulary.special_tokens(),
            },
            "generation_config.json": {
                "eos_token_id": vocabulary.end_tokens(),
                "suppress_tokens": settings.items("suppress_tokens", int),
                **_sampling(metadata.under("general.sampling.")),
            },
        }
        refuse_other_settings(settings)

    def title(self, name: str) -> str:
        return "the file's metadata"

    def text(self, name: str) -> str:
        return str(self._files[name])

    def json(self, name: str) -> Any:
        return self._files[name]

    def _has(self, name: str) -> bool:
        return name in self._files


def _sampling(settings: Metadata) -> dict[str, Any]:
    numbers = {
        "temperature": settings.optional("temp", float),
        "top_k": settings.optional("top_k", int),
        "top_p": settings.optional("top_p", float),
        "min_p": settings.optional("min_p", float),
        "repetition_penalty": settings.optional("penalty_repeat", float),
    }
    reach = settings.get("penalty_last_n", -1)
    if reach == 0:
        numbers["repetition_penalty"] = None
    elif numbers["repetition_penalty"] not in (None, 1):
        settings.expect(penalty_last_n=-1)  # all of the text
    settings.refuse_the_rest("xtc_threshold", "mirostat_*", xtc_probability=0, mirostat=0)
    return numbers
