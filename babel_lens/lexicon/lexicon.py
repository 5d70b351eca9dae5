"""The lexicon: entries to search, filter and label."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, overload

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._model import LanguageModel
from babel_lens.data.labels import AXES, EXPORTED, Row, read_labels
from babel_lens.data.textfiles import write_table
from babel_lens.errors import BabelError
from babel_lens.lexicon.direction import MECHANICAL, Verdict
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.evidence import LexiconHeader
from babel_lens.lexicon.search import GOOD, ranked

SHOWN = 40
COLUMNS = (
    *("id", "boundary", "index", "label", "label_source", "verdict"),
    *("score", "p", "q", "holm", "paper_named", "detectable", AXES),
)
PRINTED = {"id": "id", "caption": "label", "verdict": "verdict", "score": "r", "q": "q"}
ALSO_NAMED = {"holm": "Holm", "paper_named": "paper's rule"}
LONGEST = 200  # characters, in a label or a query
VERDICTS: tuple[Verdict, ...] = ("named", "no gloss", "underpowered")

Labels = Callable[[Entry], str | None] | Mapping[str, str] | tables.Frame | storage.Folder


class Entries(tables.Shown):
    """Some of a lexicon's entries, in order. Index it by number, or by id or label."""

    def __init__(self, lm: LanguageModel, entries: list[Entry]) -> None:
        self._lm, self._by_id = lm, {entry.id: entry for entry in entries}

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | Entry) and bool(self._matching(key))

    def _matching(self, key: str | Entry) -> list[Entry]:
        """Ids recur in every lexicon, so an entry must have the same evidence too."""
        if isinstance(key, Entry):
            return [e for e in self._matching(key.id) if e.evidence_hash == key.evidence_hash]
        if (name := key.strip()) in self._by_id:
            return [self._by_id[name]]
        name = name.casefold()
        found = [entry for entry in self if entry.label.casefold() == name]
        if not found and (placed := re.fullmatch(r"(.+) \((b[\d.]+)\)", name)):  # "years (b7)"
            alike = [entry for entry in self if entry.label.casefold() == placed[1]]
            found = [entry for entry in alike if placed[2] in (entry.id, f"b{entry.boundary}")]
        return found or [e for e in self if name in map(str.casefold, self._mechanical(e))]

    def _mechanical(self, entry: Entry) -> tuple[str, str]:
        """Its mechanical label, and the same with bytes as version 0.1 printed them."""
        words = entry.mechanical_label.split(" ")
        if any("<0x" in word for word in words):
            ids = [token for listed in entry.token_ids.values() for token in listed]
            spelt = [text.strip(" ") for listed in entry.tokens.values() for text in listed]
            raw = dict(
                zip(spelt[::-1], self._lm.tokenizer.convert_ids_to_tokens(ids[::-1]), strict=True)
            )
            words = [raw[word] if "<0x" in word and word in raw else word for word in words]
        return entry.mechanical_label, " ".join(words)

    def _part(self, entries: list[Entry]) -> "Entries":
        return Entries(self._lm, entries)

    def __repr__(self) -> str:
        return f"<{len(self)} channels, {sum(entry.named for entry in self)} named>"

    @overload
    def __getitem__(self, key: int | str | Entry) -> Entry: ...
    @overload
    def __getitem__(self, key: slice) -> "Entries": ...
    def __getitem__(self, key: int | str | Entry | slice) -> "Entry | Entries":
        if isinstance(key, slice):
            return self._part(list(self)[key])
        if not isinstance(key, str | Entry):
            return list(self)[key]
        if len(found := self._matching(key)) == 1:
            return found[0]
        name = key.strip() if isinstance(key, str) else key.id
        if isinstance(key, Entry) and name in self._by_id:
            raise BabelError(f"This {name} is an entry of another lens's lexicon. Search this one.")
        if found:
            ids = ", ".join(entry.id for entry in found)
            raise BabelError(f"Several channels have the label {name!r}: {ids}. Give one's id.")
        if re.fullmatch(r"b\d+\.t\d+", name) and not any(".t" in own for own in self._by_id):
            raise BabelError(
                f"{name} is a task channel's id. `lens.tasks` lists those, once they are named."
            )
        nearest = ranked(self._lm, list(self), name[:LONGEST])[:3]
        near = "; ".join(f"{entry.id} ({entry.caption})" for entry, _ in nearest)
        advice = f"Did you mean {near}?" if near else "Ids look like 'b6.17'; search for one."
        raise BabelError(
            f"There is no channel {name[:LONGEST]!r}. {advice} To steer by a topic, use bl.concept."
        )

    def filter(
        self,
        test: Callable[[Entry], bool] | None = None,
        *,
        boundary: int | None = None,
        named: bool | None = None,
    ) -> "Entries":
        """The entries at `boundary` that are `named`, or not, and pass the function `test`."""
        if boundary is not None:
            self._lm.site(boundary)
        found = [e for e in self if boundary in (None, e.boundary) and named in (None, e.named)]
        return self._part(found if test is None else list(filter(test, found)))

    def search(self, word: str) -> "Matches":
        """The entries that match `word`, which may be a phrase, best first and with scores.

        Most topics have no channel of their own, and then there are none.
        """
        if not isinstance(word, str) or len(word) > LONGEST:
            raise BabelError(f"Search for a word, or a phrase of up to {LONGEST} characters.")
        return Matches(self._lm, word, ranked(self._lm, list(self), word))

    def summary(self) -> dict[str, object]:
        verdicts = Counter(entry.verdict for entry in self)
        return {
            "channels": len(self),
            **{verdict: verdicts[verdict] for verdict in VERDICTS},
            "holm": sum(entry.holm for entry in self),
            "paper_named": sum(entry.paper_named for entry in self),
        }

    def to_dict(self) -> dict[str, Any]:
        return self.summary() | {"entries": [entry.to_dict() for entry in self]}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each entry. `relabel` reads its `label` column back."""
        frame = tables.frame(({key: getattr(e, key) for key in COLUMNS} for e in self), COLUMNS)
        return frame.assign(**{EXPORTED: frame["label"]})

    def export(self, path: storage.Folder) -> None:
        """Write `to_frame()` to `path`, as a CSV file that spreadsheets open and `relabel` reads.

        It replaces only an earlier export, all of whose labels have been read back or replaced.
        """
        frame = self.to_frame()

        def is_spent(data: bytes) -> bool:
            header = data.decode("utf-8-sig", "replace").partition("\n")[0].strip()
            with suppress(BabelError):  # such as another lens's labels
                return header.split(",") == list(frame) and not self._news_in(path)
            return False

        write_table(storage.replaceable(path, "sheet without new labels", is_spent), frame)

    def _news_in(self, sheet: tables.Frame | storage.Folder) -> dict[str, Row]:
        """A row that was not edited is a backup: it never undoes a label that was set since."""
        news = {}
        for key, row in read_labels(sheet).items():
            if row.source == MECHANICAL:
                continue
            if row.axes not in ("", (entry := self[key]).axes_hash):
                raise BabelError(
                    f"The label of {key} was exported from a lens in which that id is another "
                    f"direction. To use it here all the same, delete the column {AXES}."
                )
            is_known = row.label in (entry.label, *self._mechanical(entry))
            if not is_known and (row.source is None or not entry.label_time):
                news[key] = row
        return news

    def plot(self) -> plots.Figure:
        """How many channels have each verdict, by boundary."""
        return Overview(0, self._counts()).plot()

    def _counts(self) -> list[dict[str, Any]]:
        boundaries = sorted({entry.boundary for entry in self})
        return [{"boundary": b, **self.filter(boundary=b).summary()} for b in boundaries]

    def _view(self) -> tables.View:
        counts = ", ".join(f"{name}: {count}" for name, count in self.summary().items())
        rows = [vars(entry) | {"caption": entry.caption} for entry in self]
        return tables.View("", rows, PRINTED | ALSO_NAMED, [counts], SHOWN)


class Matches(Entries):
    """What a search found, best first. `scores` holds each id's match, from 0 to 1."""

    def __init__(self, lm: LanguageModel, query: str, found: list[tuple[Entry, float]]) -> None:
        super().__init__(lm, [entry for entry, _ in found])
        self.query, self.scores = query, {entry.id: score for entry, score in found}

    @property
    def good(self) -> bool:
        """Whether any entry matches well enough to be taken as being about the query."""
        return any(score >= GOOD for score in self.scores.values())

    def _advice(self) -> str:
        query = repr(self.query)
        return (
            f"No channel fits {query}. To steer by it or detect it, use bl.concept(lens, {query})."
        )

    def __getitem__(self, key: Any) -> Any:
        if not (self or isinstance(key, slice)):
            raise BabelError(self._advice())
        return super().__getitem__(key)

    def _part(self, entries: list[Entry]) -> Entries:
        return Matches(self._lm, self.query, [(e, self.scores[e.id]) for e in entries])

    def summary(self) -> dict[str, object]:
        """The counts, the query, whether it was matched well, and the scores."""
        return super().summary() | {"query": self.query, "good": self.good, "scores": self.scores}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each entry, with its `match`."""
        return super().to_frame().assign(match=list(self.scores.values()))

    def _view(self) -> tables.View:
        rows = [row | {"match": self.scores[row["id"]]} for row in super()._view().rows]
        note = f"A match of {GOOD} or more is good." if self.good else self._advice()
        return tables.View("", rows, {"id": "id", "match": "match"} | PRINTED, [note], SHOWN)


class Lexicon(Entries):
    """Every channel of a codec, from `lens.lexicon`. Index, search or filter it."""

    def __init__(self, lm: LanguageModel, header: LexiconHeader, entries: list[Entry]) -> None:
        super().__init__(lm, entries)
        self._header = header

    def relabel(self, labels: Labels, *, source: str = "user") -> None:
        """Set `labels` from a function, a mapping, or a DataFrame or a file of ids and labels.

        `source` says who wrote them. Verdicts do not change: they are about the tokens. `lens.save`
        keeps the labels.
        """
        if not isinstance(source, str) or source.strip() in ("", MECHANICAL):
            raise BabelError("source must say who wrote the labels, such as 'model-labelled'.")
        sources = {}
        if callable(labels):
            labels = {entry.id: text for entry in self if (text := labels(entry)) is not None}
        elif not isinstance(labels, Mapping):
            rows = self._news_in(labels)
            labels = {key: row.label for key, row in rows.items()}
            sources = {key: row.source for key, row in rows.items() if row.source}
        # A label is newer than the one that it replaces, whatever another machine's clock said.
        now = max(time.time(), *(entry.label_time + 1e-6 for entry in self))
        changed = []
        for key, text in labels.items():
            label, writer = _checked(key, text), sources.get(key, source)
            changed.append(replace(self[key], label=label, label_source=writer, label_time=now))
        self._by_id |= {entry.id: entry for entry in changed}

    def overview(self) -> "Overview":
        """The counts at each boundary, with the controls."""
        header, rows = self._header, self._counts()
        for row in rows:
            n = header.boundaries.index(row["boundary"])
            row.update(
                second_seed=header.axes_recovered[n], controls_passed=header.controls_passed[n]
            )
        return Overview(header.controls, rows)


@dataclass(frozen=True)
class Overview(tables.Shown):
    """A lexicon's counts at each of its `boundaries`, with its random controls."""

    controls: int
    boundaries: list[dict[str, int]]

    def summary(self) -> dict[str, object]:
        keys = [key for key in self.boundaries[0] if key != "boundary"]
        return {key: sum(row[key] for row in self.boundaries) for key in keys}

    def plot(self) -> plots.Figure:
        """How many channels have each verdict, by boundary."""
        series: dict[str, dict[str, float]] = {
            key: {str(row["boundary"]): row[key] for row in self.boundaries} for key in VERDICTS
        }
        title, colours = "Channels by verdict", [plots.PASSED, plots.FAILED, plots.UNDECIDED]
        return plots.bars(title, "boundary", "channels", series, stacked=True, colours=colours)

    def _view(self) -> tables.View:
        notes = [
            "In all: " + ", ".join(f"{key} {count}" for key, count in self.summary().items()),
            "named: its tokens predicted the channel on unseen text. no gloss: they did not, "
            "though planted ones would have.",
            "holm, paper_named: named by Holm's correction, and by the paper's rule. second_seed: "
            "axes found again.",
            f"controls_passed: of {self.controls} random directions per boundary, those with "
            "p <= 0.05.",
        ]
        return tables.View("Lexicon", self.boundaries, notes=notes)


def _checked(key: str, text: object) -> str:
    if not isinstance(text, str) or not 0 < len(text.strip()) <= LONGEST:
        raise BabelError(f"The label of {key} must be text of 1 to {LONGEST} characters.")
    return text.strip()
