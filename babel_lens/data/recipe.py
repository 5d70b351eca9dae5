"""A recipe is the pre-registration: budgets, splits, seeds and bars, fixed before any result."""

import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from babel_lens._jobs.storage import Folder, path_of, shipped
from babel_lens.data.textfiles import read_text
from babel_lens.errors import BabelError

RecipeSource = Folder | Mapping[str, Any]
Share = Annotated[float, Field(ge=0, le=1)]
Margin = Annotated[float, Field(gt=0, le=1)]
# Every budget has a ceiling far above any real use, so that a slip of the keys is refused at once.
MOST_TOKENS = 100_000_000
Tokens = Annotated[int, Field(gt=0, le=MOST_TOKENS)]
Count = Annotated[int, Field(gt=0, le=100_000)]
CountOrZero = Annotated[int, Field(ge=0, le=100_000)]
Nulls = Annotated[int, Field(ge=19, le=1_000_000)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class SplitSettings(Section):
    block: Annotated[int, Field(ge=16)]
    validation: Count
    holdout: Count
    bos: bool | None = None  # `fit` decides by the model. A stored recipe without it had none.

    @property
    def tokens_needed(self) -> int:
        """What is held out may be at most half of a regime."""
        return 2 * (self.validation + self.holdout) * self.block


class FloorSettings(Section):
    anchor: PositiveFloat
    tolerance: Annotated[float, Field(ge=0.001, lt=1)]
    draws: Count


class MixSettings(Section):
    others: Annotated[float, Field(gt=0, lt=1)]
    sampled: Share
    builtin: Share
    openings: tuple[Annotated[str, Field(min_length=1)], ...]

    @model_validator(mode="after")
    def _leave_room(self) -> Self:
        if self.others + self.sampled + self.builtin >= 1:
            raise ValueError("the shares must add up to less than 1")
        return self


class BasisSettings(Section):
    tokens: Tokens
    ridge: PositiveFloat
    damping: PositiveFloat


class RefineSettings(Section):
    steps: CountOrZero
    tokens: Tokens
    rate: Annotated[float, Field(ge=0)]

    @model_validator(mode="after")
    def _stay_in_reach(self) -> Self:
        if self.steps * self.tokens > MOST_TOKENS:
            raise ValueError(f"steps times tokens must be at most {MOST_TOKENS:,}")
        return self


class RankSettings(Section):
    step: Count
    least: Share
    first_margin: Margin
    last_margin: Margin


class PaperSettings(Section):
    width: Count
    depth: Count
    core: Count
    doors: Count
    corridor: Count
    small_fold: Count
    fold: Count
    core_door: Count
    rung_source: CountOrZero
    rungs: tuple[Count, ...]
    rung_tokens: Tokens

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.core + self.doors + self.corridor + self.fold >= self.width:
            raise ValueError("core, doors, corridor and fold must add up to less than width")
        if self.small_fold > self.fold or not self.core <= self.core_door <= self.width:
            raise ValueError("small_fold must not exceed fold, nor core exceed core_door")
        if not all(self.rung_source < boundary <= self.depth for boundary in self.rungs):
            raise ValueError("rungs must come after rung_source, and no later than depth")
        return self


class NamingSettings(Section):
    tokens: Tokens
    q: Annotated[float, Field(gt=0, lt=1)]
    gloss_nulls: Nulls
    push_nulls: Nulls
    sites: Annotated[int, Field(ge=2, le=100_000)]
    push: Literal["boundary", "snap"]
    power: Annotated[float, Field(gt=0, lt=1)]


class SpeakSettings(Section):
    decimals: Annotated[int, Field(ge=0, le=6)]
    closure: Share
    channels: Count
    steering: Share
    nulls: Nulls
    sampled_channels: CountOrZero


class Recipe(Section):
    """recipes/compact.toml explains each key. It also supplies those that a recipe leaves out."""

    seed: Annotated[int, Field(ge=0)]
    splits: SplitSettings
    floors: FloorSettings
    mix: MixSettings
    basis: BasisSettings
    refine: RefineSettings
    ranks: RankSettings
    naming: NamingSettings
    speak: SpeakSettings
    paper: PaperSettings | None = None  # recipes/paper.toml explains it, and supplies its keys

    def record(self, *stages: str) -> dict[str, Any]:
        """The keys that fitting depends on, and those of the later stages named."""
        later = {"naming", "speak"} - set(stages)
        return self.model_dump(mode="json", exclude=later, exclude_none=True)

    @property
    def sampled_tokens(self) -> float:
        """How much text the model writes for a fit."""
        return max(self.basis.tokens, self.refine.steps * self.refine.tokens) * self.mix.sampled

    def changed(self, section: str, **keys: object) -> "Recipe":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    @classmethod
    def load(cls, source: RecipeSource) -> "Recipe":
        """A shipped recipe by name, a TOML file, or the same keys as a dictionary."""
        keys, own = _read("compact"), source if isinstance(source, Mapping) else _read(source)
        for layer in [_read("paper") if "paper" in own else {}, own]:
            for name, value in layer.items():
                is_section = isinstance(keys.get(name), dict) and isinstance(value, Mapping)
                keys[name] = {**keys[name], **value} if is_section else value
        try:
            return cls.model_validate(keys)
        except ValidationError as error:
            raise BabelError(f"In the recipe, {_explain(error)}") from None


def _read(source: Folder) -> dict[str, Any]:
    named = {path.stem: path for path in sorted(shipped("recipes").glob("*.toml"))}
    path = named.get(str(source)) or path_of(source)
    if not path.is_file():
        raise BabelError(f"There is no recipe {source}. Give a file, or one of {list(named)}.")
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BabelError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise BabelError(f"{path} is nested too deeply to be a recipe.") from None


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = [str(part) for part in problem["loc"]]
    if problem["type"] != "extra_forbidden":
        return f"{'.'.join(where)}: {problem['msg']}."
    sections = Recipe.load("paper").model_dump()  # only it has every section
    known = sections[where[0]] if len(where) > 1 else sections
    return f"the key {'.'.join(where)!r} is unknown. The keys there are: {', '.join(known)}."
