"""The paper recipe, from text to codec. Its ranks are budgets: no door is certified here."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate as running_sum

import torch
from torch import Tensor

from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec, PaperCodec
from babel_lens.codec.construction import Construction, Layout, pack_rows
from babel_lens.codec.provenance import Header, Provenance
from babel_lens.errors import BabelError
from babel_lens.fitting.basis import TokenFit, fit_token_term
from babel_lens.fitting.doors import WriteMoments
from babel_lens.fitting.frame import ROOMS, find_core, find_corridor
from babel_lens.fitting.mix import draw_pieces, gather_sources, text_seen
from babel_lens.fitting.moments import StreamMoments
from babel_lens.fitting.ranks import measure_bars
from babel_lens.fitting.rungs import fit_rungs
from babel_lens.hooks.reconstruction import reconstruct, substitute
from babel_lens.host import Host, Runner
from babel_lens.inputs.corpora import Splits, spread
from babel_lens.inputs.recipe import PaperSettings, Recipe
from babel_lens.jobs.journal import Journal
from babel_lens.jobs.storage import by_boundary, group
from babel_lens.maths.algebra import principal, stream_axes
from babel_lens.maths.stats import generator
from babel_lens.measure.floors import NoiseMeter
from babel_lens.measure.meter import Meter

CANDIDATES = ("span", "small-fold", "fold", "rung", "fold+rung")  # the simplest first
ROOM_BLOCKS = 1  # per regime


def budgets(host: Host, settings: PaperSettings) -> dict[str, int]:
    """How many axes are read up to the end of each part, in proportion to the model's width."""
    parts = settings.core, settings.doors, settings.corridor, settings.small_fold, settings.fold
    core, doors, corridor, small, fold = (
        max(1, round(rank * host.d_model / settings.width)) for rank in parts
    )
    ends = running_sum([0, core, doors, corridor, small, fold - small])
    names = ["nothing", "core", "doors", "corridor", "small fold", "fold"]
    found = dict(zip(names, ends, strict=True))
    if found["fold"] >= host.d_model - host.centred:
        raise BabelError(
            f"The recipe's [paper] ranks leave no dark part of {host.name}. Lower them."
        )
    return found


def choose_grains(
    price: Callable[[str, int], float], bars: list[float], rung_kl: tuple[float, float] | None
) -> list[tuple[str, float]]:
    """For each regime, the simplest grain under its bar or, if there is none, the best.

    A rung serves only the last regime, and only if it costs at most half of what its twin does.
    """
    chosen = []
    for regime, bar in enumerate(bars):
        may_run_rung = regime == len(bars) - 1 and rung_kl and rung_kl[0] <= rung_kl[1] / 2
        tried = {}
        for grain in (g for g in CANDIDATES if may_run_rung or "rung" not in g):
            tried[grain] = price(grain, regime)
            if tried[grain] <= bar:
                break
        chosen.append(min(tried.items(), key=lambda pair: pair[1]))
    return chosen


