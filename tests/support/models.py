"""Tiny model folders with random weights, written with no PyTorch and no network, and a model run in process."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from opserve.wire import DTYPES
from opserve_engine import Engine

WORDS = """
the a an and of to in is it was for on with as at by that this you not are be have from one two three what where who
how why cat dog bird fish sat ran mat sun moon rain city river paris london berlin capital france good bad film book
food hello world query passage user assistant system yes no name age true false null
""".split()  # noqa: SIM905
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LABELS = {
    "rerank": ["LABEL_0"],
    "classify": ["negative", "neutral", "positive"],
    "tag": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
}


def word_piece():
    """Lower-cases. It has WORDS whole, and spells any other ASCII word out."""
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters), *WORDS, *"東京"]
    tokenizer = Tokenizer(models.WordPiece({x: i for i, x in enumerate(dict.fromkeys(tokens))}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(tokens[:5])
    return tokenizer


def byte_pairs(special):
    """A byte-level BPE that has the special tokens first, and merges letters into WORDS that follow a space."""
    merges = dict.fromkeys(("Ġ" + word[:end], word[end]) for word in WORDS for end in range(len(word)))
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def marked_byte_pairs():
    """As Llama 2's tokenizer.json: a mark before each run of text, and <s> before all."""
    merges = dict.fromkeys(("▁" + word[:end], word[end]) for word in WORDS for end in range(len(word)))
    tokens = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges), unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(tokens[:3])
    return tokenizer


