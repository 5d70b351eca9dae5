"""Gradients through the model, and the Fisher matrices that they give.

They may be rough, so they use a short type where that is faster.
"""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import gram, rough_dtype
from babel_lens._maths.stats import generator
from babel_lens._model import LanguageModel, Model, Recording, Runner
from babel_lens._model.blocks import agrees
from babel_lens._model.fused import WriteEdit
from babel_lens._model.head import Head
from babel_lens.codec.fisher import Fisher
from babel_lens.data.corpora import Corpus
from babel_lens.data.splits import into_blocks, spread
from babel_lens.fit.mix import BUILTIN_SPLITS, PIECE_TOKENS, continued

SHORT, LONG = 24, 96  # tokens per row
ON_REQUEST = 4096  # tokens


class RoughGradients:
    def __init__(self, runner: Runner) -> None:
        runner.require_stepwise()
        self.runner, self._blocks = runner, runner.rough_replica
        dtype = rough_dtype(runner.lm.device)
        self.head = runner.once(f"head in {dtype}", lambda: self._shortened_head(dtype))

    def _shortened_head(self, dtype: torch.dtype) -> Head:
        """In that type, if its results stay near the exact ones."""
        runner, lm, head = self.runner, self.runner.lm, self.runner.head
        if dtype == torch.float32:
            return head
        normed = head.norm(runner.record(runner.reference_pass.tokens).states[-1])
        short = head.shortened(dtype, lm.is_large)
        run = partial(short.target, normed)
        is_near = agrees(lm, f"The head in {dtype}", run, head.target(normed), rough=True)
        return short if is_near else head

    def tail(
        self, state: Tensor, boundary: int, recording: Recording, edit: WriteEdit | None = None
    ) -> Tensor:
        """The last state, from the one at a boundary."""
        for index in range(boundary, self.runner.lm.n_layers):
            if self._blocks:
                state = self._blocks[index](state, None, edit)
            elif edit:
                state = self.runner.edited_block(index, state, recording, edit)
            else:
                state = self.runner.block(index, state, recording)
        return state

    def sampled_log_prob(
        self, last: Float[Tensor, "batch pos d_model"], rng: torch.Generator
    ) -> Tensor:
        """A scalar whose gradient varies as that of sampled next tokens' log-probability does."""
        normed = self.head.norm(last).flatten(0, 1)
        with torch.no_grad():
            slope = self.head.random_slope(normed, rng)
        return (normed * slope).sum()

    @torch.no_grad()
    def target(self, last: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """What `kl` needs to know of a clean pass."""
        return self.head.target(self.head.norm(last))

    def kl(self, *, target: Tensor, edited: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """A scalar with the gradient of the summed KL(clean || edited)."""
        normed = self.head.norm(edited)
        with torch.no_grad():
            slope = self.head.kl_slope(target, normed)
        return (normed * slope).sum()


def find_fisher(model: Model, boundaries: Sequence[int], tokens: int = ON_REQUEST) -> Fisher:
    """The shipped matrices if they are this model's, and otherwise a measurement."""
    shipped = Fisher.load(storage.shipped("frozen") / "compact", LanguageModel(model))
    return shipped or measure_fisher(model, boundaries, tokens)


def measure_fisher(model: Model, boundaries: Sequence[int], tokens: int) -> Fisher:
    """The second moment of the gradient of log p(a sampled next token), on about `tokens`."""
    runner = Runner(model)
    lm, rough, first = runner.lm, RoughGradients(runner), min(boundaries)
    sums = {b: torch.zeros(lm.d_model, lm.d_model, dtype=torch.float64) for b in boundaries}
    for number, piece in enumerate(track(varied_text(lm, tokens), "Fisher matrices")):
        recording = runner.record(piece, stop=first)
        with torch.enable_grad():
            states = runner.differentiable(recording)
            score = rough.sampled_log_prob(states[lm.n_layers], generator("fisher", number))
            gradients = torch.autograd.grad(score, [states[b] for b in sums])
        for total, gradient in zip(sums.values(), gradients, strict=True):
            rows = lm.centre(gradient[:, 1:].flatten(0, 1))  # position 0 is unlike any other
            square = gram(rows, rows)
            # Each token counts alike, however steep the model is on its kind of text.
            total += square * len(rows) / square.trace().clamp(min=1e-30)
    return Fisher.of(lm, sums)


def varied_text(lm: LanguageModel, tokens: int) -> list[Tensor]:
    """Batches of the model's own short and longer samples after BOS, of code and of repetition."""
    tokenizer, short, long = lm.tokenizer, min(SHORT, lm.n_ctx), min(LONG, lm.n_ctx)

    def rows(share: float, length: int) -> int:
        return max(1, round(tokens * share / length))

    def sample(share: float, length: int) -> Tensor:
        starts = torch.full((rows(share, length), 1), lm.start_token)
        return continued(lm, starts, length, "fisher", length)

    code = into_blocks(Corpus.builtin().regimes["code"].split(lm, BUILTIN_SPLITS).fit, long)
    shape, rng = (rows(0.05, long), long // 4), generator("fisher")
    repeated = torch.randint(len(tokenizer) - 1, shape, generator=rng).repeat(1, 4)
    parts = [sample(0.45, short), sample(0.35, long), spread(code, rows(0.15, long)), repeated]
    return [piece for part in parts for piece in part.split(PIECE_TOKENS // part.shape[1])]
