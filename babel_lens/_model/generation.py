"""Generation under hooks, the same on both hosts."""

import torch
from jaxtyping import Int
from torch import Tensor

from babel_lens._model.model import Hooks, LanguageModel, Model, Prompts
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
    seed: int = 0,
    stop_at_eos: bool = False,
) -> Int[Tensor, "batch pos"]:
    """The ids of `prompt`, and `max_new_tokens` more that `model` writes under `hooks`.

    `prompt` is a string, a chat's messages, a list of either, or ids padded on the left with their
    `mask`. Above a `temperature` of 0 it samples, from the `top_k` tokens and with `seed`. With
    `stop_at_eos`, a row ends with its text or its turn, and is filled up with end-of-text tokens.

    `model.generate` inside `model.hooks` does the same, except that a HookedTransformer's takes no
    mask and hides the tokens from hooks that need them.
    """
    lm = LanguageModel(model)
    lm.require_no_dropout()
    tokens, real = lm.batch(prompt, mask)
    if max_new_tokens < 1 or not temperature >= 0 or (top_k is not None and top_k < 1):
        raise BabelError("Ask for at least one new token, a temperature from 0 and a top_k from 1.")
    if not real[:, -1].all():
        raise BabelError("Generation continues from the last column, so pad on the left.")
    if tokens.shape[1] + max_new_tokens > lm.n_ctx:
        raise lm.too_long(f"{tokens.shape[1]:,} tokens and {max_new_tokens:,} new ones")
    top_k, ends = top_k and min(top_k, lm.n_vocab), _ends(lm) if stop_at_eos else []
    watch = Watch(resolve(model.hook_dict, hooks or []), real)
    with torch.random.fork_rng(), model.hooks(fwd_hooks=watch.hooks):
        torch.manual_seed(seed % 2**64)
        if lm.is_bridge:
            tokens = model.generate(
                tokens,
                attention_mask=real.long(),
                max_new_tokens=max_new_tokens,
                do_sample=temperature > 0,
                temperature=temperature or 1,
                top_k=top_k,
                stop_at_eos=stop_at_eos,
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


def _ends(lm: LanguageModel) -> list[int]:
    """The end-of-text token, and the special token that the chat template ends an answer with."""
    tokenizer, mark = lm.tokenizer, "\N{SECTION SIGN}"
    ends = [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
        after = lm.encode(lm.render(chat).rpartition(mark)[2]).tolist()
        ends += [token for token in after if token in tokenizer.added_tokens_decoder][:1]
    if not (ends := [end for end in dict.fromkeys(ends) if end is not None]):
        raise BabelError(f"The tokenizer of {lm.name} has no token that ends a text.")
    return ends
