"""Models with recurrent layers, through the scheduler and through a server."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve_service.tasks.generate import GenerationRequest, collect, generate
from tests.generation.helpers import complete, wait_until_no_page_is_held
from tests.generation.test_windows import prompt
from tests.support import wait_until
from tests.support.gguf_files import write_gguf
from tests.support.hybrids import FAMILIES, converted, write_hybrid
from tests.support.models import InProcess
from tests.tasks.harness import Harness
from tests.tasks.test_speculation import random_request, steady_times, whole  # noqa: F401 (a fixture)

QWEN, LFM = FAMILIES


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """And a model that mostly agrees with the first."""
    folders = {name: write_hybrid(tmp_path_factory.mktemp(name), name, max_tokens=2048) for name in FAMILIES}
    return folders | {"similar": write_hybrid(tmp_path_factory.mktemp("similar"), QWEN, rope_theta=100)}


@pytest.mark.parametrize(
    ("family", "draft", "cache_bytes"), [(QWEN, None, 130_000), (QWEN, "similar", 1 << 24), (LFM, QWEN, 170_000)]
)
def test_company_the_cache_preemptions_and_guesses_change_no_bit(folders, family, draft, cache_bytes):
    draw = random.Random(f"{family} {draft}")
    requests = [random_request(draw) | {"max_tokens": draw.choice([2, 40])} for _ in range(12)]
    with Harness(max_draft_tokens=0) as plain:
        model = plain.load(folders[family])
        expected = [plain.run(whole, model, **x, cache_scope=index) for index, x in enumerate(requests)]
    with Harness(kv_cache_bytes=cache_bytes) as harness:
        model = harness.load(folders[family], draft and harness.load(folders[draft]))
        for size in 1, 6:
            for first in range(0, len(requests), size):
                together = [harness.start(whole, model, **request) for request in requests[first : first + size]]
                assert [reply.result(60) for reply in together] == expected[first : first + size]
        [generator] = harness.scheduler.generators
        assert 20 < generator.accepted_draft_tokens < generator.draft_tokens
        wait_until(lambda: not generator.batcher.allocator.held_bytes)


def test_what_later_prompts_reuse(folders):
    async def cached(context, model, tokens, max_tokens):
        fields = {"max_tokens": max_tokens, "sampling": {"logit_bias": {7: 100}, "temperature": 0}}
        return (await collect(generate(context, model, GenerationRequest({"prompt": tokens}, **fields))))[
            1
        ].cached_tokens

    with Harness() as harness:
        model, first = harness.load(folders[QWEN]), prompt(708)

        def reused(tokens, max_tokens=1):
            return harness.run(cached, model, tokens, max_tokens)

        assert reused(first, 60) == 0
        assert reused(first + [7] * 60 + prompt(20, 1)) == 752, "the next turn"
        assert reused(first) == 704, "another reply"
        assert reused(first[:-6] + prompt(30, 2)) == 688, "a template that rewrites the reply's opening"
        assert reused(first[:511] + prompt(30, 3)) == 256, "an edit"
        assert reused(first[:512] + prompt(30, 4)) == 512
        assert reused(first[:100] + prompt(60, 5)) == 0
        assert reused(first[:100] + prompt(60, 6)) == 96, "a system prompt, once two chats have parted after it"


@pytest.mark.parametrize("precision", [None, "int4"])
def test_a_full_cache_holds_the_states_too(cramped, served, folders, precision):
    bodies = [
        {"model": "hybrid", "prompt": prompt(length, seed), "max_tokens": 40, "n": n, "logprobs": 2}
        for length, seed, n in [(300, 0, 2), (270, 0, 1), (20, 2, 3), (100, 3, 1)]
    ]
    for server in (cramped, served):
        server.client.register("hybrid", opserve.from_pretrained(folders[QWEN]), precision=precision)
    alone = [complete(served, **body)["choices"] for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: complete(cramped, **body)["choices"], bodies)) == alone
    wait_until_no_page_is_held(cramped)
    assert 0 < cramped.metric("opserve_kv_cache_idle_bytes") <= cramped.metric("opserve_kv_cache_budget_bytes")
    for server in (cramped, served):
        server.client.graph("hybrid").delete()


def with_joined_matrices_and_a_drafting_layer(metadata, tensors):
    for both, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        tensors[f"blk.0.{both}.weight"] = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    own = {"block_count": 3, "nextn_predict_layers": 1, "full_attention_interval": 4}
    own["attention.recurrent_layers"] = [True, False, False]
    return metadata | {f"qwen35.{key}": x for key, x in own.items()}, tensors | {
        "blk.2.nextn.enorm.weight": np.ones(4, "f")
    }


@pytest.mark.parametrize(
    ("family", "layout"), [(QWEN, None), (QWEN, with_joined_matrices_and_a_drafting_layer), (LFM, None)]
)
def test_a_gguf_file_gives_its_folders_logits(tmp_path, folders, family, layout):
    contents = converted(folders[family])
    file = write_gguf(tmp_path / "model.gguf", *layout(*contents) if layout else contents)
    inputs = {"input_ids": [prompt(40)], "attention_mask": [[1] * 40]}
    ours, expected = (InProcess(opserve.from_pretrained(source)).run(inputs) for source in (file, folders[family]))
    np.testing.assert_allclose(ours, expected, atol=1e-4)
