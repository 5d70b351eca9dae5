"""Naming a codec's channels, from text to lexicon."""

from pathlib import Path

import torch
from torch import Tensor

from babel_lens.bound.codec import BoundCodec
from babel_lens.bound.files import codec_files
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.host import Boundaries, Runner
from babel_lens.host.identity import job_key
from babel_lens.inputs.corpora import Corpus, Splits
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.jobs.folder import Files, listed
from babel_lens.jobs.job import Job
from babel_lens.jobs.journal import Journal
from babel_lens.jobs.storage import Folder
from babel_lens.lexicon.evidence import Evidence, LexiconHeader
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.lexicon.named import Named
from babel_lens.maths.algebra import standardising
from babel_lens.maths.kernels import linear
from babel_lens.maths.stats import derive_seed, false_discovery, generator, holm, p_value
from babel_lens.measure.readout import Readout
from babel_lens.naming.axes import axes_in_common, readable_mixing
from babel_lens.naming.survey import survey
from babel_lens.planning.plans import following, plan_for
from babel_lens.trials.adjudication import detectable
from babel_lens.trials.battery import Directions
from babel_lens.trials.procedure import Span, try_directions
from babel_lens.trials.texts import Texts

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
        self.runner, self.host, self.readout = runner, runner.host, Readout(runner)
        self.codec, self.recipe, self.settings, self.journal = codec, recipe, recipe.naming, journal
        self.regimes = list(splits)
        self.texts = Texts(runner, corpus, splits, recipe, journal)
        self.maps = {b: codec.boundaries[b].to(self.host.device) for b in boundaries}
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
        test = self.texts.gloss_test(boundary, samples, values, maps.write.T)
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
    bound: BoundCodec,
    corpus: Corpus,
    source: RecipeSource | None,
    out: Folder | None,
    boundaries: Boundaries,
) -> Lexicon:
    runner, host, codec = Runner(bound.model), bound.host, bound.codec
    recipe, splits = bound.recipe("naming", source), bound.splits(corpus)
    provenance = Provenance.of(host, recipe, corpus.name, splits, "naming")
    wanted = sorted(bound.choose(boundaries))

    def compute(journal: Journal) -> Named:
        ours = bound.named if bound.named and is_alike(bound.named) else None
        earlier = (None if out is None else stored(Path(out))) or ours
        if earlier and set(wanted) <= set(earlier.evidence):
            return earlier
        lacking = [b for b in wanted if not earlier or b not in earlier.evidence]
        ranks = {b: codec.boundaries[b].rank for b in lacking}
        with following(plan_for(["name"], runner, recipe, splits, ranks)):
            naming = Naming(runner, codec, corpus, splits, recipe, journal, lacking)
            named = Named.of(host, *naming.run(provenance))
        return earlier.grown(host, named) if earlier else named

    def is_alike(named: Named) -> bool:
        return same_inputs(provenance, named.header.provenance)

    def stored(folder: Path) -> Named | None:
        codec_files(folder, codec)
        if not (folder / "lexicon.json").exists():
            return None
        named = Named.load(host, folder)
        provenance.require_same(named.header.provenance, folder / "lexicon.json")
        return named

    def finished(folder: Path) -> Named | None:
        named = stored(folder)
        return named if named and set(wanted) <= set(named.evidence) else None

    def files(folder: Path, named: Named) -> Files:
        lacking = {name: data for name, data in codec.files().items() if name not in listed(folder)}
        return lacking | codec_files(folder, codec) | named.files(folder)

    inputs = codec.hash, job_key(host), provenance, wanted
    named = Job("name", inputs, compute, finished, files).run(out)
    if bound.named is None or bound.named.hash != named.hash:
        if bound.named:
            named.take_labels(bound.named)  # they may be unsaved
        bound.adopt(named)
    return bound.lexicon
