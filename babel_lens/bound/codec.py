"""A codec on the model that it was fitted on."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.codec.codec import Codec
from babel_lens.codec.words import FullCodec, WordReader, token_directions, word_count
from babel_lens.errors import BabelError
from babel_lens.fitting.fisher import find_fisher
from babel_lens.host import Host, Model, Runner
from babel_lens.inputs.corpora import Corpus, Splits, splits_of, stands_in
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.named import Named
from babel_lens.lexicon.tasks import Tasks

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
        self.take_tasks(None)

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
        self.take_tasks(self.tasks)

    def take_tasks(self, tasks: Tasks | None) -> None:
        self.tasks, self._full = tasks, dict[int, FullCodec]()

    def require_named(self) -> Named:
        if self.named is None:
            raise BabelError("This codec's channels have no names yet. Run `name` on it first.")
        return self.named

    @property
    def lexicon(self) -> Lexicon:
        return self.require_named().lexicon

    @property
    def task_lexicon(self) -> Lexicon:
        if not (self.tasks and self.tasks.lexicon):
            raise BabelError(
                "This lens has no named task channels. Run `widen`, then `name_tasks`."
            )
        return self.tasks.lexicon

    def maps(self, boundary: int) -> BoundaryCodec:
        return self._maps[self.host.boundary(boundary)]

    def widened(self, boundary: int) -> BoundaryCodec:
        """The channels' maps, with any task channels after them."""
        maps = self.maps(boundary)
        return self.tasks.axes[int(boundary)].beside(maps) if self.tasks else maps

    def full(self, boundary: int) -> FullCodec:
        if (b := self.host.boundary(boundary)) not in self._full:
            maps, directions = self.widened(b), token_directions(Runner(self.model))
            self._full[b] = FullCodec(maps, WordReader(directions, fisher_of(self, b), maps))
        return self._full[b]

    def entries_at(self, boundary: int, full: bool) -> list[Entry]:
        """The entries that there are for a boundary's channels and, if `full`, task channels."""
        lexicons = [self.named and self.named.lexicon, full and self.tasks and self.tasks.lexicon]
        return [e for lexicon in lexicons if lexicon for e in lexicon if e.boundary == boundary]

    def reconstruction(
        self, boundary: int, regime: str | None = None, grain: str | None = None
    ) -> Reconstruction:
        b = self.host.boundary(boundary)
        found = self.codec.reconstruction(b, regime, grain)
        return Reconstruction(self._maps[b]) if found.maps is self.codec.boundaries[b] else found

    def rank(self, boundary: int, regime: str | None = None) -> int:
        maps = self.maps(boundary) if regime is None else self.reconstruction(boundary, regime).maps
        return maps.rank

    def full_rank(self, boundary: int) -> int:
        maps = self.widened(boundary)
        return maps.rank + word_count(len(maps.mean) - maps.rank)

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
