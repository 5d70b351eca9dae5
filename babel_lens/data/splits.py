"""Blocks of token ids, their three splits, and the checks that keep those apart."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from babel_lens._jobs.storage import sha256

Blocks = Int[Tensor, "block pos"]

PASSAGE = 64  # tokens


@dataclass(frozen=True)
class Splits:
    """Fit on the first, choose on the second, report on the third."""

    fit: Blocks
    validation: Blocks
    holdout: Blocks

    def hashes(self) -> dict[str, str]:
        """A short hash of each split's token ids, as results record them."""
        return {name: token_hash(blocks) for name, blocks in vars(self).items()}


def token_hash(tokens: Tensor) -> str:
    return sha256(tokens.cpu().contiguous().numpy().astype("<i8").tobytes())[:16]


def spread(blocks: Blocks, count: int) -> Blocks:
    """At most `count` blocks, evenly spaced."""
    count = min(count, len(blocks))
    return blocks[torch.arange(count) * len(blocks) // max(count, 1)]


def into_blocks(stream: Tensor, length: int) -> Blocks:
    stream = stream.flatten()
    return stream[: len(stream) // length * length].view(-1, length)


def windows(row: Int[Tensor, "pos"], length: int) -> Blocks:
    """Every stretch of `length` tokens, at every offset."""
    return row.unfold(0, length, 1) if len(row) >= length else row.new_empty(0, length)


def stands_in(text: Blocks, blocks: Blocks) -> bool:
    """Whether one of the blocks stands whole in the text, at any offset."""
    haystack = text.numpy().tobytes()
    return any(block.numpy().tobytes() in haystack for block in blocks)


def holds_any(rows: Blocks, hashes: Collection[str], length: int) -> bool:
    """Whether a block of `length` tokens with one of these hashes stands in the rows.

    At any offset: the same text, begun a word later, is cut into other blocks.
    """
    return not set(map(token_hash, windows(rows.flatten(), length))).isdisjoint(hashes)


def apart_from(texts: list[Blocks], rows: Blocks, length: int = PASSAGE) -> Blocks:
    """The rows that share no passage of `length` tokens with any of the texts."""
    length = min(length, rows.shape[1])
    known = {hash(w.tobytes()) for text in texts for w in windows(text.flatten(), length).numpy()}
    shared = [any(hash(w.tobytes()) in known for w in windows(row, length).numpy()) for row in rows]
    return rows[~torch.tensor(shared, dtype=torch.bool)]


def find_overlap(regimes: dict[str, Splits], start: int = 0) -> tuple[str, Tensor] | None:
    """Where a held-out block stands in an earlier split, or an earlier block in a holdout."""
    for later, earlier in [("holdout", "fit"), ("holdout", "validation"), ("validation", "fit")]:
        for other, seen_splits in regimes.items():
            seen = getattr(seen_splits, earlier)[:, start:]
            haystack = seen.numpy().tobytes()
            hashes = set(map(token_hash, seen)) if later == "holdout" else set()
            for name, splits in regimes.items():
                held = getattr(splits, later)[:, start:]
                for n, block in enumerate(held):
                    pair = held[n : n + 2]
                    if block.numpy().tobytes() in haystack or holds_any(pair, hashes, len(block)):
                        where = f"The {later} split of {name!r} overlaps the {earlier} split of"
                        return f"{where} {other!r}", block
    return None
