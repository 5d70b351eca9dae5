"""Linear rungs in closed form: the dark part, from the token and an earlier boundary."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import Moments, ridge
from babel_lens._maths.kernels import linear
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.paper.construction import Construction, pack_rows

RIDGE = 1e-3


def lessons(
    runner: Runner, construction: Construction, boundaries: Sequence[int], blocks: Tensor
) -> Iterator[tuple[Float[Tensor, "row pos input"], Float[Tensor, "row pos target"]]]:
    """A student's inputs and, boundary after boundary, its targets in the dark axes."""
    lm = runner.lm
    dark = construction.after("corridor").to(lm.device)
    for batch in track(blocks.split(max(1, CHUNK_TOKENS // blocks.shape[1])), "rungs"):
        recording = runner.record(batch, stop=max(boundaries))
        inputs = [recording.embedding, recording.states[construction.layout.rung_source]]
        targets = [
            linear(
                lm.centre(recording.states[b]) - construction.tensors[f"b{b}.mean"].to(dark), dark
            )
            for b in boundaries
        ]
        yield torch.cat(list(map(lm.centre, inputs)), -1), torch.cat(targets, -1)


def fit_rungs(
    runner: Runner,
    construction: Construction,
    boundaries: Sequence[int],
    blocks: Tensor,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """The rungs' tensors and, named `twin.*`, those of twins that were given shuffled targets."""
    width, dark = 2 * runner.lm.d_model, len(construction.after("corridor"))
    own, cross = Moments.empty(width, width), Moments.empty(width, 2 * len(boundaries) * dark)
    previous = None
    for inputs, targets in lessons(runner, construction, boundaries, blocks):
        u, t = inputs.flatten(0, 1), targets.flatten(0, 1)
        others = t if previous is None else previous  # other segments', and in another order
        shuffled, previous = others[torch.randperm(len(others), generator=rng)[: len(t)]], t
        own.add(u, u)
        cross.add(u, torch.cat([t, shuffled], 1))
    mean, bias, scale = own.mean, cross.mean, own.covariance.diagonal().clamp(min=1e-12).sqrt()
    weight = ridge(
        own.covariance / scale.outer(scale), cross.covariance / scale[:, None], share=RIDGE
    ).T
    names = [f"{prefix}b{b}.rung" for prefix in ("", "twin.") for b in boundaries]
    tensors = {"rung_input_mean": mean.float(), "rung_input_scale": scale.float()}
    for name, w, b in zip(names, weight.chunk(len(names)), bias.chunk(len(names)), strict=True):
        tensors |= pack_rows(name, w) | {f"{name}_bias": b.float()}
    return tensors
