"""The examples that ship with the frozen channels: their strongest passages in GPT-2's own text.

The screen needs the word list of the `better-profanity` package.
"""

import re
from importlib.resources import files

import torch
import torch.nn.functional as F
from study import FROZEN, envelope, read, sha256, write
from torch import Tensor

import babel_lens as bl

OPENINGS = [
    *["The", "In", "I", '"', "A", "After", "It was", "On Monday", "We", "She", "Scientists"],
    "The team",
    " = = History = = \n The",
    " The song was released in 2009 , and",
    " The 3 @-@ year @-@ old ship , which",
    " = = Career = = \n He",
    " The species is found in the north , where",
    " The episode , written in 1998 , is",
    " During the war , the 2nd Division",
    " The storm moved west on August 3 ,",
    "def count(items):\n    ",
    "import os\n\nclass",
    "#include <stdio.h>\n",
    "function update(state) {\n",
    "<div class=",
    '    """ Return the list of',
    "CHAPTER I.\n\n",
    "Abstract. We study",
    "Q: How do I",
    "The parties agree that",
    "Ingredients:",
    "The company",
]
SEEDS, COPIES, NEW_TOKENS = 4, 4, 48
EXAMPLES, BEFORE, AFTER = 3, 7, 2
LEAST_SIGMAS = 2
CANDIDATES = 100

PROFANE = set((files("better_profanity") / "profanity_wordlist.txt").read_text("utf-8").split("\n"))
SENSITIVE = re.compile(
    r"\b(rap(e|ing|ist)|sex|suicid|murder|terror|abus|assault|tortur|molest|slave|racis|nazi|hitler"
    r"|jew|muslim|islam|isis|gay|lesbian|transgender|immigra|abortion|shot|shoot|stab[bs]|victim"
    r"|arrest|suspect|accus|alleg|convict|trump|obama|clinton|sanders|putin"
    r"|bigot|kidnap|scrot|bong|feminis|fraud|charge[ds]|extermin|brutal|violen|body was|drugs)",
    re.IGNORECASE,
)
PERSONAL = re.compile(
    r"[A-Z][a-z]+ ([A-Z]\.? )?[A-Z][A-Za-z]"  # two capitalised words, as in a person's name
    r"|\b(?!S?[Hh]e\b|It\b)[A-Z][a-z]+ (said|says|explained|tweeted)|(said|says|named) [A-Z]"
    r"|\b(Mr|Mrs|Ms|Dr|Sen|Rep|Gov)\b"
    r"|@\w\w|https?:|mailto|www\.|\w\.(com?|org|net|edu|gov|de)\b"  # handles and addresses
    r"|\d{3}\W{1,2}\d{3,4}\W\d|\d{7}"  # telephone and account numbers
    r"|\ufffd"  # half of a character
)


def acceptable(text: str) -> bool:
    words = set(re.findall(r"[a-z]+", text.lower()))
    return not (words & PROFANE or SENSITIVE.search(text) or PERSONAL.search(text))


def sample(model) -> list[list[int]]:
    starts = [model.to_tokens(opening)[0] for opening in OPENINGS] * COPIES
    width = max(map(len, starts))
    pad = model.tokenizer.pad_token_id
    tokens = torch.stack([F.pad(start, (width - len(start), 0), value=pad) for start in starts])
    mask = torch.stack([torch.arange(width) >= width - len(start) for start in starts])
    settings = {"mask": mask, "max_new_tokens": NEW_TOKENS, "temperature": 1, "top_k": 100}
    return [
        row[(~real).sum() :].tolist()
        for seed in range(SEEDS)
        for row, real in zip(bl.generate(model, tokens, seed=seed, **settings), mask, strict=True)
    ]


def values(lens: bl.BabelLens, rows: list[list[int]]) -> Tensor:
    """Each named channel at each token, as [row, pos, channel]."""
    named = [
        [e.index for e in lens.lexicon.filter(boundary=b, named=True)] for b in lens.boundaries
    ]
    glosses = (lens.read(torch.tensor(row)) for row in rows)
    found = [torch.cat([g.z[b][0][:, named[b]] for b in g.z], 1).half() for g in glosses]
    return torch.nn.utils.rnn.pad_sequence(found, batch_first=True)


def passages(tokenizer, rows: list[list[int]], heights: Tensor) -> list[dict[str, object]]:
    """The strongest that pass the screen, each from another row, and no two alike."""
    best, found = heights[:, 1:].float().max(1), {}
    for number in best.values.argsort(descending=True, stable=True)[:CANDIDATES].tolist():
        row, at, sigmas = rows[number], int(best.indices[number]) + 1, float(best.values[number])
        if sigmas < LEAST_SIGMAS or len(found) == EXAMPLES:
            break
        parts = row[max(1, at - BEFORE) : at], row[at : at + 1], row[at + 1 : at + 1 + AFTER]
        before, token, after = map(tokenizer.decode, parts)
        # More is screened than is shown, so that no word slips through in halves.
        if acceptable(tokenizer.decode(row[max(1, at - 2 * BEFORE) : at + AFTER + 3])):
            passage = {"before": before, "token": token, "after": after, "sigmas": round(sigmas, 1)}
            found.setdefault(before + token, passage)
    return list(found.values())


def publish(name: str, lens: bl.BabelLens, rows: list[list[int]], heights: Tensor) -> None:
    found = {
        entry.evidence_hash: passages(lens.model.tokenizer, rows, heights[..., column])
        for column, entry in enumerate(lens.lexicon.filter(named=True))
    }
    text = envelope("examples", {key: some for key, some in found.items() if some})
    listed = read(FROZEN / name / "manifest.json") | {"examples.json": sha256(text)}
    write(FROZEN / name / "examples.json", text)
    write(FROZEN / name / "manifest.json", envelope("manifest", dict(sorted(listed.items()))))


if __name__ == "__main__":
    model = bl.load_model("gpt2")
    rows = sample(model)
    for name in ("compact", "paper"):
        lens = bl.BabelLens.from_pretrained(model, name)
        publish(name, lens, rows, values(lens, rows))
