"""Naming a codec's channels, from text to lexicon."""

from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens.bound.codec import BoundCodec
from babel_lens.bound.files import holds_codec
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import Provenance
from babel_lens.host import Runner
from babel_lens.host.identity import job_key
from babel_lens.inputs.corpora import Corpus, Splits
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.jobs import workers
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
    ) -> None:
        self.runner, self.host, self.readout = runner, runner.host, Readout(runner)
        self.codec, self.recipe, self.settings, self.journal = codec, recipe, recipe.naming, journal
        self.regimes = list(splits)
        self.texts = Texts(runner, corpus, splits, recipe, journal)

    def read_text(self, name: str) -> dict[str, Tensor]:
        """Every boundary's coordinates on a text, without position 0."""
        parts = [part.to(self.host.device) for part in self.codec.boundaries]
        columns: list[list[Tensor]] = [[] for _ in parts]
        for batch in self.texts.batches(name):
            for column, part, state in zip(
                columns, parts, self.runner.record(batch).states, strict=True
            ):
                column.append(part.encode(self.host.centre(state[:, 1:])).flatten(0, 1).cpu())
        return {str(boundary): torch.cat(column) for boundary, column in enumerate(columns)}

    def coordinates_of(self, name: str) -> dict[str, Tensor]:
        return self.journal.tensors(name, partial(self.read_text, name))

    @cached_property
    def coordinates(self) -> dict[str, dict[str, Tensor]]:
        return {name: self.coordinates_of(name) for name in self.texts.rows}

    def run(self, provenance: Provenance) -> tuple[LexiconHeader, list[Evidence]]:
        journal, boundaries = self.journal, self.host.boundaries
        if workers.count() > 1:  # rather than let each read both texts for itself
            journal.share([partial(self.coordinates_of, name) for name in self.texts.rows], "texts")
        jobs = [partial(self.try_channels, b) for b in boundaries]
        results = journal.tensor_steps("channels", jobs, "channels")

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
        )
        return header, evidence

    def find_axes(self, boundary: int) -> dict[str, Tensor]:
        coordinates = self.coordinates["making"][str(boundary)]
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
        maps = self.codec.boundaries[boundary].rotate(axes["mixing"], axes["centre"])
        maps = maps.to(self.host.device)
        values = {
            name: linear(columns[str(boundary)] - axes["centre"], axes["mixing"])
            for name, columns in self.coordinates.items()
        }
        test = self.texts.gloss_test(boundary, values, maps.write.T)
        rng = generator(seed, "glosses", boundary)
        null = test.random_scores(self.settings.gloss_nulls, rng)
        controls = {
            "null": null.quantile(torch.linspace(0, 1, 101)),
            "control_p": p_value(test.random_scores(CONTROLS, rng), null),
            "planted_p": p_value(test.planted_scores(rng), null),
        }
        tested = Directions.of(self.readout, maps.write.T, maps.read)
        span, rng = Span(maps.write.T, maps.read, maps.mean), generator(seed, "battery", boundary)
        found = try_directions(self.texts, boundary, test, null, tested, span, self.settings, rng)
        return axes | controls | found


def name_channels(
    bound: BoundCodec, corpus: Corpus, source: RecipeSource | None, out: Folder | None
) -> Lexicon:
    runner, host, codec = Runner(bound.model), bound.host, bound.codec
    recipe, splits = bound.recipe("naming", source), bound.splits(corpus)
    provenance = Provenance.of(host, recipe, corpus.name, splits, "naming")

    def compute(journal: Journal) -> Named:
        naming = Naming(runner, codec, corpus, splits, recipe, journal)
        return Named.of(host, *naming.run(provenance))

    def finished(folder: Path) -> Named | None:
        holds_codec(folder, codec)
        if not (folder / "lexicon.json").exists():
            return None
        named = Named.load(host, folder)
        provenance.require_same(named.header.provenance, folder / "lexicon.json")
        return named

    def files(folder: Path, named: Named) -> Files:
        lacking = {name: data for name, data in codec.files().items() if name not in listed(folder)}
        return lacking | named.files(folder)

    named = Job("name", (codec.hash, job_key(host), provenance), compute, finished, files).run(out)
    if bound.named is None or bound.named.hash != named.hash:  # ours may have unsaved labels
        bound.adopt(named)
    return bound.lexicon
