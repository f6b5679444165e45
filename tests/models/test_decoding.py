"""Greedy decoding over the paged cache, against transformers."""

from pydoc_data.topics import topics

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from opserve_engine.generation import Chunk, Decoder, Sampler, Sampling

torch = pytest.importorskip("torch")

import transformers  # noqa: E402

from tests.support.models import change  # noqa: E402

from .references import forward, save_random  # noqa: E402

pytestmark = pytest.mark.model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def decoder_of(source, precision=None):
    graph = opserve.from_pretrained(source).to_dict()
    del graph["text"]
    return Decoder(Engine(threads=2).compile(graph, precision=precision, padding_mask="attention_mask", batch=True))


def assert_greedy_matches(decoder, reference, prompt, count):
    pages = range(-(-(len(prompt) + count) // decoder.page_tokens) * len(decoder.kinds))
    cache, sampler = decoder.cache(len(pages)), Sampler(decoder.vocabulary, prompt, Sampling(0))
    tokens, cached, rows = list(prompt), 0, []
    for _ in range(count):
        rows += [*decoder.step(cache, [Chunk(tokens[cached:], cached, pages)])]
        cached = len(tokens)
        tokens.append(sampler.sample(rows[-1]).token)
    # If each token is the likeliest after those before it, the whole is transformers' greedy output.
    expected = forward(reference, {"input_ids": [tokens[:-1]]}).logits[0, -count:].numpy()
    assert tokens[-count:] == expected.argmax(1).tolist()
    np.testing.assert_allclose(rows, expected, atol=1e-3)


@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2"])
def test_published_models(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(topics["assert"])[:250]
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_greedy_matches(decoder_of(f"hf://{name}"), reference, prompt, 40)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **parameters}, "head_dim": 16}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.bfloat16}),
        ("llama", rope("yarn", original_max_position_embeddings=48)),
        ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)),
        ("mistral", {"sliding_window": 21}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 16}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=str,
)
def test_random_models(tmp_path, family, options):
    reference = save_random(tmp_path, family, "AutoModelForCausalLM", **options)
    assert_greedy_matches(decoder_of(tmp_path), reference, list(range(3, 100, 2)), 100)


def test_a_folders_generation_settings_give_transformers_tokens(tmp_path):
    save_random(tmp_path, "llama", "AutoModelForCausalLM")
    decoder, prompt = decoder_of(tmp_path), [5, 6, 7, 5, 6]

    def both(**settings):
        (tmp_path / "generation_config.json").write_text("{}")
        change(tmp_path, "generation_config.json", do_sample=False, max_new_tokens=60, **{"eos_token_id": 2} | settings)
        text = opserve.from_pretrained(tmp_path).text
        sampler, ours = Sampler(decoder.vocabulary, prompt, Sampling(**text.sampling)), []
        pages = range(80 // decoder.page_tokens + 1)
        while len(ours) < text.max_new_tokens and not set(ours) & set(text.eos_token_ids):
            ours.append(
                sampler.sample(decoder.step(decoder.cache(len(pages)), [Chunk(prompt + ours, 0, pages)])[0]).token
            )
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert ours == reference.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
        return ours

    plain = both()
    ends = [2, plain[2]]
    assert both(suppress_tokens=plain[3:5]) != plain
    assert both(begin_suppress_tokens=plain[:1]) != plain
    assert both(bad_words_ids=[[6, plain[0]], plain[1:4], [9]]) != plain
    assert both(no_repeat_ngram_size=2, repetition_penalty=0.5) != both(repetition_penalty=0.5)
    assert both(eos_token_id=ends, bad_words_ids=[ends[1:], [9]]) == plain[:3]
    assert len(both(eos_token_id=ends, min_new_tokens=3, min_length=50)) > 3
    assert len(both(eos_token_id=ends, min_length=8)) > 3


@pytest.mark.parametrize(("precision", "limit"), [("int16", 1e-4), ("int8", 0.005)])
def test_integer_precisions_keep_the_distribution(precision, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    decoder, divergences = decoder_of(f"hf://{SMOLLM2}", precision), []
    pages = range(160 // decoder.page_tokens)
    for topic in ("objects", "exceptions", "naming"):
        ids = tokenizer.encode(" ".join(topics[topic].split()))[:160]
        ours = decoder.step(decoder.cache(len(pages)), [Chunk([token], at, pages) for at, token in enumerate(ids)])
        exact = forward(reference, {"input_ids": [ids]}).logits[0].log_softmax(1)
        divergences += (exact.exp() * (exact - torch.from_numpy(ours).log_softmax(1))).sum(1).tolist()
    assert np.mean(divergences) < limit
