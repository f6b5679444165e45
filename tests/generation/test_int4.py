"""A text model in int4 needs nothing but the flag."""

import numpy as np
import pytest

import opserve
from tests.generation.helpers import complete
from tests.support.models import write_bert


def test_a_generator_is_near_its_float32_and_says_what_it_keeps(served):
    served.push("int4", precision="int4")
    ids = np.random.default_rng(0).integers(4, 400, (2, 100))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    logits = (served.client.run(name, inputs)["logits"].astype(float) for name in ("llama", "int4"))
    exact, found = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in logits)
    assert 0.01 < (np.exp(exact) * (exact - found)).sum(-1).mean() < 0.08
    plan = served.client.explain("int4", inputs)
    assert {"int4", "int8"} <= {step.get("precision") for step in plan["steps"]}
    assert "stay in int8" in plan["notes"][0]
    scores = complete(served, model="int4", prompt=ids[0].tolist(), max_tokens=1, logprobs=0)["choices"][0]["logprobs"]
    assert scores["token_logprobs"] == pytest.approx([found[0, -1].max()], abs=0.1)


@pytest.mark.parametrize("task", ["embed", "rerank", "classify", "tag"])
def test_an_encoder_takes_it_too(served, task):
    graph = opserve.from_pretrained(write_bert(served.folder / task, task, width=64, dtype="float16"))
    ids = np.random.default_rng(0).integers(5, 200, (8, 30))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    [exact], [found] = (
        served.client.register(f"{task}-{x}", graph, precision=x).run(inputs).values() for x in (None, "int4")
    )
    assert 0.01 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.25
    for precision in None, "int4":
        served.client.graph(f"{task}-{precision}").delete()


def test_a_graph_with_no_tokenizer_is_refused(served):
    g = opserve.Graph()
    g.output("y", g.input("x", "float32", ["rows", 64]) @ np.ones((64, 64), np.float32))
    with pytest.raises(opserve.Invalid, match="no tokenizer"):
        served.client.register("plain", g, precision="int4")
