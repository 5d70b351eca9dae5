"""A whole codec, its files, and where it and its model are found."""

import os
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from babel_lens._jobs import hub, storage
from babel_lens._jobs.folder import PARTIAL, Files, settle
from babel_lens._model import LanguageModel
from babel_lens.codec.boundary import STORED_MAPS, BoundaryCodec, Reconstruction
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.provenance import Header
from babel_lens.data.splits import Splits, holds_any
from babel_lens.errors import BabelError

FROZEN_NAMES = ("compact", "paper")  # reserved, so that shipping one never shadows a user's folder


@dataclass(frozen=True)
class CodecFile:
    """What codec.json holds."""

    header: Header
    ranks: list[int]
    sha256: str

    def per_boundary(self) -> list[Sized]:
        return [self.ranks, self.header.validation_kl, self.header.validation_bar]

    def codec(self, tensors: dict[str, Tensor]) -> "Codec":
        parts = {b: storage.group(tensors, f"b{b}") for b in storage.boundaries_in(tensors)}
        return Codec(self.header, {b: BoundaryCodec.unpack(part) for b, part in parts.items()})


@dataclass(frozen=True)
class Codec:
    """The maps of some or all of a model's boundaries, in order, as they were fitted."""

    header: Header
    boundaries: dict[int, BoundaryCodec]
    fisher: Fisher | None = field(default=None, kw_only=True)  # from the fit that has just made it
    keeps_axes: ClassVar[bool] = False  # whether naming must leave its coordinates unmixed
    opens: ClassVar[dict[str, type[CodecFile]]] = {"codec": CodecFile}  # by their stored kind

    def reconstruction(self, boundary: int, regime: str | None) -> Reconstruction:
        """How the state is rebuilt. A subclass may have a way for each regime."""
        return Reconstruction(self.boundaries[boundary])

    def any_text(self, boundary: int, regime: str) -> Reconstruction:
        """The same, for a regime that the codec may not have been fitted on."""
        if regime in self.header.provenance.splits:
            return self.reconstruction(boundary, regime)
        return Reconstruction(self.boundaries[boundary])

    @property
    def parameters(self) -> int:
        return sum(maps.parameters for maps in self.boundaries.values())

    def _hashed(self) -> tuple[list[Tensor], list[object]]:
        """Every tensor, and any plain data, in the order that stored hashes depend on."""
        first = [maps for b, maps in self.boundaries.items() if b not in (self.header.added or [])]
        return [getattr(maps, name) for maps in first for name in STORED_MAPS], []

    @cached_property
    def hash(self) -> str:
        """Ties accounts and lexicons to their tensors. It stays when boundaries are added."""
        tensors, data = self._hashed()
        return storage.digest([storage.sha256(t.cpu().numpy().tobytes()) for t in tensors] + data)

    def agrees_with(self, other: "Codec") -> bool:
        """Whether both grew from one codec, and the boundaries that both have are the same."""
        ours, theirs = self.boundaries, other.boundaries
        shared = ours.keys() & theirs.keys()
        return self.hash == other.hash and all(ours[b].read.equal(theirs[b].read) for b in shared)

    def grown(self, more: "Codec") -> "Codec":
        """With the boundaries that only `more` has, which was fitted in the same way."""
        maps = more.boundaries | self.boundaries

        def merged(name: str) -> list[dict[str, float]]:
            both = [zip(c.boundaries, getattr(c.header, name), strict=True) for c in (more, self)]
            return [row for _, row in sorted(dict(chain(*both)).items())]

        header = replace(
            self.header,
            added=[*(self.header.added or []), *sorted(maps.keys() - self.boundaries.keys())],
            validation_kl=merged("validation_kl"),
            validation_bar=merged("validation_bar"),
        )
        fisher = more.fisher and more.fisher.joined(self.fisher)
        return Codec(header, dict(sorted(maps.items())), fisher=fisher)

    def require_fitted_on(self, lm: LanguageModel) -> None:
        lm.require_plain_stream()
        advice = "Load that model or fit this one. For a fine-tune, see lens.on(model)"
        self.header.identity.require(lm, "This codec", self.header.provenance.model, advice)

    def require_may_store(self, lm: LanguageModel, out: storage.Folder | None) -> None:
        """A job's folder holds results of the codec's own checkpoint, and of no changed one."""
        if out is not None:
            advice = "Leave out `out`, and keep the result with its own `save`"
            self.header.identity.require(lm, "This codec", self.header.provenance.model, advice)

    def unseen_holdouts(self, splits: dict[str, Splits]) -> dict[str, Tensor]:
        bos, seen = int(self.header.prepend_bos), self.header.seen_blocks
        length = self.header.provenance.recipe["splits"]["block"] - bos
        for name, split in splits.items():
            if holds_any(split.holdout[:, bos:], seen, length):
                raise BabelError(f"The holdout of {name!r} is text that this codec was fitted on.")
        return {name: split.holdout for name, split in splits.items()}

    def files(self) -> Files:
        packed = {b: maps.pack() for b, maps in self.boundaries.items()}
        return self._files("codec", storage.by_boundary(packed))

    def _files(self, kind: str, tensors: dict[str, Tensor], **more: object) -> Files:
        data, ranks = storage.tensor_bytes(tensors), [m.rank for m in self.boundaries.values()]
        content = {"header": self.header, "ranks": ranks, "sha256": storage.sha256(data), **more}
        files = {"codec.safetensors": data, "codec.json": storage.document(kind, content)}
        return files | (self.fisher.files() if self.fisher else {})


