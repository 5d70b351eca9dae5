"""What the rest of the package may know about a model: sizes, sites, tokens and identity."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens.errors import BabelError

Model: TypeAlias = Any  # a TransformerBridge or a HookedTransformer; they share no base class

EMBED_SITE = "hook_embed"
SKETCH_ROWS = 16
LONGEST_TOKEN = 256  # characters; lets hopelessly long text be refused before it is tokenised


def load_model(name: str, *, device: str = "cpu") -> Model:
    """Load `name`, a hub name or a local folder, on `device`: raw float32 weights, no dropout."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BabelError(f"PyTorch cannot use the device {device!r} here. Try 'cpu'.") from error
    if Path(name).is_dir():
        name = str(Path(name).resolve())
    try:
        if version("transformer-lens").startswith("3."):
            from transformer_lens import HookedTransformer

            return HookedTransformer.from_pretrained_no_processing(name, device=device).eval()
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers(name, device=device, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise BabelError(
            f"Could not load the model {name!r}. Check the name and your connection. ({reason})"
        ) from error


def require_finite(values: Tensor, where: str) -> None:
    if not values.sum().isfinite() and not values.isfinite().all():
        raise BabelError(f"Non-finite activations {where}. Check the weights and the hooks.")


def write_sites(block: int) -> tuple[str, str]:
    return f"blocks.{block}.hook_attn_out", f"blocks.{block}.hook_mlp_out"


def as_mask(mask: Tensor) -> Bool[Tensor, "batch pos"]:
    return torch.atleast_2d(torch.as_tensor(mask)).bool()


class Host:
    """A thin view of a user's model. It changes nothing in it."""

    def __init__(self, model: Model) -> None:
        if not (hasattr(model, "run_with_hooks") and hasattr(model, "blocks")):
            raise BabelError(
                f"Expected a decoder-only TransformerLens model, not {type(model).__name__}. "
                "Use babel_lens.load_model(name)."
            )
        self.model = model
        self.is_bridge = hasattr(model, "original_model")
        if self.is_bridge and version("transformer-lens").startswith("3."):
            raise BabelError(
                "The bridge of TransformerLens 3 ignores some hooks. "
                "Use HookedTransformer, or upgrade to TransformerLens 4.5."
            )
        self.source: str = model.cfg.model_name  # a hub name, or a folder
        is_local = Path(self.source).is_absolute() or Path(self.source).is_dir()
        self.name = Path(self.source).name if is_local else self.source  # a path is private
        self.n_layers: int = model.cfg.n_layers
        self.d_model: int = model.cfg.d_model
        self.n_ctx: int = model.cfg.n_ctx
        self.n_vocab: int = model.W_E.shape[0]
        # A LayerNorm model cannot see a vector's mean, and processed weights have dropped it.
        self.centred: bool = str(model.cfg.normalization_type).startswith("LN")

    @property
    def device(self) -> torch.device:
        return self.model.W_E.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.W_E.dtype

    @property
    def boundaries(self) -> range:
        return range(self.n_layers + 1)

    def boundary(self, boundary: int) -> int:
        """A checked boundary, as a plain number."""
        if isinstance(boundary, bool) or boundary not in self.boundaries:
            raise BabelError(
                f"There is no boundary {boundary!r}: "
                f"choose a whole number from 0 to {self.n_layers}."
            )
        return int(boundary)

    def site(self, boundary: int) -> str:
        """The hook name of a boundary, as both hosts know it."""
        if self.boundary(boundary) == self.n_layers:
            return f"blocks.{int(boundary) - 1}.hook_resid_post"
        return f"blocks.{int(boundary)}.hook_resid_pre"

    def writers(self, group: str | Sequence[str]) -> list[str]:
        """The hook names of a group of attention and MLP writes."""
        attention, mlps = zip(*map(write_sites, range(self.n_layers)), strict=True)
        groups = {
            "attention": attention,
            "mlp": mlps[1:-1],
            "union": attention + mlps[1:-1],
            "front": mlps[:1],
        }
        sites = list(groups.get(group, [group]) if isinstance(group, str) else group)
        if not sites or len(set(sites) & {*attention, *mlps}) < len(sites):
            raise BabelError(
                f"{group!r} is no group of this model's writes. Give one of {list(groups)}, or "
                f"distinct names such as {attention[0]!r} and {mlps[0]!r}."
            )
        return sites

    def centre(self, state: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """A state in codec coordinates, which are the same for raw and processed weights."""
        state = state.to(torch.promote_types(state.dtype, torch.float32))
        return state - state.mean(-1, keepdim=True) if self.centred else state

    @property
    def tokenizer(self) -> Any:
        if self.model.tokenizer is None:
            raise BabelError("This model has no tokenizer. Pass token ids instead of text.")
        return self.model.tokenizer

    def encode(self, text: str) -> Int[Tensor, "token"]:
        """A long stream of ids, with no special token added."""
        if broken := re.search("[\ud800-\udfff]", text):
            raise BabelError(f"The text holds {broken[0]!a}, half of a character. Remove it.")
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return torch.tensor(ids, dtype=torch.long)

    def spell(self, ids: list[int]) -> list[str]:
        """Each token as text. Part of a character is shown as the tokenizer writes it."""
        if self.model.tokenizer is None:
            return [f"<{token}>" for token in ids]
        texts = [self.tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in ids]
        return [
            self.tokenizer.convert_ids_to_tokens(i) if "\ufffd" in text else text
            for i, text in zip(ids, texts, strict=True)
        ]

    def tokens(self, source: str | Tensor) -> Int[Tensor, "batch pos"]:
        """Checked ids. A string is tokenised as `model(string)` would, BOS policy included."""
        if isinstance(source, str):
            source = self._tokenise_prompt(source)
        if not isinstance(source, Tensor) or source.is_floating_point() or source.ndim > 2:
            raise BabelError("Expected one string, or integer token ids shaped [batch, pos].")
        tokens = torch.atleast_2d(source).long()
        if tokens.numel() == 0:
            raise BabelError("There are no tokens. Give at least one.")
        if tokens.shape[1] > self.n_ctx:
            raise self.too_long(f"{tokens.shape[1]:,} tokens")
        if tokens.min() < 0 or tokens.max() >= self.n_vocab:
            raise BabelError(
                f"Token ids must lie from 0 to {self.n_vocab - 1}. Use this model's own tokenizer."
            )
        return tokens.to(self.device)

    def _tokenise_prompt(self, text: str) -> Tensor:
        if not text:
            raise BabelError("The text is empty. Give at least one character.")
        if len(text) > LONGEST_TOKEN * self.n_ctx:
            raise self.too_long(f"{len(text):,} characters")
        ids = self.encode(text)
        if not self.model.cfg.default_prepend_bos:
            return ids
        return torch.cat([torch.tensor([self.tokenizer.bos_token_id]), ids])

    def too_long(self, size: str) -> BabelError:
        return BabelError(
            f"{size} do not fit the model's context of {self.n_ctx:,} tokens. Use shorter pieces."
        )

    def mask(self, mask: Tensor | None, tokens: Tensor) -> Bool[Tensor, "batch pos"]:
        """A checked attention mask: True on real tokens."""
        if mask is None:
            return torch.ones_like(tokens, dtype=torch.bool)
        mask = as_mask(mask).to(tokens.device)
        if mask.shape != tokens.shape or not mask.any(1).all():
            raise BabelError(
                f"The mask must have the tokens' shape, {list(tokens.shape)}, "
                "and mark at least one real token in each row."
            )
        return mask

    def trunk(self, tokens: Tensor, mask: Tensor, stop: int) -> Tensor:
        """The model's own forward pass, up to a boundary."""
        extra = {"use_cache": False} if self.is_bridge else {}
        return self.model(tokens, attention_mask=mask.long(), stop_at_layer=stop, **extra)

    @torch.no_grad()
    def observe(self, tokens: Tensor, mask: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """The embedding and each boundary's state, centred, under any attached hooks."""
        seen: list[Tensor] = []

        def note(activation: Tensor, hook: Any) -> None:
            seen.append(self.centre(activation).clone())

        sites = [EMBED_SITE, *map(self.site, self.boundaries)]
        mask = self.mask(mask, tokens)
        with self.model.hooks(fwd_hooks=[(site, note) for site in sites]):
            self.trunk(tokens, mask, self.n_layers)
        for site, value in zip(sites, seen, strict=True):
            require_finite(value[mask], f"at {site}")
        return seen[0], seen[1:]

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Float[Tensor, "batch pos d_model"]:
        return self.centre(self.model.embed(tokens))

    def fingerprint(self) -> list[list[float]]:
        """A sketch of the embedding and each MLP's output weights, unmoved by weight processing."""
        writers = [getattr(getattr(b, "mlp", None), "W_out", None) for b in self.model.blocks]
        direction = torch.arange(self.d_model, dtype=torch.float64).square().sin()
        direction -= direction.mean()
        sketches = []
        for weight in [self.model.W_E, *writers]:
            if weight is not None and weight.ndim == 2:
                rows = torch.linspace(0, len(weight) - 1, SKETCH_ROWS).long()
                sketches.append((weight.detach()[rows].cpu().double() @ direction).tolist())
        return sketches

    def identity(self) -> object:
        """What of the model a job's result depends on."""
        return self.fingerprint(), str(self.dtype)

    def matches(self, fingerprint: list[list[float]]) -> bool:
        ours, theirs = torch.tensor(self.fingerprint()), torch.tensor(fingerprint)
        if ours.shape != theirs.shape:
            return False
        tolerance = max(1e-4, 2 * torch.finfo(self.dtype).eps)
        return bool(((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all())

    def require_exact(self) -> None:
        """Refuse a model whose own noise would swamp a measurement."""
        if torch.finfo(self.dtype).bits < 32:
            raise BabelError(
                f"The model is in {self.dtype}, whose rounding alone can cost more than an edit. "
                "Load it in float32 to measure."
            )
        if any(
            isinstance(m, torch.nn.Dropout) and m.training and m.p for m in self.model.modules()
        ):
            raise BabelError("The model's dropout is on. Call model.eval() first.")
