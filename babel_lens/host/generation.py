"""Generation under hooks, the same on both hosts."""

import torch
from jaxtyping import Int
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.host.batch import announce
from babel_lens.host.model import Host, Model
from babel_lens.host.runner import Hooks


@torch.no_grad()
def generate(
    model: Model,
    prompt: str | Tensor,
    hooks: Hooks | None = None,
    *,
    mask: Tensor | None = None,
    max_new_tokens: int = 30,
    temperature: float = 0,
    top_k: int | None = None,
    seed: int = 0,
) -> Int[Tensor, "batch pos"]:
    """The prompt's ids and exactly `max_new_tokens` more; greedy at temperature 0.

    `model.generate` inside `model.hooks` does the same, except that a HookedTransformer's takes no
    mask and hides the tokens from hooks that need them. There this runs whole passes instead.

    `prompt` is a string, or ids padded on the left with their `mask`. `hooks` edit `model` at every
    step. Above a `temperature` of 0 it samples, from the `top_k` tokens and with `seed`.
    """
    host = Host(model)
    tokens = host.tokens(prompt)
    real = host.mask(mask, tokens).long()
    if max_new_tokens < 1 or not temperature >= 0 or (top_k is not None and top_k < 1):
        raise BabelError("Ask for at least one new token, a temperature from 0 and a top_k from 1.")
    if not real[:, -1].all():
        raise BabelError("Generation continues from the last column, so pad on the left.")
    if tokens.shape[1] + max_new_tokens > host.n_ctx:
        raise host.too_long(f"{tokens.shape[1]:,} tokens and {max_new_tokens:,} new ones")
    top_k = top_k and min(top_k, host.n_vocab)
    with torch.random.fork_rng(), model.hooks(fwd_hooks=hooks or []), announce(real, grows=True):
        torch.manual_seed(seed % 2**64)
        if host.is_bridge:
            return model.generate(
                tokens,
                attention_mask=real,
                max_new_tokens=max_new_tokens,
                do_sample=temperature > 0,
                temperature=temperature or 1,
                top_k=top_k,
                stop_at_eos=False,
                verbose=False,
            )
        from transformer_lens.utilities import sample_logits

        for _ in range(max_new_tokens):
            logits = model(tokens, attention_mask=real)[:, -1]
            new = sample_logits(logits, top_k=top_k, temperature=temperature)[:, None]
            tokens, real = torch.cat([tokens, new], 1), torch.cat([real, torch.ones_like(new)], 1)
        return tokens
