"""Naming a codec's channels, from text to lexicon."""

from functools import cached_property, partial

import torch
from torch import Tensor

from babel_lens import workers
from babel_lens.boundary import BoundaryCodec
from babel_lens.codec import Codec, Provenance
from babel_lens.corpora import Corpus, Splits
from babel_lens.host import Runner
from babel_lens.host.kernels import linear
from babel_lens.journal import Journal
from babel_lens.lexicon import adjudication
from babel_lens.lexicon.adjudication import random_directions, rank_p
from babel_lens.lexicon.axes import axes_in_common, readable_mixing, standardising
from babel_lens.lexicon.battery import Battery, Probes
from babel_lens.lexicon.evidence import Evidence, LexiconHeader
from babel_lens.lexicon.glossing import LISTS
from babel_lens.lexicon.texts import Texts
from babel_lens.readout import Readout
from babel_lens.recipe import Recipe
from babel_lens.stats import derive_seed, generator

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
        jobs = [partial(self.gloss, b) for b in boundaries]
        results = journal.tensor_steps("glosses", jobs, "glosses")
        jobs = [partial(self.run_battery, b, results[b]) for b in boundaries]
        for result, pushes in zip(
            results, journal.tensor_steps("battery", jobs, "battery"), strict=True
        ):
            result |= pushes

        q, p = self.settings.q, torch.cat([result["p"] for result in results])
        adjusted = adjudication.false_discovery(p)
        # The p-value that one more discovery would have needed.
        cutoff = q * (int((adjusted <= q).sum()) + 1) / len(p)
        evidence = []
        for result, q_values in zip(
            results, adjusted.split([len(r["p"]) for r in results]), strict=True
        ):
            result |= {
                "q": q_values,
                "holm": adjudication.holm(result["p"], q),
                "detectable": adjudication.detectable(result["planted_p"], cutoff),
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

    def gloss(self, boundary: int) -> dict[str, Tensor]:
        axes = self.find_axes(boundary)
        return axes | self.test_glosses(boundary, axes)

    def find_axes(self, boundary: int) -> dict[str, Tensor]:
        """A paper codec keeps its own axes: they are the objects that its claims are about."""
        coordinates = self.coordinates["making"][str(boundary)]
        centre = coordinates.mean(0)
        if self.codec.construction:
            mixing = standardising(coordinates - centre)
            return {"mixing": mixing, "centre": centre, "recovered": torch.tensor(len(mixing))}
        seeds = [derive_seed(self.recipe.seed, "axes", run) for run in range(2)]
        mixing, other = (readable_mixing(coordinates - centre, seed) for seed in seeds)
        return {
            "mixing": mixing,
            "centre": centre,
            "recovered": torch.tensor(axes_in_common(mixing, other)),
        }

    def rotated(self, boundary: int, axes: dict[str, Tensor]) -> BoundaryCodec:
        return (
            self.codec.boundaries[boundary]
            .rotate(axes["mixing"], axes["centre"])
            .to(self.host.device)
        )

    def test_glosses(self, boundary: int, axes: dict[str, Tensor]) -> dict[str, Tensor]:
        values = {
            name: linear(columns[str(boundary)] - axes["centre"], axes["mixing"])
            for name, columns in self.coordinates.items()
        }
        test = self.texts.gloss_test(boundary, values, self.rotated(boundary, axes).write.T)
        rng = generator(self.recipe.seed, "glosses", boundary)
        channels = torch.eye(len(test.effects))
        null, score = test.random_scores(self.settings.gloss_nulls, rng), test.scores(channels)
        glosses = test.glosses(channels)
        return {
            "tokens": self.texts.tokens_of(glosses).int(),
            "weights": glosses.weights.unflatten(1, (len(LISTS), -1)),
            "shares": glosses.shares(test.making.along(channels)),
            "score": score,
            "null": null.quantile(torch.linspace(0, 1, 101)),
            "p": rank_p(score, null),
            "control_p": rank_p(test.random_scores(CONTROLS, rng), null),
            "planted_p": rank_p(test.planted_scores(rng), null),
        }

    def run_battery(self, boundary: int, axes: dict[str, Tensor]) -> dict[str, Tensor]:
        codec = self.rotated(boundary, axes)
        rng = generator(self.recipe.seed, "battery", boundary)
        probes = Probes.of(self.readout, codec.write.T, codec.read)
        outcomes = []
        for (
            bank
        ) in self.texts.banks:  # each regime has its own nulls, so that they are separate tests
            mix = random_directions(self.settings.push_nulls, codec.rank, rng).to(codec.read)
            nulls = Probes.of(self.readout, mix @ codec.write.T, mix @ codec.read)
            battery = Battery(
                self.readout, bank, boundary, codec.mean, snap=self.settings.push == "snap"
            )
            outcomes.append(vars(battery.run(probes, nulls)))
        return {
            f"push_{key}": torch.stack([o[key] for o in outcomes], 1).cpu() for key in outcomes[0]
        }
