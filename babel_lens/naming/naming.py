"""Naming channels and task channels, from text to lexicon.

Any invertible mixing of a codec's coordinates reconstructs the same state. The channels are the one
whose coordinates are most independent, and so most often near zero.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from babel_lens._jobs.folder import Files, listed
from babel_lens._jobs.job import Journal, start_job
from babel_lens._jobs.storage import Folder
from babel_lens._maths.algebra import damped, orthonormal, roots, standardising
from babel_lens._maths.kernels import gram, linear, rough_dtype
from babel_lens._maths.stats import derive_seed, false_discovery, generator, holm, p_value
from babel_lens._model import Boundaries, Runner, job_key
from babel_lens.codebook import Codebook, codec_for
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.provenance import Provenance
from babel_lens.data.corpora import Corpus
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.fit.planning import following, plan_for
from babel_lens.lexicon.evidence import Evidence, LexiconHeader
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.lexicon.named import Named, lexicon_files, load_named, name_codec
from babel_lens.lexicon.tasks import task_files
from babel_lens.naming.battery import Directions
from babel_lens.naming.descriptions import detectable
from babel_lens.naming.procedure import NamingText, Span, try_directions

CONTROLS = 200
AXES_ROWS = 30_000  # tokens that the axes are found on
# With momentum, 24 steps do about as well as 40 without. More of it gives axes that read worse.
MOMENTA = [0.0] * 3 + [0.4] * 18 + [0.0] * 3
ICA_ROWS = 2048  # at a time
SAME_AXIS = 0.9  # correlation


class Axes(NamedTuple):
    """Channels are `mixing` @ (coordinates - `centre`)."""

    mixing: Float[Tensor, "channel rank"]
    centre: Float[Tensor, "rank"]
    recovered: Tensor  # how many of them a second seed finds too


FindAxes = Callable[[int, Float[Tensor, "token rank"]], Axes]  # from a boundary's coordinates


class Naming:
    """One text and one recipe, by which channels and task channels alike are named."""

    def __init__(self, book: Codebook, corpus: Corpus, recipe: Recipe) -> None:
        self.runner, self.codec_hash, self.recipe = Runner(book.model), book.codec.hash, recipe
        self.corpus, self.splits = corpus, book.splits(corpus)
        self.provenance = Provenance.of(book.lm, recipe, corpus.name, self.splits, "naming")

    def run(
        self, maps: dict[int, BoundaryCodec], find_axes: FindAxes, journal: Journal
    ) -> tuple[LexiconHeader, dict[int, Evidence]]:
        settings = self.recipe.naming
        maps = {b: one.to(self.runner.lm.device) for b, one in maps.items()}
        text = NamingText(self.runner, self.corpus, self.splits, self.recipe, journal)
        making, coordinates = text.survey("making", maps, journal, keep=AXES_ROWS)
        unseen, _ = text.survey("unseen", maps, journal)

        def try_boundary(b: int) -> dict[str, Tensor]:
            axes = find_axes(b, coordinates[b])
            mixing, turned = axes.mixing, maps[b].rotate(axes.mixing, axes.centre)
            samples = {"making": making[b].mixed(mixing), "unseen": unseen[b].mixed(mixing)}
            values = linear(coordinates[b] - coordinates[b].mean(0), mixing)
            test = text.description_test(b, samples, values, turned.write.T)
            rng = generator(text.seed, "glosses", b)
            null = test.random_scores(settings.gloss_nulls, rng)
            least = float(null.quantile(max(0, 1 - 2 * settings.q)))  # no discovery scores lower
            controls = {
                "null": null.quantile(torch.linspace(0, 1, 101)),
                "control_p": p_value(test.random_scores(CONTROLS, rng), null),
                "planted_p": p_value(test.planted_scores(rng, least), null),
            }
            tested = Directions.of(text.readout, turned.write.T, turned.read)
            span = Span(turned.write.T, turned.read, turned.mean)
            rng = generator(text.seed, "battery", b)
            found = try_directions(text, b, test, null, tested, span, settings, rng)
            return axes._asdict() | controls | found

        results = journal.each_tensors("channels", try_boundary, list(maps), "channels")
        header = LexiconHeader(
            provenance=self.provenance,
            codec_hash=self.codec_hash,
            regimes=list(self.splits),
            q=settings.q,
            power=settings.power,
            text_tokens={part: sum(map(torch.numel, rows)) for part, rows in text.rows.items()},
            axes_recovered=[int(results[b]["recovered"]) for b in maps],
            controls=CONTROLS,
            controls_passed=[int((results[b]["control_p"] <= 0.05).sum()) for b in maps],
            boundaries=list(maps),
        )
        return header, _corrected(results, settings.q)


def _corrected(results: dict[int, dict[str, Tensor]], q: float) -> dict[int, Evidence]:
    """The boundaries' results, corrected for the number of channels that were tested."""
    p = [result["p"] for result in results.values()]
    adjusted, evidence = false_discovery(torch.cat(p)), {}
    # The p-value that one more discovery would have needed.
    cutoff = q * (int((adjusted <= q).sum()) + 1) / len(adjusted)
    for (b, result), own in zip(results.items(), adjusted.split(list(map(len, p))), strict=True):
        least = detectable(result["planted_p"], cutoff)
        result.update(q=own, holm=holm(result["p"], q), detectable=least)
        evidence[b] = Evidence(*(result[field.name] for field in fields(Evidence)))
    return evidence


