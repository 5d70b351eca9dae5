"""Loading a checkpoint, on whichever host is installed."""

from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from babel_lens._jobs.storage import path_of
from babel_lens._model.model import Model
from babel_lens.errors import BabelError


def load_model(name: str, *, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Model:
    """Load `name`, a hub name or a local folder, on `device`, with raw weights in `dtype`."""
    if not isinstance(name, str | Path):
        raise BabelError("Give a model's name or folder. A model that is loaded needs no loading.")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BabelError(f"PyTorch cannot use the device {device!r} here. Try 'cpu'.") from error
    is_hooked = version("transformer-lens").startswith("3.")
    if (folder := path_of(name)).is_dir():
        name = str(folder.resolve())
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
