"""Minimal pairs: from Python, from a user's file, or from the builtin suite."""

import json
import random
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from babel_lens._display import tables
from babel_lens._jobs import storage
from babel_lens._model.model import Chat
from babel_lens.data.documents import as_chat, from_cell
from babel_lens.data.textfiles import field, find_header, json_rows, read_text, table_rows
from babel_lens.errors import BabelError

UNNAMED = "pairs"
CHOICE = re.compile(r"<(.*?)\|(.*?)>")


class Pair(NamedTuple):
    """Two prompts that differ a little, and the answer that should follow each."""

    prompt: str | Chat
    other_prompt: str | Chat
    answer: str | list[str]
    other_answer: str | list[str]
    family: str = UNNAMED


NEEDED = Pair._fields[:4]


class Pairs(Sequence[Pair]):
    """Minimal pairs, which pin down one or more behaviours.

    Each of the `rows` is (prompt, other prompt, answer, other answer), with an optional fifth
    item that names its family; or a mapping with the fields of `Pair`. A prompt is a string or a
    chat. An answer is appended as it is, so it usually starts with a space. It may be a list of
    strings, any of which is right.
    """

    def __init__(self, rows: Iterable[Sequence[Any] | Mapping[str, Any]]) -> None:
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            raise BabelError("Give a list of pairs. To read a file, use Pairs.load.")
        rows = rows.to_dict("records") if isinstance(rows, tables.Frame) else rows
        self._pairs = [_checked(row, f"Pair {number}") for number, row in enumerate(rows, 1)]
        if not self._pairs:
            raise BabelError("There are no pairs. Give at least one.")
        self._families = Counter(pair.family for pair in self._pairs)

    @classmethod
    def builtin(cls, part: Literal["fit", "validation", "test"] = "test") -> "Pairs":
        """Ten families of English pairs. Each `part` has its own templates, names and nouns.

        The shipped task channels were fitted on "fit", and their settings chosen on "validation".
        """
        suite = tomllib.loads(read_text(storage.shipped("recipes") / "pairs" / "builtin.toml"))
        if part not in suite:
            raise BabelError(f"The builtin pairs have no part {part!r}. Choose from {list(suite)}.")
        rows: list[tuple[str, ...]] = []
        for family, templates in suite[part]["templates"].items():
            rng = random.Random(f"{part} {family}")
            drawn = (templates[n % len(templates)] for n in range(suite[part]["pairs"]))
            rows += [(*_fill(template, suite[part]["words"], rng), family) for template in drawn]
        return cls(dict.fromkeys(rows))

    @classmethod
    def load(cls, path: storage.Folder, *, columns: Mapping[str, str] | None = None) -> "Pairs":
        """Read `path`: a .jsonl file, or a table whose header names the fields of `Pair`.

        If the file has other names, `columns` gives them, as in {"prompt": "clean_prefix"}.
        Spreadsheets lose spaces, so in a table an answer that starts a word gets its space back.
        """
        path = Path(path)
        if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl"):
            raise BabelError(f"{path} is not a .csv, .tsv or .jsonl file. Save it as one.")
        read = json_rows if path.suffix.lower() == ".jsonl" else _table_rows
        rows = json_rows(path) if read is json_rows else _table_rows(path, columns or {})
        return cls([_checked(row, f"{path}, line {line}", columns) for line, row in rows])

    def save(self, path: storage.Folder) -> None:
        """Write the .jsonl file `path`, which keeps every space."""
        if Path(path).suffix.lower() != ".jsonl":
            raise BabelError(f"Pairs are saved as JSON lines. Give a .jsonl path, not {path}.")
        lines = [json.dumps(pair._asdict()) + "\n" for pair in self]
        storage.write_bytes(Path(path), "".join(lines).encode())

    @property
    def families(self) -> list[str]:
        """Their names, in order of appearance."""
        return list(self._families)

    def to_dict(self) -> dict[str, Any]:
        """Its pairs, as data that `json.dumps` takes."""
        return {"pairs": [pair._asdict() for pair in self]}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each pair."""
        return tables.Frame(self._pairs)

    @overload
    def __getitem__(self, key: int) -> Pair: ...
    @overload
    def __getitem__(self, key: slice | str) -> "Pairs": ...
    def __getitem__(self, key: int | slice | str) -> "Pair | Pairs":
        """One pair, a slice, or a family by its name."""
        if not isinstance(key, str):
            return Pairs(self._pairs[key]) if isinstance(key, slice) else self._pairs[key]
        if key not in self.families:
            raise BabelError(f"There is no family {key!r}. Choose from {self.families}.")
        return Pairs(pair for pair in self if pair.family == key)

    def __len__(self) -> int:
        return len(self._pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pairs) and self._pairs == other._pairs

    def __repr__(self) -> str:
        return f"<Pairs {dict(self._families)}>"


def spaced(prompt: str, answer: str) -> str:
    """The answer with a space before it, if without one it would run into the prompt's end."""
    joint = prompt[-1:] + answer[:1]
    wide = [c for c in joint if unicodedata.east_asian_width(c) in "WF"]
    unspaced_script = any("HANGUL" not in unicodedata.name(c, "") for c in wide)
    return f" {answer}" if re.fullmatch(r"[\w.,:;!?)]\w", joint) and not unspaced_script else answer


