"""Files: JSON and safetensors, stamped with a format version and written atomically."""

import hashlib
import json
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from babel_lens.errors import BabelError

FORMAT = 1
MANIFEST = "manifest.json"

T = TypeVar("T")
Folder = str | os.PathLike[str]


def shipped(name: str) -> Path:
    """frozen/ or recipes/: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: object) -> str:
    """A short hash of plain data."""
    return sha256(json.dumps(value, sort_keys=True).encode())[:16]


def versions() -> dict[str, str]:
    names = ("babel-lens", "torch", "transformer-lens", "transformers")
    return {name: version(name) for name in names}


def plain(value: object) -> Any:
    """A dataclass, or any nest of them, as JSON data."""
    return TypeAdapter(Any).dump_python(value, mode="json")


def write_bytes(path: Path, data: bytes) -> None:
    """A reader finds the old file or the whole new one, whenever the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _document(kind: str, content: object) -> bytes:
    document = {"format": FORMAT, "kind": kind, "content": plain(content)}
    return json.dumps(document, indent=1).encode() + b"\n"


def write_json(path: Path, kind: str, content: object) -> None:
    write_bytes(path, _document(kind, content))


def read_json(path: Path, kind: str, shape: type[T]) -> T:
    return read_any(path, {kind: shape})


def read_any(path: Path, shapes: Mapping[str, type[T]]) -> T:
    """A file of any of these kinds."""
    try:
        document = json.loads(path.read_bytes())
        newer, found, content = document["format"] > FORMAT, document["kind"], document["content"]
    except FileNotFoundError:
        raise missing(path) from None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, "it is not a babel-lens JSON file") from error
    if newer:
        raise BabelError(
            f"{path} has format {document['format']}, and this release reads up to {FORMAT}. "
            "Upgrade babel-lens."
        )
    if str(found) not in shapes:
        raise BabelError(f"{path} holds {found!r}, not {next(iter(shapes))!r}.")
    try:
        return TypeAdapter(shapes[found]).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the file's SHA-256, for the JSON that describes it."""
    data = safetensors.torch.save({k: v.detach().cpu().contiguous() for k, v in tensors.items()})
    write_bytes(path, data)
    return sha256(data)


def read_tensors(path: Path, expected_sha256: str | None = None) -> dict[str, Tensor]:
    if not path.exists():
        raise missing(path)
    data = path.read_bytes()
    if expected_sha256 and sha256(data) != expected_sha256:
        raise damaged(path, "its SHA-256 is not the recorded one")
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise damaged(path, str(error)) from error


def missing(path: Path) -> BabelError:
    return BabelError(f"There is no {path.name} in {path.parent}. Check the folder's name.")


def damaged(path: Path, reason: str) -> BabelError:
    return BabelError(f"{path} is damaged or cut short ({reason}). Restore it, or make it again.")


def read_manifest(folder: Path) -> dict[str, str]:
    return read_json(folder / MANIFEST, "manifest", dict[str, str])


def publish(
    path: Path, kind: str, result: object, companions: dict[str, str] | None = None
) -> None:
    """Write a finished result, and list it in the manifest with the hashes of its companions.

    The result comes last, so a kill leaves a job to finish, and never a result that is unlisted.
    """
    data, folder = _document(kind, result), path.parent
    entries = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    entries |= {path.name: sha256(data), **(companions or {})}
    write_json(folder / MANIFEST, "manifest", dict(sorted(entries.items())))
    write_bytes(path, data)


def group(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors named `prefix.something`, by the rest of their names."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def by_boundary(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """One flat set of tensors, named `b0.something` and so on."""
    return {f"b{b}.{k}": v.clone() for b, part in enumerate(parts) for k, v in part.items()}
