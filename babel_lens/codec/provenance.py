"""What a codec, or a result, was made from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from babel_lens._jobs import storage
from babel_lens._model import Identified, Identity, LanguageModel
from babel_lens.data.recipe import Recipe
from babel_lens.data.splits import Splits
from babel_lens.errors import BabelError


@dataclass(frozen=True)
class Provenance:
    """What a result was made from."""

    model: str
    recipe: dict[str, Any]
    recipe_hash: str
    corpus: str
    splits: dict[str, dict[str, str]]  # regime -> split -> hash of its token ids
    versions: dict[str, str]
    dtype: str | None = None  # of the model; version 0.1 did not record it

    @classmethod
    def of(
        cls, lm: LanguageModel, recipe: Recipe, corpus: str, splits: dict[str, Splits], *stages: str
    ) -> "Provenance":
        """For a job on `lm` with this `recipe`, `corpus` name, `splits` and later `stages`."""
        settings = recipe.record(*stages)
        hashes = {name: split.hashes() for name, split in splits.items()}
        software = storage.versions(), str(lm.dtype)
        return cls(lm.name, settings, storage.digest(settings), corpus, hashes, *software)

    def has_precision_of(self, lm: LanguageModel) -> bool:
        """Whether its model had the dtype of `lm`. One that was not recorded counts as float32."""
        return str(lm.dtype) == (self.dtype or "torch.float32")

    def require_same(self, finished: "Provenance", path: Path) -> None:
        """Raise unless `finished`, read from `path`, had the same recipe and the same text."""
        if same_inputs(self, finished):
            return
        is_builtin = self.corpus == finished.corpus == "builtin"
        if is_builtin and same_inputs(replace(self, splits=finished.splits), finished):
            raise BabelError(
                f"{path} was made from another builtin text: an earlier release's, or samples "
                "drawn on another machine. It can still be used. To go on with today's text, "
                "choose a new folder."
            )
        raise BabelError(f"{path} was made from another recipe or corpus. Choose a new folder.")


def same_inputs(one: Provenance, other: Provenance) -> bool:
    """The order of the regimes counts: the first anchors the floors."""
    same_text = list(one.splits.items()) == list(other.splits.items())
    return same_text and Recipe.load(one.recipe) == Recipe.load(other.recipe)


@dataclass(frozen=True)
class Header(Identified):
    provenance: Provenance
    identity: Identity
    centred: bool
    prepend_bos: bool  # whether blocks of corpus text began with BOS
    seen_blocks: list[str]  # a hash of each block that was fitted or chosen on
    validation_kl: list[dict[str, float]]  # per boundary and regime, at the chosen rank
    validation_bar: list[dict[str, float]]
    later_stages: dict[str, Any]  # the recipe's sections for naming and speaking
    added: list[int] | None = None  # boundaries that were fitted after the first ones
