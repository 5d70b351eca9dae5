"""The work of each job, counted in passes and products, and priced by a trial.

The small factors are the usual lengths of searches, and what surrounds a product.
`benchmarks/own_model.py` sets the results beside real runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from babel_lens.inputs.recipe import Recipe
from babel_lens.jobs.progress import Stages
from babel_lens.planning.trial import TOKENS, Trial

PYTHON_BYTES = 0.9e9  # with PyTorch, TransformerLens and a tokeniser
USUAL_RANK = 0.5  # of the width; middle boundaries of four models took a third to two thirds


@dataclass(frozen=True)
class Cost:
    stages: Stages
    memory: float  # in bytes, beyond what the model holds in any job
    disk: float  # in bytes, of the result
    scratch: float  # in bytes, of the steps that it keeps until it has finished


@dataclass(frozen=True)
class Costs:
    trial: Trial
    recipe: Recipe
    fit_tokens: list[int]  # of each regime
    ranks: Mapping[int, float]  # by boundary

    @property
    def resident(self) -> float:
        """The bytes that every job holds."""
        t = self.trial
        return PYTHON_BYTES + t.weight_bytes + self._head_bytes + self._block_bytes * t.has_copies

    def fit(self) -> Cost:
        t, recipe, regimes, count = self.trial, self.recipe, len(self.fit_tokens), len(self.ranks)
        first, last, d = min(self.ranks), max(self.ranks), t.width
        tokens = recipe.splits.validation * recipe.splits.block
        moments = (
            (first + 2.4 * (last - first)) * t.block
            + (t.layers - last) * t.draft_block
            + 2 * t.draft_head
            + 1.5 * (1 + 3 * count) * d**2 * t.product
        )
        searches = sum(map(self._price, self.ranks)) * tokens
        clean = 1.1 * regimes * tokens * self._clean
        bases = count * 12 * d**3 * t.cube + self._refining
        stages = [
            ("sampling text", self._sampling),
            ("moments", recipe.basis.tokens * moments),
            ("floors", (regimes > 1) * (clean + (1 + regimes) * searches)),
            ("ranks", (regimes == 1) * clean + (2.5 + regimes) * searches + bases),
        ]
        sums, pool = 8 * (1 + 3 * count) * d**2, recipe.refine.steps * recipe.refine.tokens
        graph = 60 * max(TOKENS, recipe.splits.block) * (t.layers - first) * d
        states = 4 * d * (4 * pool + regimes * tokens * (count + 5))
        drafts = t.has_copies * (self._block_bytes * (1.5 - first / t.layers) + self._head_bytes)
        codec = sum(8 * rank * d + 3 * d**2 for rank in self.ranks.values())
        return Cost(stages, sums + drafts + states + max(graph, 120 * d**2), codec, sums + codec)

    def account(self) -> Cost:
        t, recipe, count = self.trial, self.recipe, len(self.ranks)
        tokens, block = recipe.splits.holdout * recipe.splits.block, recipe.splits.block
        clean, prices = tokens * self._clean, tokens * sum(map(self._price, self.ranks))
        principal = sum(min(24 * block, n) for n in self.fit_tokens) * max(self.ranks) * t.block
        stages = [("baselines", principal + count * 2 * t.width**3 * t.cube)]
        for regime in range(len(self.fit_tokens)):
            noises = 2 * recipe.floors.draws if regime else 2.4
            stages += [("noise", clean + noises * prices), ("prices", clean / 3 + 1.6 * prices)]
        memory = 4 * t.width * tokens * (count + 12) + 12 * count * t.width**2
        return Cost(stages, memory, 1e3 * count * len(self.fit_tokens), 4 * count * t.width**2)

    def name(self) -> Cost:
        t, naming, regimes = self.trial, self.recipe.naming, len(self.fit_tokens)
        supply = sum(self.fit_tokens) + self.recipe.sampled_tokens
        making, total = min(naming.tokens, 2 * supply / 3), sum(self.ranks.values())
        rows, cues = min(making, 30_000), 4 * min(3000, making / 25)
        reading = making * (max(self.ranks) * t.block + 2 * total * t.width * t.product)
        contexts = regimes * naming.sites * self.recipe.splits.block / 4

        def channels(boundary: int, rank: float) -> float:
            pushes = naming.sites * (2 * regimes * (naming.push_nulls + 1.4 * rank) + 3 * rank)
            axes = 48 * (rows * rank**2 * t.product + 2 * rank**3 * t.cube)
            glosses = (naming.gloss_nulls + 60 * rank) * (1000 * cues + 5e6) * t.product
            nulls = naming.gloss_nulls * rank * (3 * cues + rows) * t.product
            contrasts = 2 * (rank + regimes * naming.push_nulls) * t.head
            battery = 1.1 * pushes * (t.layers - boundary) * t.block + contrasts
            return battery + axes + glosses + nulls

        stages = [
            ("sampling text", self._sampling),
            ("reading", reading + contexts * t.layers * t.block),
            ("reading", 2 * reading / 3),
            ("channels", sum(channels(*pair) for pair in self.ranks.items())),
        ]
        surveys = (4 * rows + 16 * cues) * total
        memory = surveys + 8 * cues**2 + 12 * t.width * (contexts * t.layers + rows)
        return Cost(stages, memory, total * (700 + 4 * total / len(self.ranks)), surveys)

    def _price(self, boundary: int) -> float:
        return (self.trial.layers - boundary) * self.trial.block + self.trial.head

    @property
    def _clean(self) -> float:
        return self._price(0) + self.trial.head

    @property
    def _sampling(self) -> float:
        return 3 * self.recipe.sampled_tokens * self._price(0)

    @property
    def _refining(self) -> float:
        t, refine = self.trial, self.recipe.refine
        pool = t.layers * t.draft_block / 3 + 2 * t.draft_head + max(self.ranks) * t.block
        each = 2 * t.draft_head + 14 * t.width**2 * t.product
        passes = sum((t.layers - b) * t.draft_block + each for b in self.ranks)
        glances = 9 * len(self.fit_tokens) * self.recipe.splits.block * bool(refine.steps)
        solves = len(self.ranks) * t.width**3 * t.cube / 2
        return refine.steps * (refine.tokens * (pool + passes) + solves) + glances * (
            self._clean / 3 + sum(map(self._price, self.ranks))
        )

    @property
    def _head_bytes(self) -> float:
        return 4 * self.trial.vocabulary * self.trial.width

    @property
    def _block_bytes(self) -> float:
        return max(0, self.trial.weight_bytes - self._head_bytes)
