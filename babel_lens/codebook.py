"""All that is known of a stream: a codec, its lexicon and task channels, and their folder."""

import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.folder import Files, checksum, listed, locked, publish
from babel_lens._model import Boundaries, LanguageModel, Model, Runner
from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.codec.codec import Codec, load_codec
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.words import FullCodec, token_directions, word_count
from babel_lens.data.corpora import Corpus, Splits, splits_of, stands_in
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.fit.gradients import find_fisher
from babel_lens.lexicon.entries import Channel, Entry
from babel_lens.lexicon.evidence import load_evidence
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.named import Named
from babel_lens.lexicon.tasks import TaskAxes, Tasks, task_id

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

Channels = str | Channel | Collection[str | Channel] | Entries
CHANNEL_ID = re.compile(r"b(\d{1,4})\.(t?)(\d{1,6})")

# These files are written from memory. The rest of a folder is results, which are copied.
IN_MEMORY = ("codec.", "lexicon.", "labels.", "fisher.", "tasks.")


class Codebook:
    """Where it is named, its `maps` give the lexicon's channels; elsewhere, plain coordinates."""

    def __init__(self, model: Model, codec: Codec) -> None:
        if not isinstance(codec, Codec):
            raise BabelError("To open a lens, use BabelLens.from_pretrained(model, source).")
        self.model, self.lm, self.codec = model, LanguageModel(model), codec
        codec.require_fitted_on(self.lm)
        self.named: Named | None = None
        self.fisher = codec.fisher  # until it is needed, an older folder has none
        self.home: Path | None = None  # the folder that it came from, where its results are
        self._maps = {b: maps.to(self.lm.device) for b, maps in codec.boundaries.items()}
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
                self.lm.device
            )
            for b, maps in self.codec.boundaries.items()
        }
        self.take_tasks(self.tasks)

    @property
    def boundaries(self) -> list[int]:
        return list(self.codec.boundaries)

    def boundary(self, boundary: int) -> int:
        if (b := self.lm.boundary(boundary)) not in self._maps:
            raise BabelError(
                f"This lens has no boundary {b}, only {self.boundaries}. To add it, fit again into "
                f"the same folder with boundaries={b}, or --boundary {b}."
            )
        return b

    def choose(self, wanted: Boundaries) -> list[int]:
        """Checked boundaries, each once. None means all that it has."""
        return self.boundaries if wanted is None else [*map(self.boundary, self.lm.choose(wanted))]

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
        if (b := self.lm.boundary(boundary)) not in self._full:
            maps, directions = self.widened(b), token_directions(Runner(self.model))
            self._full[b] = FullCodec(maps, directions, fisher_of(self, b))
        return self._full[b]

    def entries_at(self, boundary: int, full: bool) -> list[Entry]:
        """The entries that there are for a boundary's channels and, if `full`, task channels."""
        lexicons = [self.named and self.named.lexicon, full and self.tasks and self.tasks.lexicon]
        return [e for lexicon in lexicons if lexicon for e in lexicon if e.boundary == boundary]

    def channels(self, boundary: int, full: bool) -> list[Channel]:
        """One for each column of `maps` or, if `full`, of `widened`. A named one is an `Entry`."""
        b, rank = self.boundary(boundary), self.rank(boundary)
        families = axes.families if full and (axes := self.task_axes(b)) else []
        bare = [Channel("channel", f"b{b}.{n}", "", b, n) for n in range(rank)] + [
            Channel("task", task_id(b, n), "", b, rank + n, serves=family)
            for n, family in enumerate(families)
        ]
        entries = {entry.index: entry for entry in self.entries_at(b, full)}
        return [entries.get(channel.index, channel) for channel in bare]

    def reconstruction(self, boundary: int, regime: str | None = None) -> Reconstruction:
        b = self.boundary(boundary)
        found = self.codec.reconstruction(b, regime)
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
        return splits_of(corpus, self.lm, self.recipe().splits, fitted)

    def require_unseen(self, corpus: Corpus, splits: dict[str, Splits]) -> None:
        """For splits of the corpus under another recipe, whose blocks may be shorter than ours."""
        self.codec.unseen_holdouts(splits)
        fitted = {hashes["fit"] for hashes in self.codec.header.provenance.splits.values()}
        own = [s for s in self.splits(corpus).values() if s.hashes()["fit"] in fitted]
        seen = [torch.cat([split.fit, split.validation]) for split in own]
        for name, split in splits.items():
            if any(stands_in(text, split.holdout) for text in seen):
                raise BabelError(f"The holdout of {name!r} is text that a codec was fitted on.")

    def entries(self, channels: Channels) -> list[Channel]:
        keys = [channels] if isinstance(channels, str | Channel) else channels
        if not isinstance(keys, Iterable) or not all(isinstance(k, str | Channel) for k in keys):
            raise BabelError("Give a channel's id, such as 'b6.17', its label, or a list of them.")
        entries = list(map(self._entry, keys))
        if not entries or len({entry.id for entry in entries}) < len(entries):
            raise BabelError("Give at least one channel, and each only once.")
        return entries

    def maps_with(self, boundary: int, indices: list[int]) -> BoundaryCodec:
        """Maps that have these columns. A task channel's comes after the codec's own."""
        maps = self.maps(boundary)
        return maps if all(index < maps.rank for index in indices) else self.widened(boundary)

    def _entry(self, key: str | Channel) -> Channel:
        key = key if isinstance(key, str | Entry) else key.id
        tasks = self.tasks.lexicon if self.tasks else None
        if tasks and key in tasks and not (self.named and key in self.lexicon):
            return tasks[key]
        found = CHANNEL_ID.fullmatch(key.strip()) if isinstance(key, str) else None
        if not found or (b := int(found[1])) not in self.lm.boundaries:
            return self.lexicon[key]
        number, rank = int(found[3]), self.rank(b)
        if found[2]:
            count = len(axes.families) if (axes := self.task_axes(b)) else 0
            if number >= count:
                raise BabelError(f"There is no task channel {key!r}: boundary {b} has {count}.")
            return self.channels(b, True)[rank + number]
        if self.is_named(b):
            return self.lexicon[key]
        if number >= rank:
            raise BabelError(f"There is no channel {key!r}: boundary {b} has {rank}.")
        return self.channels(b, False)[number]


