"""An SAE in the residual stream, on the terms that it was trained on."""

import re
from pathlib import Path
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._jobs import hub
from babel_lens._jobs.storage import path_of
from babel_lens._model import EMBED_SITE, Hooks, LanguageModel, Model, write_sites
from babel_lens._model.checkpoints import official_name
from babel_lens.codebook import Codebook
from babel_lens.data.splits import into_blocks
from babel_lens.errors import BabelError, warn
from babel_lens.hooks.core import edit_at, tapped
from babel_lens.hooks.positions import Place, Positions
from babel_lens.lexicon.direction import Direction

Sae: TypeAlias = Any  # an SAE-Lens SAE, a folder that holds one, or "release:id"

SITE = re.compile(r"blocks\.(\d+)\.hook_(?:resid_(pre|mid|post)|(in|out))")
BLOCK_OUTPUT = re.compile(r"(?:\w+\.)+(?:layers|h)\.(\d+)")  # as Hugging Face names it
PER_TOKEN_NORMS = ("layer_norm", "constant_norm_rescale")
SPECIAL_ROLES = ("bos", "eos", "pad", "sep")
LOUD = 1024  # a latent this large is not rounded away beside the decoder's bias
CHUNK = 256  # latents
CENTRED = 0.02  # embedding rows' sums over their lengths; about 1 if raw, and rounding if centred


def load_sae(source: Sae, device: torch.device) -> Any:
    if hasattr(getattr(source, "cfg", None), "architecture"):
        return source
    if not isinstance(source, str | Path):
        raise BabelError("Give an SAE-Lens SAE, a folder that holds one, or 'release:id'.")
    release, _, name = str(source).rpartition(":")
    if not (folder := path_of(source)).is_dir() and not release:
        raise BabelError(f"There is no folder {source}. Name a pretrained SAE as 'release:id'.")
    try:
        from sae_lens import SAE
    except ImportError:
        raise BabelError("Loading an SAE needs SAE-Lens: pip install sae-lens") from None
    with hub.explained(f"Could not load the SAE {source}"):
        if folder.is_dir():
            return SAE.load_from_disk(folder, device=str(device))
        return SAE.from_pretrained(release, name, device=str(device))


def require_plain(cfg: Any) -> None:
    """Refuse all but a dictionary that rebuilds one token's whole state from that state alone."""
    kind, meta = cfg.architecture(), cfg.metadata
    if "transcoder" in kind or meta.hook_name_out not in (None, meta.hook_name):
        raise BabelError(
            f"This is a transcoder: it predicts {meta.hook_name_out or 'another site'} from "
            f"{meta.hook_name}. Give an SAE, which rebuilds the stream that it reads."
        )
    if kind == "temporal":
        raise BabelError(
            "This is a temporal SAE, whose latents leave out what earlier tokens predict. Give an "
            "SAE that reads each token alone."
        )
    if "batchtopk" in kind:
        raise BabelError(
            "This is a BatchTopK SAE in training, whose latents depend on the rest of the batch. "
            "Give the one that its save_inference_model writes."
        )
    if meta.hook_head_index is not None:
        raise BabelError(
            f"This SAE reads head {meta.hook_head_index} of {meta.hook_name}, which is not the "
            "residual stream."
        )
    if cfg.normalize_activations not in ("none", *PER_TOKEN_NORMS):
        raise BabelError(
            f"This SAE's normalisation, {cfg.normalize_activations!r}, has not been folded into "
            "its weights, so its scale is unknown. Use the SAE that training saves for inference."
        )


def short_name(model: str) -> str:
    """Hosts and SAE releases spell one checkpoint by an alias, or without its publisher."""
    return Path(official_name(Path(model).name)).name.casefold()


