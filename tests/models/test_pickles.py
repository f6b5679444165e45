"""Weights that are only in PyTorch's own files."""

import json
import os

import numpy as np
import pytest

import opserve
from tests.support.models import InProcess, write_bert

torch = pytest.importorskip("torch")

import safetensors.torch  # noqa: E402

pytestmark = pytest.mark.model

TEXTS = ["the cat sat on the mat", "hello"]


@pytest.mark.parametrize("layout", ["whole", "sharded", "before 1.6"])
def test_they_give_the_bits_that_safetensors_give(tmp_path, layout):
    file = write_bert(tmp_path) / "model.safetensors"
    weights = {name: x.bfloat16() for name, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(weights, file)
    expected = InProcess(opserve.from_pretrained(tmp_path))(TEXTS)
    file.unlink()
    weights = {name: torch.nn.Parameter(x.t().contiguous().t()) for name, x in weights.items()}
    weights |= {"embeddings.position_ids": torch.arange(9).expand(1, -1), "step": torch.tensor(3), "epoch": 1}
    if layout == "sharded":
        shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
        for shard in set(shards.values()):
            torch.save({name: x for name, x in weights.items() if shards[name] == shard}, tmp_path / shard)
    else:
        torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "whole")
    np.testing.assert_array_equal(InProcess(opserve.from_pretrained(tmp_path))(TEXTS), expected)


def test_code_in_one_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (write_bert(tmp_path) / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(opserve.Invalid, match=r"pytorch_model\.bin is not a whole file of plain tensors"):
        opserve.from_pretrained(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_release_of_pytorch_that_would_run_it_is_refused(tmp_path, monkeypatch):
    (write_bert(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1+cpu"))
    with pytest.raises(opserve.Invalid, match=r"PyTorch 2\.6 or later, which is at 2\.5\.1"):
        opserve.from_pretrained(tmp_path)
