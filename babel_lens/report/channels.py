"""What the page's script needs to list and search a lens's channels, as plain data."""

import base64
import re
from typing import Any

import torch

from babel_lens._model import LanguageModel, Runner
from babel_lens.codebook import Codebook
from babel_lens.data.texts import shipped_documents
from babel_lens.errors import visible
from babel_lens.lexicon import search
from babel_lens.lexicon.entries import Entry
from babel_lens.passages.passage import Passage, excerpt, shipped
from babel_lens.passages.states import states_of

EXAMPLES = 3
DOCUMENTS = 48  # of the shipped text, in which examples are found; all would take too long


def channel_data(book: Codebook, found: dict[str, list[Passage]]) -> dict[str, Any]:
    """`found` holds the examples of channels that ship with none."""
    entries = [entry for b in book.boundaries for entry in book.entries_at(b, full=True)]
    tokens = {
        token: text
        for entry in entries
        for name, ids in entry.token_ids.items()
        for token, text in zip(ids, entry.tokens[name], strict=True)
    }
    labels = " ".join(entry.meaning for entry in entries)
    words = {*re.findall(r"\w+", labels), *map(str.strip, tokens.values())}
    examples = shipped() | found
    return {
        "channels": [_channel(e, examples.get(e.evidence_hash, [])) for e in entries],
        "tokens": {token: visible(text) for token, text in tokens.items()},
        "ranking": {
            "good": search.GOOD,
            "unnamed": search.UNNAMED,
            "weights": search.LIST_WEIGHTS,
            "fillers": sorted(search.FILLERS),
            "marks": search.MARKS,
        },
        **_embeddings(book.lm, entries, sorted(words)),
    }


def missing_examples(book: Codebook) -> dict[str, list[Passage]]:
    """For every channel that ships with none, its highest tokens in three rows of a sample."""
    found, runner = {}, Runner(book.model)
    for b in book.boundaries:
        entries = [e for e in book.entries_at(b, full=True) if e.evidence_hash not in shipped()]
        if not entries:
            continue
        states, maps = states_of(runner, b, shipped_documents()[:DOCUMENTS]), book.widened(b)
        reads = maps.read[[entry.index for entry in entries]].cpu().float()
        sigmas = states.along(reads) - reads @ maps.mean.cpu().float()[:, None]
        rows = sigmas.where(states.ordinary, -torch.inf).split([len(r) - 1 for r in states.rows], 1)
        peaks, places = map(torch.stack, zip(*(row.max(1) for row in rows), strict=True))
        for entry, peak, place in zip(entries, peaks.T, places.T + 1, strict=True):
            best = [n for n in peak.argsort(descending=True)[:EXAMPLES] if peak[n].isfinite()]
            found[entry.evidence_hash] = [
                Passage(*excerpt(book.lm, states.rows[n].tolist(), int(place[n])), float(peak[n]))
                for n in best
            ]
    return found


def _channel(entry: Entry, examples: list[Passage]) -> dict[str, Any]:
    return {
        "id": entry.id,
        "boundary": entry.boundary,
        "caption": visible(entry.caption),
        "meaning": visible(entry.meaning),
        "source": visible(entry.label_source),
        "verdict": entry.verdict,
        "score": round(entry.score, 4),
        "null": [round(entry.null[percentile], 4) for percentile in (5, 95)],
        "q": round(entry.q, 5),
        "lists": entry.token_ids,
        "shares": {name: round(share, 3) for name, share in entry.shares.items()},
        "examples": [
            [*map(visible, (one.before, one.token, one.after)), round(one.sigmas, 1)]
            for one in examples
        ],
    }


def _embeddings(lm: LanguageModel, entries: list[Entry], words: list[str]) -> dict[str, Any]:
    """A page cannot hold every token's embedding. It has those of the lexicon's own words."""

    def listed(some: list[Entry]) -> torch.Tensor:
        return torch.tensor([e.token_ids[k] for e in some for k in search.LIST_WEIGHTS]).unique()

    pieces = {w: found for w in words if (found := search.pieces_of(lm, [w])) is not None}
    ids = torch.cat([listed(entries), *pieces.values()]).unique()
    rows = search.directions(lm, ids, listed([e for e in entries if e.kind == "channel"]))
    rows = (127 * rows / rows.abs().amax(1, keepdim=True)).round().to(torch.int8)
    return {
        "pieces": [[word, found.tolist()] for word, found in pieces.items()],
        "embedded": ids.tolist(),
        "embeddings": base64.b64encode(rows.numpy().tobytes()).decode(),
    }
