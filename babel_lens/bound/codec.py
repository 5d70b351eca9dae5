"""A codec on the model that it was fitted on."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.codec.codec import Codec
from babel_lens.codec.words import FullCodec, token_directions, word_count
from babel_lens.errors import BabelError
from babel_lens.fitting.fisher import find_fisher
from babel_lens.host import Boundaries, Host, Model, Runner
from babel_lens.inputs.corpora import Corpus, Splits, splits_of, stands_in
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.named import Named
from babel_lens.lexicon.tasks import TaskAxes, Tasks, task_id

Channels = str | Entry | Collection[str | Entry] | Entries
CHANNEL_ID = re.compile(r"b(\d{1,4})\.(t?)(\d{1,6})")


@dataclass(frozen=True)
class Coordinate:
    """What stands for the entry of a channel that has not been named."""

    id: str
    boundary: int
    index: int
    label: str = "unnamed"


class BoundCodec:
    """Where it is named, its `maps` give the lexicon's channels; elsewhere, plain coordinates."""

    def __init__(self, model: Model, codec: Codec) -> None:
        if not isinstance(codec, Codec):
            raise BabelError("To open a lens, use BabelLens.from_pretrained(model, source).")
        self.model, self.host, self.codec = model, Host(model), codec
        codec.require_fitted_on(self.host)
        self.named: Named | None = None
        self.fisher = codec.fisher  # until it is needed, an older folder has none
        self.home: Path | None = None  # the folder that it came from, where its results are
        self._maps = {b: maps.to(self.host.device) for b, maps in codec.boundaries.items()}
        self.take_tasks(None)

    def adopt(self, named: Named) -> None:
        if named.header.codec_hash != self.codec.hash:
            raise BabelError(
                "The lexicon is another codec's. Move it away and name this one again."
            )
        if lacking := sorted(set(named.evidence) - set(self.boundaries)):
            raise BabelError(f"The lexicon has boundaries {lacking} too. Load its folder again.")
        self.named = named
        self._maps = {
            b: (maps.rotate(e.mixing, e.centre) if (e := named.evidence.get(b)) else maps).to(
                self.host.device
            )
            for b, maps in self.codec.boundaries.items()
        }
        self.take_tasks(self.tasks)

    @property
    def boundaries(self) -> list[int]:
        return list(self.codec.boundaries)

    def boundary(self, boundary: int) -> int:
        if (b := self.host.boundary(boundary)) not in self._maps:
            raise BabelError(
                f"This lens has no boundary {b}, only {self.boundaries}. To add it, fit again into "
                f"the same folder with boundaries={b}, or --boundary {b}."
            )
        return b

    def choose(self, wanted: Boundaries) -> list[int]:
        """Checked boundaries, each once. None means all that it has."""
        return (
            self.boundaries if wanted is None else [*map(self.boundary, self.host.choose(wanted))]
        )

    def is_named(self, boundary: int) -> bool:
        return self.named is not None and boundary in self.named.evidence

    def nearest(self, blocks: float) -> int:
        """Its boundary nearest to that many blocks deep; a named one, if there are any."""
        own = list(filter(self.is_named, self.boundaries)) or self.boundaries
        return min(own, key=lambda b: abs(b - blocks))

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
        return self._maps[self.boundary(boundary)]

    def task_axes(self, boundary: int) -> TaskAxes | None:
        """A boundary that was fitted after the lens was widened has none."""
        return self.tasks.axes.get(int(boundary)) if self.tasks else None

    def widened(self, boundary: int) -> BoundaryCodec:
        """The channels' maps, with any task channels after them."""
        maps, axes = self.maps(boundary), self.task_axes(boundary)
        return axes.beside(maps) if axes else maps

    def full(self, boundary: int) -> FullCodec:
        if (b := self.host.boundary(boundary)) not in self._full:
            maps, directions = self.widened(b), token_directions(Runner(self.model))
            self._full[b] = FullCodec(maps, directions, fisher_of(self, b))
        return self._full[b]

    def entries_at(self, boundary: int, full: bool) -> list[Entry]:
        """The entries that there are for a boundary's channels and, if `full`, task channels."""
        lexicons = [self.named and self.named.lexicon, full and self.tasks and self.tasks.lexicon]
        return [e for lexicon in lexicons if lexicon for e in lexicon if e.boundary == boundary]

    def reconstruction(
        self, boundary: int, regime: str | None = None, grain: str | None = None
    ) -> Reconstruction:
        b = self.boundary(boundary)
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
        fitted = self.codec.header.provenance.splits
        return splits_of(corpus, self.host, self.recipe().splits, fitted)

    def require_unseen(self, corpus: Corpus, splits: dict[str, Splits]) -> None:
        """For splits of the corpus under another recipe, whose blocks may be shorter than ours."""
        self.codec.unseen_holdouts(splits)
        fitted = {hashes["fit"] for hashes in self.codec.header.provenance.splits.values()}
        own = [s for s in self.splits(corpus).values() if s.hashes()["fit"] in fitted]
        seen = [torch.cat([split.fit, split.validation]) for split in own]
        for name, split in splits.items():
            if any(stands_in(text, split.holdout) for text in seen):
                raise BabelError(f"The holdout of {name!r} is text that a codec was fitted on.")

    def entries(self, channels: Channels) -> list[Entry | Coordinate]:
        keys = [channels] if isinstance(channels, str | Entry) else channels
        if not isinstance(keys, Iterable) or not all(isinstance(k, str | Entry) for k in keys):
            raise BabelError("Give a channel's id, such as 'b6.17', its label, or a list of them.")
        entries = list(map(self._entry, keys))
        if not entries or len({entry.id for entry in entries}) < len(entries):
            raise BabelError("Give at least one channel, and each only once.")
        return entries

    def maps_with(self, boundary: int, indices: list[int]) -> BoundaryCodec:
        """Maps that have these columns. A task channel's comes after the codec's own."""
        maps = self.maps(boundary)
        return maps if all(index < maps.rank for index in indices) else self.widened(boundary)

    def _entry(self, key: str | Entry) -> Entry | Coordinate:
        tasks = self.tasks.lexicon if self.tasks else None
        if tasks and key in tasks and not (self.named and key in self.lexicon):
            return tasks[key]
        found = CHANNEL_ID.fullmatch(key.strip()) if isinstance(key, str) else None
        if not found or (b := int(found[1])) not in self.host.boundaries:
            return self.lexicon[key]
        number, rank = int(found[3]), self.rank(b)
        if found[2]:
            count = len(axes.families) if (axes := self.task_axes(b)) else 0
            if number >= count:
                raise BabelError(f"There is no task channel {key!r}: boundary {b} has {count}.")
            return Coordinate(task_id(b, number), b, rank + number)
        if self.is_named(b):
            return self.lexicon[key]
        if number >= rank:
            raise BabelError(f"There is no channel {key!r}: boundary {b} has {rank}.")
        return Coordinate(f"b{b}.{number}", b, number)


def fisher_of(bound: BoundCodec, boundary: int) -> Float[Tensor, "d_model d_model"]:
    """Undamped, on the CPU. A codec that has none stored has them measured, once."""
    boundary = bound.host.boundary(boundary)
    if bound.fisher is None or boundary not in bound.fisher:
        bound.fisher = find_fisher(bound.model, sorted({boundary, *bound.boundaries}))
    return bound.fisher[boundary]


class Lens:
    """All that the layers below `BabelLens` know of it: that it holds a bound codec."""

    _bound: BoundCodec


def bound_of(lens: Lens) -> BoundCodec:
    if not isinstance(lens, Lens):
        raise BabelError(f"Give a BabelLens, not {type(lens).__name__}.")
    return lens._bound  # noqa: SLF001


def host_of(source: Lens | Model) -> Host:
    return bound_of(source).host if isinstance(source, Lens) else Host(source)