def name_channels(
    book: Codebook,
    corpus: Corpus,
    source: RecipeSource | None,
    out: Folder | None,
    boundaries: Boundaries,
) -> Lexicon:
    """Boundaries that the lens has named keep their axes, so ids and labels keep their meaning."""
    book.codec.require_may_store(book.lm, out)
    naming = Naming(book, corpus, book.recipe("naming", source))
    lm, codec, ours, asked = book.lm, book.codec, book.named, sorted(book.choose(boundaries))
    wanted = {*asked, *(ours.evidence if ours else ())}

    def find_axes(b: int, coordinates: Tensor) -> Axes:
        if ours and (kept := ours.evidence.get(b)):
            recovered = ours.header.axes_recovered[ours.header.boundaries.index(b)]
            return Axes(kept.mixing, kept.centre, torch.tensor(recovered))
        if codec.keeps_axes:
            return scaled_axes(coordinates)
        return readable_axes(coordinates, naming.recipe.seed)

    with start_job("name", (codec.hash, job_key(lm), naming.provenance, asked), out) as job:
        stored = _stored(book, naming.provenance, job.folder) if job.folder else None
        is_new = not (stored and wanted <= set(stored.evidence))
        known = [stored, ours] if is_new else [stored]
        parts = [one for one in known if one and one.came_from(naming.provenance)]
        if lacking := sorted(wanted.difference(*(part.evidence for part in parts))):
            maps = {b: codec.boundaries[b] for b in lacking}
            ranks = {b: one.rank for b, one in maps.items()}
            kept_axes = ours.hash if ours and not ours.came_from(naming.provenance) else None
            journal = job.journal.about([lacking, kept_axes])
            with following(plan_for(["name"], naming.runner, naming.recipe, naming.splits, ranks)):
                parts.append(name_codec(lm, codec, *naming.run(maps, find_axes, journal)))
        named = reduce(Named.joined, parts)
        named = named.labelled(ours.labels) if ours and is_new else named
        job.finish(_files(job.folder, book, named) if job.folder else {}, is_new)
    book.adopt(named)
    return book.lexicon


def _stored(book: Codebook, provenance: Provenance, folder: Path) -> Named | None:
    """The folder's lexicon, which must be one that this naming may add to."""
    codec_for(folder, book.codec)
    if named := load_named(book.lm, book.codec, folder):
        provenance.require_same(named.header.provenance, folder / "lexicon.json")
    if named and book.named and not named.has_axes_of(book.named):
        raise BabelError(f"{folder} has other channels than this lens. Choose a new folder.")
    return named


def _files(folder: Path, book: Codebook, named: Named) -> Files:
    """A folder that has no codec yet gets the whole lens."""
    codec, is_new = codec_for(folder, book.codec)
    held = {} if is_new else listed(folder)
    files = {name: data for name, data in codec.files().items() if name not in held}
    if not (folder / "codec.json").exists():
        files |= book.fisher.files() if book.fisher else {}
        files |= task_files(book.lm, codec, folder, book.tasks) if book.tasks else {}
    return files | lexicon_files(folder, codec, named)


