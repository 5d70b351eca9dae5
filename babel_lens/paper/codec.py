"""The paper's codec: one frame for all boundaries, and the grains that are cut from it."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.folder import Files
from babel_lens._maths.kernels import affine
from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.codec.codec import Codec, CodecFile
from babel_lens.codec.provenance import Header
from babel_lens.errors import BabelError

Part = Literal["core", "doors", "corridor", "fold"]


@dataclass(frozen=True)
class Grain:
    """A way to reconstruct: read the axes up to the end of a part, and guess the rest."""

    reads: str
    guess: Literal["token", "rung"] | None = None


GRAINS = {
    "mean": Grain("nothing"),
    "core": Grain("core"),
    "doors": Grain("doors"),
    "doors+token": Grain("doors", "token"),
    "doors+corridor": Grain("corridor"),
    "span": Grain("corridor", "token"),
    "small-fold": Grain("small fold", "token"),
    "fold": Grain("fold", "token"),
    "rung": Grain("corridor", "rung"),
    "fold+rung": Grain("fold", "rung"),
}


@dataclass(frozen=True)
class FrameLayout:
    ends: dict[str, int]  # how many axes are read up to the end of each part
    core_overlap: list[float]  # of each core axis with the doors that it came from; 1 is inside all
    corridor_homes: list[int]  # the boundary that each corridor direction was found at
    rung_source: int
    rung_kl: dict[int, tuple[float, float]]  # on validation text: each rung's, and its twin's
    grains: list[dict[str, str]]  # per boundary and regime


def pack_rows(name: str, weight: Tensor) -> dict[str, Tensor]:
    """Eight bits a number, with a scale for each row. Predictors are scored as they are stored."""
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale.float()}


@dataclass(frozen=True)
class Construction:
    """`frame` has orthonormal rows: the core, the doors, the corridor, then the dark axes.

    Each boundary's fold and rung are stored in the dark axes, and its token term in all after the
    doors. docs/formats.md lists the tensors.
    """

    layout: FrameLayout
    tensors: dict[str, Tensor]

    def after(self, part: str) -> Float[Tensor, "axis d_model"]:
        return self.tensors["frame"][self.layout.ends[part] :]

    def axes(self, boundary: int) -> Float[Tensor, "axis d_model"]:
        span = self.tensors["frame"][: self.layout.ends["corridor"]]
        return torch.cat([span, self.tensors[f"b{boundary}.fold"] @ self.after("corridor")])

    def rows(self, part: Part) -> slice:
        """Where a part lies among a boundary's axes, and so among its channels."""
        starts = {"core": "nothing", "doors": "core", "corridor": "doors", "fold": "corridor"}
        if part not in starts:
            raise BabelError(f"There is no part {part!r}. Choose one of {list(starts)}.")
        return slice(self.layout.ends[starts[part]], self.layout.ends[part])

    def grains_at(self, boundary: int) -> list[str]:
        has_rung = f"b{boundary}.rung" in self.tensors
        return [name for name, grain in GRAINS.items() if has_rung or grain.guess != "rung"]

    def grain_of(self, boundary: int, regime: str | None) -> str:
        chosen = self.layout.grains[boundary]
        if regime not in chosen:
            given = "" if regime is None else f", and knows no {regime!r}"
            raise BabelError(
                f"This codec must be told the regime{given}. Its regimes are {list(chosen)}; "
                "for other text, substitute with grain='fold'."
            )
        return chosen[regime]

    def rank(self, grain: str) -> int:
        return self.layout.ends[GRAINS[grain].reads]

    def maps(self, boundary: int, grain: str) -> BoundaryCodec:
        if grain not in self.grains_at(boundary):
            raise BabelError(
                f"Boundary {boundary} has no grain {grain!r}. It has {self.grains_at(boundary)}."
            )
        read, mean = self.axes(boundary)[: self.rank(grain)], self.tensors[f"b{boundary}.mean"]
        weight, bias = torch.zeros(len(mean), len(mean)), torch.zeros_like(mean)
        if GRAINS[grain].guess == "token":
            rest = self.after("doors").T
            weight = rest @ self._weight(f"b{boundary}.token")
            bias = rest @ self.tensors[f"b{boundary}.token_bias"]
        return BoundaryCodec(mean, read, read.T.contiguous(), weight, bias)

    def reconstruction(self, boundary: int, grain: str) -> Reconstruction:
        maps = self.maps(boundary, grain)
        if GRAINS[grain].guess != "rung":
            return Reconstruction(maps)
        return Reconstruction(maps, self.layout.rung_source, self.rung(boundary))

    def rung(self, boundary: int) -> Callable[[Tensor], Tensor]:
        """A linear guess at the dark part, from the embedding and an earlier boundary."""
        dark, name = self.after("corridor").T, f"b{boundary}.rung"
        weight = dark @ self._weight(name) / self.tensors["rung_input_scale"]
        bias, mean = dark @ self.tensors[f"{name}_bias"], self.tensors["rung_input_mean"]
        return lambda x: affine(x - mean.to(x), weight.to(x), bias.to(x))

    def _weight(self, name: str) -> Tensor:
        return self.tensors[name] * self.tensors[f"{name}_scale"]


@dataclass(frozen=True)
class PaperFile(CodecFile):
    layout: FrameLayout

    def per_boundary(self) -> list[Sized]:
        return [*super().per_boundary(), self.layout.grains]

    def codec(self, tensors: dict[str, Tensor]) -> Codec:
        return PaperCodec.of(self.header, Construction(self.layout, tensors))


@dataclass(frozen=True)
class PaperCodec(Codec):
    """The paper's construction. Its `boundaries` are those of the grain "fold"."""

    construction: Construction
    keeps_axes = True  # they are the objects that the paper's claims are about
    opens: ClassVar[dict[str, type[CodecFile]]] = Codec.opens | {"paper codec": PaperFile}

    @classmethod
    def of(cls, header: Header, construction: Construction) -> "PaperCodec":
        boundaries = range(len(header.validation_kl))
        return cls(header, {b: construction.maps(b, "fold") for b in boundaries}, construction)

    def reconstruction(self, boundary: int, regime: str | None) -> Reconstruction:
        grain = self.construction.grain_of(boundary, regime)
        return self.construction.reconstruction(boundary, grain)

    def files(self) -> Files:
        parts = self.construction
        return self._files("paper codec", parts.tensors, layout=parts.layout)

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.construction.tensors.values())

    def _hashed(self) -> tuple[list[Tensor], list[object]]:
        stored = sorted(self.construction.tensors.items())  # what is derived varies in the last bit
        return [tensor for _, tensor in stored], [self.construction.layout.grains]


def construction_of(codec: Codec) -> Construction:
    if not isinstance(codec, PaperCodec):
        raise BabelError("Only a codec of the paper recipe has grains, doors and folds.")
    return codec.construction
