"""An SAE beside the codecs and PCA, at one boundary."""

from dataclasses import dataclass
from typing import Literal

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._maths.stats import Estimate
from babel_lens.explain.kept import Kept
from babel_lens.findings import Findings
from babel_lens.sae.candidates import Tested


@dataclass(frozen=True)
class Contender:
    """An SAE, a codec or PCA: its size, its KL by regime, and how its directions `tested`."""

    name: str
    kind: Literal["SAE", "codec", "PCA"]
    parameters: int  # at this boundary
    active: dict[str, float]  # numbers read per token, by regime; an SAE's measured L0
    kl: dict[str, Estimate]
    tested: Tested | None = None


@dataclass(frozen=True)
class DarkShare:
    """How much of the first codec's dark remainder the dictionary carries, on the first regime."""

    energy: float  # 1 - the squared error of the SAE's dark part over that of the codec's guess
    kl: Estimate  # with the codec's channels and the SAE's dark part


@dataclass(frozen=True)
class Comparison(tables.Shown, storage.Stored):
    """An SAE, codecs and PCA as `contenders`, priced on the same tokens. Print or plot it."""

    _kind = "comparison"

    model: str
    site: str
    boundary: int
    inputs: str  # a hash of the SAE, the codecs, the text and the recipe
    versions: dict[str, str]
    tokens: dict[str, int]  # that were edited and counted
    floors: dict[str, float]  # the lower of the two, on these tokens
    contenders: list[Contender]  # the SAE, then the codecs, then PCA
    dark: DarkShare | None
    nearest: Findings | None  # latents for the first codec's channels that have no gloss
    kept: Kept | None = None  # what each keeps of the pairs, if any were given

    def sae_wins(self) -> list[str]:
        """Each measure on which the SAE beats a codec, or PCA, on the first regime."""
        regime, (sae, *others) = next(iter(self.floors)), self.contenders

        def merits(c: Contender) -> dict[str, float]:
            found = {
                "lower KL": -c.kl[regime].mean,
                "fewer active numbers": -round(c.active[regime]),
                "fewer parameters": -c.parameters,
            }
            if c.tested:
                counts = c.tested.summary()
                found["glosses that predict better"] = counts["median_score"]
                found["a larger share named"] = counts["named"] / counts["tested"]
                if pushed := counts["pushed"]:
                    found["more steering beyond the echo"] = counts["beyond_echo"] / pushed
            return found

        wins = []
        for measure, value in merits(sae).items():
            beaten = [c.name for c in others if merits(c).get(measure, value) < value]
            wins += [f"{measure} than {', '.join(beaten)}"] if beaten else []
        return wins

    def summary(self) -> dict[str, object]:
        tested = {c.name: c.tested.summary() for c in self.contenders if c.tested}
        return {"sae_wins": self.sae_wins(), "tested": tested}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each contender and regime."""
        return tables.frame(
            {"name": c.name, "kind": c.kind, "regime": regime, "parameters": c.parameters}
            | {"active": c.active[regime], "kl": kl, "floor": self.floors[regime]}
            for c in self.contenders
            for regime, kl in c.kl.items()
        )

    def plot(self, kind: str = "active") -> plots.Figure:
        """First-regime KL against size, of the `kind` "active" (per token) or "parameters"."""
        regime = next(iter(self.floors))
        rows = [
            {"series": "PCA" if c.kind == "PCA" else c.name, "kl": c.kl[regime]}
            | {"active": c.active[regime], "parameters": c.parameters / 1e6}
            for c in self.contenders
        ]
        axes = {"active": "active numbers per token", "parameters": "parameters, in millions"}
        title, floor = f"{self.model} at {self.site}, on {regime}", {"floor": self.floors[regime]}
        chart = tables.Chart(
            title, kind, ["kl"], "KL in nats", "series", floor, log_x=True, log_y=True
        )
        view = tables.View(title, rows, axes, chart=chart)
        return plots.choose(kind, dict.fromkeys(axes, view.plot))

    def _view(self) -> tables.View:
        regime = next(iter(self.floors))
        prices: list[dict[str, object]] = [
            {"": c.name, "active": f"{c.active[regime]:.1f}", "parameters": f"{c.parameters:,}"}
            | {f"KL on {name}": kl for name, kl in c.kl.items()}
            for c in self.contenders
        ]
        prices.append({"": "floor", **{f"KL on {name}": kl for name, kl in self.floors.items()}})
        tested = [{"": c.name, **c.tested.summary()} for c in self.contenders if c.tested]
        wins = [f"The SAE has {win}." for win in self.sae_wins()] or ["The SAE wins on no measure."]
        notes = [
            *wins,
            "A codec also uses the token's identity. An SAE also says which latents are on.",
        ]
        if self.dark:
            notes.append(
                f"The dictionary carries {self.dark.energy:.0%} of the dark remainder of "
                f"{self.contenders[1].name}, which with it costs {self.dark.kl}."
            )
        if self.site.endswith("mid"):
            notes.append(f"The SAE is inside a block; the others are at boundary {self.boundary}.")
        if self.nearest:
            counts = self.nearest.summary()
            notes.append(
                f"A latent names {counts['significant']} of its {counts['findings']} channels "
                "that have no gloss. See `.nearest`."
            )
        sample = tables.View("A random sample of each one's directions", tested)
        more: list[tables.RenderableType] = [sample, self.kept] if self.kept else [sample]
        return tables.View(f"{self.model} at {self.site}", prices, notes=notes, more=more)
