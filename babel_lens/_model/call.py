"""The model's own call, as a hook inside it needs to know it.

A host tells a hook nothing but the activation. The call's mask and cache are still on the stack,
so they are read from there: the model is not changed, and no state can go stale.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor

from babel_lens.errors import BabelError

LIBRARIES = ("transformers.", "transformer_lens.", "babel_lens.")
GENERATORS = ("generate", "_generate_tokens")
CACHES = ("past_key_values", "past_kv_cache", "cache_params", "cache")
UNCOUNTED = (
    "This model's cache does not say how many tokens it holds, so an edit cannot tell its "
    "position. Generate without it: model.original_model.generate(..., use_cache=False)."
)


@dataclass(frozen=True)
class Call:
    past: int = 0  # columns that earlier passes have put in the cache
    mask: Bool[Tensor, "batch all_pos"] | None = None  # of those, and of this pass's
    prompt_width: int | None = None  # known only inside a generation
    keeps_cache: bool = False  # if so, later passes may continue this one
    is_priced: bool = False  # if so, this batch is all there is, and every edit must apply to it
    is_opaque: bool = False  # its mask is not one that padding can be read from


_ANNOUNCED: ContextVar[Call | None] = ContextVar("call", default=None)


@contextmanager
def announce(
    mask: Tensor, *, past: int = 0, prompt_width: int | None = None, is_priced: bool = False
) -> Iterator[None]:
    """For passes that we run block by block, with no call of the model's."""
    is_priced = is_priced or (_ANNOUNCED.get() or Call()).is_priced
    call = Call(past, mask.bool().cpu(), prompt_width, prompt_width is not None, is_priced)
    token = _ANNOUNCED.set(call)
    try:
        yield
    finally:
        _ANNOUNCED.reset(token)


def current_call(site: str, width: int) -> Call:
    """For a hook at `site` that has been given `width` positions."""
    ours = _ANNOUNCED.get()  # but a hook in our pass may itself run a model, on other tokens
    if ours and ours.mask is not None and ours.mask.shape[1] == ours.past + width:
        return ours
    frames = list(_frames())
    # Innermost first: on the bridge, Hugging Face's forward and then TransformerLens's.
    forwards = [f.f_locals for f in frames if f.f_code.co_name == "forward"]
    forwards = [names for names in forwards if hasattr(names.get("self"), "generate")]
    if not (forwards := forwards or _trunk_arguments(frames)):
        return Call()
    own = forwards[0]
    cache = next((own[name] for name in CACHES if own.get(name) is not None), None)
    given = own.get("attention_mask")
    mask = given.bool().cpu() if isinstance(given, Tensor) and given.ndim == 2 else None
    if mask is not None and (mask.shape[1] > width or cache is None):
        past = mask.shape[1] - width
    elif cache is not None:
        past = _past(cache, site, width)
        mask = F.pad(mask, (past, 0), value=True) if mask is not None else None
    else:
        past = 0
    # The outermost, which may run the whole text again for a cache. The note ends with its frame.
    generation = next(filter(_is_generation, reversed(frames)), None)
    prompt = generation.f_locals.setdefault("prompt width", past + width) if generation else None
    if prompt and not past and width < prompt:  # its past is kept somewhere that we do not know
        raise BabelError(UNCOUNTED)
    asked = [n.get("use_cache") or n.get("return_type") == "logits_and_cache" for n in forwards]
    return Call(
        past,
        _padding_of_texts(forwards, width) if given is None else mask,
        prompt,
        keeps_cache=cache is not None or any(asked),
        is_opaque=given is not None and mask is None,
    )


def _frames() -> Iterator[FrameType]:
    """Innermost first. If another hook made this call, they end there: the rest is its call."""
    frame, hooks = inspect.currentframe(), 0
    frame = frame.f_back.f_back if frame and frame.f_back else None  # ours would hold themselves
    while frame and (hooks := hooks + (frame.f_code.co_name == "full_hook")) < 2:
        yield frame
        frame = frame.f_back


def _trunk_arguments(frames: list[FrameType]) -> list[dict[str, Any]]:
    """Of a Hugging Face model with no head. It overwrites them, so the outermost call is read."""
    for frame in reversed(frames):
        names = frame.f_locals if frame.f_code.co_name in ("forward", "wrapper") else {}
        if hasattr(names.get("self"), "base_model_prefix"):
            parameters = inspect.signature(names["self"].forward).parameters
            listed = dict(zip(parameters, names.get("args", ()), strict=False))
            return [{**names, **listed, **names.get("kwargs", {})}]
    return []


def _is_generation(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name in GENERATORS and module.startswith(LIBRARIES)


def _past(cache: Any, site: str, width: int) -> int:
    """A cache's length is its first attention block's, which may have seen this pass already."""
    if hasattr(cache, "entries"):  # a HookedTransformer's
        first, length = 0, cache.entries[0].past_keys.shape[1]
    else:
        counts = [hasattr(layer, "get_seq_length") for layer in getattr(cache, "layers", [])]
        if counts and not any(counts):
            raise BabelError(UNCOUNTED)
        first, length = counts.index(True) if counts else 0, int(cache.get_seq_length())
    is_ahead = int(site.split(".")[1]) < first or site == f"blocks.{first}.hook_resid_pre"
    return length if is_ahead else max(0, length - width)


def _padding_of_texts(forwards: list[dict[str, Any]], width: int) -> Tensor | None:
    """Both hosts pad a list of strings on the right, and make no mask for it."""
    for names in forwards:
        if isinstance(names.get("input"), list) and "prepend_bos" in names:
            tokenise = partial(names["self"].to_tokens, prepend_bos=names["prepend_bos"])
            lengths = torch.tensor([[tokenise(text).shape[1]] for text in names["input"]])
            return torch.arange(width) < lengths
    return None
