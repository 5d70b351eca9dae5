"""The one way in which a long job runs: locked, resumable step by step, and published whole."""

import glob
import hashlib
import json
import platform
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from babel_lens._jobs import storage, workers
from babel_lens._jobs.folder import PARTIAL, Files, listed, locked, publish
from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import Bytes, plain, sha256, tensor_bytes, write_bytes
from babel_lens._maths.kernels import full_precision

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

    def _step(self, name: str, shape: type[T], compute: Callable[[], T]) -> T:
        if self.folder is None:
            return compute()
        if not (data := self._recall(name)):
            self._keep(name, data := json.dumps(plain(compute())).encode())
        return TypeAdapter(shape).validate_python(json.loads(data))

    def _tensors(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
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
        steps = [partial(self._step, f"{name}-{key}", shape, partial(job, key)) for key in keys]
        return dict(zip(keys, self._share(steps, label), strict=True))

    def each_tensors(
        self, name: str, job: Callable[[K], Tensors], keys: Sequence[K], label: str
    ) -> dict[K, Tensors]:
        steps = [partial(self._tensors, f"{name}-{key}", partial(job, key)) for key in keys]
        return dict(zip(keys, self._share(steps, label), strict=True))

    def steps(
        self, name: str, shape: type[T], jobs: Sequence[Callable[[], T]], label: str
    ) -> list[T]:
        """The same, for steps that are only numbered."""
        return list(self.each(name, shape, lambda n: jobs[n](), range(len(jobs)), label).values())

    def tensor_steps(
        self, name: str, jobs: Sequence[Callable[[], Tensors]], label: str
    ) -> list[Tensors]:
        return list(self.each_tensors(name, lambda n: jobs[n](), range(len(jobs)), label).values())

    def _share(self, steps: Sequence[Callable[[], T]], label: str) -> list[T]:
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


@dataclass(frozen=True)
class Job(Generic[T]):
    """`compute` makes the result, and `files` gives what to write for it in a folder.

    `finished` finds the result of these same inputs in a folder. It gives None if there is none,
    and raises if the folder holds something that this job must not replace.
    """

    name: str
    inputs: object  # all that affects the result; the order of lists and mappings counts
    compute: Callable[[Journal], T]
    finished: Callable[[Path], T | None]
    files: Callable[[Path, T], Files]

    @full_precision()
    def run(self, out: storage.Folder | None) -> T:
        """With a folder, the same call resumes after a kill, or returns the finished result."""
        if out is None:
            return self.compute(Journal())
        folder = storage.path_of(out)
        # A whole, tidy result needs no lock, so its folder may be read-only.
        if workers.count() == 1 and not (folder / PARTIAL).exists():
            result = self.finished(folder)
            if result is not None and not self._lacking(folder, result):
                return result
        with ExitStack() as held:
            workers.once(lambda: held.enter_context(locked(folder)))  # one lock lets them all in
            result = self.finished(folder)
            files = self.files if result is None else self._lacking
            if result is None:
                result = self.compute(Journal(folder / PARTIAL / self._key()))
            workers.once(lambda: self._finish(folder, files(folder, result)))
        return result

    def _key(self) -> str:
        software = storage.versions(), platform.python_version()  # the builtin code is Python's
        return f"{self.name}-{sha256(json.dumps(plain([self.inputs, software])).encode())[:16]}"

    def _lacking(self, folder: Path, result: T) -> Files:
        whole = listed(folder)
        return {k: data for k, data in self.files(folder, result).items() if k not in whole}

    def _finish(self, folder: Path, files: Files) -> None:
        if files:
            publish(folder, files)
        for steps in (folder / PARTIAL).glob(f"{self._key()}*"):  # another job's may yet resume
            shutil.rmtree(steps)


def result_job(
    name: str,
    corpus: str,
    inputs: object,
    compute: Callable[[Journal], R],
    shape: type[R],
    is_same: Callable[[R, Path], bool],
) -> Job[R]:
    """A job whose result is one JSON file, of which a folder may hold one for each text."""

    def place(folder: Path) -> Path:
        """The file with this result, or else the first free one."""
        taken = sorted(folder.glob(f"{glob.escape(f'{name}-{corpus}')}*.json"))
        same = [path for path in taken if is_same(shape.load(path), path)]
        ends = ["", *(f"-{number}" for number in range(2, len(taken) + 2))]
        paths = [folder / f"{name}-{corpus}{end}.json" for end in ends]
        return same[0] if same else next(path for path in paths if path not in taken)

    return Job(
        name,
        inputs,
        compute,
        finished=lambda folder: shape.load(path) if (path := place(folder)).exists() else None,
        files=lambda folder, result: {place(folder).name: storage.stored_form(result)},
    )
