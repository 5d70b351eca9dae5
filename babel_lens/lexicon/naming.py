"""Naming a codec's channels, from text to lexicon."""

from functools import cached_property, partial

import torch
from torch import Tensor

from babel_lens.codec import BoundaryCodec, Codec, Provenance
from babel_lens.corpora import Corpus, Repetition, Splits, spread
from babel_lens.errors import BabelError
from babel_lens.fitting.mix import gather_sources
from babel_lens.host import Runner
from babel_lens.host.kernels import linear
from babel_lens.host.runner import CHUNK_TOKENS
from babel_lens.journal import Journal
from babel_lens.lexicon import adjudication
from babel_lens.lexicon.adjudication import GlossTest, random_directions, rank_p
from babel_lens.lexicon.axes import axes_in_common, readable_mixing
from babel_lens.lexicon.battery import Battery, Probes
from babel_lens.lexicon.evidence import Evidence, LexiconHeader
from babel_lens.lexicon.glossing import CHUNK, LISTS, Cues, Sample, common_tokens
from babel_lens.lexicon.pushes import Bank, Pushes
from babel_lens.progress import track
from babel_lens.readout import Readout
from babel_lens.recipe import Recipe
from babel_lens.stats import derive_seed, generator

CONTROLS = 200
EFFECT_SITES = 3  # per context
SKEW_ROWS = 16_384
MIN_WORDS = 20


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
        self.texts = self.choose_texts(corpus, splits)
        self.vocabulary = common_tokens(self.texts["making"])
        if len(self.vocabulary) < MIN_WORDS:
            raise BabelError("Too few tokens recur in this text to name anything. Use more text.")
        # A quarter of a block holds two periods of the repetition regime.
        self.banks = [
            Bank(runner, spread(split.fit, self.settings.sites)[:, : recipe.splits.block // 4])
            for split in splits.values()
        ]

    def choose_texts(self, corpus: Corpus, splits: dict[str, Splits]) -> dict[str, list[Tensor]]:
        """The first two thirds of each source make glosses, and the last third tests them."""
        random = [isinstance(regime, Repetition) for regime in corpus.regimes.values()]
        sources = gather_sources(self.host, splits, self.recipe, self.journal)
        sources = [s for s in sources if s.regime is None or not random[s.regime]]
        texts: dict[str, list[Tensor]] = {"making": [], "unseen": []}
        for name, budget in [
            ("making", self.settings.tokens),
            ("unseen", self.settings.tokens * 2 // 3),
        ]:
            left = budget
            for source in reversed(sources):  # the first regime makes up what the others lack
                rows = source.rows
                if not source.running:
                    rows = rows[torch.randperm(len(rows), generator=generator(self.recipe.seed))]
                cut = 2 * len(rows) // 3
                wanted = left if source is sources[0] else int(budget * source.share)
                part = spread(
                    rows[:cut] if name == "making" else rows[cut:], max(1, wanted // rows.shape[1])
                )
                texts[name] += [part] if len(part) else []
                left -= part.numel()
        return texts

    def read_text(self, name: str) -> dict[str, Tensor]:
        """Every boundary's coordinates on a text, without position 0."""
        parts = [part.to(self.host.device) for part in self.codec.boundaries]
        batches = [
            b
            for rows in self.texts[name]
            for b in rows.split(max(1, CHUNK_TOKENS // rows.shape[1]))
        ]
        columns: list[list[Tensor]] = [[] for _ in parts]
        for batch in track(batches, f"reading the {name} text"):
            for column, part, state in zip(
                columns, parts, self.runner.record(batch).states, strict=True
            ):
                column.append(part.encode(self.host.centre(state[:, 1:])).flatten(0, 1).cpu())
        return {str(boundary): torch.cat(column) for boundary, column in enumerate(columns)}

    @cached_property
    def coordinates(self) -> dict[str, dict[str, Tensor]]:
        return {n: self.journal.tensors(n, partial(self.read_text, n)) for n in self.texts}

    @cached_property
    def cues(self) -> dict[str, Cues]:
        return {name: Cues(rows, self.vocabulary) for name, rows in self.texts.items()}

    def run(self, provenance: Provenance) -> tuple[LexiconHeader, list[Evidence]]:
        results = []
        for b in track(self.host.boundaries, "glosses"):
            result = self.journal.tensors(f"axes-{b}", partial(self.find_axes, b))
            results.append(
                result | self.journal.tensors(f"glosses-{b}", partial(self.test_glosses, b, result))
            )
        for b in track(self.host.boundaries, "battery"):
            results[b] |= self.journal.tensors(
                f"battery-{b}", partial(self.run_battery, b, results[b])
            )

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
                name: sum(rows.numel() for rows in text) for name, text in self.texts.items()
            },
            axes_recovered=[int(result["recovered"]) for result in results],
            controls=CONTROLS,
            controls_passed=[int((result["control_p"] <= 0.05).sum()) for result in results],
        )
        return header, evidence

    def find_axes(self, boundary: int) -> dict[str, Tensor]:
        coordinates = self.coordinates["making"][str(boundary)]
        centre = coordinates.mean(0)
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
        some = spread(values["making"], SKEW_ROWS)
        test = GlossTest(
            making=Sample(self.cues["making"], values["making"]),
            unseen=Sample(self.cues["unseen"], values["unseen"]),
            effects=self.effects(boundary, self.rotated(boundary, axes)),
            third_moment=lambda d: torch.cat(
                [linear(c, some).pow(3).sum(1) for c in d.split(CHUNK)]
            ),
        )
        rng, channels = (
            generator(self.recipe.seed, "glosses", boundary),
            torch.eye(len(test.effects)),
        )
        null, score = test.random_scores(self.settings.gloss_nulls, rng), test.scores(channels)
        glosses = test.glosses(channels)
        return {
            "tokens": self.vocabulary[glosses.cues % len(self.vocabulary)]
            .unflatten(1, (len(LISTS), -1))
            .int(),
            "weights": glosses.weights.unflatten(1, (len(LISTS), -1)),
            "shares": glosses.shares(test.making.along(channels)),
            "score": score,
            "null": null.quantile(torch.linspace(0, 1, 101)),
            "p": rank_p(score, null),
            "control_p": rank_p(test.random_scores(CONTROLS, rng), null),
            "planted_p": rank_p(test.planted_scores(rng), null),
        }

    def effects(self, boundary: int, codec: BoundaryCodec) -> Tensor:
        """What one sigma of each channel does to the common tokens' logits, at ordinary sites."""
        bank, lengths = self.banks[0], codec.write.norm(dim=0)
        contexts, width = bank.trace.tokens.shape
        rng, total = generator(self.recipe.seed, "effects"), torch.zeros_like(codec.read)
        for position in torch.randint(1, width, (EFFECT_SITES, contexts, 1), generator=rng):
            for sign in (1, -1):
                amount = sign * lengths.expand(contexts, -1)
                pushes = Pushes(
                    (codec.write / lengths).T, position.to(lengths.device).expand_as(amount), amount
                )
                for part in bank.batches(codec.rank):
                    total[part] += sign * self.readout.norm(
                        bank.run(boundary, pushes[part])[-1]
                    ).mean(0)
        return linear(total / (2 * EFFECT_SITES), self.readout.rows[self.vocabulary]).cpu()

    def run_battery(self, boundary: int, axes: dict[str, Tensor]) -> dict[str, Tensor]:
        codec = self.rotated(boundary, axes)
        rng = generator(self.recipe.seed, "battery", boundary)
        probes = Probes.of(self.readout, codec.write.T, codec.read)
        outcomes = []
        for bank in self.banks:  # each regime has its own nulls, so that they are separate tests
            mix = random_directions(self.settings.push_nulls, codec.rank, rng).to(codec.read)
            nulls = Probes.of(self.readout, mix @ codec.write.T, mix @ codec.read)
            battery = Battery(
                self.readout, bank, boundary, codec.mean, snap=self.settings.push == "snap"
            )
            outcomes.append(vars(battery.run(probes, nulls)))
        return {
            f"push_{key}": torch.stack([o[key] for o in outcomes], 1).cpu() for key in outcomes[0]
        }
