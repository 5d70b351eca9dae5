"""The speak test's results, and its three verdicts."""

from dataclasses import dataclass

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._maths.stats import LEVEL, Estimate
from babel_lens.codec.provenance import Provenance
from babel_lens.errors import BabelError
from babel_lens.paper.closure import TransplantCell
from babel_lens.paper.edit import EditResult, SampledResult

MARGIN = 0.15  # by which a transplant must beat noise, as in the paper
ARMS = ("codec", "noise", "unrelated", "pca", "random")


@dataclass(frozen=True)
class TextCell:
    """State -> text -> state, on a holdout."""

    regime: str
    boundary: int
    kl: Estimate
    floor: float  # the lower of the two


@dataclass(frozen=True)
class Abridgement:
    """What a gloss's text costs when rounded to `decimals`, and cut to its `strongest` channels."""

    decimals: int
    strongest: int | None
    kl: Estimate


@dataclass(frozen=True)
class SpeakTest(tables.Shown, storage.Stored):
    """Whether a lens can be spoken through. Print or plot it.

    `text` has the cost of rebuilding states from a gloss's text, `transplants` the share of the gap
    between two contexts that its channels close, and `edits` what pushing named channels does.
    """

    _kind = "speak"

    provenance: Provenance
    lexicon_hash: str
    boundary: int  # where the headline transplant and the abridgements are measured
    text: list[TextCell]
    abridgements: list[Abridgement]
    transplants: list[TransplantCell]
    edits: list[EditResult]
    sampled: list[SampledResult]

    def summary(self) -> dict[str, object]:
        bars = self.provenance.recipe["speak"]
        headline = next(cell for cell in self.transplants if cell.boundary == self.boundary)
        closure, passed = headline.codec.paper.mean, sum(c.kl.mean <= c.floor for c in self.text)
        steering = sum(edit.steers for edit in self.edits)
        return {
            "reconstruct": passed == len(self.text),
            "transplant": closure >= bars["closure"]
            and closure - headline.noise.paper.mean >= MARGIN,
            "edit": bool(self.edits) and steering >= bars["steering"] * len(self.edits),
            "cells_passed": passed,
            "closure": closure,
            "steering": steering,
            "beyond_echo": sum(edit.beyond_echo for edit in self.edits),
            "largest_in_row": sum(
                e.row[i] == max(map(abs, e.row)) for i, e in enumerate(self.edits)
            ),
            "seen_in_samples": sum(result.p <= LEVEL for result in self.sampled),
        }

    def to_frame(self, table: str = "transplants") -> tables.Frame:
        """A DataFrame with a row for each item of one `table`, named as its field is."""
        names = "text", "abridgements", "transplants", "edits", "sampled"
        if table not in names:
            raise BabelError(f"There is no table {table!r}. Choose from {', '.join(names)}.")
        return tables.frame(getattr(self, table))

    def plot(self, kind: str = "transplants") -> plots.Figure:
        """A figure of the `kind` "transplants", "edits", or "text" for the cost of going through
        it.
        """
        figures = {
            "transplants": self._plot_transplants,
            "edits": self._plot_edits,
            "text": self._plot_text,
        }
        return plots.choose(kind, figures)

    def _plot_transplants(self) -> plots.Figure:
        closures = [[getattr(cell, arm).pooled for arm in ARMS] for cell in self.transplants]
        return plots.heatmap(
            "Share of the gap between two contexts that a transplant closes",
            ("what is moved", ARMS),
            ("cell", [f"{cell.regime} b{cell.boundary}" for cell in self.transplants]),
            "pooled closure",
            [[closure.mean for closure in row] for row in closures],
            text=[[f"{closure.mean:.2f}" for closure in row] for row in closures],
            hover=[list(map(str, row)) for row in closures],
            limits=(-1, 1),
            row_height=30,
        )

    def _plot_edits(self) -> plots.Figure:
        names = [edit.channel for edit in self.edits]
        top = max((abs(value) for edit in self.edits for value in edit.row), default=1)
        return plots.heatmap(
            "What three sigmas of each channel do to each channel's tokens",
            ("tokens of", names),
            ("channel pushed", names),
            "logits",
            [edit.row for edit in self.edits],
            limits=(-top, top),
            row_height=15,
        ).update_layout(xaxis_tickangle=-90, xaxis_tickfont_size=10, yaxis_tickfont_size=10)

    def _plot_text(self) -> plots.Figure:
        series = {
            regime: [(c.boundary, c.kl.mean / c.floor) for c in self.text if c.regime == regime]
            for regime in self.provenance.splits
        }
        title = "The cost of rebuilding the state from a gloss's text"
        return plots.lines(title, "boundary", "KL / lower floor", series, levels={"floor": 1})

    def __rich__(self) -> tables.Group:
        figures = self.summary()
        one, two, three = (
            "PASS" if figures[k] else "FAIL" for k in ("reconstruct", "transplant", "edit")
        )
        verdicts = [
            f"1 reconstruct  {one}  {figures['cells_passed']} of {len(self.text)} cells are under "
            "both floors when rebuilt from text",
            f"2 transplant   {two}  closure {figures['closure']:.3f} at boundary {self.boundary}",
            f"3 edit         {three}  {figures['steering']} of {len(self.edits)} channels steer "
            f"their own vocabulary, {figures['beyond_echo']} beyond their echo",
        ]
        conditions = ("plain", "steered", "random")
        return tables.stack(
            tables.table(
                f"What abridging a gloss costs at boundary {self.boundary}",
                ["decimals", "channels kept", "KL in nats [95%]"],
                [[a.decimals, a.strongest or "all", a.kl] for a in self.abridgements],
            ),
            tables.table(
                "Share of the gap that a transplant closes",
                ["regime", "b", "codec, paper's statistic", "codec, pooled", *ARMS[1:]],
                [
                    [
                        c.regime,
                        c.boundary,
                        c.codec.paper,
                        c.codec.pooled,
                        *(getattr(c, a).pooled.mean for a in ARMS[1:]),
                    ]
                    for c in self.transplants
                ],
            ),
            tables.table(
                "Edits of three sigmas, in logits",
                ["channel", "response", "null 95%", "p", "echo", "KL", "steers", "beyond echo"],
                [
                    [
                        e.channel,
                        e.response,
                        e.null95,
                        e.p,
                        e.echo,
                        e.dose_kl[3],
                        "yes" * e.steers,
                        "yes" * e.beyond_echo,
                    ]
                    for e in self.edits
                ],
            ),
            tables.table(
                "Sampled text: share of tokens on the concept, then nats per token",
                ["channel", *conditions, "p", *conditions],
                [
                    [
                        s.channel,
                        *(s.concept_rate[c].mean for c in conditions),
                        s.p,
                        *(s.surprisal[c].mean for c in conditions),
                    ]
                    for s in self.sampled
                ],
            ),
            "\n".join(verdicts),
        )
