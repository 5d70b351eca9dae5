"""How much text does one vector hold, in each language?

An item is some consecutive rows, joined. It is encoded, decoded greedily, and scored by chrF.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from autoencoder import Autoencoder
from forecasts import Halves, Recipe, forecast_table
from pydantic import Field, PositiveInt
from sacrebleu import CHRF
from study import command, markdown, publish, sha256
from tqdm.auto import tqdm

import babel_lens as bl

KNEE = 0.8  # of the score for one row
PUNCTUATION = str.maketrans("。、،؛؟“”„«»「」『』‘’–—・", '.,,;?"""""""""\'\'--·')  # noqa: RUF001

Rows = dict[str, list[str]]  # by language; the first is the pivot
Scores = dict[str, np.ndarray]  # each item's chrF, by decode


class CapacityRecipe(Recipe):
    models: dict[str, Halves] = Field(min_length=1)
    files: list[str] = Field(min_length=2)  # named for their languages, the pivot first
    counts: list[PositiveInt] = Field([1, 2, 3, 4, 6, 8])  # rows in an item; 1 is always run
    items: int = Field(64, ge=2)
    max_tokens: PositiveInt = 512


def read_rows(paths: Sequence[Path]) -> Rows:
    """One file for each language, with one row on each line."""
    rows = {}
    for path in paths:
        try:
            lines = [line.strip() for line in path.read_text("utf-8-sig").rstrip().split("\n")]
        except UnicodeError:
            raise bl.BabelError(f"{path} is not UTF-8. Save it as that.") from None
        if "" in lines:
            raise bl.BabelError(f"Line {lines.index('') + 1} of {path} is empty.")
        if path.stem in rows:
            raise bl.BabelError(f"{path} is a second file for the language {path.stem}.")
        rows[path.stem], expected = lines, len(rows.get(paths[0].stem, lines))
        if len(lines) != expected:
            raise bl.BabelError(
                f"{path} has {len(lines)} rows and {paths[0]} has {expected}. Make them parallel."
            )
    return rows


def normalised(text: str) -> str:
    """With each script's stops, commas and quotes as their ASCII kin."""
    return unicodedata.normalize("NFKC", text).translate(PUNCTUATION)


def chrf(decoded: Sequence[str], references: Sequence[str]) -> np.ndarray:
    metric, pairs = CHRF(), zip(decoded, references, strict=True)
    return np.array([metric.sentence_score(text, [reference]).score for text, reference in pairs])


def knee(counts: Sequence[int], curve: Sequence[float]) -> float:
    """Where the curve first falls below 0.8 of its start, interpolated in log count, or inf."""
    bar = KNEE * curve[0]
    for n, score in enumerate(curve):
        if score < bar:
            share = (curve[n - 1] - bar) / (curve[n - 1] - score)
            return counts[n - 1] * (counts[n] / counts[n - 1]) ** share
    return np.inf


def knee_interval(scores: dict[int, Scores], decode: str, unit: float = 1) -> dict[str, Any]:
    """Resamples each count's items. None stands for a knee beyond the largest count."""
    rng, counts, items = np.random.default_rng(0), [*scores], [s[decode] for s in scores.values()]
    curves = np.stack([rng.choice(s, (2000, len(s))).mean(1) for s in items], 1)
    low, high = np.quantile([knee(counts, c) for c in curves], [0.025, 0.975], method="nearest")
    found = {"mean": knee(counts, [s.mean() for s in items]), "low": low, "high": high}
    return {name: float(unit * end) if end < np.inf else None for name, end in found.items()}


