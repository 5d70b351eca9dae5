"""From glosses to verdicts: nulls, corrections for many tests, and power."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.maths.algebra import random_directions
from babel_lens.trials.glossing import CHUNK, LIST_LENGTH, Glosses, Sample, make_glosses

PLANT_SIZES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4)  # shares of a channel's variance
PLANTS = 10  # per channel and size
RECOVERY = 0.8


@dataclass(frozen=True)
class GlossTest:
    """The whole procedure at one boundary. Channels, nulls and plants all go through it."""

    making: Sample
    unseen: Sample
    effects: Float[Tensor, "rank word"]  # of one sigma of each channel on the logits
    third_moment: Callable[[Tensor], Tensor]

    def orient(self, directions: Float[Tensor, "n rank"]) -> Float[Tensor, "n rank"]:
        """Channels point towards their long tail, so nulls must be given that help too."""
        return directions * torch.where(self.third_moment(directions) < 0, -1, 1)[:, None]

    def glosses(self, directions: Float[Tensor, "n rank"]) -> Glosses:
        return make_glosses(self.making.along(directions), directions @ self.effects)

    def scores(self, directions: Float[Tensor, "n rank"]) -> Float[Tensor, "n"]:
        chunks = directions.split(CHUNK)
        return torch.cat([self.glosses(chunk).score(self.unseen.along(chunk)) for chunk in chunks])

    def random_scores(self, count: int, rng: torch.Generator) -> Float[Tensor, "count"]:
        return self.scores(self.orient(random_directions(count, len(self.effects), rng)))

    def planted_scores(
        self, rng: torch.Generator, least: float = -1
    ) -> Float[Tensor, "rank size plant"]:
        """Scores once ten random trigger tokens have been planted in each channel's own values.

        Where too many have scored under `least`, that size and smaller ones are given up, at -1.
        """
        rank, cues = len(self.effects), self.making.cues
        making, unseen = (sample.along(torch.eye(rank)) for sample in (self.making, self.unseen))
        scores = torch.full((rank, len(PLANT_SIZES), PLANTS), -1.0)
        sizes = torch.tensor(PLANT_SIZES)[:, None]
        for plant in range(PLANTS):
            triggers = (
                torch.rand(rank, cues.words, generator=rng)
                .topk(min(LIST_LENGTH, cues.words // 2))
                .indices
            )
            spread = cues.among(triggers).sum((1, 2))
            heights = (sizes / (1 - sizes) * making.energy / spread).sqrt()
            planted = zip(*(s.plant(triggers, heights) for s in (making, unseen)), strict=True)
            misses = (scores[..., :plant] < least).sum(-1).flip(1).cummax(1).values.flip(1)
            hopeful = PLANTS - misses >= RECOVERY * PLANTS
            for number, (made, tested) in enumerate(planted):
                some = hopeful[:, number]
                glosses = make_glosses(made[some], self.effects[some])
                scores[some, number, plant] = glosses.score(tested[some])
        return scores


def detectable(planted_p: Float[Tensor, "n size plant"], cutoff: float) -> Float[Tensor, "n"]:
    """The smallest size from which on plants are recovered 80% of the time; infinite if none."""
    found = (planted_p <= cutoff).double().mean(-1) >= RECOVERY
    reliable = found.flip(1).cumprod(1).flip(1).bool()
    return torch.where(reliable, torch.tensor(PLANT_SIZES), torch.inf).amin(1)
