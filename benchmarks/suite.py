"""The behaviours of suite.toml, each as pairs to work from and unseen pairs with other words."""

import random
import re
import tomllib
from pathlib import Path
from typing import Literal, NamedTuple

import babel_lens as bl

SUITE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CHOICE = re.compile(r"<(.*?)\|(.*?)>")


class Behaviour(NamedTuple):
    seen: bl.Pairs
    unseen: bl.Pairs


def behaviours(part: Literal["tuning", "test"]) -> dict[str, Behaviour]:
    return {
        name: Behaviour(pairs(name, template, 8, half=0), pairs(name, template, 16, half=1))
        for name, template in SUITE[part].items()
    }


def pairs(name: str, template: str, count: int, half: int, swap: bool = True) -> bl.Pairs:
    """Distinct pairs, from one half of each word list. Every second one is turned round."""
    rng, found = random.Random(f"{name} {half}"), {}
    for _ in range(10 * count):
        slots = {}
        for kind in dict.fromkeys(re.findall(r"\{([a-z]+)\d", template)):
            entries = SUITE["words"][kind].split("|")[half].split()
            for number, entry in enumerate(rng.sample(entries, len(entries)), 1):
                slots[f"{kind}{number}"] = entry.split("/") if "/" in entry else entry
        text, _, last = template.format_map(slots).rpartition("<")
        prompts = [CHOICE.sub(side, text) for side in (r"\1", r"\2")]
        answers, step = last.removesuffix(">").split("|"), -1 if swap and len(found) % 2 else 1
        if answers[0] != answers[1]:
            found.setdefault(text, (*prompts[::step], *answers[::step], name))
    return bl.Pairs(list(found.values())[:count])
