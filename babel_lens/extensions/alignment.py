"""Vocabulary alignment: does the model treat directions that point at tokens as special?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import small
from babel_lens._maths.stats import generator
from babel_lens._model import Runner
from babel_lens.errors import BabelError
from babel_lens.extensions.interface import Bench, Finding
from babel_lens.meter.readout import Shifts


def rotated_copy(
    directions: Float[Tensor, "n d_model"], random: Float[Tensor, "n d_model"]
) -> Float[Tensor, "n d_model"]:
    """The same lengths and angles, in a random subspace at right angles to all of `directions`."""
    count = len(directions)
    frame, triangle = torch.linalg.qr(small(torch.cat([directions, random])).T)
    return (frame[:, count:] @ triangle[:count, :count]).T.to(directions)


@dataclass(frozen=True)
class VocabularyAlignment:
    """Push along each token's unembedding, and along rotated copies, after the first position.

    Pushes are `size` times as long as the typical state. The null of each measure is the copies'.

    gain                how far the normed last state moves, over how far the echo alone would
    reachable rank      the entropy rank of those moves
    conditioning        their least singular value over their largest
    label preservation  the share of moves that are most like their own push's echo, of all echoes

    `token_ids` are the tokens, `contexts` the ids of the text to push in, and `copies` the number
    of rotated copies.
    """

    token_ids: Sequence[int]
    contexts: Int[Tensor, "row pos"]
    size: float = 0.1
    copies: int = 99

    def __call__(self, bench: Bench) -> Iterator[Finding]:
        runner = Runner(bench.model)
        lm = runner.lm
        if any(isinstance(token, str) for token in self.token_ids):
            raise BabelError("Give token ids, not text: see model.to_single_token.")
        ids, contexts = lm.tokens(torch.as_tensor(self.token_ids))[0], lm.tokens(self.contexts)
        if not 2 <= len(ids.unique()) == len(ids) < lm.d_model // 2:
            raise BabelError(f"Give from 2 to {lm.d_model // 2 - 1} different token ids.")
        if contexts.shape[1] < 2 or self.copies < 1 or not self.size > 0:
            raise BabelError("Give contexts of two tokens or more, a copy, and a positive size.")
        shifts, states = Shifts(runner, contexts), bench.states(contexts)[:, 1:]
        rows = shifts.readout.rows[ids]
        aligned = lm.centre(shifts.readout.unnormed(rows))
        aligned *= self.size * states.norm(dim=-1).median() / aligned.norm(dim=1).mean()

        def measure(pushes: Tensor) -> Tensor:
            moves, echoes = (
                shifts.odd(site, pushes)[:, -1].mean(1) for site in (bench.boundary, lm.n_layers)
            )
            values = torch.linalg.svdvals(small(moves))
            entropy = torch.special.entr(values / values.sum()).sum()
            kept = (moves @ F.normalize(echoes, dim=1).T).argmax(1).cpu() == torch.arange(len(ids))
            found = (
                moves.norm() / echoes.norm(),
                entropy.exp(),
                values[-1] / values[0],
                kept.float().mean(),
            )
            return torch.tensor(list(map(float, found)))

        draws = torch.randn(self.copies, *rows.shape, generator=generator(bench.seed, "copies"))
        copies = [rotated_copy(aligned, lm.centre(draw.to(rows))) for draw in draws]
        null = torch.stack(list(map(measure, track(copies, "rotated copies"))))
        names = "gain", "reachable rank", "conditioning", "label preservation"
        yield from map(Finding, names, measure(aligned), null.T)
