"""Files: JSON and safetensors, stamped with a format version and written atomically."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import safetensors.torch
from huggingface_hub import constants
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from babel_lens.errors import BabelError

FORMAT = 2
PAGES = (".html", ".htm")
STAMP = b"<!-- babel-lens "  # it starts the last line of our pages
NOT_OURS = (ValueError, KeyError, TypeError, RecursionError)  # from reading any other JSON

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview
Folder = str | os.PathLike[str]


def shipped(name: str) -> Path:
    """frozen/ or recipes/: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder(name: str) -> Path:
    """For what can be made again. It is beside the hub's downloads, and may not exist yet."""
    return Path(constants.HF_ASSETS_CACHE, "babel-lens", name).expanduser()


def path_of(given: Folder) -> Path:
    """A path as a user gave it, with `~` for their home. It outlasts a change of working folder."""
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise BabelError(f"Give the path of a file or a folder, not {given!r:.60}.")
    return Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (it leaves "~nobody" alone)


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


def write_bytes(path: Path, *parts: Bytes) -> None:
    """A reader finds the old file or the whole new one, whenever the writer is killed."""
    if path.is_dir():
        raise BabelError(f"{path.resolve()} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def document(kind: str, content: object) -> bytes:
    stored = {"format": FORMAT, "kind": kind, "content": plain(content)}
    return json.dumps(stored, indent=1).encode() + b"\n"


def tensor_bytes(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({k: v.detach().cpu().contiguous() for k, v in tensors.items()})


def write_json(path: Path, kind: str, content: object) -> None:
    write_bytes(path, document(kind, content))


def replaceable(given: Folder, what: str, is_ours: Callable[[bytes], bool]) -> Path:
    """The path, if it is free or holds `what` we are about to write, as `is_ours` judges it."""
    path = path_of(given)
    if path.is_file() and path.stat().st_size and not is_ours(path.read_bytes()):
        raise BabelError(
            f"{path} exists, and is no {what} that this release of babel-lens can replace. "
            "Choose another name, or remove it."
        )
    return path.resolve() if path.is_symlink() else path  # the link stays, and its target is new


def save_json(given: Folder, kind: str, content: object) -> Path:
    """To a file that a user named. It replaces only a file of this kind."""
    path = replaceable(given, f"{kind} file", lambda data: kind_of(data) == kind)
    write_json(path, kind, content)
    return path


def kind_of(data: bytes) -> str | None:
    """The kind of one of our JSON files, unless its format is newer than this release."""
    with suppress(*NOT_OURS):
        stored = json.loads(data)
        return stored["kind"] if "content" in stored and stored["format"] <= FORMAT else None
    return None


def page_path(given: Folder, kind: str) -> Path:
    """Where a page of this kind may go. Ask before long work, so that a refusal comes early."""
    path = replaceable(given, f"{kind} page", lambda data: is_own_page(data, kind))
    if path.suffix.lower() not in PAGES:
        raise BabelError(f"A {kind} is a web page. Give a path that ends in .html, not {path}.")
    return path


def save_page(given: Folder, kind: str, html: str) -> Path:
    """It replaces only a page of this kind that we wrote and that nobody has edited since."""
    write_bytes(path := page_path(given, kind), stamped(html.encode(), kind))
    return path


def is_page(data: bytes) -> bool:
    """Whether we wrote it, whoever has edited it since."""
    return STAMP in data or _unstamped_kind(data) is not None


def is_own_page(data: bytes, kind: str) -> bool:
    body, stamp, _ = data.rpartition(STAMP)
    return unix_lines(data) == stamped(body, kind) if stamp else _unstamped_kind(data) == kind


def stamped(body: bytes, kind: str) -> bytes:
    body = unix_lines(body)
    return body + STAMP + f"{kind} {FORMAT} {sha256(body)[:16]} -->\n".encode()


def unix_lines(data: bytes) -> bytes:
    """Git may give a file other line endings, which does not change what it says."""
    return data.replace(b"\r\n", b"\n")


def _unstamped_kind(page: bytes) -> str | None:
    """Version 0.1 stamped no page: each is known by its title, and a plot by our layout."""
    if b"\n# A babel-lens codec of " in page[:1000]:
        return "card"
    if b"<title>" in page[:500]:
        return "report" if b": a babel-lens report</title>" in page[:1000] else None
    layout = b'"pad":{"t":28}', b'"hoverlabel":{"align":"left","namelength":-1}'
    return "plot" if all(page.count(part) == 1 for part in layout) else None


def read_json(path: Path, kind: str, shape: type[T]) -> T:
    return read_any(path, {kind: shape})


def read_any(path: Path, shapes: Mapping[str, type[T]]) -> T:
    """A file of any of these kinds."""
    try:
        stored = json.loads(path.read_bytes())
        newer, found, content = stored["format"] > FORMAT, stored["kind"], stored["content"]
    except FileNotFoundError:
        raise missing(path) from None
    except NOT_OURS as error:
        raise damaged(path, "it is not a babel-lens JSON file") from error
    if newer:
        raise BabelError(
            f"{path} has format {stored['format']}, and this release reads up to {FORMAT}. "
            "Upgrade babel-lens."
        )
    if str(found) not in shapes:
        raise BabelError(f"{path} holds {found!r}, not {next(iter(shapes))!r}.")
    try:
        return TypeAdapter(shapes[found]).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def read_tensors(path: Path, expected_sha256: str) -> dict[str, Tensor]:
    if not path.exists():
        raise missing(path)
    data = path.read_bytes()
    if sha256(data) != expected_sha256:
        raise damaged(path, "its SHA-256 is not the recorded one")
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise damaged(path, str(error)) from error


def missing(path: Path) -> BabelError:
    return BabelError(f"There is no {path.name} in {path.parent}. Check the folder's name.")


def damaged(path: Path, reason: str) -> BabelError:
    return BabelError(f"{path} is damaged or cut short ({reason}). Restore it, or make it again.")


def group(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors named `prefix.something`, by the rest of their names."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def by_boundary(parts: Mapping[int, dict[str, Tensor]]) -> dict[str, Tensor]:
    """One flat set of tensors, named `b0.something` and so on."""
    return {f"b{b}.{k}": v.clone() for b, part in parts.items() for k, v in part.items()}


def boundaries_in(tensors: dict[str, Tensor]) -> list[int]:
    return sorted({int(found[1]) for name in tensors if (found := re.match(r"b(\d+)\.", name))})


class Plain:
    """A result that is plain data."""

    def to_dict(self) -> dict[str, Any]:
        """Its fields, as data that `json.dumps` takes."""
        return plain(self)


class Stored:
    """A result with a file of its own. `_kind` is stored, so it never changes."""

    _kind: ClassVar[str]

    def save(self, path: Folder) -> None:
        """Write it as JSON to the file `path`, for `load` to open. No other kind is replaced."""
        save_json(path, self._kind, self)

    @classmethod
    def load(cls, path: Folder) -> Self:
        """Open the JSON file `path`, which `save` or a job's `out` folder holds."""
        return read_any(path_of(path), {one._kind: one for one in (cls, *cls.__subclasses__())})  # noqa: SLF001


def stored_form(result: Stored) -> bytes:
    return document(result._kind, result)  # noqa: SLF001
