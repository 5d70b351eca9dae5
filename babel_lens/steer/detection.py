"""How much of a concept each token of a text has."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from rich.table import Table
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._model import LanguageModel, Prompts
from babel_lens.data.texts import OPENINGS, padded, windows
from babel_lens.errors import BabelError


@dataclass(frozen=True)
class Detection(tables.Shown):
    """`scores` are in standard deviations of neutral text's. Position 0 is given a score of 0."""

    concept: str
    tokens: list[str]
    scores: Float[Tensor, "pos"]

    def to_dict(self) -> dict[str, Any]:
        """The concept's name, the tokens and their scores, as data that `json.dumps` takes."""
        return {"concept": self.concept, "tokens": self.tokens, "scores": self.scores.tolist()}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each token."""
        scores = self.scores.tolist()
        return tables.Frame({"position": range(len(scores)), "token": self.tokens, "score": scores})

    def plot(self) -> plots.Figure:
        """The scores, as one row of colours."""
        limit = max(1, float(self.scores.abs().max()))
        axes = ("token", self.tokens), ("", [self.concept])
        return plots.heatmap(
            self.concept, *axes, "sigmas", [self.scores.tolist()], limits=(-limit, limit)
        )

    def __rich__(self) -> Table:
        rows = zip(map(repr, self.tokens), self.scores.tolist(), strict=True)
        return tables.table(self.concept, ["token", "score"], rows)


def detect(lm: LanguageModel, name: str, boundary: int, vector: Tensor, text: Prompts) -> Detection:
    def along(tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return (lm.observe(lm.tokens(tokens), mask, boundary)[1][boundary] @ vector).cpu()

    tokens, _ = lm.batch(text)
    if len(tokens) > 1:
        raise BabelError("Give one text, or one row of token ids.")
    rows, mask = padded(list(windows(lm, OPENINGS[::2])))
    neutral = along(rows, mask)[:, 1:][mask[:, 1:]]
    scores = (along(tokens)[0] - neutral.mean()) / neutral.std()
    scores[0] = 0
    return Detection(name, lm.spell(tokens[0].tolist()), scores)
