"""What the rest of the package may know about a model: its sizes, sites and norms."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import generator
from babel_lens._model.text import TextSide, require_torch_defaults
from babel_lens.errors import BabelError

Model: TypeAlias = Any  # a TransformerBridge or a HookedTransformer; they share no base class

Boundaries: TypeAlias = int | Iterable[int] | None
Hooks: TypeAlias = list[tuple[str, Callable[..., Any]]]  # (hook name, function) pairs

EMBED_SITE = "hook_embed"
LARGE_BYTES = 2**30
HOSTS = ("torch", "transformers", "transformer_lens", "accelerate")


def require_finite(values: Tensor, where: str) -> None:
    if not values.sum().isfinite() and not values.isfinite().all():
        raise BabelError(
            f"Non-finite activations {where}. Check the weights and the hooks. Some models "
            "also overflow in float16, and on padding in float64."
        )


def move_last_bits(state: Tensor, hook: Any = None) -> Tensor:
    """So that every later step rounds anew."""
    shift = torch.rand(state.shape, generator=generator("rounding")).to(state.device) - 0.5
    return (state.float() * (1 + torch.finfo(state.dtype).eps * shift)).to(state.dtype)


def write_sites(block: int) -> tuple[str, str]:
    return f"blocks.{block}.hook_attn_out", f"blocks.{block}.hook_mlp_out"


class _Reached(Exception):
    """Ends a pass that has got as far as it was needed."""


def _is_wiring(handle: Any) -> bool:
    """Where a block has no MLP module, as in OPT, the bridge's own hooks stand in for one."""
    module = getattr(getattr(handle, "user_hook", None), "__module__", None) or ""
    return handle.is_permanent and module.startswith("transformer_lens.model_bridge")


