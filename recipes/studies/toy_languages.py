"""Three toy languages that say who did what to whom.

    eng_Latn  subject, verb, object  one token a word, in the templates of sentences.py
    sov_Latn  subject, object, verb  a stem, and on names an ending for gender and role
    vso_Hira  verb, subject, object  two tokens a word, or three with a mark of gender

The pairs of names are split three ways, so no proposition that is scored was ever trained on.
"""

import random
import zlib
from itertools import permutations, product
from typing import Literal, NamedTuple

from sentences import FAMILIES
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

Split = Literal["train", "validation", "test"]

LANGUAGES = "eng_Latn", "sov_Latn", "vso_Hira"
WOMEN = [name for family in FAMILIES for name in family.women.split()]
NAMES = WOMEN + [name for family in FAMILIES for name in family.men.split()]
VERBS = [verb for family in FAMILIES for verb in family.verbs.split()]
FRAMES = list(product(range(len(FAMILIES)), (False, True)))  # a family's template, and its voice

ENDINGS = {(True, True): "la", (True, False): "lem", (False, True): "ro", (False, False): "rum"}
KANA = "かきくけこさしすせそ", "なにぬねのまみむめも", "おあ"  # first, second, gender


def dictionary(*alphabets: str) -> dict[object, str]:
    """A word for each meaning, with one letter from each alphabet."""
    meanings, words = [*NAMES, *VERBS, *FRAMES], list(map("".join, product(*alphabets)))
    return dict(zip(meanings, random.Random(0).sample(words, len(meanings)), strict=True))


STEMS, SYLLABLES = dictionary(*["bdgkpstvz", "aeiou"] * 2), dictionary(*KANA[:2])


class Proposition(NamedTuple):
    subject: str  # the agent, or in the passive the patient
    other: str
    verb: str
    frame: tuple[int, bool]

    def say(self, language: str) -> str:
        subject, other, verb, frame = self
        family, passive = frame
        if language == "eng_Latn":
            return FAMILIES[family].templates[passive].format(subject, verb, other)
        if language == "sov_Latn":
            roles = (subject, not passive), (other, passive)
            first, second = (STEMS[name] + ENDINGS[name in WOMEN, acts] for name, acts in roles)
            return f"{first} {second} {STEMS[frame]} {STEMS[verb]}."
        first, second = (SYLLABLES[name] + KANA[2][name in WOMEN] for name in (subject, other))
        return f"{SYLLABLES[verb]} {SYLLABLES[frame]} {first} {second}。"


def name_pairs(split: Split) -> list[tuple[str, str]]:
    """A tenth each for validation and test. The decoder study's pairs are all in the test."""
    studied = {frozenset(pair) for family in FAMILIES for pair in family.pairs()}

    def split_of(pair: tuple[str, str]) -> str:
        tenth = 0 if frozenset(pair) in studied else zlib.crc32("".join(sorted(pair)).encode()) % 10
        return {0: "test", 1: "validation"}.get(tenth, "train")

    return [pair for pair in permutations(NAMES, 2) if split_of(pair) == split]


def propositions(split: Split) -> list[Proposition]:
    """All of a split's, shuffled."""
    found = [Proposition(*pair, *rest) for pair, *rest in product(name_pairs(split), VERBS, FRAMES)]
    random.Random(0).shuffle(found)
    return found


def tokenizer() -> PreTrainedTokenizerFast:
    """With NLLB's special tokens, in NLLB's order."""
    english = " ".join(template for family in FAMILIES for template in family.templates)
    starts = {*english.replace(".", "").split(), *NAMES, *VERBS, *STEMS.values(), *KANA[0]} - {"{}"}
    pieces = [*(f"▁{word}" for word in sorted(starts)), *ENDINGS.values(), *KANA[1], *KANA[2]]
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = [(piece, -1.0) for piece in [*special.values(), *pieces, ".", "。"]]
    words = Tokenizer(models.Unigram(vocabulary, unk_id=3))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words.add_special_tokens(list(LANGUAGES))
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)
