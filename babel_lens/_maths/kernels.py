"""The matrix products that the fast paths share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Product = Callable[[Tensor], Tensor]


def _gelu_tanh(x: Tensor) -> Tensor:
    """On a CPU, PyTorch's own takes three times as long as the same function of a sigmoid."""
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    gate = torch.addcmul(x.new_ones(()), x, x, value=0.044715).mul_(x)
    return gate.mul_((8 / torch.pi) ** 0.5).sigmoid_().mul_(x)


ACTIVATIONS: dict[str, Product] = {  # by oneDNN's names
    "none": lambda x: x,
    "gelu/none": F.gelu,
    "gelu/tanh": _gelu_tanh,
    "relu": F.relu,
    "swish": F.silu,
}


def _works(private_call: Callable[[], object]) -> bool:
    """PyTorch may rename or drop any of these, and then the plain product serves."""
    try:
        return private_call() is not False
    except (AttributeError, RuntimeError, TypeError):
        return False


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, then: str = "none") -> Tensor:
    if not (weight.is_mkldnn or weight.T.is_contiguous()):
        weight = weight.contiguous()  # on a slice with gaps, oneDNN is a thousand times slower
    name, _, variant = then.partition("/")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, name, [], variant)


def _pack(weight: Tensor) -> Tensor:
    """A copy, laid out as oneDNN would otherwise lay it out for every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)


def _can_fuse(dtype: torch.dtype) -> bool:
    eye = torch.eye(2, device="cpu", dtype=dtype)
    return _works(lambda: [_onednn(eye, _pack(eye), None, then) for then in ACTIVATIONS])


# PyTorch sends float32 products to MKL, which leaves AMD's AVX-512 unused and so runs at under half
# oneDNN's rate. Without AVX-512, MKL is the faster, by a sixth, and needs no copy of the weights.
# For a few rows against large weights, though, oneDNN is up to three times as fast there too.
_CPU = torch.backends.cpu.get_cpu_capability()
FUSED = set(filter(_can_fuse, (torch.float32, torch.bfloat16) if _CPU == "AVX512" else ()))
FEW_ROWS = 32 if _CPU == "AVX2" and _can_fuse(torch.float32) else 0
LARGE_WEIGHT = 2**19


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (x.is_cpu and x.numel() and weight.numel()) or weight.requires_grad:
        return False
    is_thin = x.numel() <= FEW_ROWS * x.shape[-1] and weight.numel() >= LARGE_WEIGHT
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()  # others would be copied
    return x.dtype in FUSED or (is_thin and is_dense and x.dtype == torch.float32)


@contextmanager
def no_autocast() -> Iterator[None]:
    with ExitStack() as undo:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Undo what a caller may have switched on for speed: autocast, TF32 and inference mode."""
    had_grad, cuda = torch.is_grad_enabled(), torch.backends.cuda.matmul
    settings: list[tuple[object, str, object]] = [(cuda, "allow_tf32", False)]
    if hasattr(cuda, "fp32_precision"):  # from PyTorch 2.9, where the CPU has such a setting too
        cpu = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        settings = [(one, "fp32_precision", "ieee") for one in (cuda, cpu)]
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(had_grad))
        undo.enter_context(no_autocast())
        for backend, name, exact in settings:
            undo.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, exact)
        yield


def affine(x: Tensor, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None) -> Tensor:
    """In ordinary operations, which `torch.func` can see into, and in the weight's precision.

    It avoids `F.linear`, which on MPS has given wrong results for a transposed weight.
    """
    product = x.to(weight.dtype) @ weight.T
    return product if bias is None else product + bias


class _Frozen(torch.autograd.Function):
    """A product that autograd cannot see into, with the one that carries its gradient back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, back: Product) -> Tensor:
        ctx.back = back
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.back(grad), None, None


def linear(
    x: Float[Tensor, "... d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, "d_out"] | None = None,
) -> Float[Tensor, "... d_out"]:
    """The same as `affine`, as fast as the processor allows. It is for loops, not for hooks."""
    x = x.to(weight.dtype)
    if _suits_onednn(x, weight):
        x, product = x.contiguous(), partial(_onednn, weight=weight, bias=bias)
        if not torch.is_grad_enabled():
            return product(x)
        return _Frozen.apply(x, product, partial(linear, weight=weight.T))
    return F.linear(x, weight, bias) if x.is_cpu else affine(x, weight, bias)


def gram(left: Float[Tensor, "n a"], right: Float[Tensor, "n b"]) -> Float[Tensor, "a b"]:
    """left^T right, returned on the CPU in float64 so that it can be summed safely."""
    return linear(left.T, right.T).cpu().double()


class Affine:
    """A layer with fixed weights, whose products run in `dtype`, and `then` an activation.

    It makes faster copies of its weights when it first needs them, unless it must be `frugal`.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        then: str = "none",
        frugal: bool = False,
    ) -> None:
        self.weight, self.dtype, self.then, self.frugal = weight.detach(), dtype, then, frugal
        self.bias = None if bias is None else bias.detach().flatten().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return ACTIVATIONS[self.then](_Frozen.apply(x, self._product, self.back))
        return self._product(x, self.then)

    def back(self, x: Tensor) -> Tensor:
        """The product with the transposed weights."""
        return self._transposed(x)

    def _product(self, x: Tensor, then: str = "none") -> Tensor:
        is_fused = x.is_cpu and self.dtype in FUSED and x.numel()
        if self.frugal:
            weight = self.weight.to(self.dtype)
        else:
            weight = self._packed if is_fused else self._short
        if is_fused:
            return _onednn(x.to(self.dtype).contiguous(), weight, self.bias, then)
        return ACTIVATIONS[then](linear(x, weight, self.bias))

    @cached_property
    def _packed(self) -> Tensor:
        return _pack(self.weight.to(self.dtype))

    @cached_property
    def _short(self) -> Tensor:
        return self.weight.to(self.dtype)

    @cached_property
    def _transposed(self) -> "Affine":
        return Affine(self.weight.T, None, self.dtype, frugal=self.frugal)


def rough_dtype(device: torch.device) -> torch.dtype:
    """For passes that only yield gradients: bfloat16 where the hardware makes it fast."""
    if device.type == "cuda":  # before Ampere, bfloat16 is only emulated
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
    has_it = device.type == "cpu" and _works(lambda: torch.cpu._is_avx512_bf16_supported())
    return torch.bfloat16 if has_it else torch.float32
