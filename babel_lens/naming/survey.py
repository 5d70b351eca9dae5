"""All that naming needs of a text, gathered a batch at a time in memory of a fixed size."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.job import Journal
from babel_lens._maths.algebra import Moments
from babel_lens._maths.kernels import linear
from babel_lens._model import Runner
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.data.corpora import spread
from babel_lens.naming.descriptions import Cues, Sample
from babel_lens.naming.procedure import NamingText

KEPT_ROWS = {"making": 30_000, "unseen": 0}  # axes are found on these


@dataclass(frozen=True)
class Survey:
    """Of one boundary's coordinates on one text, without position 0."""

    moments: Tensor
    cue_sums: Float[Tensor, "cue rank"]
    rows: Float[Tensor, "token rank"]

    @property
    def mean(self) -> Float[Tensor, "rank"]:
        return Moments(self.moments).mean.float()

    def sample(self, cues: Cues) -> Sample:
        scatter = Moments(self.moments).covariance * cues.tokens
        return Sample(cues, scatter.float(), (self.cue_sums - cues.count.outer(self.mean)).float())


def survey(
    runner: Runner, texts: NamingText, name: str, maps: dict[int, BoundaryCodec], journal: Journal
) -> dict[int, Survey]:
    batches, cues = texts.batches(name), texts.cues[name]
    starts = [0, *accumulate(batch[:, 1:].numel() for batch in batches)]
    kept = spread(torch.arange(cues.tokens), KEPT_ROWS[name])
    found = {
        b: Survey(
            Moments.empty(part.rank, part.rank).sums,
            torch.zeros(len(cues.count), part.rank, dtype=torch.float64),
            torch.zeros(len(kept), part.rank),
        )
        for b, part in maps.items()
    }

    def add(number: int) -> None:
        states = runner.record(batches[number], stop=max(maps), keep=maps).states
        here = (starts[number] <= kept) & (kept < starts[number + 1])
        for b, part in maps.items():
            offsets = runner.lm.centre(states[b][:, 1:]).flatten(0, 1) - part.mean
            values = linear(offsets, part.read).cpu()
            Moments(found[b].moments).add(values, values)
            found[b].cue_sums.add_(cues.sums(values, starts[number]))
            found[b].rows[here] = values[kept[here] - starts[number]]

    sums = {f"b{b}.{key}": part for b, one in found.items() for key, part in vars(one).items()}
    journal.add_up(name, sums, len(batches), add, "reading")
    return found
