"""What the page's script needs to list and search a lexicon, as plain data."""

import base64
import re
from typing import Any

import torch

from babel_lens._display.tables import visible
from babel_lens._model import LanguageModel
from babel_lens.lexicon import search
from babel_lens.lexicon.direction import MECHANICAL
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.passages.passage import shipped


def channel_data(lm: LanguageModel, lexicon: Lexicon) -> dict[str, Any]:
    tokens = {
        token: text
        for entry in lexicon
        for name, ids in entry.token_ids.items()
        for token, text in zip(ids, entry.tokens[name], strict=True)
    }
    labels = " ".join(entry.label for entry in lexicon if entry.label_source != MECHANICAL)
    words = {*re.findall(r"\w+", labels), *map(str.strip, tokens.values())}
    return {
        "channels": [_channel(entry) for entry in lexicon],
        "tokens": {token: visible(text) for token, text in tokens.items()},
        "nulls": {entry.boundary: entry.null for entry in lexicon},
        "ranking": {
            "good": search.GOOD,
            "unnamed": search.UNNAMED,
            "weights": search.LIST_WEIGHTS,
            "fillers": sorted(search.FILLERS),
        },
        **_embeddings(lm, lexicon, sorted(words)),
    }


def _channel(entry: Entry) -> dict[str, Any]:
    return {
        "id": entry.id,
        "boundary": entry.boundary,
        "label": visible(entry.label),
        "source": visible(entry.label_source),
        "verdict": entry.verdict,
        "score": round(entry.score, 4),
        "q": round(entry.q, 5),
        "lists": entry.token_ids,
        "shares": {name: round(share, 3) for name, share in entry.shares.items()},
        "examples": [
            [*map(visible, (passage.before, passage.token, passage.after)), passage.sigmas]
            for passage in shipped().get(entry.evidence_hash, [])
        ],
    }


def _embeddings(lm: LanguageModel, lexicon: Lexicon, words: list[str]) -> dict[str, Any]:
    """A page cannot hold every token's embedding. It has those of the lexicon's own words."""
    pieces = {w: found for w in words if (found := search.pieces_of(lm, [w])) is not None}
    lists = [entry.token_ids[name] for entry in lexicon for name in search.LIST_WEIGHTS]
    listed = torch.tensor(lists).unique()
    ids = torch.cat([listed, *pieces.values()]).unique()
    rows = search.directions(lm, ids, listed)
    rows = (127 * rows / rows.abs().amax(1, keepdim=True)).round().to(torch.int8)
    return {
        "pieces": [[word, found.tolist()] for word, found in pieces.items()],
        "embedded": ids.tolist(),
        "embeddings": base64.b64encode(rows.numpy().tobytes()).decode(),
    }
