"""The edit test: does pushing a channel move the vocabulary that its entry says it promotes?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.stats import LEVEL, Estimate, block_mean, derive_seed, generator, p_value
from babel_lens._model import Hooks, Runner, generate
from babel_lens._model.watching import resolve
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.lexicon.entries import Entry
from babel_lens.meter.floors import nearest_length
from babel_lens.meter.meter import Meter
from babel_lens.meter.pushes import Shifts

DOSE = 3
DOSES = (-6, -3, -1, 1, 3, 6)
EDIT_TEXT = 4, 24  # rows and tokens
CONDITIONS = "plain", "steered", "random"
SAMPLES = 24  # per condition
RANDOM_PUSHES = 4
NEW_TOKENS = 24


@dataclass(frozen=True)
class Tried:
    """The description and verdicts of a direction that is in no lexicon, such as a latent."""

    id: str
    boundary: int
    index: int
    label: str
    token_ids: dict[str, list[int]]
    score: float
    p: float
    named: bool  # after false-discovery correction among the candidates of its kind
    paper_named: bool


Pushed = Entry | Tried


@dataclass(frozen=True)
class EditResult:
    """Responses are in logits: the mean of the promoted tokens' minus the suppressed ones'."""

    channel: str
    response: float  # odd part at three sigmas
    p: float  # against random pushes of the same length, in the codec's span
    null95: float
    echo: float  # had the push gone straight to the last boundary
    computed_p: float  # of response - echo
    steers: bool
    beyond_echo: bool
    row: list[float]  # of the response matrix: this edit, on every tested channel's tokens
    dose_response: dict[int, float]
    dose_kl: dict[int, float]  # the side effects, in nats


@dataclass(frozen=True)
class SampledResult:
    """By condition: plain, steered, and under random pushes of the same KL."""

    channel: str
    kl: float
    random_kl: float  # within 5% of it, unless no random push can cost as much
    concept_rate: dict[str, Estimate]  # share of new tokens that it promotes or is triggered by
    surprisal: dict[str, Estimate]  # of the new tokens under the unedited model, in nats each
    p: float  # that steered samples hold the concept no more often than randomly pushed ones


@torch.no_grad()
def log_probs(runner: Runner, tokens: Tensor, start: int, hooks: Hooks) -> Float[Tensor, "row pos"]:
    """What the model gives, under `hooks`, to each token from column `start` on."""
    runner.require_stepwise()
    last = runner.resume(runner.record(tokens), resolve(runner.points, hooks))
    return runner.head.log_prob(runner.head.norm(last[:, start - 1 : -1]), tokens[:, start:])


class EditTest:
    """Pushes are each boundary's channels or, if there are any, the rows of `writes`."""

    def __init__(
        self,
        maps: Callable[[int], BoundaryCodec],
        runner: Runner,
        tokens: Tensor,
        seed: int,
        writes: Tensor | None = None,
    ) -> None:
        self.writes = writes
        self.maps, self.lm, self.tokens, self.seed = maps, runner.lm, tokens, seed
        self.shifts, self.meter = Shifts(runner, tokens), Meter(runner, tokens)

    def vector(self, entry: Pushed) -> Tensor:
        writes = self.maps(entry.boundary).write.T if self.writes is None else self.writes
        return writes[entry.index]

    def random_vectors(self, entry: Pushed, count: int) -> Tensor:
        write = self.maps(entry.boundary).write
        mix = torch.randn(count, write.shape[1], generator=generator(self.seed, "edit", entry.id))
        return F.normalize(mix.to(write) @ write.T, dim=1) * self.vector(entry).norm()

    def contrast(self, entry: Pushed) -> Tensor:
        ends = (torch.tensor(entry.token_ids[name]) for name in ("promotes", "suppresses"))
        return self.shifts.readout.contrast(*ends)

    def price(self, boundary: int, vector: Tensor) -> Estimate:
        return self.meter.kl(add(self.lm.model, boundary, vector, positions=AFTER_FIRST)).estimate

    def costing(self, kl: float, boundary: int, push: Tensor) -> tuple[Tensor, float]:
        """The push, scaled as near to that price as it can get, and what it then costs."""
        size, cost = nearest_length(lambda size: self.price(boundary, size * push), DOSE, kl, 0.05)
        return size * push, cost.mean

    def test(self, entry: Pushed, readouts: Sequence[Pushed], nulls: int) -> EditResult:
        vector, own, b = self.vector(entry), self.contrast(entry), entry.boundary
        pushes = DOSE * torch.cat([vector[None], self.random_vectors(entry, nulls)])
        moved, direct = (
            self.shifts.odd(site, pushes)[:, -1].mean(1) for site in (b, self.lm.n_layers)
        )
        full, computed = moved @ own, (moved - direct) @ own
        p, computed_p = (float(p_value(x[0].abs(), x[1:].abs())) for x in (full, computed))
        doses = torch.tensor([0, *DOSES]).to(vector)[:, None] * vector
        clean, *curve = (self.shifts.run(b, doses)[:, -1].mean(1) @ own).tolist()
        response = {dose: value - clean for dose, value in zip(DOSES, curve, strict=True)}
        steers = p <= LEVEL and bool(full[0] > 0) and response[2 * DOSE] > response[-2 * DOSE]
        return EditResult(
            channel=entry.id,
            response=float(full[0]),
            p=p,
            null95=float(full[1:].abs().quantile(0.95)),
            echo=float(direct[0] @ own),
            computed_p=computed_p,
            steers=steers,
            beyond_echo=steers and computed_p <= LEVEL and bool(computed[0] > 0),
            row=[float(moved[0] @ self.contrast(other)) for other in readouts],
            dose_response=response,
            dose_kl={dose: self.price(b, dose * vector).mean for dose in DOSES},
        )

    def sample(self, entry: Pushed) -> SampledResult:
        vector, b = DOSE * self.vector(entry), entry.boundary
        kl = self.price(b, vector).mean
        random = self.random_vectors(entry, RANDOM_PUSHES)
        matched, costs = zip(*(self.costing(kl, b, push) for push in random), strict=True)
        rows = torch.arange(SAMPLES)
        by_row = torch.stack(matched)[rows // (SAMPLES // RANDOM_PUSHES)]
        pushes = torch.cat([torch.zeros_like(by_row), vector.expand_as(by_row), by_row])
        hooks = add(self.lm.model, b, pushes[:, None], positions=AFTER_FIRST)
        prompts = self.tokens[rows % len(self.tokens), :8].repeat(len(CONDITIONS), 1)
        start = prompts.shape[1]
        count = min(NEW_TOKENS, self.lm.n_ctx - start)
        sample = partial(generate, temperature=1, top_k=100, stop_at_eos=False)
        seed = derive_seed(self.seed, entry.id)
        text = sample(self.lm.model, prompts, hooks, max_new_tokens=count, seed=seed)
        concept = torch.tensor(entry.token_ids["promotes"] + entry.token_ids["on"])
        rate = torch.isin(text[:, start:].cpu(), concept).double().mean(1).view(-1, SAMPLES)
        surprisal = -log_probs(self.shifts.runner, text, start, []).mean(1).view(-1, SAMPLES)
        return SampledResult(
            channel=entry.id,
            kl=kl,
            random_kl=sum(costs) / len(costs),
            concept_rate=dict(zip(CONDITIONS, map(block_mean, rate), strict=True)),
            surprisal=dict(zip(CONDITIONS, map(block_mean, surprisal), strict=True)),
            p=float(scipy.stats.mannwhitneyu(rate[1], rate[2], alternative="greater").pvalue),
        )
