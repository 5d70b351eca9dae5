"""The sentences of the `entities` and `decoder` studies.

Each has a woman's and a man's name, in either order, in the active or the passive. Families share
no template, verb or name, so a probe that carries over from one to another has learnt none of them.
"""

from itertools import product
from typing import NamedTuple


class Sentence(NamedTuple):
    text: str
    her: str
    him: str
    pair: int  # which two names; sentences with the same two are resampled together
    she_is_first: bool
    she_acts: bool


class Family(NamedTuple):
    templates: tuple[str, str]  # the active and the passive
    verbs: str
    women: str
    men: str

    def pairs(self) -> list[tuple[str, str]]:
        return list(zip(self.women.split(), self.men.split(), strict=True))

    def sentences(self) -> list[Sentence]:
        cases = product(enumerate(self.pairs()), self.verbs.split(), (False, True), (False, True))
        found = []
        for (pair, (her, him)), verb, passive, first in cases:
            text = self.templates[passive].format(*(her, verb, him)[:: 1 if first else -1])
            found.append(Sentence(text, her, him, pair, first, first != passive))
        return found


FAMILIES = [
    Family(
        ("Yesterday {} {} {} at work.", "Yesterday {} was {} by {} at work."),
        "helped called followed thanked",
        "Mary Sarah Emma Anna Laura Julia Alice Susan Karen Helen",
        "John David Peter James Robert Paul Mark Tom Kevin Brian",
    ),
    Family(
        ("I heard that {} had {} {} twice.", "I heard that {} had been {} by {} twice."),
        "visited warned hired praised",
        "Linda Rachel Emily Jane Nancy Lisa Amy Kate Maria Diana",
        "George Henry Frank Steve Adam Eric Jack Daniel Simon Martin",
    ),
    Family(
        ("It was {} who {} {}.", "It was {} who was {} by {}."),
        "greeted blamed trusted invited",
        "Clara Nina Rose Sophie Lucy Grace Olivia Hannah Irene Ruth",
        "Oscar Victor Carl Hugo Luke Ben Sam Philip Walter Ian",
    ),
]
