"""The text routes on published models, and each family on random weights of one shape. All run in float32."""

import inspect
import itertools
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import opserve

from .checkpoints import SMOLLM2_135M, Checkpoint
from .feature import Caller, Feature
from .harness import Arrays, Way
from .model import padded
from .prepared import prepared

MINILM = Checkpoint("sentence-transformers/all-MiniLM-L6-v2")
QUERY = "How do I compare two sequences?"
# Each family's settings beyond the common shape.
ENCODERS: dict[str, dict[str, Any]] = {
    **{family: {} for family in ("bert", "roberta", "xlm-roberta", "mpnet", "modernbert", "nomic_bert", "gte")},
    "distilbert": {"hidden_dim": 1536},
    "deberta-v2": {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
}
DECODERS: dict[str, dict[str, Any]] = {
    **{family: {} for family in ("llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma3_text", "granite", "smollm3")},
    "phi3": {},
    "gemma4_text": {"global_head_dim": 128, "vocab_size_per_layer_input": 49_152, "hidden_size_per_layer_input": 32},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 384},
    "qwen3_5_text": {"linear_num_key_heads": 3, "linear_num_value_heads": 3},
    "lfm2": {"full_attn_idxs": [2, 5]},
}

_MODULES = "argparse calendar decimal difflib doctest heapq logging pickletools smtplib statistics tarfile zipfile"
_SHAPE = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 6}
_DECODER_SHAPE = {"num_key_value_heads": 2, "head_dim": 64}
_PEERS_BATCH = 16


@cache
def _paragraphs() -> list[str]:
    """From the standard library's docstrings, which no other table reads."""
    modules = [import_module(name) for name in _MODULES.split()]
    owners = [*modules, *(x for module in modules for x in vars(module).values() if inspect.isclass(x))]
    docs = (
        inspect.getdoc(x) or "" for owner in owners for x in (owner, *vars(owner).values()) if x is owner or callable(x)
    )
    found = sorted({" ".join(part.split()) for doc in docs for part in doc.split("\n\n") if 80 < len(part) < 500})
    return random.Random(0).sample(found, len(found))


