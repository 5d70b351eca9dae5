"""The one way in which a long job runs: locked, resumable step by step, and published whole."""

import glob
import hashlib
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from babel_lens._jobs import storage, workers
from babel_lens._jobs.folder import PARTIAL, Files, listed, locked, publish
from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import Bytes, plain, sha256, tensor_bytes, write_bytes
from babel_lens._maths.kernels import full_precision
from babel_lens.errors import BabelError

T = TypeVar("T")
K = TypeVar("K")
R = TypeVar("R", bound=storage.Stored)
Tensors = dict[str, Tensor]

SAVE_EVERY = 32  # pieces of a sum


class Journal:
    """Keeps each finished step in a folder, so that a rerun skips it. With none, it keeps nothing.

    A step's file starts with the SHA-256 of the rest. One that does not match counts as not done.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def about(self, work: object) -> "Journal":
        """A journal of its own for the `work` that is left, which another job may have lessened."""
        return Journal(self.folder and Path(f"{self.folder}-{storage.digest(work)}"))

    def each(
        self, name: str, shape: type[T], job: Callable[[K], T], keys: Sequence[K], label: str
    ) -> dict[K, T]:
        """One step for each key, such as a boundary, shared between the workers."""

        def step(key: K) -> T:
            if not (data := self._recall(f"{name}-{key}")):
                data = json.dumps(plain(job(key))).encode()
                self._keep(f"{name}-{key}", data)
            return TypeAdapter(shape).validate_python(json.loads(data))

        return self._share(step if self.folder else job, keys, label)

    def each_tensors(
        self, name: str, job: Callable[[K], Tensors], keys: Sequence[K], label: str
    ) -> dict[K, Tensors]:
        def step(key: K) -> Tensors:
            if data := self._recall(f"{name}-{key}"):
                return safetensors.torch.load(data)
            found = {part: tensor.cpu().contiguous() for part, tensor in job(key).items()}
            if self.folder:
                self._keep(f"{name}-{key}", tensor_bytes(found))
            return found

        return self._share(step, keys, label)

    def steps(
        self, name: str, shape: type[T], jobs: Sequence[Callable[[], T]], label: str
    ) -> list[T]:
        """The same, for steps that are only numbered."""
        return list(self.each(name, shape, lambda n: jobs[n](), range(len(jobs)), label).values())

    def tensor_steps(
        self, name: str, jobs: Sequence[Callable[[], Tensors]], label: str
    ) -> list[Tensors]:
        return list(self.each_tensors(name, lambda n: jobs[n](), range(len(jobs)), label).values())

    def _share(self, step: Callable[[K], T], keys: Sequence[K], label: str) -> dict[K, T]:
        """Run steps of this journal. Each worker takes its turn, and then reads the others'."""
        if self.folder and workers.count() > 1:
            for key in track(workers.own(keys), label):
                step(key)
            workers.wait()
            return {key: step(key) for key in keys}
        return {key: step(key) for key in track(keys, label)}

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
            if self.folder and (turn % SAVE_EVERY == 0 or turn == len(own)):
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


@dataclass(frozen=True)
class Job:
    """Work in progress on a `folder`, or on none. Make one with `start_job`."""

    name: str
    folder: Path | None
    key: str  # of its inputs
    is_read_only: bool

    @property
    def journal(self) -> Journal:
        """For new work, which a read-only folder refuses before it begins."""
        if self.is_read_only:
            raise BabelError(f"{self.folder} is read-only, and lacks this result. Choose another.")
        return Journal(self.folder and self.folder / PARTIAL / f"{self.name}-{self.key}")

    def find(
        self, corpus: str, shape: type[R], is_same: Callable[[R, Path], bool]
    ) -> tuple[str, R | None]:
        """A folder keeps a result for each text: this one's file, or a free name and None."""
        stem = f"{self.name}-{corpus}"
        taken = sorted(self.folder.glob(f"{glob.escape(stem)}*.json")) if self.folder else []
        for path in taken:
            if is_same(found := shape.load(path), path):
                return path.name, found
        names = [f"{stem}.json", *(f"{stem}-{n}.json" for n in range(2, len(taken) + 2))]
        return next(name for name in names if name not in {path.name for path in taken}), None

    def finish(self, files: Files, is_new: bool) -> None:
        """Publish a new result's `files`. Of one that the folder had, restore any that it lacks."""
        workers.wait()
        if self.folder and workers.is_first() and (is_new or not self.is_read_only):
            whole = {} if is_new else listed(self.folder)
            if lacking := {name: data for name, data in files.items() if name not in whole}:
                publish(self.folder, lacking)
            for steps in (self.folder / PARTIAL).glob(f"{self.name}-{self.key}*"):
                shutil.rmtree(steps)  # another job's steps stay, since it may yet resume
        workers.wait()


@contextmanager
def start_job(name: str, inputs: object, out: storage.Folder | None) -> Iterator[Job]:
    """Lock the folder `out`. After a kill, a job with the same `inputs` takes up the kept steps.

    `inputs` are all that affects the result. The order of their lists and mappings counts.
    """
    folder = None if out is None else storage.path_of(out)
    software = storage.versions(), platform.python_version()  # the builtin code is Python's
    key = sha256(json.dumps(plain([inputs, software])).encode())[:16]
    is_read_only = folder is not None and folder.exists() and not os.access(folder, os.W_OK)
    with full_precision(), ExitStack() as held:
        if folder and workers.is_first() and not is_read_only:  # one lock lets all workers in
            held.enter_context(locked(folder))
        workers.wait()
        yield Job(name, folder, key, is_read_only)
