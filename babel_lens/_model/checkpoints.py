"""A checkpoint's weights: loading them, hashing them, and checking older files' sketches."""

import hashlib
import math
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.algebra import small
from babel_lens._maths.kernels import full_precision
from babel_lens._model.model import LanguageModel, Model, Norm, device_of
from babel_lens.errors import BabelError

SKETCH_ROWS = 16
Sketches = list[list[float]]


def load_model(name: str, *, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Model:
    """Load `name`, a hub name or a local folder, on `device`, with raw weights in `dtype`."""
    if not isinstance(name, str | Path):
        raise BabelError("Give a model's name or folder. A model that is loaded needs no loading.")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BabelError(f"PyTorch cannot use the device {device!r} here. Try 'cpu'.") from error
    is_hooked = version("transformer-lens").startswith("3.")
    if Path(name).is_dir():
        name = str(Path(name).resolve())
    elif is_hooked or "/" not in str(name):  # a cache knows a full name only as it was typed
        name = official_name(str(name))
    try:
        if is_hooked:
            return _load_hooked(name, device, dtype).eval()
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers(name, device=device, dtype=dtype).eval()
    except BabelError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise BabelError(
            f"Could not load the model {name!r}. Check the name and your connection. ({reason})"
        ) from error


def official_name(name: str) -> str:
    """The hub name behind one of TransformerLens's aliases, or behind a name with no publisher."""
    from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES

    for official in OFFICIAL_MODEL_NAMES:
        spellings = official, Path(official).name, *MODEL_ALIASES.get(official, [])
        if name.casefold() in map(str.casefold, spellings):
            return official
    return name


def _load_hooked(name: str, device: str, dtype: torch.dtype) -> Model:
    from transformer_lens import HookedTransformer
    from transformer_lens import loading_from_pretrained as loading
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if name in loading.OFFICIAL_MODEL_NAMES:
        return HookedTransformer.from_pretrained_no_processing(name, device=device, dtype=dtype)
    source = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    source.config.n_ctx = getattr(source.config, "n_positions", None)  # it asks for the older name
    refusal = BabelError(f"TransformerLens 3 cannot convert {name}. Upgrade it to 4.5.")
    try:
        with TemporaryDirectory() as folder:  # it would guess the family from words in a path
            source.config.architectures = [type(source).__name__]
            source.config.save_pretrained(folder)
            cfg = loading.get_pretrained_model_config(folder, device=device, dtype=dtype)
            weights = loading.get_pretrained_state_dict(folder, cfg, source, dtype)
    except (AttributeError, KeyError, NotImplementedError) as error:
        raise refusal from error
    cfg.model_name = cfg.tokenizer_name = name
    model = HookedTransformer(cfg, AutoTokenizer.from_pretrained(name))
    model.load_state_dict(loading.fill_missing_keys(model, weights), strict=False)
    tokens = torch.arange(min(64, cfg.n_ctx, cfg.d_vocab))[None]
    with torch.no_grad():
        ours, theirs = model(tokens).float().cpu(), source(tokens).logits.float()
    if (ours - theirs).norm() > max(1e-3, 8 * torch.finfo(dtype).eps) * theirs.norm():
        raise refusal
    return model


@torch.no_grad()
@full_precision()
def job_key(lm: LanguageModel) -> str:
    """What of the model a job's steps depend on. It is exact, so that it can be part of a name."""
    digest = hashlib.sha256()
    for weight in lm.model.parameters():
        if not weight.is_meta:
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    if lm.foreign_code():  # outputs round differently on each machine, so only two digits count
        with lm.bare():
            logits = lm.model(torch.arange(min(8, lm.n_ctx), device=lm.device)[None])[0, -1].float()
        digest.update(" ".join(f"{x:.2g}" for x in logits[:4] - logits.mean()).encode())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class WeightSketches:
    """A few numbers of each weight matrix, by which older files know their checkpoint."""

    writers: Sketches  # the embedding, and each MLP's output
    readers: Sketches | None  # the embedding again, the head, attention and MLP inputs


@torch.no_grad()
@full_precision()
def sketches_match(
    lm: LanguageModel, stored: WeightSketches, vocabulary: int, precision: float
) -> bool:
    """Whether its weights are raw or processed."""
    blocks, tolerance = lm.model.blocks, max(1e-4, 2 * precision)
    weights = [lm.model.W_E, *(_weight(block, "mlp", "W_out") for block in blocks)]
    writers = [_rows(lm, w, len(w)).tolist() for w in weights if w is not None and w.ndim == 2]
    if stored.readers is None:
        return _alike(writers, stored.writers, tolerance)
    tokens = min(lm.n_vocab, 9 * vocabulary // 10)  # unlike the first, these allow added tokens
    with lm.bare():
        readers = [_rows(lm, lm.model.W_E, tokens).tolist(), _head(lm, tokens)]
        for block in blocks:
            readers += _attention(lm, block) + _mlp_inputs(lm, block)
    return _alike(writers[1:], stored.writers[1:], tolerance) and _alike(
        readers, stored.readers, 2 * tolerance
    )


def _direction(lm: LanguageModel, number: int = 1) -> Float[Tensor, "d_model"]:
    """With no mean, so that centring the weights changes nothing."""
    direction = (number * torch.arange(lm.d_model, dtype=torch.float64).square()).sin()
    return direction - direction.mean()


def _rows(lm: LanguageModel, weight: Tensor, count: int, gain: Tensor | int = 1) -> Tensor:
    rows = torch.linspace(0, count - 1, SKETCH_ROWS, dtype=torch.float32).long()
    return small(weight.detach()[rows]) @ (_direction(lm) * gain)


def _gain(lm: LanguageModel, norm: Any) -> Float[Tensor, "d_model"]:
    """Processing folds it into the weights that follow the norm, so sketches do too."""
    if norm is None:
        return torch.ones(lm.d_model)
    return small(Norm.of(lm, norm, device_of(norm, lm)).gain)


def _norm_before(lm: LanguageModel, block: Any, *names: str) -> Any:
    """OLMo-2's norms come after attention and the MLP, and are never folded into them."""
    if lm.family.startswith(("olmo2", "olmo3")):
        return None
    return next((getattr(block, name) for name in names if hasattr(block, name)), None)


def _weight(block: Any, part: str, name: str) -> Tensor | None:
    """None where a layout has no such matrix, as with experts or latent attention."""
    try:
        return getattr(getattr(block, part), name)
    except (AttributeError, NotImplementedError, ValueError):
        return None


def _attention(lm: LanguageModel, block: Any) -> Sketches:
    """Each head's QK and OV circuit, between fixed directions. The norm's gain is folded in."""
    weights = [_weight(block, "attn", f"W_{k}") for k in "QKVO"]
    if any(weight is None or weight.ndim != 3 for weight in weights):
        return []
    query, key, value, out = (weight.float() for weight in weights)  # type: ignore[union-attr]
    one, other = (torch.stack([_direction(lm, n) for n in ns]).to(out) for ns in ((1, 2), (3, 4)))
    gain = _gain(lm, _norm_before(lm, block, "ln1")).to(out)
    q, k, v = (
        ((x * gain) @ w).repeat_interleave(len(out) // len(w), 0)
        for x, w in [(one, query), (other, key), (one, value)]
    )
    return [circuit.flatten().tolist() for circuit in (q @ k.mT, v @ (out @ other.T))]


def _mlp_inputs(lm: LanguageModel, block: Any) -> Sketches:
    """A block with one norm gives its output to the MLP too."""
    weights = [_weight(block, "mlp", name) for name in ("W_in", "W_gate")]
    gain = _gain(lm, _norm_before(lm, block, "ln2", "ln1"))
    dense = [w.T for w in weights if w is not None and w.ndim == 2]
    return [_rows(lm, weight, len(weight), gain).tolist() for weight in dense]


def _head(lm: LanguageModel, tokens: int) -> list[float]:
    """Processing may shift and scale the logits, so the sketch is standardised."""
    gain = _gain(lm, getattr(lm.model, "ln_final", None))
    logits = _rows(lm, lm.model.W_U.T, tokens, gain)
    return F.normalize(logits - logits.mean(), dim=0).tolist()


def _alike(ours: Sketches, theirs: Sketches, tolerance: float) -> bool:
    return list(map(len, ours)) == list(map(len, theirs)) and all(
        math.dist(a, b) <= tolerance * math.hypot(*b) for a, b in zip(ours, theirs, strict=True)
    )