class SplicedSae:
    """Latents come from the SAE's own `encode`, and all that they write from its own `decode`."""

    def __init__(self, lm: LanguageModel, source: Sae) -> None:
        self.lm, self.sae = lm, load_sae(source, lm.device)
        cfg, meta = self.sae.cfg, self.sae.cfg.metadata
        require_plain(cfg)
        if meta.model_name and short_name(meta.model_name) != short_name(lm.name):
            raise BabelError(
                f"This SAE is for {meta.model_name}, not {lm.name}. Load that model or, if they "
                "are one checkpoint, correct sae.cfg.metadata.model_name."
            )
        block = BLOCK_OUTPUT.fullmatch(name := meta.hook_name or "")
        name = f"blocks.{block[1]}.hook_resid_post" if block else name
        if not (site := SITE.fullmatch(name)):
            raise BabelError(
                f"This SAE reads {meta.hook_name!r}, which is not the residual stream. Give one "
                "for hook_resid_pre, hook_resid_mid or hook_resid_post."
            )
        self.site, self.block, self.inside = site[0], int(site[1]), site[2] == "mid"
        self.boundary = self.block + ((site[2] or site[3]) not in ("pre", "in"))  # at or after it
        absent = self.block >= lm.n_layers or (self.inside and lm.model.cfg.parallel_attn_mlp)
        if absent or cfg.d_in != lm.d_model:
            raise BabelError(
                f"This SAE reads {cfg.d_in} numbers at {self.site}, which {lm.name} lacks."
            )
        self.centred = bool((meta.model_from_pretrained_kwargs or {}).get("center_writing_weights"))
        rows = lm.model.W_E.detach()[:4096].float()
        mean_is_lost = lm.centred and rows.sum(1).norm() < CENTRED * rows.norm()
        if mean_is_lost and not self.centred and cfg.normalize_activations != "layer_norm":
            raise BabelError(
                "This SAE was trained on the raw stream, and the model's weights are centred, "
                "which cannot be undone. Load the model with babel_lens.load_model."
            )
        self.context: int = min(meta.context_size or lm.n_ctx, lm.n_ctx)
        window = meta.seqpos_slice or [None]
        self.trained_on = torch.arange(meta.context_size or lm.n_ctx)[slice(*window)]
        tokenizer = lm.model.tokenizer
        self.bos: int | None = tokenizer.bos_token_id if tokenizer and meta.prepend_bos else None
        special = {getattr(tokenizer, f"{role}_token_id", None) for role in SPECIAL_ROLES}
        if isinstance(meta.exclude_special_tokens, list):
            special.update(meta.exclude_special_tokens)
        self.special = torch.tensor(sorted(special - {None}), dtype=torch.long)

    def _input(self, state: Tensor) -> Tensor:
        return (self.lm.centre(state) if self.centred else state).to(self.sae.W_dec)

    def latents(self, state: Float[Tensor, "... d_model"]) -> Float[Tensor, "... latent"]:
        """From a state in the model's own coordinates."""
        return self.sae.encode(self._input(state)).to_dense()

    def units(self, state: Float[Tensor, "... d_model"]) -> tuple[Tensor, Tensor]:
        """The scale and the shift that a run-time norm puts back on each token's decoding."""
        x = self._input(state).float()
        self.sae.run_time_activation_norm_fn_in(x)
        zero = torch.zeros_like(x[..., :1])
        shift, one = self.sae.run_time_activation_norm_fn_out(torch.stack([zero, zero + 1]))
        return (one - shift).to(state.device), shift.to(state.device)

    @torch.no_grad()
    def writes(self, chosen: Int[Tensor, "n"]) -> tuple[Float[Tensor, "n d_model"], Tensor]:
        """What one unit of each latent decodes to, and the bias, both before any run-time scale."""
        like = self.sae.W_dec
        state = torch.linspace(-1, 1, self.lm.d_model).to(like)  # a run-time norm needs some state
        scale, shift = self.units(state)

        def decode(latents: Tensor) -> Tensor:
            self.sae.encode(self._input(state)[None])
            return (self.sae.decode(latents).float() - shift) / scale

        bias = decode(like.new_zeros(1, len(like)))
        rows = [
            decode(like.new_zeros(len(some), len(like)).scatter(1, some[:, None], LOUD)) - bias
            for some in chosen.to(like.device).split(CHUNK)
        ]
        return torch.cat(rows).to(self.lm.device) / LOUD, bias.to(self.lm.device)

    @torch.no_grad()
    def changes(
        self, state: Float[Tensor, "... d_model"], start: Float[Tensor, "... d_model"]
    ) -> tuple[list[Direction], Float[Tensor, "... n"], Float[Tensor, "n d_model"]]:
        """The change in its reconstruction from `start` to `state`, as amounts of vectors.

        A run-time norm scales the bias with the latents, and may put the state's mean back.
        """

        def terms(x: Tensor) -> Tensor:
            scale, shift = self.units(x)
            if self.lm.centred:  # the model cannot see the mean
                shift = torch.zeros_like(shift)
            return torch.cat([self.latents(x).to(scale) * scale, scale, shift], -1)

        amounts, size = terms(state) - terms(start), len(self.sae.W_dec)
        used = amounts.reshape(-1, size + 2).any(0).nonzero()[:, 0]
        rows, bias = self.writes(used[used < size])
        others = torch.cat([bias, torch.ones_like(bias)])[used[used >= size] - size]
        names = {size: "SAE bias", size + 1: "SAE mean"}
        found = [Direction("latent", names.get(n, f"latent {n}"), "") for n in used.tolist()]
        return found, amounts[..., used], self.lm.centre(torch.cat([rows, others]))

    def error(self, state: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """Reconstruction minus state."""
        x = self._input(state)
        # Not sae(x), which may be set to add its own error back.
        return (self.sae.decode(self.sae.encode(x)) - x).to(state)

    def rows(self, blocks: Tensor) -> Int[Tensor, "row pos"]:
        """The same text, in rows that fit the SAE's context and begin as its training rows did."""
        length = min(blocks.shape[1], self.context) - (self.bos is not None)
        if self.bos is not None and (blocks[:, 0] == self.bos).all():
            blocks = blocks[:, 1:]
        rows = into_blocks(blocks[:, : blocks.shape[1] // length * length], length)
        return rows if self.bos is None else torch.nn.functional.pad(rows, (1, 0), value=self.bos)

    def applies_to(self, tokens: Tensor) -> Bool[Tensor, "row pos"]:
        trained = torch.isin(torch.arange(tokens.shape[1]), self.trained_on)
        return trained & ~torch.isin(tokens.cpu(), self.special)

    def hooks(
        self, positions: Positions = None, mask: Tensor | None = None, special_tokens: bool = False
    ) -> Hooks:
        lm = self.lm
        taps, take = tapped([EMBED_SITE, lm.site(self.block)] if self.inside else [EMBED_SITE])
        ids = self.special.to(lm.device)[:, None]
        special = lm.embed(ids)[:, 0] if len(ids) else torch.empty(0, lm.d_model)

        def change(activation: Tensor, place: Place) -> Tensor:
            embedding, *before = take(activation)
            if (place.index[place.selected] >= self.context).any():
                raise BabelError(
                    f"This SAE was trained on {self.context} tokens of context. Use shorter rows, "
                    f"or positions=slice(0, {self.context})."
                )
            # Hooks are not given token ids, but a token's embedding tells which it is.
            offsets = lm.centre(embedding)[..., None, :] - special.to(embedding.device)
            equal = offsets.abs().amax(-1).cpu() < 1e-5
            starts = equal[place.selected & (place.index == 0)]
            if self.bos is not None and not starts[:, self.special == self.bos].all():
                warn("This SAE was trained after a BOS, and a row has none.")
            skipped = ~torch.isin(place.index, self.trained_on)
            skipped |= equal.any(-1) & (not special_tokens)
            error = self.error(sum((x.to(activation) for x in before), activation))
            return error.masked_fill(skipped.to(error.device)[..., None], 0)

        own = f"blocks.{self.block}.hook_resid_{'post' if self.boundary > self.block else 'pre'}"
        # An edit of hook_resid_mid misses the skip path on the bridge, so edit attention's write.
        site = write_sites(self.block)[0] if self.inside else own
        return taps + edit_at(site, change, positions, mask)


def sae_hooks(
    model: Model,
    sae: Sae,
    *,
    special_tokens: bool = False,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Hooks that replace the stream of `model` by a residual SAE's reconstruction.

    `sae` is an SAE-Lens SAE, its folder, or "release:id". As in SAE-Lens's own evaluation, BOS and
    the like keep their state, unless `special_tokens` is True. `positions` selects tokens, and
    `mask` is the batch's attention mask.
    """
    return SplicedSae(LanguageModel(model), sae).hooks(positions, mask, special_tokens)


def as_sae(book: Codebook, boundary: int) -> Sae:
    """AbsTopK keeps signs, and with k at the rank it keeps every latent: a plain linear map."""
    lm, maps = book.lm, book.maps(boundary)
    try:
        from sae_lens import AbsTopKSAE, AbsTopKSAEConfig
        from sae_lens.saes.sae import SAEMetadata
    except ImportError:
        raise BabelError("as_sae needs SAE-Lens: pip install 'sae-lens>=6.57'") from None
    about = SAEMetadata(
        model_name=lm.name,
        hook_name=lm.site(boundary),
        context_size=lm.n_ctx,
        prepend_bos=book.codec.header.prepend_bos,
        codec_hash=book.codec.hash,
    )
    with torch.random.fork_rng(devices=[]):  # it draws weights, which are then replaced
        sae = AbsTopKSAE(AbsTopKSAEConfig(lm.d_model, maps.rank, k=maps.rank, metadata=about))
    # Centring the read map centres the input, so raw and processed weights read alike.
    encoder, decoder = lm.centre(maps.read).T, maps.write.T
    sae.load_state_dict(
        {"W_enc": encoder, "b_enc": torch.zeros(maps.rank), "W_dec": decoder, "b_dec": maps.mean}
    )
    return sae.to(lm.device).eval()
