"""The codec: what is read at a boundary, how it is written back, and a guess at the rest."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens import storage
from babel_lens.corpora import Splits, token_hash
from babel_lens.errors import BabelError
from babel_lens.host import Host
from babel_lens.host.kernels import linear
from babel_lens.recipe import Recipe

INVERSE_TOLERANCE = 1e-3
FROZEN_NAMES = ("compact", "paper")  # reserved, so that shipping one never shadows a user's folder


@dataclass(frozen=True)
class BoundaryCodec:
    """c = R (h - mean) and h' = mean + W c + (I - W R) y, with R W = I.

    y is the token term, an affine map of the token's embedding. It fills in only the dark part:
    what is not read.
    States and embeddings are in codec coordinates: centred, on a LayerNorm model.
    """

    mean: Float[Tensor, "d_model"]
    read: Float[Tensor, "rank d_model"]
    write: Float[Tensor, "d_model rank"]
    token_weight: Float[Tensor, "d_model d_model"]
    token_bias: Float[Tensor, "d_model"]

    def __post_init__(self) -> None:
        k, d = self.read.shape
        shapes = [tuple(tensor.shape) for tensor in vars(self).values()]
        if shapes != [(d,), (k, d), (d, k), (d, d), (d,)]:
            raise BabelError(f"A codec's tensors do not fit together: {shapes}.")
        if not all(tensor.isfinite().all() for tensor in vars(self).values()):
            raise BabelError("A codec's tensors hold NaN or infinity.")
        error = (self.read @ self.write).cpu() - torch.eye(k)
        if error.abs().max() > INVERSE_TOLERANCE:
            raise BabelError("A codec's write map is not the inverse of its read map.")

    @property
    def rank(self) -> int:
        return len(self.read)

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in vars(self).values())

    def encode(self, state: Float[Tensor, "... d_model"]) -> Float[Tensor, "... rank"]:
        return linear(state - self.mean, self.read)

    def decode(
        self, coordinates: Float[Tensor, "... rank"], embedding: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        guess = linear(embedding, self.token_weight, self.token_bias)
        return self.mean + guess + linear(coordinates - linear(guess, self.read), self.write)

    def reconstruct(
        self, state: Float[Tensor, "... d_model"], embedding: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        return self.decode(self.encode(state), embedding)

    def rotate(
        self, mixing: Float[Tensor, "rank rank"], centre: Float[Tensor, "rank"]
    ) -> "BoundaryCodec":
        """New coordinates, mixing @ (c - centre). Reconstructions are unchanged."""
        mixing, write = mixing.cpu().double(), self.write.cpu().double()
        return replace(
            self,
            mean=self.mean + (write @ centre.cpu().double()).to(self.mean),
            read=(mixing @ self.read.cpu().double()).to(self.read),
            write=torch.linalg.solve(mixing, write, left=False).to(self.write).contiguous(),
        )

    def to(self, device: torch.device | str) -> "BoundaryCodec":
        return BoundaryCodec(*(tensor.to(device) for tensor in vars(self).values()))

    def pack(self) -> dict[str, Tensor]:
        """The token weight is most of a file, so it is stored in float16 where that is exact."""
        half = self.token_weight.half()
        exact = torch.equal(half.float(), self.token_weight)
        return vars(self) | ({"token_weight": half} if exact else {})

    @classmethod
    def unpack(cls, tensors: dict[str, Tensor]) -> "BoundaryCodec":
        return cls(**{name: tensor.float() for name, tensor in tensors.items()})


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


@dataclass(frozen=True)
class _File:
    header: Header
    ranks: list[int]
    sha256: str


@dataclass(frozen=True)
class Codec:
    header: Header
    boundaries: list[BoundaryCodec]

    @cached_property
    def hash(self) -> str:
        """Ties accounts and lexicons to the very tensors that they describe."""
        tensors = [tensor for codec in self.boundaries for tensor in vars(codec).values()]
        return storage.digest([storage.sha256(t.cpu().numpy().tobytes()) for t in tensors])

    def unseen_holdouts(self, splits: dict[str, Splits]) -> dict[str, Tensor]:
        for name, split in splits.items():
            # At every offset: the same text, begun a word later, is cut into other blocks.
            windows = split.holdout.flatten().unfold(0, split.holdout.shape[1], 1)
            if set(map(token_hash, windows)) & set(self.header.seen_blocks):
                raise BabelError(f"The holdout of {name!r} is text that this codec was fitted on.")
        return {name: split.holdout for name, split in splits.items()}

    def save(self, folder: Path) -> None:
        """The JSON is written last: a folder that has it holds a whole codec."""
        tensors = storage.by_boundary([codec.pack() for codec in self.boundaries])
        sha256 = storage.write_tensors(folder / "codec.safetensors", tensors)
        ranks = [codec.rank for codec in self.boundaries]
        file = _File(self.header, ranks, sha256)
        storage.publish(folder / "codec.json", "codec", file, {"codec.safetensors": sha256})

    @classmethod
    def load(cls, folder: Path) -> "Codec":
        file = storage.read_json(folder / "codec.json", "codec", _File)
        tensors = storage.read_tensors(folder / "codec.safetensors", file.sha256)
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
