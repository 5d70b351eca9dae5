"""The finished steps of a long job, and sharing its steps between workers."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from babel_lens.jobs import workers
from babel_lens.jobs.progress import track
from babel_lens.jobs.storage import Bytes, plain, sha256, tensor_bytes, write_bytes

T = TypeVar("T")
K = TypeVar("K")
Tensors = dict[str, Tensor]

SAVE_EVERY = 32  # pieces of a sum


class Journal:
    """Keeps each finished step in a folder, so that a rerun skips it. With none, it keeps nothing.

    A step's file starts with the SHA-256 of the rest. One that does not match counts as not done.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def step(self, name: str, shape: type[T], compute: Callable[[], T]) -> T:
        if self.folder is None:
            return compute()
        if not (data := self._recall(name)):
            self._keep(name, data := json.dumps(plain(compute())).encode())
        return TypeAdapter(shape).validate_python(json.loads(data))

    def tensors(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        if data := self._recall(name):
            return safetensors.torch.load(data)
        found = {key: tensor.cpu().contiguous() for key, tensor in compute().items()}
        if self.folder is not None:
            self._keep(name, tensor_bytes(found))
        return found

    def each(
        self, name: str, shape: type[T], job: Callable[[K], T], keys: Sequence[K], label: str
    ) -> dict[K, T]:
        """One step for each key, such as a boundary, shared between the workers."""
        steps = [partial(self.step, f"{name}-{key}", shape, partial(job, key)) for key in keys]
        return dict(zip(keys, self.share(steps, label), strict=True))

    def each_tensors(
        self, name: str, job: Callable[[K], Tensors], keys: Sequence[K], label: str
    ) -> dict[K, Tensors]:
        steps = [partial(self.tensors, f"{name}-{key}", partial(job, key)) for key in keys]
        return dict(zip(keys, self.share(steps, label), strict=True))

    def steps(
        self, name: str, shape: type[T], jobs: Sequence[Callable[[], T]], label: str
    ) -> list[T]:
        """The same, for steps that are only numbered."""
        return list(self.each(name, shape, lambda n: jobs[n](), range(len(jobs)), label).values())

    def tensor_steps(
        self, name: str, jobs: Sequence[Callable[[], Tensors]], label: str
    ) -> list[Tensors]:
        return list(self.each_tensors(name, lambda n: jobs[n](), range(len(jobs)), label).values())

    def share(self, steps: Sequence[Callable[[], T]], label: str) -> list[T]:
        """Run steps of this journal. Each worker takes its turn, and then reads the others'."""
        if self.folder is not None and workers.count() > 1:
            for step in track(workers.own(steps), label):
                step()
            workers.wait()
            return [step() for step in steps]
        return [step() for step in track(steps, label)]

    def add_up(
        self, name: str, sums: Tensors, count: int, add: Callable[[int], None], label: str
    ) -> None:
        """Have `add` put each of `count` pieces into `sums`, which start at zero, exactly once.

        Each worker keeps its running sums, with the pieces that they hold. In a rerun the first
        worker goes on from all of them, so the number of workers may change.
        """
        buffers = [total.numpy().data.cast("B") for total in sums.values() if total.numel()]
        done = self._take_up(name, sums if workers.is_first() else {}, count)
        workers.wait()  # nobody writes before all have seen the same files
        own = workers.own([number for number in range(count) if number not in done])
        held = bytearray(number in done and workers.is_first() for number in range(count))
        for turn, number in enumerate(track(own, label), 1):
            add(number)
            held[number] = True
            if self.folder is not None and (turn % SAVE_EVERY == 0 or turn == len(own)):
                self._keep(f"{name}-{own[0]}", *buffers, held)  # their own memory, and no copy
        workers.add_up(list(sums.values()))

    def _take_up(self, name: str, sums: Tensors, count: int) -> set[int]:
        """Add the kept sums to these. A later run's include an earlier one's, and so come first."""
        paths = sorted(self.folder.glob(f"{name}-*")) if self.folder else []
        kept = [data for path in paths if (data := self._recall(path.name))]
        done: set[int] = set()
        for data in sorted(kept, key=lambda data: -sum(data[-count:])):
            if done.isdisjoint(pieces := np.flatnonzero(list(data[-count:])).tolist()):
                done.update(pieces)
                start = 0
                for total in (tensor.numpy() for tensor in sums.values()):
                    total += np.ndarray(total.shape, total.dtype, data, start)
                    start += total.nbytes
        return done

    def _keep(self, name: str, *parts: Bytes) -> None:
        assert self.folder
        checksum = hashlib.sha256()
        for part in parts:
            checksum.update(part)
        write_bytes(self.folder / name, checksum.hexdigest().encode(), *parts)

    def _recall(self, name: str) -> bytes | None:
        if self.folder is None or not (self.folder / name).exists():
            return None
        with (self.folder / name).open("rb") as file:
            checksum, data = file.read(64), file.read()
        return data if sha256(data).encode() == checksum else None
