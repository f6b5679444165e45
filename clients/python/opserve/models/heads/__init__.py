"""What follows a model's hidden states in each task but generation, and which task a folder is for."""

from ...text import Task
from ..modules import Modules
from ..settings import Settings, unsupported
from .classifier import Classifier, Reranker, Tagger
from .embedder import Embedder
from .head import Head, architecture
from .sparse import SparseEmbedder
from .tokens import TokenEmbedder
from .transcriber import Transcriber

HEADS: dict[Task, type[Head]] = {
    "embed": Embedder,
    "embed_sparse": SparseEmbedder,
    "embed_tokens": TokenEmbedder,
    "rerank": Reranker,
    "classify": Classifier,
    "tag": Tagger,
    "transcribe": Transcriber,
}
# By how the name of config.json's architecture ends.
_TASKS: dict[str, Task] = {
    "WhisperForConditionalGeneration": "transcribe",
    "WhisperModel": "transcribe",
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForCausalLM": "generate",
    "ForConditionalGeneration": "generate",  # of which the text model is read
    "LMHeadModel": "generate",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    "Model": "embed",
}


def task_of(modules: Modules, config: Settings) -> Task:
    name = architecture(config)
    if modules.kind == "SparseEncoder" or modules.are_sparse:
        return "embed_sparse"
    if modules.kind in ("MultiVectorEncoder", "ColBERT") or (name == "HF_ColBERT" and not modules.pooling):
        return "embed_tokens"
    if modules.kind != "CrossEncoder" and (modules.pooling or not name):
        return "embed"
    task = "classify" if modules.kind == "CrossEncoder" else next((_TASKS[x] for x in _TASKS if name.endswith(x)), None)
    if task is None:
        raise unsupported(f"The head of {name}", 'With the task "embed", its body is read alone.')
    return "rerank" if task == "classify" and Classifier.label_count(modules, config) == 1 else task
