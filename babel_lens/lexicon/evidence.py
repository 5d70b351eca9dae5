"""What naming found, as it is stored."""

from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens.codec.provenance import Provenance
from babel_lens.jobs import storage
from babel_lens.jobs.folder import Files

# An entry's hash digests its row of these stored tensors, by these names.
HASHED = (
    *("tokens", "weights", "shares", "score", "p", "q", "holm", "detectable"),
    *("push_value", "push_p", "push_stable", "push_echo", "push_computed_p"),
)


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
    naming_order: list[int] | None = None  # the boundaries of those lists, unless 0, 1, 2 and so on
    short_labels: bool | None = None  # an older lexicon keeps the labels that it had

    @property
    def boundaries(self) -> list[int]:
        return self.naming_order or list(range(len(self.axes_recovered)))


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


def evidence_files(header: LexiconHeader, evidence: dict[int, Evidence]) -> Files:
    data = storage.tensor_bytes(
        storage.by_boundary({b: part.pack() for b, part in evidence.items()})
    )
    file = storage.document("lexicon", _File(header, storage.sha256(data)))
    return {"lexicon.safetensors": data, "lexicon.json": file}


def load_evidence(folder: Path) -> tuple[LexiconHeader, dict[int, Evidence]]:
    file = storage.read_json(folder / "lexicon.json", "lexicon", _File)
    tensors = storage.read_tensors(folder / "lexicon.safetensors", file.sha256)
    header, found = file.header, storage.boundaries_in(tensors)
    lengths = len(header.axes_recovered), len(header.controls_passed), len(header.regimes)
    expected = len(found), len(found), tensors[f"b{found[0]}.push_p"].shape[1]
    if lengths != expected or sorted(header.boundaries) != found:
        raise storage.damaged(folder / "lexicon.json", "its lists do not fit its tensors")
    return header, unpack_evidence(header, tensors)


def unpack_evidence(header: LexiconHeader, tensors: dict[str, Tensor]) -> dict[int, Evidence]:
    return {b: Evidence.unpack(storage.group(tensors, f"b{b}")) for b in header.boundaries}