def fisher_of(book: Codebook, boundary: int) -> Float[Tensor, "d_model d_model"]:
    """Undamped, on the CPU. A codec that has none stored has them measured, once."""
    boundary = book.lm.boundary(boundary)
    if book.fisher is None or boundary not in book.fisher:
        book.fisher = find_fisher(book.model, sorted({boundary, *book.boundaries}))
    return book.fisher[boundary]


def codebook_in(source: object) -> Codebook | None:
    """That of a lens. A bare model has none."""
    return book if isinstance(book := getattr(source, "codebook", None), Codebook) else None


def codebook_of(lens: "BabelLens") -> Codebook:
    if (book := codebook_in(lens)) is None:
        raise BabelError(f"Give a BabelLens, not {type(lens).__name__}.")
    return book


def lm_of(source: "BabelLens | Model") -> LanguageModel:
    return book.lm if (book := codebook_in(source)) else LanguageModel(source)


def open_home(book: Codebook, folder: Path) -> None:
    """Take up what else the codec's folder holds."""
    book.home, book.fisher = folder, Fisher.load(folder, book.lm)
    if (folder / "lexicon.json").exists():
        book.adopt(Named.load(book.lm, folder))
    book.take_tasks(Tasks.load(book.lm, book.codec, folder))


def codec_files(folder: Path, codec: Codec) -> Files:
    """What the folder lacks of this codec. If it has another, that is an error."""
    if not (folder / "codec.json").exists():
        return codec.files()
    if (there := load_codec(folder, type(codec))).includes(codec):
        return {}
    if not codec.includes(there):
        raise BabelError(f"{folder} already holds another codec. Choose a new folder.")
    return codec.files()


def save(book: Codebook, folder: Path) -> None:
    with locked(folder):
        files = codec_files(folder, book.codec)
        if book.fisher and (files or not (folder / "fisher.json").exists()):
            files |= book.fisher.files()
        if tasks := book.tasks:
            there = Tasks.load(book.lm, book.codec, folder)
            if there and there.sources != tasks.sources[: len(there.sources)]:
                raise BabelError(f"{folder} holds other task channels. Choose a new folder.")
            files |= tasks.files()
        if named := book.named:
            files |= named.files(folder)
            if (folder / "lexicon.json").exists():
                stored = Named.of(book.lm, *load_evidence(folder))
                if stored.includes(named):
                    del files["lexicon.json"], files["lexicon.safetensors"]
                elif not named.includes(stored):
                    raise BabelError(
                        f"{folder} already holds another lexicon. Choose a new folder."
                    )
        for name, data in _results(book).items():
            if not (folder / name).exists():
                files[name] = data
            elif checksum(name, (folder / name).read_bytes()) != checksum(name, data):
                warnings.warn(f"{folder} has another {name}, so ours is left out.", stacklevel=3)
        publish(folder, files)


def _results(book: Codebook) -> Files:
    """The other files of its home. If it has been named anew, only accounts are still about it."""
    if (home := book.home) is None:
        return {}
    names = [name for name in listed(home) if not name.startswith(IN_MEMORY)]
    if (home / "lexicon.json").exists() and (
        book.named is None or load_evidence(home)[0].provenance != book.named.header.provenance
    ):
        names = [name for name in names if name.startswith("account-")]
    return {name: (home / name).read_bytes() for name in names}