def _checked(row: object, where: str, columns: Mapping[str, str] | None = None) -> Pair:
    if isinstance(row, Mapping):
        named = _renamed(row, where, columns or {})
        row = [*(named[name] for name in NEEDED), named["family"] or UNNAMED]
    if not isinstance(row, list | tuple) or len(row) not in (4, 5):
        raise BabelError(f"{where} must hold {', '.join(NEEDED)} and, if you like, a family.")
    values = [_value(name, cell, where) for name, cell in zip(Pair._fields, row, strict=False)]
    pair = Pair(*values)
    if pair.prompt == pair.other_prompt or pair.answer == pair.other_answer:
        raise BabelError(f"{where}: the two prompts must differ, and so must the two answers.")
    return pair


def _renamed(row: Mapping[str, Any], where: str, columns: Mapping[str, str]) -> dict[str, Any]:
    named = {field(str(key)): value for key, value in row.items()}
    keys = {name: field(columns.get(name, name)) for name in Pair._fields}
    if lacking := [name for name in (*NEEDED, *columns) if keys.get(name) not in named]:
        raise BabelError(f"{where} has no {lacking[0]}. It has {list(row)}. Give columns=.")
    return {name: named.get(key) for name, key in keys.items()}


def _value(name: str, cell: Any, where: str) -> Any:
    if isinstance(cell, str) and cell:
        return cell
    if name.endswith("prompt") and (chat := as_chat(cell)):
        return chat
    is_set = name.endswith("answer") and isinstance(cell, list | tuple | set | frozenset)
    if is_set and cell and all(isinstance(text, str) and text for text in cell):
        texts = list(dict.fromkeys(cell)) if isinstance(cell, Sequence) else sorted(cell)
        return texts if len(texts) > 1 else texts[0]
    raise BabelError(f"{where}: its {name} is {cell!r:.80}. Give some text.")


def _table_rows(path: Path, columns: Mapping[str, str]) -> Iterator[tuple[int, object]]:
    header = find_header(path, lambda names: names >= {field(columns.get(n, n)) for n in NEEDED})
    if header is None:
        raise BabelError(f"{path} has no header. Put {','.join(Pair._fields)} above the pairs.")
    families: dict[str, str] = {}  # as each was first spelt
    for line, row in table_rows(path, header):
        row = _renamed(row, str(path), columns)
        family = (row.pop("family") or "").strip()
        tidy = _respaced(row) | {"family": families.setdefault(family.casefold(), family)}
        yield (
            line,
            [from_cell(cell, f"{path}, line {line}") for cell in tidy.values()][: 4 + bool(family)],
        )


def _respaced(row: dict[str, str]) -> dict[str, str]:
    tidy = {name: cell.strip() for name, cell in row.items()}
    for prompt, answer in [("prompt", "answer"), ("other_prompt", "other_answer")]:
        space = " " * (row[answer].startswith(" ") and bool(tidy[answer]))
        tidy[answer] = spaced(tidy[prompt], space + tidy[answer])
    return tidy


def _fill(template: str, words: dict[str, str], rng: random.Random) -> tuple[str, ...]:
    """One pair from a template. The suite's file explains the notation."""
    slots = {}
    for name in dict.fromkeys(re.findall(r"\{([a-z]+)\d", template)):
        entries = words[name].split()
        for number, entry in enumerate(rng.sample(entries, len(entries)), 1):
            slots[f"{name}{number}"] = entry.split("/") if "/" in entry else entry
    text, _, answers = template.format_map(slots).rpartition("<")
    return CHOICE.sub(r"\1", text), CHOICE.sub(r"\2", text), *answers.removesuffix(">").split("|")