def _random_model(family: str) -> Path:
    """With MiniLM's tokenizer, or for a decoder SmolLM2's."""
    is_decoder = family in DECODERS
    source = SMOLLM2_135M if is_decoder else MINILM

    def write(folder: Path) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        sizes = _SHAPE | (_DECODER_SHAPE | DECODERS[family] if is_decoder else ENCODERS[family])
        tokens = {
            "vocab_size": source.tokenizer.get_vocab_size(),
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        config = transformers.AutoConfig.for_model(family, **sizes, **tokens)
        kind: Any = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
        kind.from_config(config).save_pretrained(folder)
        for file in "tokenizer.json", "tokenizer_config.json":
            shutil.copy(source.folder / file, folder)

    return prepared(f"random-{family}", write)


@dataclass(frozen=True)
class Text(Feature):
    source: str
    """A name on the Hub, or a family."""
    task: Any = None

    @property
    def folder(self) -> str:
        return self.source if "/" in self.source else str(_random_model(self.source))

    def inputs(self) -> Arrays:
        return {"texts": _paragraphs()[: self.size]}

    def _graph(self) -> opserve.Graph:
        return opserve.from_pretrained(f"hf://{self.source}" if "/" in self.source else self.folder, task=self.task)

    def register(self, client: opserve.Client) -> None:
        client.register("feature", self._graph(), precision="float32")


class Encoder(Text):
    """In process and over /v2, the caller tokenizes, and runs batches of like lengths."""

    def pairs(self, texts: list[str]) -> list[Any]:
        return texts

    def from_outputs(self, outputs: Any) -> list[Any]:
        return [outputs]

    def _on_tokens(self, inputs: Arrays, run: Callable[[Arrays], Any]) -> Way:
        from transformers import AutoTokenizer

        tokenizer, names = (
            AutoTokenizer.from_pretrained(self.folder).backend_tokenizer,
            self._graph().to_dict()["inputs"],
        )
        tokenizer.no_padding()
        tokenizer.no_truncation()

        def way() -> list[Any]:
            rows = tokenizer.encode_batch_fast(self.pairs(inputs["texts"]))
            order, outputs = np.argsort([-len(row) for row in rows]), []
            for start in range(0, len(rows), _PEERS_BATCH):
                batch = [rows[index] for index in order[start : start + _PEERS_BATCH]]
                feeds = padded([row.ids for row in batch])
                feeds["token_type_ids"] = padded([row.type_ids for row in batch])["input_ids"]
                outputs.append(run({name: feeds[name] for name in names}))
            return self.from_outputs(np.concatenate(outputs)[np.argsort(order)])

        return way

    def in_process(self, inputs: Arrays, caller: Caller) -> Way:
        fields = {key: value for key, value in self._graph().to_dict().items() if key != "text"}
        graph = caller.engine.compile(fields, padding_mask="attention_mask")
        return self._on_tokens(inputs, lambda feeds: next(iter(caller.engine.run(graph, feeds).values())))

    def v2(self, inputs: Arrays, caller: Caller) -> Way:
        return self._on_tokens(inputs, lambda feeds: next(iter(caller.infer(feeds).values())))


class Embed(Encoder):
    def error(self, inputs: Arrays, results: Any) -> float:
        vectors = np.array(results[0], float)
        return super().error(inputs, [vectors / np.linalg.norm(vectors, axis=1, keepdims=True)])

    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        return client.embed("feature", inputs["texts"])

    def from_sdk(self, returned: Any) -> list[Any]:
        return [returned]

    def json(self, inputs: Arrays, caller: Caller) -> Way:
        body = {"model": "feature", "input": inputs["texts"]}
        return lambda: [[entry["embedding"] for entry in caller.post("/v1/embeddings", body)["data"]]]

    def openai(self, inputs: Arrays, caller: Caller) -> Way:
        create = partial(caller.openai.embeddings.create, model="feature", input=inputs["texts"])
        return lambda: [[entry.embedding for entry in create().data]]

    def pytorch(self, inputs: Arrays, caller: Caller) -> Way:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(self.folder, device=str(caller.torch.device("cpu")))
        return lambda: [model.encode(inputs["texts"], batch_size=_PEERS_BATCH, normalize_embeddings=True)]


class Rerank(Encoder):
    def pairs(self, texts: list[str]) -> list[Any]:
        return [(QUERY, text) for text in texts]

    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        return client.rerank("feature", QUERY, inputs["texts"], raw_scores=True)

    def from_sdk(self, returned: Any) -> list[Any]:
        return [[rank["relevance_score"] for rank in sorted(returned, key=lambda rank: rank["index"])]]

    def json(self, inputs: Arrays, caller: Caller) -> Way:
        body = {"model": "feature", "query": QUERY, "documents": inputs["texts"], "raw_scores": True}
        return lambda: self.from_sdk(caller.post("/v1/rerank", body)["results"])

    def pytorch(self, inputs: Arrays, caller: Caller) -> Way:
        from sentence_transformers import CrossEncoder

        model = CrossEncoder(self.folder, device="cpu", activation_fn=caller.torch.nn.Identity())
        return lambda: [model.predict(self.pairs(inputs["texts"]), batch_size=_PEERS_BATCH)]


class Tag(Text):
    """The score of each label or entity."""

    pipeline: Any = ("token-classification", {"aggregation_strategy": "simple"})

    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        return client.classify("feature", inputs["texts"])

    def from_sdk(self, returned: Any) -> list[Any]:
        return [[item["score"] for found in returned for item in found]]

    def json(self, inputs: Arrays, caller: Caller) -> Way:
        post = partial(caller.post, "/v1/classify", {"model": "feature", "input": inputs["texts"]})
        return lambda: self.from_sdk(entry.get("labels", entry.get("entities")) for entry in post()["data"])

    def pytorch(self, inputs: Arrays, caller: Caller) -> Way:
        from transformers import pipeline

        run = pipeline(self.pipeline[0], self.folder, device=caller.torch.device("cpu"), **self.pipeline[1])
        texts = inputs["texts"]
        order = np.argsort(list(map(len, texts)))

        def way() -> list[Any]:
            found = run([texts[index] for index in order], batch_size=_PEERS_BATCH)
            return self.from_sdk(found[index] for index in np.argsort(order))

        return way


class Classify(Tag, Encoder):
    pipeline = "text-classification", {"top_k": None}

    def from_outputs(self, outputs: Any) -> list[Any]:
        return [np.sort(np.exp(outputs) / np.exp(outputs).sum(1, keepdims=True))[:, ::-1]]


class Chat(Text):
    """A greedy reply of `size` tokens, to a paragraph for every 16. No prompt starts as an earlier one did."""

    def inputs(self) -> Arrays:
        text, counter = " ".join(_paragraphs()[: self.size // 16]), itertools.count()
        # The system message comes first. Each process's first call is the one that is checked, and only it is shared.
        return {"chat": lambda: [f"{random.random() if next(counter) else ''}", text]}

    def _messages(self, inputs: Arrays) -> list[dict[str, str]]:
        system, text = inputs["chat"]()
        return [{"role": "system", "content": f"Be brief. {system}"}, {"role": "user", "content": text}]

    def _options(self, inputs: Arrays) -> dict[str, Any]:
        return {"model": "feature", "messages": self._messages(inputs), "max_tokens": self.size, "temperature": 0}

    def _start(self, text: str) -> list[Any]:
        """Random weights have near ties, after one of which two right answers part."""
        return [list(map(ord, text.strip()[:8]))]

    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        return client.chat(**self._options(inputs))

    def from_sdk(self, returned: Any) -> list[Any]:
        return self._start(returned.text)

    def json(self, inputs: Arrays, caller: Caller) -> Way:
        post = partial(caller.post, "/v1/chat/completions")
        return lambda: self._start(post(self._options(inputs))["choices"][0]["message"]["content"])

    def openai(self, inputs: Arrays, caller: Caller) -> Way:
        def stream() -> list[Any]:
            chunks = caller.openai.chat.completions.create(**self._options(inputs), stream=True)
            return self._start("".join(chunk.choices[0].delta.content or "" for chunk in chunks))

        return stream

    def command(self, inputs: Arrays, caller: Caller) -> Way:
        def chat() -> list[Any]:
            system, text = (message["content"] for message in self._messages(inputs))
            flags = ["--system", system, "--temperature", 0, "--max-tokens", self.size]
            return self._start(caller.command("chat", "feature", text, *flags))

        return chat

    def pytorch(self, inputs: Arrays, caller: Caller) -> Way:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model: Any = AutoModelForCausalLM.from_pretrained(self.folder, dtype=caller.torch.float32)
        tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2_135M.folder)

        def generate() -> list[Any]:
            prompt = tokenizer.apply_chat_template(
                self._messages(inputs), add_generation_prompt=True, return_tensors="pt"
            )
            [ids] = model.generate(**prompt, max_new_tokens=self.size, do_sample=False)
            return self._start(tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True))

        return generate


FEATURES: list[Feature] = [
    *(Embed("embed {}, MiniLM", size, MINILM.source) for size in (1, 160)),
    *(Rerank("rerank {}, MiniLM", size, "cross-encoder/ms-marco-MiniLM-L6-v2") for size in (1, 100)),
    *(
        Classify("classify {}, DistilBERT", size, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        for size in (1, 40)
    ),
    *(Tag("tag {}, BERT-base", size, "dslim/bert-base-NER") for size in (1, 20)),
    *(Embed(f"embed {{}}, random {family}", size, family, "embed") for family in ENCODERS for size in (1, 80)),
    *(Chat(f"chat of {{}} tokens, random {family}", size, family) for family in DECODERS for size in (16, 160)),
]
