"""The one way in which a long job runs: locked, resumable, and published whole."""

import glob
import json
import platform
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from babel_lens.jobs import storage, workers
from babel_lens.jobs.folder import PARTIAL, Files, listed, locked, publish
from babel_lens.jobs.journal import Journal
from babel_lens.maths.kernels import full_precision

T = TypeVar("T")
R = TypeVar("R", bound=storage.Stored)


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
        folder = Path(out)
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
                result = self.compute(Journal(folder / PARTIAL / f"{self.name}-{self._key()}"))
            workers.once(lambda: self._finish(folder, files(folder, result)))
        return result

    def _key(self) -> str:
        software = storage.versions(), platform.python_version()  # the builtin text is Python's
        return storage.sha256(json.dumps(storage.plain([self.inputs, software])).encode())[:16]

    def _lacking(self, folder: Path, result: T) -> Files:
        whole = listed(folder)
        return {k: data for k, data in self.files(folder, result).items() if k not in whole}

    def _finish(self, folder: Path, files: Files) -> None:
        if files:
            publish(folder, files)
        for steps in (folder / PARTIAL).glob(f"{self.name}-*"):  # abandoned attempts' too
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
        free = [
            path for end in ends if (path := folder / f"{name}-{corpus}{end}.json") not in taken
        ]
        return (same + free)[0]

    return Job(
        name,
        inputs,
        compute,
        finished=lambda folder: shape.load(path) if (path := place(folder)).exists() else None,
        files=lambda folder, result: {place(folder).name: storage.stored_form(result)},
    )
