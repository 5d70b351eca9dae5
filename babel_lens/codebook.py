"""All that is known of a stream: a codec, its lexicon and task channels, and their folder."""

import copy
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files, checksum, listed, locked, publish
from babel_lens._model import Boundaries, LanguageModel, Model, Runner
from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.codec.codec import Codec, load_codec
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.words import FullCodec, token_directions, word_count
from babel_lens.data.corpora import Corpus, splits_of
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.data.splits import Splits, stands_in
from babel_lens.errors import BabelError, warn
from babel_lens.fit.gradients import find_fisher
from babel_lens.lexicon.entries import Channel, Entry, channels_of
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.named import Named, lexicon_files, load_named
from babel_lens.lexicon.tasks import TaskAxes, Tasks, load_tasks, task_files
from babel_lens.meter.transfer import require_same_stream

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

Channels = str | Channel | Collection[str | Channel] | Entries
CHANNEL_ID = re.compile(r"b(\d{1,4})\.([ct]?)(\d{1,6})")

# These files are written from memory. The rest of a folder is results, which are copied.
IN_MEMORY = ("codec.", "lexicon.", "labels.", "fisher.", "tasks.", "manifest.")


class Codebook:
    """Where it is named, its `maps` give the lexicon's channels; elsewhere, plain coordinates."""

    def __init__(self, model: Model, codec: Codec) -> None:
        if not isinstance(codec, Codec):
            raise BabelError("To open a lens, use BabelLens.from_pretrained(model, source).")
        self.model, self.lm, self.codec = model, LanguageModel(model), codec
        codec.require_fitted_on(self.lm)
        self.named: Named | None = None
        self.fisher = codec.fisher  # until it is needed, an older folder has none
        self.home: Path | None = None  # where its results are: it came from there, or went first
        self._maps = {b: maps.to(self.lm.device) for b, maps in codec.boundaries.items()}
        self.is_borrowed = False  # from a base model, for a fine-tune of it
        self._spent: set[str] = set()  # channels' ids that were given for coordinates
        self.take_tasks(None)

    def adopt(self, named: Named) -> None:
        """Take a lexicon that keeps the axes of any that it has. Its labels stay."""
        self.named = named.succeeding(self.named)
        self._maps = self._maps | {b: maps.to(self.lm.device) for b, maps in named.maps.items()}
        self.take_tasks(self.tasks)

    def with_tasks(self, source: str, axes: dict[int, TaskAxes], afresh: bool) -> "Codebook":
        """A copy with these task channels after its own, or in their place. It shares no labels."""
        old = self.tasks if self.tasks and not afresh else Tasks([], {})
        axes = {b: old.axes[b] + new if b in old.axes else new for b, new in axes.items()}
        wider = copy.copy(self)
        wider.named = self.named and self.named.labelled({})
        wider.take_tasks(Tasks([*old.sources, source], axes, old.named and old.named.labelled({})))
        return wider

    def on(self, model: Model) -> "Codebook":
        """A copy for a fine-tune, with no folder and no claim that the codec is that model's."""
        moved, lm, tasks = copy.copy(self), LanguageModel(model), self.tasks
        require_same_stream(self.lm, lm)
        moved.model, moved.lm, moved.home, moved.is_borrowed = model, lm, None, True
        moved._maps = {b: maps.to(lm.device) for b, maps in self._maps.items()}  # noqa: SLF001
        moved.named = self.named and self.named.on(lm)
        moved.take_tasks(tasks and replace(tasks, named=tasks.named and tasks.named.on(lm)))
        return moved

    def require_own_model(self) -> None:
        if self.is_borrowed:
            raise BabelError(
                "This lens is a base model's, on a fine-tune, so it writes to no lens's folder. "
                "Save a result with its own `save`, or fit the fine-tune."
            )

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
        self.tasks = tasks
        self._widened, self._full = dict[int, BoundaryCodec](), dict[int, FullCodec]()

    def require_named(self) -> Named:
        if self.named is None:
            raise BabelError("This codec's channels have no names yet. Run `name` on it first.")
        return self.named

    @property
    def lexicon(self) -> Lexicon:
        return self.require_named().lexicon

    @property
    def task_lexicon(self) -> Lexicon:
        if not (self.tasks and self.tasks.named):
            raise BabelError(
                "This lens has no named task channels. Run `widen`, then `name_tasks`."
            )
        return self.tasks.named.lexicon

    def maps(self, boundary: int) -> BoundaryCodec:
        return self._maps[self.boundary(boundary)]

    def widened(self, boundary: int) -> BoundaryCodec:
        """The channels' maps, then any task channels: a boundary that was fitted later has none."""
        if (b := self.boundary(boundary)) not in self._widened:
            axes = self.tasks and self.tasks.axes.get(b)
            self._widened[b] = axes.beside(self._maps[b]) if axes else self._maps[b]
        return self._widened[b]

    def full(self, boundary: int) -> FullCodec:
        if (b := self.boundary(boundary)) not in self._full:
            # All boundaries share the tokens' directions, and each new runner checks the model.
            other = next(iter(self._full.values()), None)
            directions = other.words.directions if other else token_directions(Runner(self.model))
            self._full[b] = FullCodec(self.widened(b), directions, fisher_of(self, b))
        return self._full[b]

    def _lexicons(self, full: bool) -> list[Lexicon]:
        namings = [self.named, self.tasks.named if full and self.tasks else None]
        return [named.lexicon for named in namings if named]

    def entries_at(self, boundary: int, full: bool) -> list[Entry]:
        """The entries that there are for a boundary's channels and, if `full`, task channels."""
        return [e for lexicon in self._lexicons(full) for e in lexicon if e.boundary == boundary]

    def channels(self, boundary: int, full: bool) -> list[Channel]:
        """One for each column of `maps` or, if `full`, of `widened`. A named one is an `Entry`."""
        b = self.boundary(boundary)
        families = self.tasks.families.get(b, []) if full and self.tasks else []
        maps = self.widened(b) if full else self.maps(b)
        bare = channels_of(self.lm, b, maps, families, self.is_named(b))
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
        found = CHANNEL_ID.fullmatch(key.strip()) if isinstance(key, str) else None
        if found and int(found[1]) in self.lm.boundaries:
            return self._column(int(found[1]), found[2], int(found[3]))
        holders = [lexicon for lexicon in self._lexicons(full=True) if key in lexicon]
        return (holders[0] if holders else self.lexicon)[key]

    def _column(self, b: int, letter: str, number: int) -> Channel:
        key, is_task = f"b{b}.{letter}{number}", letter == "t"
        own = self.channels(b, is_task)[self.rank(b) if is_task else 0 :]
        if number >= len(own):
            what = "task channel" if is_task else "channel"
            raise BabelError(f"There is no {what} {key!r}: boundary {b} has {len(own)}.")
        if self.is_named(b) and (letter == "c" or key in self._spent):
            raise BabelError(
                f"{key} meant one of the coordinates before boundary {b} was named, which turned "
                f"them into other directions. For a channel, give lens.lexicon['b{b}.{number}']."
            )
        if not (letter or self.is_named(b)):
            self._spent = self._spent | {key}
        return own[number]


