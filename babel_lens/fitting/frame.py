"""The core and the corridor, from second moments. Tensors in, tensors out."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.maths.algebra import principal

ROOMS = 5
PER_ROOM = 16  # directions, for a corridor of 35
SAME = 0.8  # cosine

Axes = Float[Tensor, "axis d_model"]


def find_core(
    doors: Sequence[Axes], space: Axes, covariance: Tensor, width: int
) -> tuple[Axes, Float[Tensor, "core"]]:
    """`space`, turned so that what the doors share comes first; and how fully they share it.

    Overlaps near 1 hardly differ, so inside the core the axes are those of the states' variance.
    """
    shared = torch.stack([door.T @ door for door in doors]).mean(0)
    axes = principal(shared, space)
    core = principal(covariance, axes[:width])
    return torch.cat([core, axes[width:]]), (core @ shared * core).sum(1)


def find_corridor(
    covariances: Sequence[Tensor], rooms: Sequence[int], space: Axes, width: int
) -> tuple[Axes, list[int]]:
    """`space`, turned so that the corridor comes first; and each direction's home boundary.

    Visit each room's strongest directions, and keep those unlike every one visited before. Stop
    when there are enough; if there are too few, go round again further down.
    """
    axes = {room: principal(covariances[room], space) for room in rooms}
    step = max(1, round(PER_ROOM * width / 35))
    visited, kept = space[:0], []
    for start in range(0, len(space), step):
        for room in rooms:
            for axis in axes[room][start : start + step]:
                if not ((visited @ axis).abs() > SAME).any():
                    kept.append((room, axis))
                visited = torch.cat([visited, axis[None]])
        if len(kept) >= width:
            break
    homes, directions = zip(*kept[:width], strict=True)
    inside = torch.stack(directions) @ space.T
    turn = torch.linalg.qr(inside.T, mode="complete").Q
    return turn.T @ space, list(homes)
