"""Resuming long jobs."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torch import Tensor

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
            saved = compute()
            self.keep(name, saved)
        return saved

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
