"""Measuring Fisher matrices on varied text that needs no corpus."""

from collections.abc import Sequence

import torch
from torch import Tensor

from babel_lens.codec.fisher import Fisher
from babel_lens.fitting.draft import Draft
from babel_lens.fitting.mix import BUILTIN_SPLITS, PIECE_TOKENS, continued
from babel_lens.host import Host, Model, Runner
from babel_lens.inputs.corpora import Corpus, into_blocks, spread
from babel_lens.jobs import storage
from babel_lens.jobs.progress import track
from babel_lens.maths.kernels import gram
from babel_lens.maths.stats import generator

SHORT, LONG = 24, 96  # tokens per row
ON_REQUEST = 4096  # tokens


def find_fisher(model: Model, boundaries: Sequence[int], tokens: int = ON_REQUEST) -> Fisher:
    """The shipped matrices if they are this model's, and otherwise a measurement."""
    shipped = Fisher.load(storage.shipped("frozen") / "compact", Host(model))
    return shipped or measure_fisher(model, boundaries, tokens)


def measure_fisher(model: Model, boundaries: Sequence[int], tokens: int) -> Fisher:
    """The second moment of the gradient of log p(a sampled next token), on about `tokens`."""
    runner = Runner(model)
    host, draft, first = runner.host, Draft(runner), min(boundaries)
    sums = {b: torch.zeros(host.d_model, host.d_model, dtype=torch.float64) for b in boundaries}
    for number, piece in enumerate(track(varied_text(host, tokens), "Fisher matrices")):
        trace = runner.record(piece, stop=first)
        with torch.enable_grad():
            states = runner.differentiable(trace)
            score = draft.sampled_log_prob(states[host.n_layers], generator("fisher", number))
            gradients = torch.autograd.grad(score, [states[b] for b in sums])
        for total, gradient in zip(sums.values(), gradients, strict=True):
            rows = host.centre(gradient[:, 1:].flatten(0, 1))  # position 0 is unlike any other
            square = gram(rows, rows)
            # Each token counts alike, however steep the model is on its kind of text.
            total += square * len(rows) / square.trace().clamp(min=1e-30)
    return Fisher.of(host, sums)


def varied_text(host: Host, tokens: int) -> list[Tensor]:
    """Batches of the model's own short and longer samples after BOS, of code and of repetition."""
    tokenizer, short, long = host.tokenizer, min(SHORT, host.n_ctx), min(LONG, host.n_ctx)

    def rows(share: float, length: int) -> int:
        return max(1, round(tokens * share / length))

    def sample(share: float, length: int) -> Tensor:
        starts = torch.full((rows(share, length), 1), host.start_token)
        return continued(host, starts, length, "fisher", length)

    code = into_blocks(Corpus.builtin().regimes["code"].split(host, BUILTIN_SPLITS).fit, long)
    shape, rng = (rows(0.05, long), long // 4), generator("fisher")
    repeated = torch.randint(len(tokenizer) - 1, shape, generator=rng).repeat(1, 4)
    parts = [sample(0.45, short), sample(0.35, long), spread(code, rows(0.15, long)), repeated]
    return [piece for part in parts for piece in part.split(PIECE_TOKENS // part.shape[1])]
