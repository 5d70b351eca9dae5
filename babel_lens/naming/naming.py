"""Naming channels and task channels, from text to lexicon."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from babel_lens._jobs.folder import Files, listed
from babel_lens._jobs.job import Job, Journal
from babel_lens._jobs.storage import Folder
from babel_lens._maths.algebra import standardising
from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import derive_seed, false_discovery, generator, holm, p_value
from babel_lens._model import Boundaries, Runner
from babel_lens._model.checkpoints import job_key
from babel_lens.codebook import Codebook, codec_files
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.data.corpora import Corpus, Splits
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.fit.planning import following, plan_for
from babel_lens.lexicon.evidence import Evidence, LexiconHeader
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.lexicon.named import Named
from babel_lens.lexicon.tasks import TaskLexicon
from babel_lens.meter.readout import Readout
from babel_lens.naming.axes import axes_in_common, readable_mixing
from babel_lens.naming.battery import Directions
from babel_lens.naming.descriptions import detectable
from babel_lens.naming.procedure import NamingText, Span, try_directions
from babel_lens.naming.survey import survey

CONTROLS = 200


class Naming:
    def __init__(
        self,
        runner: Runner,
        codec: Codec,
        corpus: Corpus,
        splits: dict[str, Splits],
        recipe: Recipe,
        journal: Journal,
        boundaries: list[int],
    ) -> None:
        self.runner, self.lm, self.readout = runner, runner.lm, Readout(runner)
        self.codec, self.recipe, self.settings, self.journal = codec, recipe, recipe.naming, journal
        self.regimes = list(splits)
        self.texts = NamingText(runner, corpus, splits, recipe, journal)
        self.maps = {b: codec.boundaries[b].to(self.lm.device) for b in boundaries}
        self.surveys = {
            name: survey(runner, self.texts, name, self.maps, journal) for name in self.texts.rows
        }

    def run(self, provenance: Provenance) -> tuple[LexiconHeader, dict[int, Evidence]]:
        boundaries = list(self.maps)
        found = self.journal.each_tensors("channels", self.try_channels, boundaries, "channels")
        results = list(found.values())
        q, p = self.settings.q, torch.cat([result["p"] for result in results])
        adjusted = false_discovery(p)
        # The p-value that one more discovery would have needed.
        cutoff = q * (int((adjusted <= q).sum()) + 1) / len(p)
        evidence = []
        for result, q_values in zip(
            results, adjusted.split([len(r["p"]) for r in results]), strict=True
        ):
            result |= {
                "q": q_values,
                "holm": holm(result["p"], q),
                "detectable": detectable(result["planted_p"], cutoff),
            }
            evidence.append(
                Evidence(**{name: result[name] for name in Evidence.__dataclass_fields__})
            )
        header = LexiconHeader(
            provenance=provenance,
            codec_hash=self.codec.hash,
            regimes=self.regimes,
            q=q,
            power=self.settings.power,
            text_tokens={
                name: sum(rows.numel() for rows in text) for name, text in self.texts.rows.items()
            },
            axes_recovered=[int(result["recovered"]) for result in results],
            controls=CONTROLS,
            controls_passed=[int((result["control_p"] <= 0.05).sum()) for result in results],
            naming_order=None if boundaries == list(range(len(boundaries))) else boundaries,
            short_labels=True,
        )
        return header, dict(zip(boundaries, evidence, strict=True))

    def find_axes(self, boundary: int) -> dict[str, Tensor]:
        coordinates = self.surveys["making"][boundary].rows
        centre = coordinates.mean(0)
        if self.codec.keeps_axes:
            mixing = standardising(coordinates - centre)
            return {"mixing": mixing, "centre": centre, "recovered": torch.tensor(len(mixing))}
        seeds = [derive_seed(self.recipe.seed, "axes", run) for run in range(2)]
        mixing, other = (readable_mixing(coordinates - centre, seed) for seed in seeds)
        return {
            "mixing": mixing,
            "centre": centre,
            "recovered": torch.tensor(axes_in_common(mixing, other)),
        }

    def try_channels(self, boundary: int) -> dict[str, Tensor]:
        axes, seed = self.find_axes(boundary), self.recipe.seed
        maps = self.maps[boundary].rotate(axes["mixing"], axes["centre"])
        samples = {
            name: found[boundary].sample(self.texts.cues[name]).mixed(axes["mixing"])
            for name, found in self.surveys.items()
        }
        values = linear(self.surveys["making"][boundary].rows - axes["centre"], axes["mixing"])
        test = self.texts.description_test(boundary, samples, values, maps.write.T)
        rng = generator(seed, "glosses", boundary)
        null = test.random_scores(self.settings.gloss_nulls, rng)
        least = float(null.quantile(max(0, 1 - 2 * self.settings.q)))  # no discovery scores lower
        controls = {
            "null": null.quantile(torch.linspace(0, 1, 101)),
            "control_p": p_value(test.random_scores(CONTROLS, rng), null),
            "planted_p": p_value(test.planted_scores(rng, least), null),
        }
        tested = Directions.of(self.readout, maps.write.T, maps.read)
        span, rng = Span(maps.write.T, maps.read, maps.mean), generator(seed, "battery", boundary)
        found = try_directions(self.texts, boundary, test, null, tested, span, self.settings, rng)
        return axes | controls | found


def name_channels(
    book: Codebook,
    corpus: Corpus,
    source: RecipeSource | None,
    out: Folder | None,
    boundaries: Boundaries,
) -> Lexicon:
    runner, lm, codec = Runner(book.model), book.lm, book.codec
    recipe, splits = book.recipe("naming", source), book.splits(corpus)
    provenance = Provenance.of(lm, recipe, corpus.name, splits, "naming")
    wanted = sorted(book.choose(boundaries))

    def compute(journal: Journal) -> Named:
        ours = book.named if book.named and is_alike(book.named) else None
        earlier = (None if out is None else stored(Path(out))) or ours
        if earlier and set(wanted) <= set(earlier.evidence):
            return earlier
        lacking = [b for b in wanted if not earlier or b not in earlier.evidence]
        ranks = {b: codec.boundaries[b].rank for b in lacking}
        with following(plan_for(["name"], runner, recipe, splits, ranks)):
            naming = Naming(runner, codec, corpus, splits, recipe, journal, lacking)
            named = Named.of(lm, *naming.run(provenance))
        return earlier.grown(lm, named) if earlier else named

    def is_alike(named: Named) -> bool:
        return same_inputs(provenance, named.header.provenance)

    def stored(folder: Path) -> Named | None:
        codec_files(folder, codec)
        if not (folder / "lexicon.json").exists():
            return None
        named = Named.load(lm, folder)
        provenance.require_same(named.header.provenance, folder / "lexicon.json")
        return named

    def finished(folder: Path) -> Named | None:
        named = stored(folder)
        return named if named and set(wanted) <= set(named.evidence) else None

    def files(folder: Path, named: Named) -> Files:
        lacking = {name: data for name, data in codec.files().items() if name not in listed(folder)}
        return lacking | codec_files(folder, codec) | named.files(folder)

    inputs = codec.hash, job_key(lm), provenance, wanted
    named = Job("name", inputs, compute, finished, files).run(out)
    if book.named is None or book.named.hash != named.hash:
        if book.named:
            named.take_labels(book.named)  # they may be unsaved
        book.adopt(named)
    return book.lexicon


class _TasksAlone(Codec):
    keeps_axes = True  # each was turned towards one behaviour


def name_tasks(book: Codebook, corpus: Corpus, source: RecipeSource | None) -> Lexicon:
    if (tasks := book.tasks) is None:
        raise BabelError("This lens has no task channels. Use the lens that `widen` returns.")
    recipe, splits = book.recipe("naming", source), book.splits(corpus)
    recipe = recipe.changed("mix", sampled=0, builtin=0)
    maps = {b: axes.alone(book.codec.boundaries[b]) for b, axes in tasks.axes.items()}
    alone = _TasksAlone(book.codec.header, maps)
    naming = Naming(Runner(book.model), alone, corpus, splits, recipe, Journal(), sorted(maps))
    header, evidence = naming.run(Provenance.of(book.lm, recipe, corpus.name, splits, "naming"))
    axes = {
        b: axes.rescaled(evidence[b].mixing.diagonal(), evidence[b].centre)
        for b, axes in tasks.axes.items()
    }
    lexicon = TaskLexicon(book.lm, book.codec, header, evidence, axes)
    book.take_tasks(replace(tasks, axes=axes, lexicon=lexicon))
    return lexicon
