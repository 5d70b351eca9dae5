"""A model's sizes, and a short trial of how fast it runs here."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from babel_lens.host import Runner
from babel_lens.host.head import Head
from babel_lens.host.replica import Block
from babel_lens.maths.kernels import FUSED, draft_dtype, linear

TOKENS = 512
HEAD_ROWS = 4096
SIDE = 256  # of the matrices that time the processor's algebra


@dataclass(frozen=True)
class Trial:
    """Speeds are in seconds for one token. A draft is a pass in the fastest short type."""

    width: int
    layers: int
    vocabulary: int
    weight_bytes: int
    has_copies: bool  # of its blocks' weights, for speed
    block: float
    head: float
    draft_block: float  # forward and back
    draft_head: float
    product: float  # one multiplication and addition of a float32 matrix product
    cube: float  # of the side of a matrix whose eigenvectors are found

    @classmethod
    def of(cls, runner: Runner) -> "Trial":
        runner.require_stepwise()
        return runner.once("trial", lambda: cls._run(runner))

    @classmethod
    def _run(cls, runner: Runner) -> "Trial":
        host, head, short = runner.host, runner.head, draft_dtype(runner.host.device)
        rng, length = torch.Generator().manual_seed(0), min(128, host.n_ctx)
        trace = runner.start(torch.randint(host.n_vocab, (TOKENS // length, length), generator=rng))
        state, square = trace.states[0], torch.randn(SIDE, SIDE, generator=rng)
        count, is_large = trace.tokens.numel(), host.is_large
        draft = Block(host, 0, short, is_large) if runner.replica else None

        @torch.enable_grad()
        def both_ways() -> Tensor:
            start = state.clone().requires_grad_()
            end = draft(start) if draft else runner.block(0, start, trace)
            return torch.autograd.grad(end.sum(), start)[0]

        def sweep(dtype: torch.dtype) -> float:
            part = Head(head.norm, head.rows[:HEAD_ROWS], head.bias[:HEAD_ROWS], dtype, is_large)
            # Extreme logits would give subnormal probabilities, on which a processor is slow.
            both = seconds(lambda: part.target(head.norm(state) / 100))
            return both / 2 / count * len(head.rows) / len(part.rows)

        return cls(
            host.d_model,
            host.n_layers,
            host.n_vocab,
            host.weight_bytes,
            has_copies=bool(runner.replica and FUSED) and not is_large,
            block=seconds(lambda: runner.block(0, state, trace)) / count,
            head=sweep(head.rows.dtype),
            draft_block=seconds(both_ways) / count,
            draft_head=sweep(short),
            product=seconds(lambda: linear(square.repeat(8, 1), square)) / (8 * SIDE**3),
            cube=seconds(lambda: torch.linalg.eigh(square.double())[0]) / SIDE**3,
        )


def seconds(work: Callable[[], Tensor]) -> float:
    """The middle one of three runs. The first also warms up."""

    def once() -> float:
        start = time.perf_counter()
        work().flatten()[0].item()  # a GPU returns before it has finished
        return time.perf_counter() - start

    return sorted(once() for _ in range(3))[1]
