"""What naming found, as it is stored."""

from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens import storage
from babel_lens.codec import Provenance


@dataclass(frozen=True)
class LexiconHeader:
    provenance: Provenance
    codec_hash: str
    regimes: list[str]
    q: float
    power: float
    text_tokens: dict[str, int]
    axes_recovered: list[int]  # per boundary, under a second seed
    controls: int  # fresh random directions per boundary, glossed and tested like channels
    controls_passed: list[int]  # at p <= 0.05


@dataclass(frozen=True)
class Evidence:
    """One boundary's axes, glosses and test results. It holds token ids, and no passage of text."""

    mixing: Float[Tensor, "channel rank"]
    centre: Float[Tensor, "rank"]
    tokens: Int[Tensor, "channel list item"]
    weights: Float[Tensor, "channel list item"]
    shares: Float[Tensor, "channel list"]
    score: Float[Tensor, "channel"]
    null: Float[Tensor, "percentile"]
    p: Float[Tensor, "channel"]
    q: Float[Tensor, "channel"]
    holm: Bool[Tensor, "channel"]
    detectable: Float[Tensor, "channel"]
    push_value: Float[Tensor, "channel regime test"]
    push_p: Float[Tensor, "channel regime test"]
    push_stable: Bool[Tensor, "channel regime test"]
    push_echo: Float[Tensor, "channel regime 2"]
    push_computed_p: Float[Tensor, "channel regime"]

    def pack(self) -> dict[str, Tensor]:
        """A mixing that only scales the axes is stored as its diagonal."""
        scales = self.mixing.diagonal()
        return vars(self) | ({"mixing": scales} if torch.equal(scales.diag(), self.mixing) else {})

    @classmethod
    def unpack(cls, tensors: dict[str, Tensor]) -> "Evidence":
        mixing = tensors["mixing"]
        return cls(**tensors | {"mixing": mixing.diag() if mixing.ndim == 1 else mixing})


@dataclass(frozen=True)
class _File:
    header: LexiconHeader
    sha256: str


def save_evidence(folder: Path, header: LexiconHeader, evidence: list[Evidence]) -> None:
    tensors = storage.by_boundary([part.pack() for part in evidence])
    sha256 = storage.write_tensors(folder / "lexicon.safetensors", tensors)
    file = _File(header, sha256)
    storage.publish(folder / "lexicon.json", "lexicon", file, {"lexicon.safetensors": sha256})


def load_evidence(folder: Path) -> tuple[LexiconHeader, list[Evidence]]:
    file = storage.read_json(folder / "lexicon.json", "lexicon", _File)
    tensors = storage.read_tensors(folder / "lexicon.safetensors", file.sha256)
    boundaries = range(len(file.header.axes_recovered))
    return file.header, [Evidence.unpack(storage.group(tensors, f"b{b}")) for b in boundaries]
