"""Resuming long jobs, and sharing their steps between workers."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from babel_lens import workers
from babel_lens.progress import track
from babel_lens.storage import (
    Folder,
    digest,
    plain,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)

T = TypeVar("T")


class Journal:
    """Keeps each finished step of a long job, so that a rerun skips it.

    Steps live under a hash of the job's inputs: other inputs never pick them up. With no folder,
    nothing is kept.
    """

    def __init__(self, folder: Folder | None, job: str, inputs: object) -> None:
        self.folder = None
        if folder is not None:
            self.folder = Path(folder) / "partial" / f"{job}-{digest(plain(inputs))}"
            self.folder.mkdir(parents=True, exist_ok=True)  # fail before the work, not after it

    def step(self, name: str, shape: type[T], compute: Callable[[], T]) -> T:
        if self.folder is None:
            return compute()
        path = self.folder / f"{name}.json"
        if not path.exists():
            write_json(path, "step", compute())
        return read_json(path, "step", shape)

    def tensors(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        saved = self.recall(name)
        if saved is None:
            saved = {key: tensor.cpu() for key, tensor in compute().items()}
            self.keep(name, saved)
        return saved

    def steps(
        self, name: str, shape: type[T], jobs: Sequence[Callable[[], T]], label: str
    ) -> list[T]:
        """Numbered steps, shared between the workers."""
        named = [partial(self.step, f"{name}-{n}", shape, job) for n, job in enumerate(jobs)]
        return self.share(named, label)

    def tensor_steps(
        self, name: str, jobs: Sequence[Callable[[], dict[str, Tensor]]], label: str
    ) -> list[dict[str, Tensor]]:
        named = [partial(self.tensors, f"{name}-{n}", job) for n, job in enumerate(jobs)]
        return self.share(named, label)

    def share(self, steps: Sequence[Callable[[], T]], label: str) -> list[T]:
        """Run steps of this journal. Each worker takes its turn, and then reads the others'."""
        if self.folder is not None and workers.count() > 1:
            for step in track(workers.own(steps), label):
                step()
            workers.wait()
        return [step() for step in track(steps, label)]

    def names(self, prefix: str) -> list[str]:
        """Of the tensor steps that have been kept."""
        found = self.folder.glob(f"{prefix}*.safetensors") if self.folder else []
        return sorted(path.stem for path in found)

    def keep(self, name: str, tensors: dict[str, Tensor]) -> None:
        if self.folder is not None:
            write_tensors(self.folder / f"{name}.safetensors", tensors)

    def recall(self, name: str) -> dict[str, Tensor] | None:
        path = self.folder / f"{name}.safetensors" if self.folder else None
        return read_tensors(path) if path and path.exists() else None

    def close(self) -> None:
        """The result is safely written, so its steps can go."""
        if self.folder is not None:
            shutil.rmtree(self.folder)
            if not any(self.folder.parent.iterdir()):
                self.folder.parent.rmdir()
