"""The change between two states, split into directions that have names."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.bound.codec import BoundCodec
from babel_lens.hooks.sae import PER_TOKEN_NORMS, Splice
from babel_lens.lexicon.tasks import task_id, task_label
from babel_lens.maths.kernels import linear

Kind = Literal["channel", "task", "word", "dark"]
TOKEN_TERM = "token"  # the id of the word that is the token's own identity


class Name(NamedTuple):
    kind: Kind
    label: str
    id: str | None = None  # of a channel or a latent
    doubtful: bool = False  # whether the label failed its test, or had none


@dataclass(frozen=True)
class Parts:
    """The change at a position is the sum of its amounts times their directions."""

    names: list[Name]
    amounts: Float[Tensor, "pos part"]
    directions: Float[Tensor, "part d_model"]

    @classmethod
    def by_position(cls, names: list[Name], vectors: Float[Tensor, "pos d_model"]) -> "Parts":
        return cls(names, vectors.any(1).to(vectors).diag(), vectors)

    def __add__(self, more: "Parts") -> "Parts":
        amounts = torch.cat([self.amounts, more.amounts], 1)
        return Parts(
            self.names + more.names, amounts, torch.cat([self.directions, more.directions])
        )

    @property
    def change(self) -> Float[Tensor, "pos d_model"]:
        return linear(self.amounts, self.directions.T)


def _channel_names(bound: BoundCodec, b: int, full: bool) -> list[Name]:
    rank, axes = bound.rank(b), bound.task_axes(b) if full else None
    entries = {entry.index: entry for entry in bound.entries_at(b, full)}
    named = {index for index, entry in entries.items() if entry.named}
    channels = [
        Name(
            "channel",
            entries[n].label if entries.get(n) else "unnamed",
            f"b{b}.{n}",
            n not in named,
        )
        for n in range(rank)
    ]
    return channels + [
        Name("task", task_label(family, entries.get(n)), task_id(b, n - rank), n not in named)
        for n, family in enumerate(axes.families if axes else [], rank)
    ]


def codec_parts(
    bound: BoundCodec,
    boundary: int,
    change: Float[Tensor, "pos d_model"],
    tokens: Int[Tensor, "pos"],
    embedding_change: Float[Tensor, "pos d_model"],
    full: bool,
) -> Parts:
    """Channels and, if `full`, task channels, the token term, and the words that are shown."""
    maps = bound.widened(boundary) if full else bound.maps(boundary)
    parts = Parts(_channel_names(bound, boundary, full), linear(change, maps.read), maps.write.T)
    if not full:
        return parts
    reader, spell = bound.full(boundary).words, bound.host.spell
    names = [
        Name("word", f"the token {text!r} itself", TOKEN_TERM) for text in spell(tokens.tolist())
    ]
    parts += Parts.by_position(
        names, linear(linear(embedding_change, maps.token_weight), reader.dark)
    )
    moved = change.any(1).nonzero()[:, 0]
    words = reader.read((change - parts.change)[moved], strict=True)
    ids, column = words.ids[words.shown].unique(return_inverse=True)
    amounts = change.new_zeros(len(change), len(ids))
    amounts[moved[words.shown.nonzero()[:, 0]], column] = words.weights[words.shown]
    return parts + Parts(
        [Name("word", w) for w in spell(ids.tolist())], amounts, reader.vectors(ids)
    )


def latent_parts(
    splice: Splice,
    state: Float[Tensor, "pos d_model"],
    start: Float[Tensor, "pos d_model"],
    moved: Float[Tensor, "pos 1"],
) -> Parts:
    """The change in an SAE's latents from the state `start`, where `moved` is 1."""

    def latents(state: Tensor) -> Tensor:
        scale = state.float().std(1, keepdim=True) if splice.norm in PER_TOKEN_NORMS else 1
        return splice.latents(state).float().to(state.device) * scale

    amounts = (latents(state) - latents(start)) * moved
    used = amounts.any(0).nonzero()[:, 0].tolist()
    names = [Name("channel", f"latent {n}", f"latent {n}") for n in used]
    directions = splice.host.centre(splice.sae.W_dec.detach()[used]).to(amounts)
    return Parts(names, amounts[:, used], directions)
