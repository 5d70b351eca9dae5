"""Generation under hooks, the same on both hosts."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from babel_lens._maths.stats import whole_number
from babel_lens._model.call import announce
from babel_lens._model.model import Hooks, LanguageModel, Model
from babel_lens._model.runner import Runner
from babel_lens._model.text import Prompts
from babel_lens._model.watching import Watch, resolve
from babel_lens.errors import BabelError

Step = Callable[[Tensor, Tensor], Tensor]  # all tokens so far, and their mask -> the next logits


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
    # The package's own loops pass a Runner, for its fused copy.
    lm = model.lm if isinstance(model, Runner) else LanguageModel(model)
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
    watch = Watch(resolve(lm.model.hook_dict, hooks or []), real)
    loop = partial(_continue, tokens, real, max_new_tokens, temperature, top_k, ends)
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(whole_number(seed, "seed", least=None) % 2**64)
        if isinstance(model, Runner) and (step := _fused_step(model, watch.hooks, real.shape[1])):
            tokens = loop(step)
        elif not lm.is_bridge:
            with lm.model.hooks(fwd_hooks=watch.hooks):
                tokens = loop(_hooked_step(lm, len(tokens)))
        else:
            with lm.model.hooks(fwd_hooks=watch.hooks):
                tokens = lm.model.generate(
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
    watch.require_all_fired()
    return tokens


def written_mask(
    lm: LanguageModel, tokens: Int[Tensor, "batch all_pos"], mask: Bool[Tensor, "batch pos"]
) -> Bool[Tensor, "batch all_pos"]:
    """Of what `generate` makes, by default, of a prompt with `mask`: False after a row's end."""
    new = tokens[:, mask.shape[1] :]
    is_end = torch.isin(new, new.new_tensor(lm.end_tokens if lm.has_turns else []))
    return torch.cat([mask, is_end.cumsum(1) == is_end], 1)


def _continue(
    tokens: Tensor,
    mask: Tensor,
    count: int,
    temperature: float,
    top_k: int | None,
    ends: list[int],
    step: Step,
) -> Tensor:
    from transformer_lens.utilities import sample_logits

    done = torch.zeros_like(mask[:, :1])
    for _ in range(count):
        new = sample_logits(step(tokens, mask), top_k=top_k, temperature=temperature)[:, None]
        new = new.to(tokens).masked_fill(done, ends[0] if ends else 0)
        tokens, mask = torch.cat([tokens, new], 1), torch.cat([mask, torch.ones_like(done)], 1)
        done |= torch.isin(new, new.new_tensor(ends))
        if done.all():
            break
    return tokens


def _hooked_step(lm: LanguageModel, rows: int) -> Step:
    """A HookedTransformer's own loop would not fire hook_embed."""
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    cache = TransformerLensKeyValueCache.init_cache(lm.model.cfg, lm.device, rows)

    def step(tokens: Tensor, mask: Tensor) -> Tensor:
        new = slice(cache.entries[0].past_keys.shape[1], None)
        logits = lm.model(tokens[:, new], attention_mask=mask[:, new].long(), past_kv_cache=cache)
        return logits[:, -1]

    return step


def _fused_step(runner: Runner, hooks: Hooks, prompt_width: int) -> Step | None:
    """None unless there is a fused copy, and every hook is at a boundary."""
    lm, sites = runner.lm, list(map(runner.lm.site, runner.lm.boundaries))
    if runner.attached or any(name not in sites for name, _ in hooks):
        return None
    if not (blocks := runner.replica) or not (head := runner.known_head):
        return None
    pasts: list[list[Tensor]] = [[] for _ in blocks]

    def step(tokens: Tensor, mask: Tensor) -> Tensor:
        past = pasts[0][0].shape[2] if pasts[0] else 0
        state = runner.start(tokens, mask).states[0][:, past:]
        with announce(mask, past=past, prompt_width=prompt_width):
            for site, block, own in zip(sites[:-1], blocks, pasts, strict=True):
                state = block(runner.fire(hooks, site, state, lm.model.embed), mask, past=own)
            state = runner.fire(hooks, sites[-1], state, lm.model.embed)
        return head.logits(head.norm(state[:, -1]))

    return step