def write_files(folder, files):
    """Writes each file as text, as safetensors or as JSON, and returns the folder."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            safetensors.numpy.save_file(content, path, {"format": "pt"})
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return Path(folder)


class _Weights(dict):
    def __init__(self, seed, dtype):
        self._random, self._dtype = np.random.default_rng(seed), DTYPES[dtype]

    def add(self, name, *shape, mean=0.0, deviation=0.1):
        self[name] = self._random.normal(mean, deviation, shape).astype(self._dtype)

    def linear(self, layer, outputs, inputs, bias=True, gain=1.0):
        self.add(f"{layer}.weight", outputs, inputs, deviation=gain / inputs**0.5)
        if bias:
            self.add(f"{layer}.bias", outputs)

    def norm(self, layer, width, bias=True):
        self.add(f"{layer}.weight", width, mean=1)
        if bias:
            self.add(f"{layer}.bias", width)


def write_bert(folder, task="embed", *, seed=0, max_tokens=64, width=32, layers=2, dtype="float32", **options):
    """A BERT for `task`. An embedder takes `prompts`, `default_prompt_name`, `include_prompt` and `normalize`; any
    other option goes into config.json, such as `problem_type`."""
    tokenizer, weights = word_piece(), _Weights(seed, dtype)
    body = "" if task == "embed" else "bert."
    for name, rows in {"word": tokenizer.get_vocab_size(), "position": max_tokens, "token_type": 2}.items():
        weights.add(f"{body}embeddings.{name}_embeddings.weight", rows, width, deviation=1)
    weights.norm(f"{body}embeddings.LayerNorm", width)
    for layer in (f"{body}encoder.layer.{index}" for index in range(layers)):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            weights.linear(f"{layer}.attention.{part}", width, width)
        weights.linear(f"{layer}.intermediate.dense", 2 * width, width)
        weights.linear(f"{layer}.output.dense", width, 2 * width)
        weights.norm(f"{layer}.attention.output.LayerNorm", width)
        weights.norm(f"{layer}.output.LayerNorm", width)
    weights.linear(f"{body}pooler.dense", width, width)
    head = {"embed": "Model", "tag": "ForTokenClassification"}.get(task, "ForSequenceClassification")
    config = {
        "model_type": "bert",
        "architectures": [f"Bert{head}"],
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
        "max_position_embeddings": max_tokens,
    }
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}}
    if task == "embed":
        modules = {"": "Transformer", "1_Pooling": "Pooling"}
        modules |= {"2_Normalize": "Normalize"} if options.pop("normalize", True) else {}
        files["modules.json"] = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ]
        files["sentence_bert_config.json"] = {"max_seq_length": max_tokens, "do_lower_case": False}
        files["1_Pooling/config.json"] = {
            "word_embedding_dimension": width,
            "pooling_mode_mean_tokens": True,
            "include_prompt": options.pop("include_prompt", True),
        }
        files["config_sentence_transformers.json"] = {
            "prompts": options.pop("prompts", {}),
            "default_prompt_name": options.pop("default_prompt_name", None),
        }
    else:
        weights.linear("classifier", len(LABELS[task]), width, gain=2)
        config["id2label"] = dict(enumerate(LABELS[task]))
    return write_files(folder, files | {"config.json": config | options, "model.safetensors": dict(weights)})


def write_llama(folder, *, seed=0, max_tokens=512, width=64, layers=2, dtype="float32", generation=None, **options):
    """A Llama with 4 heads, 2 key heads and a chat template. A text gets <s> before it, and ends at </s> or <|im_end|>.
    `generation` goes into generation_config.json, and any other option into config.json."""
    tokenizer, weights = byte_pairs(["<s>", "</s>", "<|im_start|>", "<|im_end|>"]), _Weights(seed, dtype)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    vocabulary = tokenizer.get_vocab_size()
    weights.add("model.embed_tokens.weight", vocabulary, width, deviation=1)
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for part, outputs in {"q": width, "k": width // 2, "v": width // 2, "o": width}.items():
            weights.linear(f"{layer}.self_attn.{part}_proj", outputs, width, bias=False, gain=1.5)
        weights.linear(f"{layer}.mlp.gate_proj", 2 * width, width, bias=False)
        weights.linear(f"{layer}.mlp.up_proj", 2 * width, width, bias=False)
        weights.linear(f"{layer}.mlp.down_proj", width, 2 * width, bias=False)
        weights.norm(f"{layer}.input_layernorm", width, bias=False)
        weights.norm(f"{layer}.post_attention_layernorm", width, bias=False)
    weights.norm("model.norm", width, bias=False)
    weights.linear("lm_head", vocabulary, width, bias=False, gain=2)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": layers,
        "max_position_embeddings": max_tokens,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    files = {
        "config.json": config | options,
        "generation_config.json": {"eos_token_id": [1, 3]} | (generation or {}),
        "model.safetensors": dict(weights),
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": CHAT_TEMPLATE,
        },
    }
    return write_files(folder, files)


class InProcess:
    """A model's graph, compiled as a server compiles it."""

    def __init__(self, graph):
        self.graph, self._engine = graph, Engine(threads=2)
        form = {key: value for key, value in graph.to_dict().items() if key != "text"}
        self._compiled = self._engine.compile(form, padding_mask="attention_mask", batch=True)
        self.tokenizer = Tokenizer.from_str(graph.text.tokenizer)
        self.tokenizer.enable_truncation(graph.text.max_tokens, direction=graph.text.truncation_side)
        self.tokenizer.enable_padding()

    def tokens(self, texts):
        rows = self.tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(row, fields[name]) for row in rows], np.int64) for name in self.graph.inputs}

    def bind(self, inputs):
        return self._engine.bind(self._compiled, {name: np.asarray(inputs[name]) for name in self.graph.inputs})

    def run(self, inputs):
        """Its one output. No step may fall back on computing the padding, or on running calls apart."""
        call = self.bind(inputs)
        assert call.explain()["notes"] == []
        [output] = call.run().values()
        return output

    def __call__(self, texts):
        return self.run(self.tokens(texts))


def change(folder, name, *without, **settings):
    """Rewrites a JSON file of the folder."""
    old = json.loads((folder / name).read_text())
    return write_files(folder, {name: {key: old[key] for key in old if key not in without} | settings})
