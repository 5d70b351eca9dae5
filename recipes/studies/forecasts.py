"""A study's recipe: its settings and its forecasts, fixed and hashed before the run."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError
from study import markdown, sha256

import babel_lens as bl


class Settings(BaseModel, frozen=True, extra="forbid"):
    """A misspelt key is refused."""


class Halves(Settings):
    encoder: str  # a hub name or a folder
    decoder: str


class Forecast(Settings):
    """It comes true if `figure` is above `above`. Each is a number, or keys into the results."""

    claim: str
    probability: float = Field(ge=0, le=1)
    figure: float | list[str]
    above: float | list[str]

    def outcome(self, results: Mapping[str, Any]) -> bool | None:
        """None if the results lack a figure, as when a failed gate withheld it."""
        sides = []
        for side in (self.figure, self.above):
            value: Any = results if isinstance(side, list) else side
            for key in side if isinstance(side, list) else []:
                value = value.get(key) if isinstance(value, Mapping) else None
            sides.append(value)
        known = all(isinstance(side, int | float) for side in sides)
        return bool(sides[0] > sides[1]) if known else None


class Recipe(Settings):
    forecasts: list[Forecast] = []

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(**tomllib.loads(path.read_text("utf-8-sig")))
        except (UnicodeError, tomllib.TOMLDecodeError, ValidationError) as error:
            raise bl.BabelError(f"{path} is not a recipe of this study: {error}") from None

    def stamp(self) -> dict[str, object]:
        """Take it before the run. Comments and line endings do not change the hash."""
        return {"recipe": self.model_dump(), "recipe_hash": sha256(self.model_dump_json())[:16]}

    def scored(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Each outcome, and the mean Brier score: 0 is perfect, and always saying 0.5 gets 0.25."""
        rows = [
            {"claim": f.claim, "probability": f.probability, "outcome": f.outcome(results)}
            for f in self.forecasts
        ]
        errors = [(r["probability"] - r["outcome"]) ** 2 for r in rows if r["outcome"] is not None]
        return {"outcomes": rows, "brier": fmean(errors) if errors else None}


def forecast_table(scored: Mapping[str, Any]) -> str:
    rows = [[*row.values()] for row in scored["outcomes"]]
    rows.append(["Mean Brier score", "", scored["brier"]])
    return "## Forecasts\n\n" + markdown(["Claim", "Probability", "Outcome"], rows, "no figure")
