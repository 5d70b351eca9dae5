"""A whole codec, what it was made from, and its files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from babel_lens import storage
from babel_lens.boundary import BoundaryCodec
from babel_lens.construction import Construction, Layout
from babel_lens.corpora import Splits, into_blocks, token_hash
from babel_lens.errors import BabelError
from babel_lens.host import Host
from babel_lens.recipe import Recipe

FROZEN_NAMES = ("compact", "paper")  # reserved, so that shipping one never shadows a user's folder


@dataclass(frozen=True)
class Provenance:
    """What a result was made from."""

    model: str
    recipe: dict[str, Any]
    recipe_hash: str
    corpus: str
    splits: dict[str, dict[str, str]]  # regime -> split -> hash of its token ids
    versions: dict[str, str]

    @classmethod
    def of(
        cls, host: Host, recipe: Recipe, corpus: str, splits: dict[str, Splits], *stages: str
    ) -> "Provenance":
        settings = recipe.record(*stages)
        hashes = {name: split.hashes() for name, split in splits.items()}
        return cls(
            host.name, settings, storage.digest(settings), corpus, hashes, storage.versions()
        )

    def require_same(self, finished: "Provenance", path: Path) -> None:
        """A finished result is handed back to the job that made it, and replaced by no other."""
        same_recipe = Recipe.load(finished.recipe) == Recipe.load(self.recipe)
        if not same_recipe or list(finished.splits.items()) != list(self.splits.items()):
            raise BabelError(f"{path} was made from another recipe or corpus. Choose a new folder.")


@dataclass(frozen=True)
class Header:
    provenance: Provenance
    fingerprint: list[list[float]]
    centred: bool
    prepend_bos: bool  # whether blocks of corpus text began with BOS
    seen_blocks: list[str]  # a hash of each block that was fitted or chosen on
    validation_kl: list[dict[str, float]]  # per boundary and regime, at the chosen rank
    validation_bar: list[dict[str, float]]
    later_stages: dict[str, Any]  # the recipe's sections for naming and speaking

    @classmethod
    def of(
        cls,
        host: Host,
        recipe: Recipe,
        provenance: Provenance,
        seen: list[Tensor],
        kl: list[list[float]],
        bars: list[list[float]],
    ) -> "Header":
        blocks = [row for rows in seen for row in into_blocks(rows, recipe.splits.block)]
        return cls(
            provenance=provenance,
            fingerprint=host.fingerprint(),
            centred=host.centred,
            prepend_bos=False,
            seen_blocks=list(map(token_hash, blocks)),
            validation_kl=[dict(zip(provenance.splits, row, strict=True)) for row in kl],
            validation_bar=[dict(zip(provenance.splits, row, strict=True)) for row in bars],
            later_stages=recipe.model_dump(mode="json", include={"naming", "speak"}),
        )


@dataclass(frozen=True)
class _File:
    header: Header
    ranks: list[int]
    sha256: str


@dataclass(frozen=True)
class _PaperFile(_File):
    layout: Layout


@dataclass(frozen=True)
class Codec:
    header: Header
    boundaries: list[BoundaryCodec]
    construction: Construction | None = None  # of the paper recipe; `boundaries` follow from it

    @classmethod
    def constructed(cls, header: Header, construction: Construction) -> "Codec":
        boundaries = range(len(header.validation_kl))
        return cls(header, [construction.codec(b, "fold") for b in boundaries], construction)

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self._tensors())

    def _tensors(self) -> list[Tensor]:
        if self.construction:  # as stored: what is computed from them varies in the last bit
            return [tensor for _, tensor in sorted(self.construction.tensors.items())]
        return [tensor for codec in self.boundaries for tensor in vars(codec).values()]

    @cached_property
    def hash(self) -> str:
        """Ties accounts and lexicons to the very tensors that they describe."""
        parts: list[object] = [storage.sha256(t.cpu().numpy().tobytes()) for t in self._tensors()]
        parts += [self.construction.layout.grains] if self.construction else []
        return storage.digest(parts)

    def unseen_holdouts(self, splits: dict[str, Splits]) -> dict[str, Tensor]:
        for name, split in splits.items():
            # At every offset: the same text, begun a word later, is cut into other blocks.
            windows = split.holdout.flatten().unfold(0, split.holdout.shape[1], 1)
            if set(map(token_hash, windows)) & set(self.header.seen_blocks):
                raise BabelError(f"The holdout of {name!r} is text that this codec was fitted on.")
        return {name: split.holdout for name, split in splits.items()}

    def save(self, folder: Path) -> None:
        """The JSON is written last: a folder that has it holds a whole codec."""
        paper, ranks = self.construction, [codec.rank for codec in self.boundaries]
        tensors = (
            paper.tensors if paper else storage.by_boundary([b.pack() for b in self.boundaries])
        )
        sha256 = storage.write_tensors(folder / "codec.safetensors", tensors)
        kind, file = "codec", _File(self.header, ranks, sha256)
        if paper:
            kind, file = "paper codec", _PaperFile(self.header, ranks, sha256, paper.layout)
        storage.publish(folder / "codec.json", kind, file, {"codec.safetensors": sha256})

    @classmethod
    def load(cls, folder: Path) -> "Codec":
        kinds: dict[str, type[_File]] = {"codec": _File, "paper codec": _PaperFile}
        file = storage.read_any(folder / "codec.json", kinds)
        tensors = storage.read_tensors(folder / "codec.safetensors", file.sha256)
        if isinstance(file, _PaperFile):
            return cls.constructed(file.header, Construction(file.layout, tensors))
        boundaries = [
            BoundaryCodec.unpack(storage.group(tensors, f"b{boundary}"))
            for boundary in range(len(file.ranks))
        ]
        return cls(file.header, boundaries)


def locate(source: storage.Folder) -> Path:
    """A frozen codec by name, or else a folder."""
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
    if not (Path(source) / "codec.json").exists():
        unfinished = (Path(source) / "partial").is_dir()
        advice = (
            "Run the same fit again to finish it"
            if unfinished
            else (f"Give a folder that `fit` wrote, or one of {sorted(frozen)}")
        )
        raise BabelError(f"There is no codec in {source}. {advice}.")
    return Path(source)
