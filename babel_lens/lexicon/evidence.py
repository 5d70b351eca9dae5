"""What naming found, as it is stored."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from pydantic import model_validator
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens.codec.provenance import Provenance
from babel_lens.errors import visible

LISTS = ("on", "after", "near", "promotes", "suppresses")  # of tokens, in a description
TESTS = ("vocabulary", "intermediate", "field")  # of the battery
FAINT = 0.35  # of the largest weight in a list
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
    controls: int  # fresh random directions per boundary, described and tested like channels
    controls_passed: list[int]  # at p <= 0.05
    boundaries: list[int]  # of those lists, in the order in which they were named
    faint: float | None = FAINT  # see `mechanical_label`

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Version 0.1 had other keys for the last two, and left them out at first."""
        if not isinstance(stored, dict) or "boundaries" in stored:
            return stored
        order = stored.get("naming_order") or list(range(len(stored.get("axes_recovered", []))))
        faint = FAINT if stored.get("short_labels") else None
        return stored | {"boundaries": order, "faint": faint}

    def joined(self, other: "LexiconHeader") -> "LexiconHeader":
        """With the boundaries that only `other` has."""
        more = [n for n, b in enumerate(other.boundaries) if b not in self.boundaries]
        return replace(
            self,
            axes_recovered=self.axes_recovered + [other.axes_recovered[n] for n in more],
            controls_passed=self.controls_passed + [other.controls_passed[n] for n in more],
            boundaries=self.boundaries + [other.boundaries[n] for n in more],
        )


@dataclass(frozen=True)
class Evidence:
    """One boundary's axes, descriptions and test results. It holds no passage of text."""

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


def mechanical_label(
    tokens: dict[str, list[str]],
    shares: dict[str, float],
    weights: list[list[float]] | None = None,
    faint: float | None = FAINT,
) -> str:
    """The strongest list of triggers, then what the channel promotes.

    A list is ten long even if one token counts, so with the lists' `weights`, triggers with under
    `faint` of the largest are left out.
    """

    def some(listed: list[str], count: int) -> str:
        words = dict.fromkeys(token.strip(" ") or "(space)" for token in listed)
        return visible(" ".join(list(words)[:count]))

    role = max(("on", "after", "near"), key=shares.__getitem__)
    triggers = tokens[role]
    if weights and faint and (top := max(own := weights[LISTS.index(role)])) > 0:
        triggers = [t for t, weight in zip(triggers, own, strict=True) if weight >= faint * top]
    return f"{role}: {some(triggers, 4)} -> {some(tokens['promotes'], 3)}"


def paper_verdict(stable: Bool[Tensor, "n regime test"]) -> Bool[Tensor, "n"]:
    """The paper's rule: some test is stable in two regimes of three, or in most of any number."""
    return 2 * stable.any(-1).sum(-1) > stable.shape[1]


def pack_evidence(evidence: dict[int, Evidence]) -> dict[str, Tensor]:
    """A mixing that only scales the axes is stored as its diagonal."""
    parts = {b: dict(vars(part)) for b, part in evidence.items()}
    for part in parts.values():
        if torch.equal(part["mixing"].diagonal().diag(), part["mixing"]):
            part["mixing"] = part["mixing"].diagonal()
    return storage.by_boundary(parts)


def unpack_evidence(header: LexiconHeader, tensors: dict[str, Tensor]) -> dict[int, Evidence]:
    parts = {b: storage.group(tensors, f"b{b}") for b in header.boundaries}
    for part in parts.values():
        if part["mixing"].ndim == 1:
            part["mixing"] = part["mixing"].diag()
    return {b: Evidence(**part) for b, part in parts.items()}