def fisher_of(book: Codebook, boundary: int) -> Float[Tensor, "d_model d_model"]:
    """Undamped, on the CPU. One that is not stored is measured once, and the others stay."""
    boundary, held = book.lm.boundary(boundary), book.fisher
    if held is None or boundary not in held:
        lacking = {b for b in (boundary, *book.boundaries) if held is None or b not in held}
        found = find_fisher(book.model, sorted(lacking))
        held = book.fisher = held.joined(found) if held else found
    return held[boundary]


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
    book.home, book.fisher = folder.absolute(), Fisher.load(folder, book.lm)
    if named := load_named(book.lm, book.codec, folder):
        book.adopt(named)
    book.take_tasks(load_tasks(book.lm, book.codec, folder))


def codec_for(folder: Path, codec: Codec) -> tuple[Codec, bool]:
    """With any more boundaries that the folder has; and whether the folder lacks some of them."""
    if not (folder / "codec.json").exists():
        return codec, True
    if not (there := load_codec(folder, type(codec))).agrees_with(codec):
        raise BabelError(f"{folder} already holds another codec. Choose a new folder.")
    is_new = not codec.boundaries.keys() <= there.boundaries.keys()
    return there.grown(codec) if is_new else there, is_new


def save(book: Codebook, given: storage.Folder, *, listed_only: bool = False) -> None:
    """Add to the folder all that it lacks. What another lens has saved there meanwhile stays."""
    book.require_own_model()
    folder = storage.path_of(given)
    with locked(folder):
        codec, is_new = codec_for(folder, book.codec)
        files = replace(codec, fisher=None).files() if is_new else {}
        if book.fisher:
            held = Fisher.load(folder, book.lm) or book.fisher
            # Those that came with the wider codec were measured best.
            files |= (book.fisher.joined(held) if files else held.joined(book.fisher)).files()
        if book.named:
            files |= lexicon_files(folder, codec, book.named)
        if book.tasks:
            files |= task_files(book.lm, codec, folder, book.tasks)
        results, own = _results(book.home, folder) if book.home else ({}, {})
        publish(folder, files | results, {} if listed_only else own)
    if book.home is None and not listed_only:
        book.home = folder


def _results(home: Path, folder: Path) -> tuple[Files, Files]:
    """Those that `folder` lacks: what jobs wrote in `home`, and what the user saved there."""
    if not home.is_dir():
        warn(f"{home} has gone, so its results are not in {folder}. Open the lens where it is now.")
    in_manifest, of_jobs, own = listed(home), Files(), Files()
    for path in sorted({*(home / name for name in in_manifest), *home.glob("*.json")}):
        name, there = path.name, folder / path.name
        if name.startswith(IN_MEMORY) or not path.is_file():
            continue
        if not (storage.kind_of(data := path.read_bytes()) or name in in_manifest):
            continue
        if not there.exists():
            # One that has changed stays out of the manifest, so that `verify` still notices.
            (of_jobs if in_manifest.get(name) == checksum(name, data) else own)[name] = data
        elif checksum(name, there.read_bytes()) != checksum(name, data):
            warn(f"{folder} has another {name}, so ours is left out.")
    return of_jobs, own
