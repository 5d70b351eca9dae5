"""How wide a door must be: the least subspace that a group of modules can be confined to."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens import hooks
from babel_lens._display import tables
from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import plain
from babel_lens._maths.algebra import orthonormal, principal, small, stream_axes
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, generator, whole_number
from babel_lens._model import Hooks, Model, Runner
from babel_lens.errors import BabelError
from babel_lens.fit.gradients import RoughGradients
from babel_lens.fit.mix import PIECE_TOKENS
from babel_lens.meter.meter import ANCHOR, Meter
from babel_lens.paper.fit import WriteMoments
from babel_lens.paper.instruments.common import require_apart

RATE = 0.004
SENSITIVITY_BATCHES = 4
PRECISION = 32  # the least rank is found to one part in this many


@torch.enable_grad()
def sensitivities(
    rough: RoughGradients, sites: list[str], batches: Sequence[Tensor], seed: int
) -> Float[Tensor, "module"]:
    """How steeply predictions depend on each write: the trace of its Fisher matrix, at mean 1."""
    total = torch.zeros(len(sites), dtype=torch.float64)
    for number, tokens in enumerate(track(batches, "sensitivities")):
        recording, writes = rough.runner.start(tokens), dict[str, Tensor]()
        first = recording.states[0].clone().requires_grad_()
        last = rough.tail(first, 0, recording, writes.setdefault)
        score = rough.sampled_log_prob(last, generator(seed, "sensitivity", number))
        slopes = torch.autograd.grad(score, [writes[site] for site in sites])
        sizes = torch.tensor([float(slope.float().square().sum()) for slope in slopes])
        total += sizes / sizes.mean()
    return total / len(batches)


@torch.enable_grad()
def refine_door(
    rough: RoughGradients,
    means: dict[str, Tensor],
    axes: Float[Tensor, "axis d_model"],
    scatter: Float[Tensor, "d_model d_model"],
    batches: Sequence[Tensor],
    ranks: Sequence[int],
) -> Float[Tensor, "axis d_model"]:
    """One step against the KL for each batch, at each of `ranks` in turn. The axes stay ordered."""
    runner, lm = rough.runner, rough.runner.lm
    spread = (axes @ scatter * axes).sum(1).clamp(min=1e-12 * float(scatter.trace())).sqrt()
    # An axis may lean towards later ones, and a strong axis only a little: that is what it costs.
    gain = (spread / spread[:, None]).clamp(max=1).triu(1).float().to(lm.device)
    start, lean = axes.float().to(lm.device), torch.zeros_like(gain, requires_grad=True)
    optimiser = torch.optim.Adam([lean], betas=(0.8, 0.98))
    for step, tokens in enumerate(track(batches, "refining the door")):
        rank, recording = ranks[step % len(ranks)], runner.start(tokens)
        kept = orthonormal((start[:rank] + (lean * gain)[:rank] @ start).T)

        def confine(site: str, write: Tensor, kept: Tensor = kept) -> Tensor:
            if site not in means:
                return write
            return means[site] + (write.to(kept) - means[site]) @ kept @ kept.T

        last = partial(rough.tail, recording.states[0], 0, recording)
        with torch.no_grad():
            target = rough.target(last())
        loss = rough.kl(target=target, edited=last(confine))
        (lean.grad,) = torch.autograd.grad(loss, lean)
        optimiser.param_groups[0]["lr"] = RATE * min(1, 1.5 * (1 - step / len(batches)))
        optimiser.step()
    return orthonormal(small(start + lean.detach() * gain @ start).T).T


@dataclass(frozen=True)
class Door(tables.Shown):
    """By method: a "pooled" SVD, one "weighted" by sensitivity, and that "refined" on the KL."""

    group: list[str]
    bar: float
    curves: dict[str, dict[int, Estimate]]  # KL on the test text, by rank
    least: dict[str, int]  # the smallest rank under the bar
    on_fit_text: dict[int, Estimate]  # the last method's KL on text that it was fitted on
    axes: Float[Tensor, "axis d_model"] = field(repr=False, compare=False)  # the last method's
    means: dict[str, Tensor] = field(repr=False, compare=False)

    def hooks(self, model: Model, rank: int) -> Hooks:
        """Hooks that confine the group's writes in `model` to this door's first `rank` axes."""
        if not 0 <= rank <= len(self.axes):
            raise BabelError(f"This door has ranks from 0 to {len(self.axes)}, not {rank}.")
        return hooks.door(model, self.group, self.axes[:rank], means=self.means)

    def to_dict(self) -> dict[str, Any]:
        return plain({k: v for k, v in vars(self).items() if k not in ("axes", "means")})

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each method and rank."""
        return tables.frame(
            {"method": method, "rank": rank, "kl": kl}
            for method, curve in self.curves.items()
            for rank, kl in curve.items()
        )

    def _view(self) -> tables.View:
        curves = self.curves | {"on its fit text": self.on_fit_text}
        ranks = sorted({rank for curve in curves.values() for rank in curve})
        rows = [{"rank": r} | {name: curve.get(r) for name, curve in curves.items()} for r in ranks]
        title = f"KL in nats of confining {len(self.group)} modules' writes to one subspace"
        chart = tables.Chart(title, "rank", [*curves], "KL", levels={"bar": self.bar}, log_y=True)
        least = ", ".join(f"{rank} {name}" for name, rank in self.least.items())
        note = f"Least rank under {self.bar} nats: {least or 'not searched for'}."
        return tables.View(title, rows, notes=[note], chart=chart)


