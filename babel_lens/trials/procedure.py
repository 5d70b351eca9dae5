"""The gloss test and the battery, as channels, principal axes and SAE latents all take them."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.inputs.recipe import NamingSettings
from babel_lens.maths.algebra import random_directions
from babel_lens.maths.stats import p_value
from babel_lens.trials.adjudication import GlossTest
from babel_lens.trials.battery import Battery, Directions
from babel_lens.trials.texts import Texts


@dataclass(frozen=True)
class Span:
    """Coordinates of unit variance. Random mixes of them are the battery's nulls."""

    write: Float[Tensor, "rank d_model"]
    read: Float[Tensor, "rank d_model"]
    mean: Float[Tensor, "d_model"]


def try_directions(
    texts: Texts,
    boundary: int,
    test: GlossTest,
    null: Float[Tensor, "draw"],
    tested: Directions,
    span: Span,
    settings: NamingSettings,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """Each direction's gloss, its p against the scores `null`, and its battery in every regime.

    The tensors have the names and the shapes that a lexicon stores.
    """
    each, outcomes = torch.eye(len(test.effects)), []
    glosses, score = test.glosses(each), test.scores(each)
    for bank in texts.banks:  # each regime has its own nulls, so that they are separate tests
        mix = random_directions(settings.push_nulls, len(span.write), rng).to(span.write)
        nulls = Directions.of(texts.readout, mix @ span.write, mix @ span.read)
        battery = Battery(texts.readout, bank, boundary, span.mean, snap=settings.push == "snap")
        outcomes.append(battery.run(tested, nulls))
    return {
        "tokens": texts.tokens_of(glosses).int(),
        "weights": glosses.listed_weights,
        "shares": glosses.shares(test.making.along(each)),
        "score": score,
        "p": p_value(score, null),
    } | {
        f"push_{name}": torch.stack([getattr(one, name).cpu() for one in outcomes], 1)
        for name in ("value", "p", "stable", "echo", "computed_p")
    }
