"""Are an entity's order and role readable inside a decoder that sees only one vector?

The decoder reads each sentence teacher-forced, and then reads what it writes when it runs free.
"""

import random
import re
from collections.abc import Sequence
from itertools import permutations, product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, Literal, get_args

import torch
from autoencoder import PREFIX, Autoencoder
from forecasts import Halves, Recipe, forecast_table
from pydantic import Field
from sentences import FAMILIES, Sentence
from study import block_mean, command, markdown, publish
from tqdm.auto import tqdm

import babel_lens as bl
from babel_lens.extensions import Examples, Probe

LANGUAGE = "eng_Latn"
LABELS = "order", "role", "shuffled"
Span = Literal["before the names", "first name", "second name", "her name", "the sentence"]
SPANS = get_args(Span)
NAMED = 0.5  # the least share of free decodes that must hold both names


class DecoderRecipe(Recipe):
    model: Halves
    boundaries: list[int] = Field(min_length=1)
    families: int = Field(len(FAMILIES), ge=2, le=len(FAMILIES))
    spans: list[Span] = Field(list(SPANS), min_length=1)
    seed: int = 0


def places(sentence: Sentence, text: str) -> list[tuple[int, int]] | None:
    """The characters of her name and of his in a text, if each is there just once."""
    found = [list(re.finditer(rf"\b{name}\b", text)) for name in (sentence.her, sentence.him)]
    return [each[0].span() for each in found] if list(map(len, found)) == [1, 1] else None


def keeps_roles(sentence: Sentence, text: str) -> bool:
    """A change of voice keeps them. "by" between the names marks the passive."""
    if not (found := places(sentence, text)):
        return False
    (_, start), (end, _) = sorted(found)
    return ((found[0] < found[1]) != (" by " in text[start:end])) == sentence.she_acts


class Reading:
    """One family, as the decoder reads `texts` from the sentences' vectors."""

    def __init__(
        self, model: Autoencoder, said: Sequence[tuple[Sentence, str]], recipe: DecoderRecipe
    ) -> None:
        sentences, texts = zip(*said, strict=True)
        self.tokens = model.tokens(texts, LANGUAGE)
        vectors = model.encode([s.text for s in sentences], LANGUAGE)
        sites = {b: model.site(b) for b in recipe.boundaries}
        blocks = [b for b in sites if b < model.config.decoder_layers]
        patterns = {b: f"decoder_blocks.{b}.self_attn.hook_pattern" for b in blocks}
        seen = model.record(vectors, self.tokens, [*sites.values(), *patterns.values()])
        self.states, self.patterns = ({b: seen[n] for b, n in d.items()} for d in (sites, patterns))

        her, him, words = torch.zeros(3, *self.tokens.shape, dtype=torch.bool)
        encoded = model.tokenizer(list(texts), add_special_tokens=False)
        for row, case in enumerate(said):
            words[row, PREFIX : PREFIX + len(encoded.input_ids[row])] = True
            for span, (start, end) in zip((her, him), places(*case), strict=True):
                first, last = (PREFIX + encoded.char_to_token(row, at) for at in (start, end - 1))
                span[row, first : last + 1] = True
        leads = (her.int().argmax(1) < him.int().argmax(1))[:, None]
        first, second = torch.where(leads, her, him), torch.where(leads, him, her)
        before = torch.arange(first.shape[1]) == first.int().argmax(1, keepdim=True) - 1
        self.spans = dict(zip(SPANS, (before, first, second, her, words), strict=True))

        columns = [(s.pair, s.she_is_first, s.she_acts) for s in sentences]
        self.clusters, order, role = torch.tensor(columns).T
        # Each family has its own shuffle. A shared one would be a label that they all have.
        shuffle = random.Random(f"{recipe.seed} {texts[0]}").sample(range(len(role)), len(role))
        self.labels = dict(zip(LABELS, (order == 1, role == 1, role[shuffle] == 1), strict=True))


def probed(
    readings: Sequence[Reading], label: str, span: str, boundary: int, seed: int
) -> dict[str, Any]:
    """Over each ordered pair of families. A certificate is that of the weakest pair."""
    # All that a `Probe` needs of a bench: here it looks up the recorded states of some tokens.
    states = {reading.tokens: reading.states[boundary] for reading in readings}
    bench = SimpleNamespace(boundary=boundary, seed=seed, states=lambda rows, mask: states[rows])
    families = [Examples(r.tokens, r.spans[span], r.labels[label], r.clusters) for r in readings]
    probes = [Probe(label, *pair, rotation=True) for pair in permutations(families, 2)]
    found = [finding for probe in probes for finding in probe(bench)]
    notes = {key: [finding.notes[key] for finding in found] for key in found[0].notes}
    return {
        "auc": fmean(finding.value.mean for finding in found),
        "pairs": [finding.value for finding in found],
        "above_chance": sum(finding.value.low > 0.5 for finding in found),
    } | {
        key: None if "none" in values else (fmean if key == "ceiling" else max)(values)
        for key, values in notes.items()
    }


