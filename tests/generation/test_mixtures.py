"""A mixture of experts keeps the promises that a dense model does."""

import random
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import safetensors.numpy

import opserve
from opserve_engine import Engine
from opserve_engine.generation import Chunk, Decoder
from opserve_service.scheduler.generation.step_times import StepTimes
from tests.engine.checks import assert_same_bits
from tests.generation import test_hybrids
from tests.generation.helpers import CONTEXT, complete, wait_until_no_page_is_held
from tests.generation.test_same_bits import random_request
from tests.gguf_import.test_models import TEXTS
from tests.support.gguf_files import write_gguf
from tests.support.mixtures import EXPERTS, INNER, USED, WIDTH, random_stacks, write_mixture
from tests.support.models import InProcess, change, write_files
from tests.tasks.test_speculation import steady_times  # noqa: F401 (a fixture)


@pytest.fixture(scope="module")
def stacks():
    return random_stacks()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stacks):
    write_mixture(folder := tmp_path_factory.mktemp("mixture"), stacks, "bfloat16", max_tokens=CONTEXT)
    return folder


def decoder_of(folder, precision, engine):
    form = {key: value for key, value in opserve.from_pretrained(folder).to_dict().items() if key != "text"}
    return Decoder(engine.compile(form, precision=precision))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_logits_do_not_depend_on_chunks_or_threads(folder, precision):
    tokens, pages = random.Random(0).choices(range(4, 400), k=70), range(5)
    one, three = (decoder_of(folder, precision, Engine(threads=threads)) for threads in (1, 3))
    whole, cache = one.step(one.cache(5), [Chunk(tokens, 0, pages, 70)]), three.cache(5)
    for start, end in (0, 1), (1, 2), (2, 7), (7, 70):  # five at once, as when guesses are checked
        assert_same_bits(three.step(cache, [Chunk(tokens[start:end], start, pages, end - start)]), whole[start:end])


def test_a_step_is_expected_to_read_and_multiply_only_the_experts_of_its_tokens(folder):
    decoder, expert = decoder_of(folder, None, Engine(threads=1)), 3 * INNER * WIDTH  # weights, of 2 bytes each
    everything, unread = sum(decoder.weights().values()), 2 * (EXPERTS - USED) * 2 * expert
    assert [decoder.bytes_read(1), decoder.bytes_read(1000)] == [everything - unread, everything]
    assert decoder.bytes_read(2) == everything - unread * (EXPERTS - USED) / EXPERTS
    assert decoder.bind(decoder.cache(1), [Chunk([5], 0, [0])]).flops < everything - unread

    times = StepTimes(lambda tokens: 10**4 * decoder.bytes_read(tokens))  # as for a model of a real size
    assert times(4) / times(1) == pytest.approx(decoder.bytes_read(4) / decoder.bytes_read(1), rel=0.05)


def test_with_recurrent_layers_neither_company_nor_guesses_change_a_bit(tmp_path, stacks):
    write_mixture(tmp_path, stacks, is_hybrid=True, max_tokens=CONTEXT)
    check = test_hybrids.test_company_the_cache_preemptions_and_guesses_change_no_bit
    check({"mixture": tmp_path}, "mixture", "mixture", 1 << 24)


def test_a_reply_is_the_same_alone_batched_cached_and_preempted(cramped, folder):
    cramped.client.register(name := "mixture", opserve.from_pretrained(folder), precision="int4")
    draw = random.Random(0)
    requests = [random_request(draw, [name]) | {"max_tokens": 60} for _ in range(6)]
    alone = [complete(cramped, **request)["choices"] for request in requests]
    before = {key: cramped.metric(f"opserve_{key}_total") for key in ("preemptions", "cached_tokens")}
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(lambda request: complete(cramped, **request)["choices"], 2 * requests)) == 2 * alone
    wait_until_no_page_is_held(cramped)
    assert all(cramped.metric(f"opserve_{key}_total") > count for key, count in before.items())


@pytest.mark.parametrize(("is_hybrid", "joined"), [(False, False), (True, True)])
def test_a_gguf_file_has_its_folders_logits_and_keeps_its_blocks(tmp_path, stacks, is_hybrid, joined):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = {key: gguf.quantize(x, kind) for key, x in stacks.items() if "router" not in key}
    rounded = stacks | {key: gguf.dequantize(x, kind) for key, x in blocks.items()}
    metadata, tensors = write_mixture(tmp_path, rounded, is_hybrid=is_hybrid)
    for layer in range(2 * joined):
        blocks[layer, "gate_up"] = np.concatenate([blocks.pop((layer, part)) for part in ("gate", "up")], 1)
    tensors |= {f"blk.{layer}.ffn_{part}_exps.weight": (x, "Q4_0") for (layer, part), x in blocks.items()}
    graph = opserve.from_pretrained(write_gguf(tmp_path / "model.gguf", metadata, tensors))

    original, engine = InProcess(opserve.from_pretrained(tmp_path)), Engine(threads=2)
    model = engine.compile({key: x for key, x in graph.to_dict().items() if key != "text"}, precision="float32")
    inputs = original.tokens(TEXTS[:1])
    np.testing.assert_allclose(engine.run(model, inputs)["logits"], original.run(inputs), rtol=1e-4, atol=1e-4)
    assert sum(model.weights().values()) < (tmp_path / "model.gguf").stat().st_size * 1.2


@pytest.mark.parametrize(
    ("lost", "settings", "message"),
    [
        ("model.layers.1.mlp.experts.7.up_proj.weight", {}, "lacks the weight layers.1.mlp.experts.7.up_proj.weight"),
        ("", {"num_experts_per_tok": 33}, "each token 33 experts, but layers.0.mlp.gate has only 32"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_as_it_is_read(tmp_path, stacks, lost, settings, message):
    write_mixture(tmp_path, stacks)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    write_files(tmp_path, {"model.safetensors": {name: x for name, x in weights.items() if name != lost}})
    with pytest.raises(opserve.Invalid, match=message):
        opserve.from_pretrained(change(tmp_path, "config.json", **settings))