def _is_foreign(function: Callable[..., Any]) -> bool:
    """By where its code is, since a wrapper may take the name of what it wraps."""
    home = getattr(getattr(function, "func", function), "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in HOSTS


def is_hooked(point: Any) -> bool:
    return not all(map(_is_wiring, point.fwd_hooks))


class LanguageModel(TextSide):
    """A thin view of a user's model. It changes nothing in it."""

    def __init__(self, model: Model) -> None:
        if not (hasattr(model, "run_with_hooks") and hasattr(model, "blocks")):
            raise BabelError(
                f"Expected a decoder-only TransformerLens model, not {type(model).__name__}. "
                "Use babel_lens.load_model(name), or lens.model."
            )
        require_torch_defaults()
        self.model: Model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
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
    def dtype(self) -> torch.dtype:
        return self.model.W_E.dtype

    @property
    def weight_bytes(self) -> int:
        return sum({w.data_ptr(): w.nbytes for w in self.model.parameters()}.values())

    @property
    def is_large(self) -> bool:
        """Too large for faster copies of its weights to be worth their memory."""
        return self.weight_bytes > LARGE_BYTES

    @property
    def source_model(self) -> Any:
        """Hugging Face's on the bridge, whose outermost modules the bridge does not list."""
        return self.model.original_model if self.is_bridge else self.model

    @property
    def config(self) -> Any:
        """Hugging Face's on the bridge, and TransformerLens's own otherwise."""
        return self.source_model.config.get_text_config() if self.is_bridge else self.model.cfg

    @property
    def family(self) -> str:
        """Such as "gpt2" or "gemma3". A HookedTransformer that was built by hand has none."""
        name = self.config.model_type if self.is_bridge else self.config.original_architecture
        return re.sub("forcausallm|lmheadmodel|_text|_", "", (name or "").lower())

    @property
    def window(self) -> int | None:
        """How far back any windowed attention sees."""
        return getattr(self.config, "sliding_window", None) or getattr(
            self.config, "window_size", None
        )

    @property
    def needs_bos(self) -> bool:
        """Without BOS at the start of its context, a Gemma is a broken model."""
        return "gemma" in self.family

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

    def choose(self, wanted: Boundaries) -> list[int]:
        """Checked boundaries, each once. None means all."""
        wanted = self.boundaries if wanted is None else wanted
        is_several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
        listed: Any = wanted if is_several and getattr(wanted, "ndim", 1) != 0 else [wanted]
        if not (chosen := list(dict.fromkeys(map(self.boundary, listed)))):
            raise BabelError("The list of boundaries is empty. Give at least one, or None for all.")
        return chosen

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
        state = state.float()
        return state - state.mean(-1, keepdim=True) if self.centred else state

    def trunk(self, tokens: Tensor, mask: Tensor, stop: int) -> Tensor:
        """The model's own forward pass, up to a boundary."""
        extra = {"use_cache": False} if self.is_bridge else {}
        state = self.model(tokens, attention_mask=mask.long(), stop_at_layer=stop, **extra)
        return state.float().to(self.device)

    @torch.no_grad()
    @full_precision()
    def observe(
        self, tokens: Tensor, mask: Tensor | None = None, stop: int | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The embedding and each boundary's state up to `stop`, centred, under attached hooks."""
        seen: list[Tensor] = []

        def note(activation: Tensor, hook: Any) -> None:
            seen.append(self.centre(activation).to(self.device, copy=True))

        self.require_no_dropout()
        stop = self.n_layers if stop is None else stop
        sites = [EMBED_SITE, *map(self.site, range(stop + 1))]
        mask = self.mask(mask, tokens)
        with self.model.hooks(fwd_hooks=[(site, note) for site in sites]):
            self.trunk(tokens, mask, min(stop + 1, self.n_layers))  # a block fires its own input
        for site, value in zip(sites, seen, strict=True):
            require_finite(value[mask], f"at {site}")
        return seen[0], seen[1:]

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Float[Tensor, "batch pos d_model"]:
        """As the model's own hook gives it, which on some comes after a norm or a multiplier."""

        def stop(embedding: Tensor, hook: Any) -> None:
            raise _Reached(embedding)

        try:
            with self.bare(), self.model.hooks(fwd_hooks=[(EMBED_SITE, stop)]):
                self.model(tokens)
        except _Reached as reached:
            return self.centre(reached.args[0])
        raise BabelError(f"{EMBED_SITE} never fires in {self.name}.")

    @contextmanager
    def bare(self) -> Iterator[None]:
        """The model without the hooks that are attached to it, which come back afterwards."""
        held = {p: vars(p).copy() for p in self.model.hook_dict.values() if is_hooked(p)}
        try:
            for point, attributes in held.items():
                own = list(filter(_is_wiring, point.fwd_hooks))
                every = attributes["_forward_hooks"]
                calls = OrderedDict((handle.hook.id, every[handle.hook.id]) for handle in own)
                vars(point).update(_forward_hooks=calls, fwd_hooks=own)
            yield
        finally:
            for point, attributes in held.items():
                vars(point).update(attributes)

    def foreign_code(self) -> list[tuple[str, object]]:
        """Where other libraries or the user have put adapters, PyTorch hooks or a new `forward`.

        Such code may act on any token and change at any time, so no short pass can vouch for it.
        """
        names = {module: name for name, module in self.model.named_modules()}
        return [
            (names.get(module, ""), key)
            for module in dict.fromkeys([*names, *self.source_model.modules()])
            for key, function in [
                ("forward", module.forward),
                *vars(module)["_forward_pre_hooks"].items(),
                *vars(module)["_forward_hooks"].items(),
            ]
            if _is_foreign(function)
        ]

    def require_no_dropout(self) -> None:
        rates = ("p", "attention_dropout", "hidden_dropout")
        for module in self.model.modules():
            if module.training and any(
                isinstance(r := vars(module).get(k), float) and r for k in rates
            ):
                raise BabelError("The model's dropout is on. Call model.eval() first.")

    def require_plain_stream(self) -> None:
        """A codec needs one stream, from the embedding to a final norm."""
        is_normed = hasattr(self.model, "ln_final") and getattr(
            self.config, "do_layer_norm_before", True
        )
        if not is_normed or self.model.W_E.shape[1] != self.d_model:
            raise BabelError(
                f"{self.name} has no single residual stream from its embedding to a final norm, "
                "as OPT-350m has none, so babel-lens cannot measure it."
            )


@dataclass(frozen=True)
class Norm:
    """A LayerNorm or RMSNorm in one fused call, and in float32."""

    centred: bool
    eps: float
    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]

    @classmethod
    @torch.no_grad()
    def of(cls, lm: LanguageModel, module: Any, device: torch.device) -> "Norm":
        """Gains may be stored as 1 + w, or folded away, so two known vectors are sent through."""
        signs = 1 - 2 * (torch.arange(lm.d_model, device=device) % 2)
        x = (signs * torch.tensor([[[128], [-128]]], device=device)).to(lm.dtype)
        up, down = module(x)[0].float().to(lm.device)
        gain = (up - down) / 2 * signs.to(up)
        return cls(lm.centred, lm.model.cfg.eps, gain, (up + down) / 2)

    def __call__(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        x = x.to(self.gain.dtype)
        if self.centred:
            return F.layer_norm(x, x.shape[-1:], self.gain, self.bias, self.eps)
        return F.rms_norm(x, [x.shape[-1]], self.gain, self.eps)


def device_of(module: Any, lm: LanguageModel) -> torch.device:
    """Where a part of a split model is. One that is offloaded moves its own inputs."""
    return next((w.device for w in module.parameters() if not w.is_meta), lm.device)
