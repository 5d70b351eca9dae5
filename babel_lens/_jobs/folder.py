"""A folder of results: its lock, its manifest, and publishing several files as one."""

import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from babel_lens._jobs import storage
from babel_lens.errors import BabelError

PARTIAL = "partial"  # all that is unfinished lies in here
UNFINISHED = re.compile(r"lock|staged|committed|\w+(-[0-9a-f]{16})+")
MANIFEST = "manifest.json"

Files = dict[str, bytes]  # by name


def checksum(name: str, data: bytes) -> str:
    return storage.sha256(storage.unix_lines(data) if name.endswith(".json") else data)


def read_manifest(folder: Path) -> dict[str, str]:
    return storage.read_json(folder / MANIFEST, "manifest", dict[str, str])


def listed(folder: Path) -> dict[str, str]:
    """The files that are both in the manifest and in the folder, with their checksums."""
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    return {p.name: manifest[p.name] for p in sorted(folder.glob("*")) if p.name in manifest}


def is_made_by_us(path: Path) -> bool:
    """Whether it is a file of a lens, the steps of unfinished jobs, or one of our pages."""
    if path.is_dir():
        return path.name == PARTIAL and all(UNFINISHED.fullmatch(p.name) for p in path.iterdir())
    if path.suffix.lower() in storage.PAGES:
        return path.is_file() and storage.is_page(path.read_bytes())
    is_lens = all((path.parent / name).exists() for name in ("codec.json", MANIFEST))
    return is_lens and path.name in (MANIFEST, *read_manifest(path.parent))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other job is writing here, and finish any publication that was cut short."""
    path = folder / PARTIAL / "lock"
    lock = filelock.FileLock(path)
    for attempt in count():
        with suppress(filelock.Timeout, FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
            if path.exists():  # its last holder may have removed the file that we had opened
                break
            lock.release()
        if attempt == 1:
            print(f"Waiting for another job to finish with {folder}.", file=sys.stderr)
        time.sleep(0.2)
    try:
        settle(folder)
        shutil.rmtree(folder / PARTIAL / "staged", ignore_errors=True)
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
        with suppress(OSError):  # it stays while it holds steps
            path.parent.rmdir()


def publish(folder: Path, files: Files, unlisted: Files | None = None) -> None:
    """Add files to a locked folder, and to its manifest but for the `unlisted`: all or none.

    They are staged, and one rename then commits them. If a kill comes while they are being moved
    in, whoever next opens the folder moves the rest.
    """
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    for path in (folder / name for name in files.keys() - manifest.keys()):
        described = path.with_suffix(".json")  # tensors are ours if the file about them is
        if path.exists() and not (described.exists() and storage.kind_of(described.read_bytes())):
            raise BabelError(f"{path} is no file of a lens. Choose another name for the folder.")
    manifest |= {name: checksum(name, data) for name, data in files.items()}
    staged = folder / PARTIAL / "staged"
    for name, data in (files | (unlisted or {})).items():
        storage.write_bytes(staged / name, data)
    storage.write_json(staged / MANIFEST, "manifest", dict(sorted(manifest.items())))
    staged.rename(staged.with_name("committed"))
    settle(folder)


def settle(folder: Path) -> None:
    """Move in what has been committed. A reader does this first, and needs no lock for it."""
    committed = folder / PARTIAL / "committed"
    # Readers start from the JSON files, so the tensors that they describe go first.
    for path in sorted(committed.glob("*"), key=lambda path: (path.suffix == ".json", path)):
        with suppress(FileNotFoundError):  # another process has just moved it
            path.replace(folder / path.name)
    if committed.exists():
        with suppress(FileNotFoundError):
            committed.rmdir()
