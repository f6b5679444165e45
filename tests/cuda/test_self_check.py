"""A kernel that gives wrong results stops the start, which names it."""

import pytest
import torch

from opserve_engine import Engine, Invalid
from opserve_engine.backends.cuda import self_check


def spoil_result(result, *_):
    return result * 1.001


def spoil_out(_, out, *rest):
    out[-1, -1, -1] = torch.nan


FAULTS = {
    "activation": (self_check, "activate", spoil_result),
    "norm": (self_check, "norm", spoil_result),
    "rotary embedding": (self_check, "rotate", spoil_result),
    "product": (self_check, "multiply", spoil_result),
    "attention": (self_check.fused_attention, "forward", lambda _, given, out, *rest: out.mul_(1.001)),
    "attention's gradient": (self_check.fused_attention, "backward", lambda *given: given[-1][1].neg_()),
    "paged attention": (self_check.paged_attention, "attend", spoil_out),
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "check", self_check.check.__wrapped__)


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_wrong_kernel_is_named(kernel, monkeypatch):
    module, name, spoil = FAULTS[kernel]
    run = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **options: spoil(run(*given, **options), *given))
    with pytest.raises(Invalid, match=f"cannot be used: the kernel for {kernel} in float32 differs from PyTorch"):
        Engine("cuda")


def test_a_replay_that_keeps_its_first_result_is_named(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "record", lambda work: work().copy)
    with pytest.raises(Invalid, match="CUDA graph"):
        Engine("cuda")
