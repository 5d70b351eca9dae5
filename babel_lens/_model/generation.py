"""Generation under hooks, the same on both hosts."""

import torch
from jaxtyping import Int
from torch import Tensor

from babel_lens._maths.stats import whole_number
from babel_lens._model.model import Hooks, LanguageModel, Model
from babel_lens._model.text import Prompts
from babel_lens._model.watching import Watch, resolve
from babel_lens.errors import BabelError


@torch.no_grad()
def generate(
    model: Model,
    prompt: Prompts,
    hooks: Hooks | None = None,
    *,
    mask: Tensor | None = None,
    max_new_tokens: int = 30,
    temperature: float = 0,
    top_k: int | None = None,
    seed: int | None = None,
    stop_at_eos: bool | None = None,
) -> Int[Tensor, "batch pos"]:
    """The ids of `prompt`, and up to `max_new_tokens` more that `model` writes under `hooks`.

    `prompt` is a string, a chat's messages, a list of either, or ids padded on the left with their
    `mask`. Above a `temperature` of 0 it samples from the `top_k` tokens: with `seed`, or else from
    PyTorch's own random state. With `stop_at_eos`, which is the default for a model that has a chat
    template, a row ends with its text or its turn, and is filled up with end-of-text tokens.

    `model.generate` inside `model.hooks` does the same, except that a HookedTransformer's takes no
    mask and hides the tokens from hooks that need them.
    """
    lm = LanguageModel(model)
    lm.require_no_dropout()
    tokens, real = lm.batch(prompt, mask)
    max_new_tokens = whole_number(max_new_tokens, "max_new_tokens", least=1)
    top_k = None if top_k is None else min(whole_number(top_k, "top_k", least=1), lm.n_vocab)
    if not temperature >= 0:
        raise BabelError(f"temperature must be a number from 0, not {temperature!r}.")
    if not real[:, -1].all():
        raise BabelError("Generation continues from the last column, so pad on the left.")
    if tokens.shape[1] + max_new_tokens > lm.n_ctx:
        raise lm.too_long(f"{tokens.shape[1]:,} tokens and {max_new_tokens:,} new ones")
    stops = lm.has_turns if stop_at_eos is None else stop_at_eos
    ends = lm.end_tokens if stops else []
    if stop_at_eos and not ends:
        raise BabelError(f"{lm.name} has no token that ends a text.")
    watch = Watch(resolve(model.hook_dict, hooks or []), real)
    with torch.random.fork_rng(enabled=seed is not None), model.hooks(fwd_hooks=watch.hooks):
        if seed is not None:
            torch.manual_seed(whole_number(seed, "seed", least=None) % 2**64)
        if lm.is_bridge:
            tokens = model.generate(
                tokens,
                attention_mask=real.long(),
                max_new_tokens=max_new_tokens,
                do_sample=bool(temperature),
                temperature=temperature or 1,
                top_k=top_k,
                stop_at_eos=bool(ends),
                eos_token_id=ends or None,
                verbose=False,
            )
        else:
            tokens = _continue(model, tokens, real.long(), max_new_tokens, temperature, top_k, ends)
    watch.require_all_fired()
    return tokens


def _continue(
    model: Model,
    tokens: Tensor,
    mask: Tensor,
    count: int,
    temperature: float,
    top_k: int | None,
    ends: list[int],
) -> Tensor:
    """A HookedTransformer's own loop would not fire hook_embed."""
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
    from transformer_lens.utilities import sample_logits

    cache = TransformerLensKeyValueCache.init_cache(model.cfg, tokens.device, len(tokens))
    new, done = tokens, torch.zeros_like(tokens[:, :1], dtype=torch.bool)
    for _ in range(count):
        logits = model(new, attention_mask=mask, past_kv_cache=cache)[:, -1]
        new = sample_logits(logits, top_k=top_k, temperature=temperature)[:, None].to(tokens)
        new = new.masked_fill(done, ends[0]) if ends else new
        tokens, mask = torch.cat([tokens, new], 1), torch.ones_like(new)
        done |= torch.isin(new, new.new_tensor(ends))
        if done.all():
            break
    return tokens
