"""The fit text: the corpus's fit splits, mixed with other text so that a codec is not brittle."""

import textwrap
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from babel_lens._jobs.job import Journal
from babel_lens._maths.stats import generator, seeded
from babel_lens._model import LanguageModel
from babel_lens.data.corpora import Corpus, Text, after_bos
from babel_lens.data.recipe import Recipe, SplitSettings
from babel_lens.data.splits import Splits, apart_from, into_blocks

SAMPLE_LENGTH = 128  # many short samples cover more topics than a few long ones
SAMPLE_BATCH = 128
LONGEST_BLOCK = 1024
PIECE_TOKENS = 512
WRAP_EVERY = 3  # samples
INDENTS = ("", "  ", "\t", "    ", "", "   ", "      ")
BUILTIN_SPLITS = SplitSettings(block=512, validation=12, holdout=16)


@dataclass(frozen=True)
class Source:
    rows: Tensor
    share: float
    regime: int | None = None  # its place in the corpus, if it is one of the corpus's own
    running: bool = True  # whether one row's text leads into the next


@dataclass(frozen=True)
class Piece:
    """A few rows of one source: the unit of work."""

    tokens: Tensor
    regime: int | None


def gather_sources(
    lm: LanguageModel, splits: dict[str, Splits], recipe: Recipe, journal: Journal
) -> list[Source]:
    mix, others = recipe.mix, len(splits) - 1
    first = 1 - mix.sampled - mix.builtin - (mix.others if others else 0)
    sources = [
        Source(split.fit, mix.others / others if number else first, number)
        for number, split in enumerate(splits.values())
    ]
    if mix.builtin:
        # Long blocks, so that late positions are fitted too. The builtin holdouts stay unseen.
        builtin = Corpus.builtin().regimes
        bos = int(bool(recipe.splits.bos))
        held = [rows[:, bos:] for s in splits.values() for rows in (s.validation, s.holdout)]
        for name, part in [("prose", 0.25), ("code", 0.75)]:
            plain = Text(cast(Text, builtin[name]).text)  # without the model's own samples
            text = plain.split(lm, BUILTIN_SPLITS).fit
            rows = apart_from(held, into_blocks(text, min(LONGEST_BLOCK, lm.n_ctx) - bos))
            rows = after_bos(lm, rows) if bos else rows
            sources += [Source(rows, mix.builtin * part)] if len(rows) else []
    if mix.sampled:
        rows = sample_text(lm, int(recipe.sampled_tokens), recipe, journal)
        sources.append(Source(rows, mix.sampled, running=False))
    return sources


def sample_text(lm: LanguageModel, tokens: int, recipe: Recipe, journal: Journal) -> Tensor:
    """Text that the model writes itself. Every second batch starts from the recipe's openings."""
    length = min(SAMPLE_LENGTH, lm.n_ctx)
    rows = max(2, tokens // length)
    batches = 2 * -(-rows // (2 * SAMPLE_BATCH))
    rows = -(-rows // batches)

    def batch(number: int) -> dict[str, Tensor]:
        prompts = torch.full((rows, 1), lm.start_token)
        if number % 2 and recipe.mix.openings:
            openings = [lm.encode(text) for text in recipe.mix.openings]
            shortest = min(length // 2, *map(len, openings))
            prompts = torch.stack([openings[i % len(openings)][:shortest] for i in range(rows)])
            prompts = after_bos(lm, prompts) if recipe.splits.bos else prompts
        return {"tokens": continued(lm, prompts, length, recipe.seed, "samples", number).cpu()}

    jobs = [partial(batch, number) for number in range(batches)]
    text = torch.cat([s["tokens"] for s in journal.tensor_steps("samples", jobs, "sampling text")])
    for number, row in enumerate(text[::WRAP_EVERY, int(bool(recipe.splits.bos)) :]):
        row[:] = hard_wrap(lm, row, 60 + number % 20, INDENTS[number % len(INDENTS)])
    return text


def continued(lm: LanguageModel, prompts: Tensor, length: int, *labels: object) -> Tensor:
    """The prompts, with the model's own samples after them, as rows of `length` tokens."""
    count = length - prompts.shape[1]
    with seeded(*labels):
        return lm.model.generate(
            prompts.to(lm.device), max_new_tokens=count, stop_at_eos=False, verbose=False
        )


def hard_wrap(lm: LanguageModel, row: Tensor, width: int, indent: str) -> Tensor:
    """The same text, laid out as in a plain-text file. Models seldom write it so, but read it."""
    lines = lm.tokenizer.decode(row).split("\n")
    wrapped = textwrap.indent("\n".join(textwrap.fill(line, width) for line in lines), indent)
    return torch.cat([lm.encode(wrapped), row])[: len(row)]


def draw_pieces(sources: list[Source], tokens: int, *labels: object) -> list[Piece]:
    """About `tokens` tokens, with every stretch of the list close to the sources' shares."""
    orders = [
        torch.randperm(len(source.rows), generator=generator(*labels, number))
        for number, source in enumerate(sources)
    ]
    taken, pieces = [0] * len(sources), []  # tokens from each source
    while sum(taken) < tokens:
        number = min(
            range(len(sources)), key=lambda n: (taken[n] + PIECE_TOKENS / 2) / sources[n].share
        )
        source = sources[number]
        count, length = source.rows.shape
        turns = taken[number] // length + torch.arange(max(1, PIECE_TOKENS // length))
        rows = source.rows[orders[number][turns % count]]
        pieces.append(Piece(rows, source.regime))
        taken[number] += rows.numel()
    return pieces