def least_rank(
    price: Callable[[int], Estimate], curve: dict[int, Estimate], bar: float, full: int
) -> int:
    """By bisection. Each rank that it prices is added to `curve`."""
    fails, passes = 0, full  # the whole stream is the identity
    for _ in track(range(full.bit_length()), "least rank"):
        if passes - fails <= max(1, passes // PRECISION):
            break
        rank = (fails + passes) // 2
        curve[rank] = curve.get(rank) or price(rank)
        fails, passes = (fails, rank) if curve[rank].mean <= bar else (rank, passes)
    return passes


@full_precision()
def door(
    model: Model,
    group: str | Sequence[str],
    fit: Tensor,
    test: Tensor,
    *,
    ranks: Sequence[int] = (),
    bar: float | None = None,
    steps: int = 40,
    search: bool = True,
    seed: int = 0,
) -> Door:
    """Fit a door for a `group` of writes of `model`, and `search` for the least rank that passes.

    The group is named as in `hooks.door`. It is fitted on the ids `fit` and priced on `test`.
    `ranks` are priced too, and refined for. The `bar` is the anchor, unless you give one.
    Refinement takes `steps` batches of about 512 tokens, and goes round `fit` again if it must.
    `seed` is for sampling.
    """
    runner = Runner(model)
    lm, rough = runner.lm, RoughGradients(runner)
    sites, fit = lm.writers(group), lm.tokens(fit)
    space = stream_axes(lm.d_model, lm.centred).T
    require_apart(lm, fit, test)
    bar = ANCHOR if bar is None else bar
    if not isinstance(ranks, Collection) or not (len(ranks) or search) or not bar > 0:
        raise BabelError("Give a list of ranks or a search, and a positive bar.")
    ranks = [whole_number(rank, "A rank", least=1, most=len(space)) for rank in ranks]
    steps, bar = whole_number(steps, "steps"), float(bar)
    batches = fit.split(max(1, PIECE_TOKENS // fit.shape[1]))
    weights = sensitivities(rough, sites, batches[:SENSITIVITY_BATCHES], seed)
    moments = WriteMoments(torch.stack([torch.ones_like(weights), weights]), lm.d_model)
    for batch in track(batches, "writes"):
        writes = runner.record_writes(batch)[1]
        moments.add([lm.centre(writes[site]) for site in sites], pools=(0, 1))
    means = dict(zip(sites, moments.means()[0].float().to(lm.device), strict=True))
    meter, seen = Meter(runner, test), Meter(runner, fit[: len(lm.tokens(test))])

    def price(meter: Meter, axes: Tensor, rank: int) -> Estimate:
        return meter.kl(hooks.door(model, sites, axes[:rank], means=means)).estimate

    pooled, weighted = moments.scatters()
    axes, aims = principal(weighted, space).float(), list(ranks)
    methods = {"pooled": principal(pooled, space).float(), "weighted": axes}
    if search:  # on the fit text, so that the test text has no say in the axes
        aims.append(least_rank(partial(price, seen, axes), {}, bar, len(space)))
    if steps:
        lessons = [batches[step % len(batches)] for step in range(steps)]
        axes = refine_door(rough, means, axes.double(), weighted, lessons, aims).float()
        methods["refined"] = axes
    curves, least = {}, {}
    for method, fitted in track(methods.items(), "doors"):
        curve = {rank: price(meter, fitted, rank) for rank in set(ranks)}
        if search:
            least[method] = least_rank(partial(price, meter, fitted), curve, bar, len(space))
        curves[method] = dict(sorted(curve.items()))
    return Door(sites, bar, curves, least, {r: price(seen, axes, r) for r in aims}, axes, means)
