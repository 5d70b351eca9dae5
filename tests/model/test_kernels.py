import pytest
import torch
import torch.nn.functional as F

from babel_lens._maths import kernels
from babel_lens._maths.kernels import ACTIVATIONS, Affine, _onednn


@pytest.fixture(autouse=True, params=["oneDNN", "plain"])
def products(request, monkeypatch):
    """Both kinds, whichever this processor would choose."""
    wanted = (torch.float32, torch.bfloat16) if request.param == "oneDNN" else ()
    monkeypatch.setattr(kernels, "FUSED", set(filter(kernels._can_fuse, wanted)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("frugal", [False, True])
def test_a_layer_and_its_gradient_are_right_in_every_precision(dtype, tolerance, frugal):
    torch.manual_seed(0)
    weight, bias, slope = torch.randn(48, 64), torch.randn(48), torch.randn(2, 5, 48)
    x = torch.randn(2, 5, 64)
    weight[:, 0] /= 500  # as in real models: a huge input that the weights all but ignore
    x[..., 0] *= 500
    kept, x = x.clone(), x.requires_grad_()
    ours, exact = Affine(weight, bias, dtype, frugal=frugal)(x).float(), F.linear(x, weight, bias)
    gradients = [torch.autograd.grad(y, x, slope)[0] for y in (ours, exact)]
    for rough, right in [(ours, exact), gradients]:
        assert (rough - right).norm() < tolerance * right.norm()
    assert torch.equal(x, kept)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_few_rows_against_large_weights_are_right_in_any_layout(rows):
    torch.manual_seed(0)
    wide, bias, slope = torch.randn(1024, 2048), torch.randn(1024), torch.randn(1, rows, 1024)
    x = torch.randn(1, rows, 1024, requires_grad=True)
    for weight in (wide[:, :1024], wide[:, :1024].contiguous(), wide[:, :1024].contiguous().T):
        ours, exact = kernels.linear(x, weight, bias), F.linear(x, weight, bias)
        gradients = [torch.autograd.grad(y, x, slope)[0] for y in (ours, exact)]
        for fast, right in [(ours, exact), gradients]:
            assert (fast - right).norm() < 1e-5 * right.norm()


@pytest.mark.parametrize("then", ACTIVATIONS)
def test_a_fused_activation_is_the_plain_one(then):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(48, 64) / 4, torch.randn(48), torch.randn(2, 5, 64)
    layer = Affine(weight, bias, torch.float32, then=then)
    expected = ACTIVATIONS[then](F.linear(x, weight, bias))
    assert torch.allclose(layer(x), expected, atol=1e-5)
    assert torch.allclose(layer(x.requires_grad_()), expected, atol=1e-5)


def test_gelu_by_a_sigmoid_is_pytorchs_own_from_tiny_to_huge_inputs():
    x = torch.logspace(-20, 20, 400) * torch.tensor([[1], [-1]])
    kept, own = x.clone(), F.gelu(x.double(), approximate="tanh").float()
    assert torch.allclose(ACTIVATIONS["gelu/tanh"](x), own, rtol=1e-6, atol=1e-7)
    assert torch.equal(x, kept)


def test_onednn_is_never_given_a_slice_with_gaps(monkeypatch):
    """GPT-2's query, key and value weights are such slices."""
    given, weight = [], torch.randn(8, 24)[:, :8]
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, w, *_: given.append(w))
    for view in (weight, weight.T):
        _onednn(torch.randn(2, 8), view, None)
    assert [w.is_contiguous() for w in given] == [True, True] and torch.equal(given[1], weight.T)