def attention(readings: Sequence[Reading], block: int) -> dict[str, Any]:
    """What the second name's tokens pay to the first name, and to the two tokens of the prefix."""
    paid, prefix, even, by_pair = [], [], [], []
    for reading in readings:
        first, second = (reading.spans[name].float() for name in ("first name", "second name"))
        second = second / second.sum(1, keepdim=True)
        pattern = torch.einsum("rhqk,rq->rhk", reading.patterns[block], second)
        paid.append(torch.einsum("rhk,rk->rh", pattern, first))
        prefix.append(pattern[..., :PREFIX].sum(-1))
        even.append(first.sum(1) * (second / (1 + torch.arange(second.shape[1]))).sum(1))
        by_pair += [paid[-1][reading.clusters == n].mean() for n in reading.clusters.unique()]
    return {
        "to the first name": block_mean(by_pair).to_dict(),
        "by head": torch.cat(paid).mean(0).tolist(),
        "strongest head": float(torch.cat(paid).mean(0).max()),
        "if even": float(torch.cat(even).mean()),
        "to the prefix": float(torch.cat(prefix).mean()),
    }


def measure(
    model: Autoencoder, said: Sequence[list[tuple[Sentence, str]]], recipe: DecoderRecipe
) -> dict[str, Any]:
    readings = [Reading(model, family, recipe) for family in said]
    probes = {
        f"{label} from {span}": {
            str(b): probed(readings, label, span, b, recipe.seed) for b in recipe.boundaries
        }
        for label, span in tqdm(list(product(LABELS, recipe.spans)))
    }
    return {
        "probes": probes,
        "attention": {str(b): attention(readings, b) for b in readings[0].patterns},
    }


def study(model: Autoencoder, recipe: DecoderRecipe) -> dict[str, Any]:
    """Free decodes are probed for their sources' labels. One that lacks a name is left out."""
    forced = [[(s, s.text) for s in family.sentences()] for family in FAMILIES[: recipe.families]]
    free = []
    for family in forced:
        sentences, texts = zip(*family, strict=True)
        decoded = model.decode(model.encode(texts, LANGUAGE), LANGUAGE, limit=32)
        free.append(list(zip(sentences, decoded, strict=True)))
    named = [[case for case in family if places(*case)] for family in free]
    cases = [case for family in free for case in family]
    decodes = {
        "word for word": fmean(sentence.text == text for sentence, text in cases),
        "both names": sum(map(len, named)) / len(cases),
        "roles kept": fmean(keeps_roles(*case) for case in cases),
    }
    results = {"free decodes": decodes, "teacher-forced": measure(model, forced, recipe)}
    enough = all(len(kept) >= NAMED * len(family) for kept, family in zip(named, free, strict=True))
    return results | {"free-running": measure(model, named, recipe) if enough else None}


def short(figure: float | None) -> str:
    return f"{figure:.2f}" if isinstance(figure, float) else str(figure).lower()


def tables(name: str, found: dict[str, Any] | None) -> str:
    if found is None:
        return f"## {name}\n\nToo few decodes hold both names, so the probes are withheld.\n\n"
    text = f"## {name}\n\n"
    for title, keys in {
        "AUC, ceiling, pairs above chance": ("auc", "ceiling", "above_chance"),
        "Least signal found, least angle": ("detectable", "detectable angle"),
    }.items():
        rows = []
        for subject, cells in found["probes"].items():
            figures = [[cell[key] for key in keys] for cell in cells.values()]
            rows.append([subject, *(", ".join(map(short, each)) for each in figures)])
        text += markdown([title, *(f"b{b}" for b in cells)], rows)
    paid = []
    for block, shares in found["attention"].items():
        mean, heads = bl.Estimate(**shares["to the first name"]), shares["by head"]
        heads = " ".join(map(short, heads))
        paid.append([block, mean, heads, shares["if even"], shares["to the prefix"]])
    names = ["Block", "Second name to first", "By head", "If even", "To the prefix"]
    return text + markdown(names, paid)


def main(recipe: Path, out: Path) -> None:
    """Run RECIPE, and write results and tables of its name to the folder OUT."""
    settings = DecoderRecipe.load(recipe)
    stamp, model = settings.stamp(), Autoencoder(settings.model.encoder, settings.model.decoder)
    results = study(model, settings)
    results["forecasts"] = settings.scored(results)
    text = markdown(["Free decodes", "Share"], list(results["free decodes"].items()))
    text += "".join(tables(name, results[name]) for name in ("teacher-forced", "free-running"))
    text += forecast_table(results["forecasts"])
    publish(out / f"{recipe.stem}.json", results, text, **stamp, weights=model.hash)


if __name__ == "__main__":
    command(main)
