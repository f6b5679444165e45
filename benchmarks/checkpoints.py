"""The language models that are measured, as Hugging Face folders."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    source: str  # a folder, or a name on the Hub

    @cached_property
    def folder(self) -> Path:
        if Path(self.source).is_dir():
            return Path(self.source).resolve()
        files = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]
        return Path(snapshot_download(self.source, allow_patterns=files, ignore_patterns="*/*"))

    @property
    def name(self) -> str:
        return Path(self.source).name

    @property
    def key(self) -> str:
        """Names what is prepared from it, and changes with its weights."""
        files = [(str(file), file.stat().st_mtime) for file in sorted(self.folder.glob("*.safetensors"))]
        return f"{self.name}-{hashlib.sha256(repr(files).encode()).hexdigest()[:8]}"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))


SMOLLM2_135M = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
SMOLLM2_1_7B = Checkpoint("HuggingFaceTB/SmolLM2-1.7B-Instruct")
