"""A codec on the model that it was fitted on."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.codec.codec import Codec
from babel_lens.errors import BabelError
from babel_lens.fitting.fisher import find_fisher
from babel_lens.host import Host, Model
from babel_lens.inputs.corpora import Corpus, Splits, splits_of, stands_in
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.named import Named

Channels = str | Entry | Collection[str | Entry] | Entries


class BoundCodec:
    """Once it is named, its `maps` give the lexicon's channels."""

    def __init__(self, model: Model, codec: Codec) -> None:
        self.model, self.host, self.codec = model, Host(model), codec
        codec.require_fitted_on(self.host)
        self.named: Named | None = None
        self.fisher = codec.fisher  # until it is needed, an older folder has none
        self.home: Path | None = None  # the folder that it came from, where its results are
        self._maps = [maps.to(self.host.device) for maps in codec.boundaries]

    def adopt(self, named: Named) -> None:
        if named.header.codec_hash != self.codec.hash:
            raise BabelError(
                "The lexicon is another codec's. Move it away and name this one again."
            )
        self.named = named
        self._maps = [
            maps.rotate(axes.mixing, axes.centre).to(self.host.device)
            for maps, axes in zip(self.codec.boundaries, named.evidence, strict=True)
        ]

    def require_named(self) -> Named:
        if self.named is None:
            raise BabelError("This codec's channels have no names yet. Run `name` on it first.")
        return self.named

    @property
    def lexicon(self) -> Lexicon:
        return self.require_named().lexicon

    def maps(self, boundary: int) -> BoundaryCodec:
        return self._maps[self.host.boundary(boundary)]

    def reconstruction(
        self, boundary: int, regime: str | None = None, grain: str | None = None
    ) -> Reconstruction:
        b = self.host.boundary(boundary)
        found = self.codec.reconstruction(b, regime, grain)
        return Reconstruction(self._maps[b]) if found.maps is self.codec.boundaries[b] else found

    def rank(self, boundary: int, regime: str | None = None) -> int:
        maps = self.maps(boundary) if regime is None else self.reconstruction(boundary, regime).maps
        return maps.rank

    def recipe(self, stage: str = "naming", source: RecipeSource | None = None) -> Recipe:
        """The codec's own recipe, with a later stage's section taken from any `source`."""
        header = self.codec.header
        section = getattr(Recipe.load(header.later_stages if source is None else source), stage)
        return Recipe.load({**header.provenance.recipe, stage: section.model_dump()})

    def splits(self, corpus: Corpus) -> dict[str, Splits]:
        return splits_of(corpus, self.host, self.recipe().splits)

    def require_unseen(self, corpus: Corpus, splits: dict[str, Splits]) -> None:
        """For splits of the corpus under another recipe, whose blocks may be shorter than ours."""
        self.codec.unseen_holdouts(splits)
        fitted = {hashes["fit"] for hashes in self.codec.header.provenance.splits.values()}
        own = [s for s in self.splits(corpus).values() if s.hashes()["fit"] in fitted]
        seen = [torch.cat([split.fit, split.validation]) for split in own]
        for name, split in splits.items():
            if any(stands_in(text, split.holdout) for text in seen):
                raise BabelError(f"The holdout of {name!r} is text that a codec was fitted on.")

    def entries(self, channels: Channels) -> list[Entry]:
        keys = [channels] if isinstance(channels, str | Entry) else channels
        if not isinstance(keys, Iterable) or not all(isinstance(k, str | Entry) for k in keys):
            raise BabelError("Give a channel's id, such as 'b6.17', its label, or a list of them.")
        entries = [self.lexicon[key] for key in keys]
        if not entries or len({entry.id for entry in entries}) < len(entries):
            raise BabelError("Give at least one channel, and each only once.")
        return entries


def fisher_of(bound: BoundCodec, boundary: int) -> Float[Tensor, "d_model d_model"]:
    """Undamped, on the CPU. A codec that has none stored has them measured, once."""
    boundary = bound.host.boundary(boundary)
    if bound.fisher is None or boundary not in bound.fisher:
        bound.fisher = find_fisher(bound.model, bound.host.boundaries)
    return bound.fisher[boundary]


class Lens:
    """All that the layers below `BabelLens` know of it: that it holds a bound codec."""

    _bound: BoundCodec


def bound_of(lens: Lens) -> BoundCodec:
    if not isinstance(lens, Lens):
        raise BabelError(f"Give a BabelLens, not {type(lens).__name__}.")
    return lens._bound  # noqa: SLF001
