"""Texts that trouble tokenizers, and small random models as transformers saves them."""

import numpy as np
import torch
import transformers
from tokenizers import processors

from tests.support.models import byte_pairs, word_piece

LONG_TEXT = " ".join(f"The river rose {metres} metres, and the city sat in the rain." for metres in range(45))
TEXTS = [
    "The capital of France is Paris.",
    "",
    "  \t\n",
    "Crème brûlée à São Paulo; İstanbul, STRAßE, e\u0301",
    "東京は日本の首都です。서울은 한국의 수도입니다. 北京",
    "🙂👩‍👩‍👧 so good 🇫🇷",
    "a [SEP] b [MASK] <s> <mask> <pad> <|endoftext|>\x00\u200b c",
    LONG_TEXT,
]

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}
_OWN_SIZES = {
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_heads": 4, "n_layers": 3},
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 3},
}
DECODERS = "llama", "mistral", "qwen2", "qwen3", "gpt2"


def assert_matches(ours, reference):
    np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-4)


def save_random(folder, model_type, head="AutoModel", dtype=torch.float32, shard_size="1GB", **options):
    """Returns the model, in float32. Biases and gains are random too, so that leaving one out shows."""
    if model_type in DECODERS:
        backend, special = byte_pairs(["<s>", "<pad>", "</s>"]), {"pad_token": "<pad>", "eos_token": "</s>"}
        backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 2)])
        options = {"num_key_value_heads": 2} | options
    else:
        backend, special = word_piece(), {"pad_token": "[PAD]", "sep_token": "[SEP]"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=160, **special)
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2) | {"pad_token_id": 1}
    sizes = _OWN_SIZES.get(model_type, _SIZES) | {"vocab_size": len(tokenizer), "max_position_embeddings": 192}
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | ids | options)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.2 * torch.randn_like(parameter)).to(dtype))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    for name, buffer in model.float().named_buffers():  # rotary frequencies are never rounded
        buffer.copy_(buffers[name])
    return model.eval()


def forward(model, inputs):
    with torch.no_grad():
        return model(**{name: torch.as_tensor(x) for name, x in inputs.items()})
