"""The paper recipe, from text to codec. Its ranks are budgets: no door is certified here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate as running_sum

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import Folder, by_boundary, group
from babel_lens._maths.algebra import Moments, principal, ridge, stream_axes
from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import generator
from babel_lens._model import CHUNK_TOKENS, Boundaries, LanguageModel, Model, Runner
from babel_lens.codec.boundary import BoundaryCodec, reconstruct, substitute
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import Provenance
from babel_lens.data.corpora import Corpus
from babel_lens.data.recipe import PaperSettings, Recipe
from babel_lens.data.splits import spread
from babel_lens.errors import BabelError
from babel_lens.fit.basis import StreamMoments, TokenFit, fit_token_term
from babel_lens.fit.compact import Fit
from babel_lens.fit.fit import fit_codec, require_writes
from babel_lens.fit.mix import draw_pieces
from babel_lens.meter.meter import Meter
from babel_lens.paper.codec import Construction, FrameLayout, PaperCodec, pack_rows

RIDGE = 1e-3
ROOMS = 5
PER_ROOM = 16  # directions, for a corridor of 35
SAME = 0.8  # cosine
CANDIDATES = ("span", "small-fold", "fold", "rung", "fold+rung")  # the simplest first
ROOM_BLOCKS = 1  # per regime

Axes = Float[Tensor, "axis d_model"]


class WriteMoments:
    """Of several modules' writes, in pools that each weigh the modules in their own way."""

    def __init__(self, weights: Float[Tensor, "pool module"], d_model: int) -> None:
        self.weights = weights
        self.squares = weights.new_zeros(len(weights), d_model, d_model)
        self.totals = weights.new_zeros(*weights.shape, d_model + 1)  # the last counts the tokens

    def add(self, writes: list[Tensor], pools: Sequence[int]) -> None:
        for module, write in enumerate(writes):
            sums = Moments.of(write, write).sums
            for pool in pools:
                self.squares[pool].add_(sums[:-1, :-1], alpha=float(self.weights[pool, module]))
                self.totals[pool, module] += sums[-1]

    def means(self) -> Float[Tensor, "pool module d_model"]:
        return self.totals[..., :-1] / self.totals[..., -1:]

    def scatters(self) -> Float[Tensor, "pool d_model d_model"]:
        """The weighted sum of the modules' covariances."""
        means, tokens = self.means(), self.totals[:, :1, -1:]
        return self.squares / tokens - (self.weights[:, None] * means.mT) @ means