class Trial:
    """A model on parallel rows. The first are scored, and spare ones give the languages' means."""

    def __init__(self, model: Autoencoder, rows: Rows, recipe: CapacityRecipe) -> None:
        self.model, self.rows, self.recipe, self.pivot = model, rows, recipe, next(iter(rows))
        self.counts = sorted({1, *recipe.counts})
        stride, total = self.counts[-1], len(rows[self.pivot])
        if total < (needed := (recipe.items + 1) * stride):
            raise bl.BabelError(f"This recipe needs {needed} rows, not {total}.")
        starts = range(0, total - stride + 1, stride)[: 2 * recipe.items]
        parts = starts[: recipe.items], starts[recipe.items :]
        self.texts, self.spare = ({c: self.joined(part, c) for c in self.counts} for part in parts)
        longest = zip((self.texts[stride], self.spare[stride]), parts, strict=True)
        self.lost = max(1 - len(kept[self.pivot]) / len(part) for kept, part in longest)
        self.scores = cache(self.decode_and_score)  # the gates and the curves share some

    def joined(self, starts: range, count: int) -> Rows:
        """An item that is too long in one language is left out in all, so they stay parallel."""
        items = {k: [" ".join(v[s : s + count]) for s in starts] for k, v in self.rows.items()}
        lengths = [list(map(len, self.model.pieces(texts))) for texts in items.values()]
        fits = np.flatnonzero(np.max(lengths, 0) + 2 <= self.recipe.max_tokens)
        return {language: [texts[n] for n in fits] for language, texts in items.items()}

    def decode(self, vectors: torch.Tensor, language: str, count: int) -> list[str]:
        """A decode that runs on is cut well past the longest item, and scored as it is."""
        longest = max(map(len, self.model.pieces(self.texts[count][language])))
        return self.model.decode(vectors, language, limit=8 + longest * 3 // 2)

    def decode_and_score(self, language: str, count: int) -> Scores:
        """The round trip, then decodes between the language and the pivot, scored against both."""
        pair, items = (language, self.pivot), self.texts[count]
        texts = items[language]
        own = self.model.encode(texts, language)
        decoded = self.decode(own, language, count)
        scores = {
            "plain": chrf(decoded, texts),
            "normalised": chrf([*map(normalised, decoded)], [*map(normalised, texts)]),
            "against another item": chrf(decoded, texts[1:] + texts[:1]),
        }
        if language == self.pivot:
            return scores
        own_mean, pivot_mean = (self.model.encode(self.spare[count][k], k).mean(0) for k in pair)
        offset = own_mean - pivot_mean
        for name, vectors, spoken in [
            ("wrong token", own, self.pivot),
            ("centred", own - offset, self.pivot),
            ("centred, own token", own - offset, language),
            ("added offset", self.model.encode(items[self.pivot], self.pivot) + offset, self.pivot),
        ]:
            decoded = self.decode(vectors, spoken, count)
            scores[f"{name}, against own"] = chrf(decoded, texts)
            scores[f"{name}, against pivot"] = chrf(decoded, items[self.pivot])
        return scores

    def gates(self) -> dict[str, dict[str, Any]]:
        """If too many items are left out, the four that need the model are not tried."""
        gates = {"share left out": gate(self.lost, most=0.5)}
        if not gates["share left out"]["passed"]:
            return gates
        vectors = [self.model.encode(texts, language) for language, texts in self.texts[1].items()]
        pivot, *others = (F.normalize(v, dim=1) for v in vectors)
        nearest = torch.stack([(pivot @ other.T).argmax(1) for other in others])
        retrieval = float((nearest == torch.arange(len(pivot))).float().mean(1).min())
        norms = [float(v.norm(dim=1).mean()) for v in vectors]
        first, last = (self.scores(self.pivot, c)["plain"].mean() for c in (1, self.counts[-1]))
        return gates | {
            "retrieval": gate(retrieval, least=0.8),
            "chrF of one row": gate(float(first), least=70),
            "drop": gate(float(first - last), least=5),
            "ratio of norms": gate(max(norms) / min(norms), most=5),
        }

    def measure(self, language: str) -> dict[str, Any]:
        scores = {count: self.scores(language, count) for count in self.counts}
        per_row = float(np.mean([len(ids) for ids in self.model.pieces(self.rows[language])]))
        knees = {
            "rows": knee_interval(scores, "plain"),
            "tokens": knee_interval(scores, "plain", per_row),
            "rows, normalised": knee_interval(scores, "normalised"),
        }
        curves = {k: {str(c): float(s[k].mean()) for c, s in scores.items()} for k in scores[1]}
        return {"tokens_per_row": per_row, "knee": knees, "chrf": curves}

    def run(self) -> dict[str, Any]:
        """A failed gate withholds the knees and the curves."""
        left_out = {c: self.recipe.items - len(self.texts[c][self.pivot]) for c in self.counts}
        gates = self.gates()
        passed = all(found["passed"] for found in gates.values())
        languages = {k: self.measure(k) for k in tqdm(self.rows)} if passed else {}
        result = {"weights": self.model.hash, "left_out": left_out, "gates": gates}
        return result | {"passed": passed, "languages": languages}


def gate(value: float, least: float = -np.inf, most: float = np.inf) -> dict[str, Any]:
    bar = f"at least {least}" if most == np.inf else f"at most {most}"
    return {"value": value, "bar": bar, "passed": least <= value <= most}


def shown(end: float | None) -> str:
    return "beyond" if end is None else f"{end:.2f}"


def tables(name: str, result: dict[str, Any]) -> str:
    gates = [[key, *found.values()] for key, found in result["gates"].items()]
    text = f"## {name}\n\n" + markdown(["Gate", "Value", "Bar", "Passed"], gates)
    if not result["passed"]:
        return text + "A gate failed, so the knees are withheld.\n\n"
    knees, curves = [], []
    for language, found in result["languages"].items():
        ends = (map(shown, each.values()) for each in found["knee"].values())
        knees.append([language, *("{} [{}, {}]".format(*each) for each in ends)])
        for decode, curve in found["chrf"].items():
            curves.append([language, decode, *(f"{score:.1f}" for score in curve.values())])
    text += markdown(["Language", "Knee in rows", "In tokens", "In rows, normalised"], knees)
    return text + markdown(["Language", "chrF, by rows in an item", *result["left_out"]], curves)


def main(recipe: Path, out: Path) -> None:
    """Run RECIPE, and write results and tables of its name to the folder OUT."""
    settings = CapacityRecipe.load(recipe)
    stamp, rows = settings.stamp(), read_rows([*map(Path, settings.files)])
    models = {
        name: Trial(Autoencoder(halves.encoder, halves.decoder), rows, settings).run()
        for name, halves in settings.models.items()
    }
    scored = settings.scored(models)
    text = "".join(map(tables, models, models.values())) + forecast_table(scored)
    hashes = {language: sha256("\n".join(lines))[:16] for language, lines in rows.items()}
    results = {"models": models, "forecasts": scored}
    publish(out / f"{recipe.stem}.json", results, text, **stamp, rows=hashes)


if __name__ == "__main__":
    command(main)
