"""Several processes on one job, as under `torchrun`. Alone, each of these does the plain thing."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # a worker may wait through the whole of another's step

_size = 1


def join() -> None:
    """Only the command does this: in a user's script, each process may have a job of its own."""
    global _size
    if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
        dist.init_process_group("gloo", timeout=PATIENCE)  # all that they exchange is on the CPU
        _size = dist.get_world_size()


def count() -> int:
    return _size


def is_first() -> bool:
    return count() == 1 or dist.get_rank() == 0


def own(items: Sequence[T]) -> Sequence[T]:
    return items if count() == 1 else items[dist.get_rank() :: count()]


def wait() -> None:
    if count() > 1:
        dist.barrier()


def add_up(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over the workers."""
    for tensor in tensors if count() > 1 else []:
        dist.all_reduce(tensor)
