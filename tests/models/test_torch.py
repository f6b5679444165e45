"""PyTorch's tensors as inputs, and the autograd bridge against PyTorch's own gradients."""

import ml_dtypes
import numpy as np
import pytest

import opserve

torch = pytest.importorskip("torch")

from opserve.torch import function  # noqa: E402

pytestmark = pytest.mark.model


def test_torch_tensors_go_in(client):
    x = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    assert client.ops.neg(x).tolist() == (-x).tolist()
    out = client.ops.neg(x.bfloat16())
    assert out.dtype == ml_dtypes.bfloat16 and out.tolist() == (-x).tolist()
    assert client.ops.concat([x, x], 0).shape == (6, 2)


@pytest.mark.parametrize("registered", [False, True])
def test_a_remote_graph_takes_part_in_autograd(client, registered):
    g = opserve.Graph()
    hidden = g.input("x", "float64", ["n", 3])[g.input("rows", "int64", [2])] @ g.constant("w", np.zeros((3, 4)))
    g.output("a", g.softmax(hidden))
    g.output("b", g.tanh(hidden))
    remote = function(client, client.register("sdk-torch", g) if registered else g)

    torch.manual_seed(0)
    x, w = (torch.randn(3, size, dtype=torch.float64, requires_grad=True) for size in (3, 4))
    rows = torch.tensor([2, 0])
    a, b = remote(x=x, rows=rows, w=w)
    hidden = x[rows] @ w
    got = torch.autograd.grad((a * b).sum(), [x, w])
    torch.testing.assert_close(got, torch.autograd.grad((hidden.softmax(-1) * hidden.tanh()).sum(), [x, w]))
    assert torch.autograd.gradcheck(lambda w: remote(x=x.detach(), rows=rows, w=w)[0], [w])


def test_one_output_may_be_named_without_a_list(client):
    g = opserve.Graph()
    g.output("y", -g.name("doubled", 2 * g.input("x", "float32", [2])))
    assert function(client, g, "doubled")(x=torch.ones(2)).tolist() == [2, 2]