def lessons(
    runner: Runner, construction: Construction, boundaries: Sequence[int], blocks: Tensor
) -> Iterator[tuple[Float[Tensor, "row pos input"], Float[Tensor, "row pos target"]]]:
    """A student's inputs and, boundary after boundary, its targets in the dark axes."""
    lm = runner.lm
    dark = construction.after("corridor").to(lm.device)
    means = {b: construction.tensors[f"b{b}.mean"].to(dark) for b in boundaries}
    for batch in track(blocks.split(max(1, CHUNK_TOKENS // blocks.shape[1])), "rungs"):
        recording = runner.record(batch, stop=max(boundaries))
        inputs = [recording.embedding, recording.states[construction.layout.rung_source]]
        targets = [linear(lm.centre(recording.states[b]) - means[b], dark) for b in boundaries]
        yield torch.cat(list(map(lm.centre, inputs)), -1), torch.cat(targets, -1)


def fit_rungs(
    runner: Runner,
    construction: Construction,
    boundaries: Sequence[int],
    blocks: Tensor,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """The rungs' tensors and, named `twin.*`, those of twins that were given shuffled targets."""
    width, dark = 2 * runner.lm.d_model, len(construction.after("corridor"))
    own, cross = Moments.empty(width, width), Moments.empty(width, 2 * len(boundaries) * dark)
    previous = None
    for inputs, targets in lessons(runner, construction, boundaries, blocks):
        u, t = inputs.flatten(0, 1), targets.flatten(0, 1)
        others = t if previous is None else previous  # other segments', and in another order
        shuffled, previous = others[torch.randperm(len(others), generator=rng)[: len(t)]], t
        own.add(u, u)
        cross.add(u, torch.cat([t, shuffled], 1))
    mean, bias, scale = own.mean, cross.mean, own.covariance.diagonal().clamp(min=1e-12).sqrt()
    weight = ridge(
        own.covariance / scale.outer(scale), cross.covariance / scale[:, None], share=RIDGE
    ).T
    names = [f"{prefix}b{b}.rung" for prefix in ("", "twin.") for b in boundaries]
    tensors = {"rung_input_mean": mean.float(), "rung_input_scale": scale.float()}
    for name, w, b in zip(names, weight.chunk(len(names)), bias.chunk(len(names)), strict=True):
        tensors |= pack_rows(name, w) | {f"{name}_bias": b.float()}
    return tensors


def find_core(
    doors: Sequence[Axes], space: Axes, covariance: Tensor, width: int
) -> tuple[Axes, Float[Tensor, "core"]]:
    """`space`, turned so that what the doors share comes first; and how fully they share it.

    Overlaps near 1 hardly differ, so inside the core the axes are those of the states' variance.
    """
    shared = torch.stack([door.T @ door for door in doors]).mean(0)
    axes = principal(shared, space)
    core = principal(covariance, axes[:width])
    return torch.cat([core, axes[width:]]), (core @ shared * core).sum(1)


def find_corridor(
    covariances: Sequence[Tensor], rooms: Sequence[int], space: Axes, width: int
) -> tuple[Axes, list[int]]:
    """`space`, turned so that the corridor comes first; and each direction's home boundary.

    Visit each room's strongest directions, and keep those unlike every one visited before. Stop
    when there are enough; if there are too few, go round again further down.
    """
    axes = {room: principal(covariances[room], space) for room in rooms}
    step = max(1, round(PER_ROOM * width / 35))
    visited, kept = space[:0], []
    for start in range(0, len(space), step):
        for room in rooms:
            for axis in axes[room][start : start + step]:
                if not ((visited @ axis).abs() > SAME).any():
                    kept.append((room, axis))
                visited = torch.cat([visited, axis[None]])
        if len(kept) >= width:
            break
    homes, directions = zip(*kept[:width], strict=True)
    inside = torch.stack(directions) @ space.T
    turn = torch.linalg.qr(inside.T, mode="complete").Q
    return turn.T @ space, list(homes)


def budgets(lm: LanguageModel, settings: PaperSettings) -> dict[str, int]:
    """How many axes are read up to the end of each part, in proportion to the model's width."""
    parts = settings.core, settings.doors, settings.corridor, settings.small_fold, settings.fold
    core, doors, corridor, small, fold = (
        max(1, round(rank * lm.d_model / settings.width)) for rank in parts
    )
    ends = running_sum([0, core, doors, corridor, small, fold - small])
    names = ["nothing", "core", "doors", "corridor", "small fold", "fold"]
    found = dict(zip(names, ends, strict=True))
    if found["fold"] >= lm.d_model - lm.centred:
        raise BabelError(f"The recipe's [paper] ranks leave no dark part of {lm.name}. Lower them.")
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


class PaperFit(Fit):
    makes = PaperCodec

    def run(self, provenance: Provenance) -> Codec:
        assert self.recipe.paper
        require_writes(self.runner)
        self.settings, self.ends = self.recipe.paper, budgets(self.lm, self.recipe.paper)
        construction = self.with_rungs(self.frame(*self.moments()))
        bars = self.measure_bars()
        price, rungs = partial(self.price, construction), construction.layout.rung_kl
        jobs = [
            partial(choose_grains, partial(price, b), bar, rungs.get(b)) for b, bar in bars.items()
        ]
        chosen = self.journal.steps("grains", list[tuple[str, float]], jobs, "grains")
        grains = [dict(zip(self.splits, (g for g, _ in row), strict=True)) for row in chosen]
        header = self.header(provenance, [[kl for _, kl in row] for row in chosen], bars)
        layout = replace(construction.layout, grains=grains)
        return PaperCodec.of(header, replace(construction, layout=layout))

    def moments(self) -> tuple[StreamMoments, Tensor]:
        """Of the states; of attention's writes on each kind of text; and of the union's on all."""
        lm, seed = self.lm, self.recipe.seed
        pieces = draw_pieces(self.sources, self.recipe.basis.tokens, seed, "basis")
        sites = lm.writers("union")
        # The core needs several kinds of text: each regime, the added text, and half of the first.
        first = [number for number, piece in enumerate(pieces) if piece.regime == 0]
        kinds = ["half" if n in first[1::2] else str(p.regime) for n, p in enumerate(pieces)]
        names, attention = sorted(set(kinds)), ["attn" in site for site in sites]
        # Weighing modules by sensitivity makes a better door, but starves the last boundaries.
        weights = torch.tensor([attention] * len(names) + [[True] * len(sites)]).double()
        states = StreamMoments(lm.boundaries, lm.d_model, gradients=False)
        writes = WriteMoments(weights, lm.d_model)

        def add(number: int) -> None:
            recording, written = self.runner.record_writes(pieces[number].tokens)
            states.update(lm.centre(recording.embedding), list(map(lm.centre, recording.states)))
            pools = names.index(kinds[number]), -1
            writes.add([lm.centre(written[site]) for site in sites], pools)

        sums = states.sums() | {"squares": writes.squares, "totals": writes.totals}
        self.journal.add_up("writes", sums, len(pieces), add, "moments")
        return states, writes.scatters()

    def frame(self, states: StreamMoments, scatters: Tensor) -> Construction:
        lm, ends, (*attention, union) = self.lm, self.ends, scatters
        fits = [fit_token_term(states, b, self.recipe.basis.ridge) for b in lm.boundaries]
        space = stream_axes(lm.d_model, lm.centred).T
        width = max(ends["core"], self.settings.core_door * lm.d_model // self.settings.width)
        doors = [principal(scatter, space)[:width] for scatter in attention]
        axes, overlap = find_core(doors, space, fits[lm.n_layers // 2].covariance, ends["core"])
        axes[ends["core"] :] = principal(union, axes[ends["core"] :])
        axes[ends["doors"] :], homes = find_corridor(
            [fit.left for fit in fits],
            self.rooms(axes[: ends["doors"]], fits),
            axes[ends["doors"] :],
            ends["corridor"] - ends["doors"],
        )
        rest, dark, parts = axes[ends["doors"] :], axes[ends["corridor"] :], {}
        for b, fit in enumerate(fits):
            fold = principal(fit.left, dark)[: ends["fold"] - ends["corridor"]] @ dark.T
            token = pack_rows("token", rest @ fit.weight)
            bias = -(token["token"] * token["token_scale"]) @ fit.token_mean.float()
            parts[b] = token | {"mean": fit.mean.float(), "fold": fold.float(), "token_bias": bias}
        source = self.scaled(self.settings.rung_source)
        layout = FrameLayout(ends, overlap.tolist(), homes, source, {}, [])
        # Kept as a step, so that every worker and every rerun builds on the very same numbers.
        tensors = by_boundary(parts) | {"frame": axes.float()}
        return Construction(layout, self.journal.tensor_steps("frame", [lambda: tensors], "")[0])

    def rooms(self, doors: Tensor, fits: list[TokenFit]) -> list[int]:
        """The boundaries at which the doors and the token term leave the most KL, worst first."""
        blocks = torch.cat([spread(split.fit, ROOM_BLOCKS) for split in self.splits.values()])
        meter = cache(lambda: Meter(self.runner, blocks))

        def cost(b: int) -> float:
            fit, read = fits[b], doors.float()
            weight, bias = fit.weight.float(), (-fit.weight @ fit.token_mean).float()
            maps = BoundaryCodec(fit.mean.float(), read, read.T, weight, bias)
            return meter().kl(substitute(self.lm, b, maps)).mean

        costs = self.journal.each("room", float, cost, self.boundaries, "rooms")
        return sorted(costs, key=lambda b: -costs[b])[:ROOMS]

    def scaled(self, boundary: int) -> int:
        return round(boundary * self.lm.n_layers / self.settings.depth)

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

        label = "rungs against twins"
        kl = self.journal.each("twin", tuple[float, float], price, boundaries, label)
        return Construction(replace(construction.layout, rung_kl=kl), own)

    def price(self, construction: Construction, boundary: int, grain: str, regime: int) -> float:
        hooks = reconstruct(self.lm, boundary, construction.reconstruction(boundary, grain))
        return self.regimes[regime].meter.kl(hooks).mean


def fit_paper(
    model: Model, corpus: Corpus, recipe: Recipe, out: Folder | None, boundaries: Boundaries
) -> Codec:
    lm = LanguageModel(model)
    if sorted(lm.choose(boundaries)) != list(lm.boundaries):
        raise BabelError("The paper recipe has one frame for all boundaries, so it fits them all.")
    return fit_codec(model, corpus, recipe, out, None, PaperFit)