def load_codec(folder: Path, kind: type[Codec] = Codec) -> Codec:
    """A plain codec, or one of the subclass `kind`."""
    file = storage.read_any(path := folder / "codec.json", kind.opens)
    tensors = storage.read_tensors(folder / "codec.safetensors", file.sha256)
    count = len(storage.boundaries_in(tensors))
    if set(map(len, file.per_boundary())) != {count}:
        raise storage.damaged(path, f"its lists do not fit its {count} boundaries")
    return _migrated(file).codec(tensors)


def _migrated(file: CodecFile) -> CodecFile:
    """An older copy of a frozen codec takes its identity, which notices more than sketches do."""
    if not file.header.identity.sketches:
        return file
    for path in storage.shipped("frozen").glob("*/codec.json"):
        frozen = storage.read_any(path, dict.fromkeys(["codec", "paper codec"], CodecFile))
        if frozen.sha256 == file.sha256:
            return replace(file, header=replace(file.header, identity=frozen.header.identity))
    return file


def locate(source: storage.Folder, revision: str | None = None) -> Path:
    """A frozen codec by name, a folder, or OWNER/NAME[@REVISION] on the hub."""
    name, _, pinned = str(source).partition("@")
    if revision or (isinstance(source, str) and hub.is_id(name)):
        return hub.download(name, revision or pinned or None)
    frozen = {
        path.parent.name: path.parent for path in storage.shipped("frozen").glob("*/codec.json")
    }
    if isinstance(source, str) and source in FROZEN_NAMES:
        if Path(source, "codec.json").exists():
            raise BabelError(
                f"{source!r} is the name of a frozen codec, and of a folder here. Write "
                f"'./{source}' for the folder, or rename it."
            )
        if source in frozen:
            return frozen[source]
    settle(folder := storage.path_of(source))
    if not (folder / "codec.json").exists():
        advice = f"Give a folder that `fit` wrote, or one of {sorted(frozen)}"
        if (folder / PARTIAL).is_dir():
            advice = "Run the same fit again to finish it"
        raise BabelError(f"There is no codec in {source}. {advice}.")
    return folder


def note_model(codec: Codec, lm: LanguageModel) -> None:
    """A local model's path is private, so it is kept in the user's cache and not with the codec."""
    if lm.source != lm.name:
        with suppress(OSError):  # without the note, the command asks for --model
            storage.write_bytes(_note(codec), os.fsencode(Path(lm.source).resolve()))


def model_of(codec: Codec) -> str:
    """The hub name or folder to load for a codec."""
    with suppress(OSError):
        return os.fsdecode(_note(codec).read_bytes())
    return codec.header.provenance.model


def _note(codec: Codec) -> Path:
    return storage.cache_folder("models") / codec.hash