class PaperFit:
    def __init__(
        self, runner: Runner, splits: dict[str, Splits], recipe: Recipe, journal: Journal
    ) -> None:
        assert recipe.paper
        runner.require_stepwise()
        self.runner, self.host, self.settings = runner, runner.host, recipe.paper
        self.splits, self.recipe, self.journal = splits, recipe, journal
        self.ends = budgets(self.host, self.settings)
        self.sources = gather_sources(self.host, splits, recipe, journal)
        self.regimes = [
            NoiseMeter(runner, split.validation, recipe.seed, self.host.boundaries)
            for split in splits.values()
        ]
        self.meters = [regime.meter for regime in self.regimes]

    def run(self, provenance: Provenance) -> Codec:
        construction = self.with_rungs(self.frame(*self.moments()))
        bars = measure_bars(self.regimes, self.recipe, self.journal)
        price, rungs = partial(self.price, construction), construction.layout.rung_kl
        jobs = [
            partial(choose_grains, partial(price, b), bar, rungs.get(b)) for b, bar in bars.items()
        ]
        chosen = self.journal.steps("grains", list[tuple[str, float]], jobs, "grains")
        grains = [dict(zip(self.splits, (g for g, _ in row), strict=True)) for row in chosen]
        seen, kl = text_seen(self.sources, self.splits), [[kl for _, kl in row] for row in chosen]
        return PaperCodec.of(
            Header.of(self.host, self.recipe, provenance, seen, kl, list(bars.values())),
            replace(construction, layout=replace(construction.layout, grains=grains)),
        )

    def moments(self) -> tuple[StreamMoments, Tensor]:
        """Of the states; and, for each kind of text, of the attention and of the union's writes."""
        host, seed = self.host, self.recipe.seed
        pieces = draw_pieces(self.sources, self.recipe.basis.tokens, seed, "basis")
        sites = host.writers("union")
        # Weighing modules by sensitivity makes a better door, but starves the last boundaries.
        pools = torch.tensor([["attn" in site for site in sites], [True] * len(sites)]).double()
        # The core needs several kinds of text: each regime, the added text, and half of the first.
        first = [number for number, piece in enumerate(pieces) if piece.regime == 0]
        kinds = ["half" if n in first[1::2] else str(p.regime) for n, p in enumerate(pieces)]
        states = StreamMoments(host.boundaries, host.d_model, gradients=False)
        writes = {kind: WriteMoments(pools, host.d_model) for kind in sorted(set(kinds))}

        def add(number: int) -> None:
            trace, written = self.runner.record_writes(pieces[number].tokens)
            states.update(host.centre(trace.embedding), list(map(host.centre, trace.states)))
            writes[kinds[number]].add([host.centre(written[site]) for site in sites])

        sums = {f"{k}.{n}": t for k, w in writes.items() for n, t in enumerate(w.sums())}
        self.journal.add_up("moments", sums | states.sums(), len(pieces), add, "moments")
        pooled = WriteMoments(pools, host.d_model)
        for total, *parts in zip(pooled.sums(), *(w.sums() for w in writes.values()), strict=True):
            total += sum(parts)
        attention = [w.around_means()[0] for w in writes.values()]
        return states, torch.stack([*attention, pooled.around_means()[1]])

    def frame(self, states: StreamMoments, scatters: Tensor) -> Construction:
        host, ends, (*attention, union) = self.host, self.ends, scatters
        fits = [fit_token_term(states, b, self.recipe.basis.ridge) for b in host.boundaries]
        space = stream_axes(host.d_model, host.centred).T
        width = max(ends["core"], self.settings.core_door * host.d_model // self.settings.width)
        doors = [principal(scatter, space)[:width] for scatter in attention]
        axes, overlap = find_core(doors, space, fits[host.n_layers // 2].covariance, ends["core"])
        axes[ends["core"] :] = principal(union, axes[ends["core"] :])
        axes[ends["doors"] :], homes = find_corridor(
            [fit.left for fit in fits],
            self.rooms(axes[: ends["doors"]], fits),
            axes[ends["doors"] :],
            ends["corridor"] - ends["doors"],
        )
        rest, dark, parts = axes[ends["doors"] :], axes[ends["corridor"] :], []
        for fit in fits:
            fold = principal(fit.left, dark)[: ends["fold"] - ends["corridor"]] @ dark.T
            token = pack_rows("token", rest @ fit.weight)
            bias = -(token["token"] * token["token_scale"]) @ fit.token_mean.float()
            parts.append(
                token | {"mean": fit.mean.float(), "fold": fold.float(), "token_bias": bias}
            )
        source = self.scaled(self.settings.rung_source)
        layout = Layout(ends, overlap.tolist(), homes, source, {}, [])
        # Kept as a step, so that every worker and every rerun builds on the very same numbers.
        tensors = by_boundary(dict(enumerate(parts))) | {"frame": axes.float()}
        return Construction(layout, self.journal.tensor_steps("frame", [lambda: tensors], "")[0])

    def rooms(self, doors: Tensor, fits: list[TokenFit]) -> list[int]:
        """The boundaries at which the doors and the token term leave the most KL, worst first."""
        blocks = torch.cat([spread(split.fit, ROOM_BLOCKS) for split in self.splits.values()])
        meter = cache(lambda: Meter(self.runner, blocks))

        def cost(b: int) -> float:
            fit, read = fits[b], doors.float()
            weight, bias = fit.weight.float(), (-fit.weight @ fit.token_mean).float()
            maps = BoundaryCodec(fit.mean.float(), read, read.T, weight, bias)
            return meter().kl(substitute(self.host, b, maps)).mean

        jobs = [partial(cost, b) for b in self.host.boundaries]
        costs = self.journal.steps("room", float, jobs, "rooms")
        return sorted(self.host.boundaries, key=lambda b: -costs[b])[:ROOMS]

    def scaled(self, boundary: int) -> int:
        return round(boundary * self.host.n_layers / self.settings.depth)

    def with_rungs(self, construction: Construction) -> Construction:
        """Rungs are fitted on the corpus's last regime."""
        source, blocks = construction.layout.rung_source, [*self.splits.values()][-1].fit
        boundaries = sorted({b for b in map(self.scaled, self.settings.rungs) if b > source})
        if not boundaries:
            return construction
        blocks = spread(blocks, max(1, self.settings.rung_tokens // blocks.shape[1]))
        rng = generator(self.recipe.seed, "twins")
        job = partial(fit_rungs, self.runner, construction, boundaries, blocks, rng)
        (found,) = self.journal.tensor_steps("rungs", [job], "")
        own = construction.tensors | {k: v for k, v in found.items() if not k.startswith("twin.")}
        both = [replace(construction, tensors=t) for t in (own, own | group(found, "twin"))]

        def price(b: int) -> tuple[float, float]:
            rung, twin = (self.price(one, b, "rung", -1) for one in both)
            return rung, twin

        jobs = [partial(price, b) for b in boundaries]
        kl = self.journal.steps("twins", tuple[float, float], jobs, "rungs against twins")
        layout = replace(construction.layout, rung_kl=dict(zip(boundaries, kl, strict=True)))
        return Construction(layout, own)

    def price(self, construction: Construction, boundary: int, grain: str, regime: int) -> float:
        hooks = reconstruct(self.host, boundary, construction.reconstruction(boundary, grain))
        return self.meters[regime].kl(hooks).mean