def name_tasks(book: Codebook, corpus: Corpus, source: RecipeSource | None) -> Lexicon:
    """Each was turned towards one behaviour, so it is only scaled, and keeps its label."""
    if (tasks := book.tasks) is None:
        raise BabelError("This lens has no task channels. Use the lens that `widen` returns.")
    recipe = book.recipe("naming", source).changed("mix", sampled=0, builtin=0)
    naming = Naming(book, corpus, recipe)

    def find_axes(b: int, values: Tensor) -> Axes:
        axes = scaled_axes(values)
        return axes._replace(mixing=axes.mixing.abs())  # its id must go on pushing the same way

    is_whole = len(tasks.named_ids) == sum(map(len, tasks.families.values()))
    if not (is_whole and tasks.named and tasks.named.came_from(naming.provenance)):
        maps = {b: axes.alone(book.codec.boundaries[b]) for b, axes in sorted(tasks.axes.items())}
        header, evidence = naming.run(maps, find_axes, Journal())
        scales = {b: (part.mixing.diagonal(), part.centre) for b, part in evidence.items()}
        tasks = replace(tasks, axes={b: a.rescaled(*scales[b]) for b, a in tasks.axes.items()})
        named = tasks.described(book.lm, book.codec, header, evidence).succeeding(tasks.named)
        book.take_tasks(replace(tasks, named=named))
    return book.task_lexicon


def readable_axes(coordinates: Float[Tensor, "token rank"], seed: int) -> Axes:
    centre, seeds = coordinates.mean(0), [derive_seed(seed, "axes", run) for run in range(2)]
    mixing, other = (readable_mixing(coordinates - centre, one) for one in seeds)
    return Axes(mixing, centre, torch.tensor(axes_in_common(mixing, other)))


def scaled_axes(coordinates: Float[Tensor, "token rank"]) -> Axes:
    """The coordinates' own directions, at unit variance."""
    centre = coordinates.mean(0)
    return Axes(standardising(coordinates - centre), centre, torch.tensor(len(centre)))


def readable_mixing(centred: Float[Tensor, "token rank"], seed: int) -> Float[Tensor, "rank rank"]:
    """A mixing that gives uncorrelated coordinates of unit variance.

    Each axis points towards its long tail, and the most skewed comes first.
    """
    scale = centred.std(0).clamp(min=1e-12)
    standard = centred / scale
    whitener = roots(damped(gram(standard, standard) / len(standard), 1e-6))[1].float()
    white = linear(standard, whitener)
    # Cut down to the usual length, a few outlying tokens cannot claim an axis of their own.
    rows = white.renorm(2, 0, len(scale) ** 0.5)
    rows = rows - rows.mean(0)
    rotation = _most_skewed(rows, generator(seed))
    skew = linear(white, rotation).pow(3).mean(0)
    rotation = (rotation * torch.where(skew < 0, -1, 1)[:, None])[
        skew.abs().argsort(descending=True, stable=True)
    ]
    return rotation @ whitener / scale


def _most_skewed(rows: Float[Tensor, "token rank"], rng: torch.Generator) -> Tensor:
    """FastICA (Hyvarinen 1999) on skewness: a feature is present or absent, so it has one tail.

    Axes that are nearly Gaussian never settle. A second seed reports how many do.
    """
    # The rounding of bfloat16 is far below the noise of the sample.
    dtype = torch.bfloat16 if rough_dtype(rows.device) == torch.bfloat16 else rows.dtype
    parts = [(part, part.T.contiguous()) for part in rows.to(dtype).split(ICA_ROWS)]
    rotation = before = orthonormal(torch.randn(rows.shape[1], rows.shape[1], generator=rng))
    for momentum in MOMENTA:
        ahead, pull = rotation + momentum * (rotation - before), torch.zeros_like(rotation)
        for part, columns in parts:
            pull += linear(linear(ahead, part).square_(), columns)
        left, _, right = torch.linalg.svd(pull)
        before, rotation = rotation, left @ right
    return rotation


def axes_in_common(mixing: Float[Tensor, "rank rank"], other: Float[Tensor, "rank rank"]) -> int:
    """How many axes of one mixing have a partner in the other."""
    correlation = torch.linalg.solve(mixing.double(), other.double(), left=False).abs().numpy()
    pairs = linear_sum_assignment(correlation, maximize=True)
    return int((correlation[pairs] >= SAME_AXIS).sum())
