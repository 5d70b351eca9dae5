"""How well an entry matches a word or a phrase, from 0 to 1.

report/templates/search.js ranks in the same way, so a change here is made there too.
"""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from babel_lens._model import LanguageModel
from babel_lens.lexicon.entries import Entry

GOOD = 0.5  # a lower score is no reason to think that a channel is about the query
MARKS = "\"'.,;:!?()·“”‘’"  # noqa: RUF001 (they are dropped from the ends of a word)
PLURAL = r"(?:(?<=\w{3})e?s)?"  # "his" is no plural of "hi"
LIST_WEIGHTS = {"on": 1, "promotes": 1, "near": 0.8, "after": 0.8}
UNNAMED = 0.1  # an unnamed channel's tokens failed their test, so they score below any named one's
FILLERS = {"a", "an", "the", "of", "in", "on", "to", "and", "or", "for", "about", "with", "as"}


def ranked(lm: LanguageModel, entries: list[Entry], query: str) -> list[tuple[Entry, float]]:
    """Those that match the query well, then those that mention it. None, unless one is good."""
    words = _content([word.strip(MARKS) or word for word in query.split()])
    if not words or not entries:
        return []
    terms, rows = set(map(_stem, words)), []
    patterns = [re.compile(rf"(?<!\w){re.escape(_stem(w))}{PLURAL}(?!\w)") for w in words]
    for entry, alike in zip(entries, _likeness(lm, entries, words), strict=True):
        by_label = 1.0 if entry.id == query.strip() else _label_match(entry.meaning, patterns)
        by_tokens = UNNAMED + (1 - UNNAMED) * alike if entry.named else UNNAMED * alike
        score = 1 - (1 - by_label) * (1 - by_tokens)  # either is enough, and both are better
        listed = {_stem(token) for name in LIST_WEIGHTS for token in entry.tokens[name]}
        if score >= GOOD or by_label or (entry.named and terms <= listed):
            rows.append((entry, score))
    rows.sort(key=lambda row: (row[1], row[0].score), reverse=True)
    return rows if rows and rows[0][1] >= GOOD else []


def _content(words: list[str]) -> list[str]:
    return [word for word in words if word.casefold() not in FILLERS] or words


def _stem(word: str) -> str:
    """Case and a plural's ending are ignored."""
    return re.sub(r"(?<=\w{3})(?:(?<!s)s|(?<=ss)es)$", "", word.strip().casefold()) or word


def _label_match(label: str, patterns: list[re.Pattern[str]]) -> float:
    """The share of the query that the label holds, less a little for what else the label says."""
    found = sum(bool(pattern.search(label.casefold())) for pattern in patterns)
    length = max(len(_content(label.split())), found, 1)
    return (found / len(patterns)) ** 2 * (0.5 + 0.4 * found / length)


def pieces_of(lm: LanguageModel, words: list[str]) -> Tensor | None:
    """The tokens of the words, if there is a tokenizer that knows them."""
    if lm.model.tokenizer is None:
        return None
    pieces = lm.encode("".join(f" {word}" for word in words))
    spelt = "".join(lm.tokenizer.decode(pieces, clean_up_tokenization_spaces=False).split())
    return pieces if spelt and spelt.casefold() == "".join(words).casefold() else None


@torch.no_grad()
def directions(lm: LanguageModel, ids: Tensor, listed: Tensor) -> Tensor:
    """Unit embeddings, from the listed tokens' mean: any two common tokens have much in common."""
    ours, theirs = (lm.centre(lm.model.W_E[some]).cpu() for some in (ids, listed))
    return F.normalize(ours - theirs.mean(0))


def _likeness(lm: LanguageModel, entries: list[Entry], words: list[str]) -> list[float]:
    """The cosine of the query's embedding with each entry's nearest list, early tokens foremost.

    The lists hold common tokens only, so most words are in none, but have neighbours that are.
    """
    if (pieces := pieces_of(lm, words)) is None:
        return [0.0] * len(entries)
    listed = torch.tensor([[entry.token_ids[name] for name in LIST_WEIGHTS] for entry in entries])
    tokens, places = listed.unique(return_inverse=True)
    ours, theirs = (directions(lm, ids, tokens) for ids in (pieces, tokens))
    by_place = 1 / (2 + torch.arange(listed.shape[-1]))
    by_list = (theirs @ ours.mean(0))[places] @ (by_place / by_place.sum())
    weights = torch.tensor(list(LIST_WEIGHTS.values()))
    return (by_list * weights).amax(1).clamp(0, 1).tolist()
