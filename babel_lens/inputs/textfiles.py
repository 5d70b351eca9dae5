"""The one place that reads what users write: corpora, recipes, labels and glosses."""

import json
import unicodedata
import warnings
from pathlib import Path

from babel_lens.errors import BabelError

SUFFIXES = (".txt", ".jsonl")
MAX_MB = 50


def read_text(path: Path, max_mb: float = MAX_MB) -> str:
    require_small([path], path, max_mb)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BabelError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise BabelError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text)


def require_small(files: list[Path], source: Path, max_mb: float = MAX_MB) -> None:
    if not source.exists():
        raise BabelError(f"There is no {source}. Check the path.")
    size = sum(file.stat().st_size for file in files) / 1e6
    if size > max_mb:
        raise BabelError(f"{source} holds {size:,.0f} MB; the limit is {max_mb} MB. Use a sample.")


def read_documents(source: Path) -> str:
    """A .txt file, the "text" fields of a .jsonl file, or all such files under a folder."""
    files = [source]
    if source.is_dir():
        visible = sorted(
            file
            for file in source.rglob("*")
            if file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(source).parts)
        )
        files = [file for file in visible if file.suffix.lower() in SUFFIXES]
        if 0 < len(files) < len(visible):
            read = f"{len(files)} of the {len(visible)} files in {source}"
            warnings.warn(f"Reading only {read}: those that are .txt or .jsonl.", stacklevel=2)
    require_small(files, source)
    if not files or files[0].suffix.lower() not in SUFFIXES:
        raise BabelError(f"{source} is not a .txt or .jsonl file, or a folder that holds some.")
    documents = []
    for file in files:
        documents += _records(file) if file.suffix.lower() == ".jsonl" else [read_text(file)]
    return "\n\n".join(document.strip("\n").rstrip() for document in documents if document.strip())


def _records(path: Path) -> list[str]:
    texts = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                texts.append(unicodedata.normalize("NFC", json.loads(line)["text"]))
            except (ValueError, KeyError, TypeError):
                raise BabelError(
                    f'{path}, line {number}: expected one JSON object, such as {{"text": "..."}}.'
                ) from None
    return texts
