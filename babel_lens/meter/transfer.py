"""What a lens costs on a fine-tune of the model that it was fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from babel_lens._display import tables
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate
from babel_lens._model import Hooks, LanguageModel, Prompts, Runner, generate
from babel_lens._model.head import logit_kl
from babel_lens.errors import BabelError
from babel_lens.meter.meter import Meter, Price

ROWS, WIDTH = 8, 32  # of the text that the fine-tune writes when none is given

Edits = Mapping[int, Hooks]  # by boundary


@dataclass(frozen=True)
class Transfer(tables.Shown):
    """What the full reading loses at each boundary, in nats, on the `tuned` model and its `base`.

    `drift` is KL(base || tuned) with no edit. It is None, and `base` is empty, where the base model
    cannot be run on the text: it was changed in place, or the text has tokens that it lacks.
    """

    tuned: dict[int, Estimate]
    base: dict[int, Estimate]
    drift: Estimate | None

    def headline(self) -> str:
        """The cost at the worst boundary, in a sentence."""
        b = max(self.tuned, key=lambda b: self.tuned[b].mean)
        beside = f", against {self.base[b].mean:.3f} on the base model" if self.base else ""
        return f"This lens loses up to {self.tuned[b].mean:.3f} nats here, at boundary {b}{beside}."

    def _view(self) -> tables.View:
        rows = [
            {"boundary": b, "tuned": kl, "base": self.base.get(b)} for b, kl in self.tuned.items()
        ]
        notes = [f"The two models are {self.drift} nats apart."] if self.drift else []
        notes.append("Labels and verdicts were found on the base model, and not tested again.")
        title = "What the reading loses, in nats"
        chart = tables.Chart(title, x="boundary", y=["tuned", "base"], unit="nats")
        return tables.View(title, rows, notes=notes, chart=chart)


def require_same_stream(base: LanguageModel, tuned: LanguageModel) -> None:
    ours, theirs = ((lm.n_layers, lm.d_model, lm.centred) for lm in (base, tuned))
    if ours != theirs:
        raise BabelError(
            f"{tuned.name} is no fine-tune of {base.name}: its depth, width or kind of norm "
            "differs. Fit a lens of its own."
        )


@torch.no_grad()
@full_precision()
def measure_transfer(
    tuned: tuple[LanguageModel, Edits],
    base: tuple[LanguageModel, Edits] | None,
    text: Prompts | None,
) -> Transfer:
    """Price each model's own edits, on the same tokens."""
    lm = tuned[0]
    if text is None:
        starts, count = torch.full((ROWS, 1), lm.start_token), min(WIDTH, lm.n_ctx) - 1
        text = generate(
            lm.model, starts, max_new_tokens=count, temperature=0.8, seed=0, stop_at_eos=False
        )
    tokens, mask = lm.batch(text)

    def prices(lm: LanguageModel, edits: Edits) -> dict[int, Estimate]:
        meter = Meter(Runner(lm.model), tokens, mask=mask)
        return {b: meter.kl(hooks).estimate for b, hooks in edits.items()}

    if base is None or tokens.max() >= base[0].n_vocab:
        return Transfer(prices(*tuned), {}, None)
    rows = [_drift(base[0], lm, row[real][None]) for row, real in zip(tokens, mask, strict=True)]
    per_token = torch.zeros(mask.shape).masked_scatter(mask.cpu(), torch.cat(rows))
    return Transfer(prices(*tuned), prices(*base), Price.of(per_token, mask).estimate)


def _drift(base: LanguageModel, tuned: LanguageModel, row: Tensor) -> Tensor:
    """Over the tokens that both have."""
    shared = min(base.n_vocab, tuned.n_vocab)
    return logit_kl(*(lm.model(row.to(lm.device))[0, :, :shared].cpu() for lm in (base, tuned)))
