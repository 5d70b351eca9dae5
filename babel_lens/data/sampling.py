"""Choosing the documents to keep: each once, and a sample if there are too many."""

import hashlib
import heapq
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from babel_lens.errors import BabelError

# In characters. Stored hashes depend on all five.
WHOLE = 50_000_000  # a text up to this size is kept whole
SAMPLE = 8_000_000  # what is kept of a larger one
PIECE = 20_000  # a longer document is sampled in pieces
STREAM = 200_000_000  # how much is read of a source that may have no end
SHORTEST_REPEAT = 40  # a shorter paragraph, such as a heading, may well recur


class Chat(str):
    """A conversation's messages as JSON, so that it is counted and compared like any document."""


def beginning(documents: Iterable[str]) -> Iterator[str]:
    size = 0
    for document in documents:
        yield document
        if (size := size + len(document)) > STREAM:
            return


def keep(regimes: dict[str, Iterator[str]], seed: int) -> dict[str, tuple[str, list[str], int]]:
    """Each regime's text, its chats, and how many repeated documents were dropped."""
    kept, seen = dict[str, tuple[str, list[str], int]](), set[str]()
    for name, documents in regimes.items():
        counts, is_sample = _count(documents, seed)
        new = [document for document in counts if document not in seen]
        if not new:
            reason = "only repeats an earlier regime" if counts else "holds no text"
            raise BabelError(f"Regime {name!r} {reason}. Check its path and its column.")
        seen.update(new)
        if is_sample:
            warnings.warn(
                f"Regime {name!r}: using a sample of {SAMPLE:,} characters.", stacklevel=3
            )
        if repeats := counts.total() - len(new):
            warnings.warn(
                f"Regime {name!r}: dropped {repeats:,} repeated document(s).", stacklevel=3
            )
        text = "\n\n".join(document for document in new if not isinstance(document, Chat))
        kept[name] = text, [document for document in new if isinstance(document, Chat)], repeats
    return kept


def without_repeated_paragraphs(text: str) -> tuple[str, int]:
    """The text, and how many were dropped. With no blank line, each line is a paragraph."""
    gap = "\n\n" if "\n\n" in text else "\n"
    parts = text.split(gap)
    kept = {part if len(part) >= SHORTEST_REPEAT else n: part for n, part in enumerate(parts)}
    repeats = len(parts) - len(kept)
    return gap.join(kept.values()) if repeats else text, repeats


def _count(documents: Iterator[str], seed: int) -> tuple[Counter[str], bool]:
    """How often each document occurs, in order of appearance, and whether they are a sample."""
    counts, size = Counter[str](), 0
    for document in documents:
        counts[document] += 1
        if (size := size + len(document)) > WHOLE:
            return _sample(chain(counts.elements(), documents), seed), True
    return counts, False


def _sample(documents: Iterable[str], seed: int) -> Counter[str]:
    """Keeps the pieces with the highest hashes. Repeats hash alike, so they gain no chance."""
    counts, size = Counter[str](), 0
    heap: list[tuple[bytes, str]] = []
    for piece in chain.from_iterable(map(_pieces, documents)):
        counts[piece] += 1
        if counts[piece] == 1:
            key = hashlib.sha256(f"{seed} {piece}".encode(errors="surrogatepass")).digest()
            heapq.heappush(heap, (key, piece))
            size += len(piece)
        while size > SAMPLE:
            _, dropped = heapq.heappop(heap)
            size -= len(dropped)
            del counts[dropped]
    return counts


def _pieces(document: str) -> Iterator[str]:
    """Cut at the ends of lines, where there are any."""
    start = 0
    while len(document) - start > PIECE and not isinstance(document, Chat):
        end = document.rfind("\n", start + PIECE // 2, start + PIECE) + 1 or start + PIECE
        yield document[start:end].removesuffix("\n")
        start = end
    yield document[start:] if start else document
