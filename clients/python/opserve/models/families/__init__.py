"""One module for each family of models."""

from ..transformer import Transformer
from .bert import Bert
from .distilbert import DistilBert
from .gpt2 import Gpt2
from .llama import Llama
from .mistral import Mistral
from .modernbert import ModernBert
from .mpnet import MpNet
from .qwen import Qwen2, Qwen3
from .roberta import Roberta

# By config.json's `model_type`.
FAMILIES: dict[str, type[Transformer]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "mpnet": MpNet,
    "modernbert": ModernBert,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
}
