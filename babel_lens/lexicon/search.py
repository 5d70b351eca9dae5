"""Finding channels by a word."""

import re

import torch
import torch.nn.functional as F

from babel_lens.host import Host
from babel_lens.lexicon.entries import MECHANICAL, Entry

LIST_WEIGHTS = {"on": 1, "promotes": 1, "near": 0.3, "after": 0.3}
AKIN = 10  # entries
NEAREST_TOKENS = 3  # of an entry, by which its likeness is judged


def mentioning(entries: list[Entry], word: str) -> list[Entry]:
    word = word.strip().casefold() or word
    in_label = re.compile(rf"(?<!\w){re.escape(word)}s?(?!\w)")

    def relevance(entry: Entry) -> float:
        written = entry.label_source != MECHANICAL
        total = float(written and bool(in_label.search(entry.label.casefold())))
        for name, weight in LIST_WEIGHTS.items():
            for place, token in enumerate(entry.tokens[name]):
                if (token.strip().casefold() or token) == word:
                    total += weight * (1 if token.startswith(" ") else 0.5) / (2 + place)
        return total

    found = [(entry.named, relevance(entry), entry.score, entry) for entry in entries if word]
    found.sort(key=lambda row: row[:3], reverse=True)
    return [row[3] for row in found if row[1]]


@torch.no_grad()
def akin(host: Host, entries: list[Entry], word: str) -> list[Entry]:
    """Glosses hold common tokens only, so most words are in none, but have neighbours that are."""
    named, word = [entry for entry in entries if entry.named], word.strip()
    if not named or not word or host.model.tokenizer is None:
        return []
    ids = host.encode(f" {word}").tolist()
    if [token.strip() for token in host.spell(ids)] != [word]:
        return []
    table = host.model.W_E
    listed = torch.tensor([e.token_ids["on"] + e.token_ids["promotes"] for e in named])
    tokens, places = listed.unique(return_inverse=True)
    ours, theirs = (host.centre(table[rows] - table.mean(0)) for rows in (ids, tokens))
    likeness = F.cosine_similarity(ours, theirs).cpu()[places].topk(NEAREST_TOKENS).values.mean(1)
    return [named[i] for i in likeness.argsort(descending=True, stable=True)[:AKIN].tolist()]
