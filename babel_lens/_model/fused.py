"""A lean copy of a model's blocks: no hook points, and fused kernels.

It covers the GPT-2, GPT-NeoX and Llama layouts, on one device and not in half precision. `Runner`
uses it only after it has matched the model's own blocks in a reference pass. A new family needs
nothing here: its own blocks run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._maths.kernels import Affine
from babel_lens._model.model import LanguageModel, Norm, write_sites

WriteEdit = Callable[[str, Tensor], Tensor]  # (hook name, what a module writes) -> what is added

FAMILIES = ("gpt2", "gptneox", "llama", "")  # the last is a HookedTransformer built by hand
STRETCHED = ("use_dynamic_ntk_rope", "use_NTK_by_parts_rope", "use_yarn_rope")
ACTIVATIONS = {
    "gelu": "gelu/none",
    "gelu_new": "gelu/tanh",
    "gelu_fast": "gelu/tanh",
    "gelu_pytorch_tanh": "gelu/tanh",
    "relu": "relu",
    "silu": "swish",
}


def _parameter(module: Any, *names: str) -> Tensor | None:
    found = (getattr(module, name, None) for name in names)
    return next((value.detach() for value in found if isinstance(value, Tensor)), None)


@dataclass(frozen=True)
class Rotary:
    width: int
    base: float

    @classmethod
    def of(cls, lm: LanguageModel) -> "Rotary | None":
        cfg = lm.model.cfg
        if cfg.positional_embedding_type != "rotary":
            return None
        if not lm.is_bridge:
            return cls(cfg.rotary_dim, cfg.rotary_base)
        rope = lm.model.original_model.config.rope_parameters
        return cls(int(cfg.d_head * rope.get("partial_rotary_factor", 1)), rope["rope_theta"])

    def __call__(
        self, x: Float[Tensor, "batch head pos d_head"], positions: Int[Tensor, "batch pos"]
    ) -> Tensor:
        rates = self.base ** -(torch.arange(0, self.width, 2, device=x.device) / self.width)
        angle = positions[:, None, :, None] * rates
        cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
        a, b, rest = x.split([self.width // 2, self.width // 2, x.shape[-1] - self.width], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class Block:
    """One block. Products run in `dtype`; the stream keeps its own."""

    def __init__(self, lm: LanguageModel, index: int, dtype: torch.dtype, frugal: bool) -> None:
        cfg, source = lm.model.cfg, lm.model.blocks[index]
        attn, mlp = source.attn, source.mlp
        self.sites = write_sites(index)
        self.parallel = bool(cfg.parallel_attn_mlp)
        self.rotary = Rotary.of(lm)
        self.norm_attn, self.norm_mlp = (
            Norm.of(lm, ln, lm.device) for ln in (source.ln1, source.ln2)
        )
        self.d_head, layer = cfg.d_head, partial(Affine, dtype=dtype, frugal=frugal)
        self.qkv = [
            layer(rearrange(weight, "head d_model d_head -> (head d_head) d_model"), bias)
            for weight, bias in [(attn.W_Q, attn.b_Q), (attn.W_K, attn.b_K), (attn.W_V, attn.b_V)]
        ]
        self.attn_out = layer(attn.W_O.flatten(0, 1).T, attn.b_O)
        gate, activation = _parameter(mlp, "W_gate"), ACTIVATIONS[cfg.act_fn]
        self.gate = None if gate is None else layer(gate.T, None, then=activation)
        self.mlp_in = layer(mlp.W_in.T, mlp.b_in, then="none" if self.gate else activation)
        self.mlp_out = layer(mlp.W_out.T, mlp.b_out)

    def __call__(
        self,
        x: Float[Tensor, "batch pos d_model"],
        mask: Bool[Tensor, "batch all_pos"] | None = None,
        edit: WriteEdit | None = None,
        past: list[Tensor] | None = None,
        inner: WriteEdit = lambda part, values: values,
        only: Int[Tensor, "batch"] | None = None,
    ) -> Float[Tensor, "batch pos d_model"]:
        """`past` holds earlier columns' keys and values, and takes these. `mask` covers both.

        The attention's "q", "k", "v" and "z" pass through `inner`. With `only`, one column of each
        row, nothing is written at the others, which saves three quarters of the work.
        """
        start = past[0].shape[2] if past else 0
        columns = torch.arange(start + x.shape[1], device=x.device)
        positions = columns[None] if mask is None else mask.cumsum(1) - 1
        q, k, v = map(inner, "qkv", self._project(x, positions[:, start:]))
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        if past is not None:
            past[:] = k, v
        if not start and (mask is None or mask.all()):
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            own, real = columns[start:, None], True if mask is None else mask[:, None, None]
            # A pad attends to itself, so that no row of the softmax is empty.
            allowed = (columns <= own) & real | (columns == own)
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)
        z = inner("z", mixed.transpose(1, 2)).flatten(2)
        if only is None:
            return self._write(x, self.attn_out(z), edit)
        at = torch.arange(len(x), device=x.device), only
        return x.index_put(at, self._write(x[at], self.attn_out(z[at])))

    def memory(self, x: Float[Tensor, "batch pos d_model"]) -> tuple[Tensor, Tensor]:
        """The keys and values of a clean pass."""
        return self._project(x, torch.arange(x.shape[1], device=x.device)[None])[1:]

    def branch(
        self,
        x: Float[Tensor, "batch push d_model"],
        positions: Int[Tensor, "batch push"],
        memory: tuple[Tensor, Tensor],
        edit_write: Callable[[Tensor], Tensor] | None = None,
    ) -> Float[Tensor, "batch push d_model"]:
        """Many alternative states at once. Each sees the clean tokens before it, and itself."""
        (q, k, v), (keys, values) = self._project(x, positions), memory
        q = q * q.shape[-1] ** -0.5
        later = torch.arange(keys.shape[2], device=x.device) >= positions[:, None, :, None]
        scores = [(q @ keys.mT).masked_fill_(later, -torch.inf), (q * k).sum(-1, keepdim=True)]
        weights = torch.cat(scores, -1).softmax(-1)
        mixed = weights[..., :-1] @ values + weights[..., -1:] * v
        write = self.attn_out(mixed.transpose(1, 2).flatten(2))
        return self._write(x, edit_write(write) if edit_write else write)

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.norm_attn(x)
        q, k, v = (layer(x).unflatten(-1, (-1, self.d_head)).transpose(1, 2) for layer in self.qkv)
        if self.rotary:
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        if (group := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return q, k, v

    def _write(self, x: Tensor, attention: Tensor, edit: WriteEdit | None = None) -> Tensor:
        middle = x + (edit(self.sites[0], attention) if edit else attention)
        normed = self.norm_mlp(x if self.parallel else middle)
        hidden = self.mlp_in(normed)
        write = self.mlp_out(self.gate(normed) * hidden if self.gate else hidden)
        return middle + (edit(self.sites[1], write) if edit else write)


def replicate(lm: LanguageModel, dtype: torch.dtype) -> list[Block] | None:
    """The copy, or None for a layout that it does not cover."""
    # Windows and stretched rotations would pass a short check, and then differ on long text.
    rope = (getattr(lm.config, "rope_parameters", None) or {}).get("rope_type", "default")
    is_stretched = rope != "default" or any(getattr(lm.config, key, None) for key in STRETCHED)
    is_plain = all(w.device == lm.device and w.dtype.itemsize >= 4 for w in lm.model.parameters())
    if lm.family not in FAMILIES or lm.window or is_stretched or not is_plain or lm.foreign_code():
        return None
    try:
        with torch.no_grad():
            frugal = lm.is_large
            return [Block(lm, index, dtype, frugal) for index in range(lm.n_layers)]
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return None
