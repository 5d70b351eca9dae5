"""A lexicon with the evidence behind it, and their files."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files
from babel_lens._model import LanguageModel
from babel_lens.errors import BabelError
from babel_lens.lexicon.entries import MECHANICAL
from babel_lens.lexicon.evidence import Evidence, LexiconHeader, evidence_files, load_evidence
from babel_lens.lexicon.lexicon import Lexicon


@dataclass(frozen=True)
class Label:
    text: str
    source: str
    evidence_hash: str


@dataclass(frozen=True)
class Named:
    """What naming a codec gave. Its `lexicon` is the part that users hold, and may relabel."""

    header: LexiconHeader
    evidence: dict[int, Evidence]  # in the order in which they were named
    lexicon: Lexicon

    @classmethod
    def of(cls, lm: LanguageModel, header: LexiconHeader, evidence: dict[int, Evidence]) -> "Named":
        return cls(header, evidence, Lexicon(lm, header, evidence))

    @classmethod
    def load(cls, lm: LanguageModel, folder: Path) -> "Named":
        named, path = cls.of(lm, *load_evidence(folder)), folder / "labels.json"
        for key, label in stored_labels(folder).items():
            if named.lexicon[key].evidence_hash != label.evidence_hash:
                raise BabelError(
                    f"The label of {key} in {path} is about another lexicon. Move it away."
                )
            named.lexicon.relabel({key: label.text}, source=label.source)
        return named

    @cached_property
    def hashes(self) -> dict[int, str]:
        """The hash that it had when each boundary was its last. What was made then still holds."""
        parts = [[e.evidence_hash for e in self.lexicon if e.boundary == b] for b in self.evidence]
        return dict(zip(self.evidence, map(storage.digest, accumulate(parts)), strict=True))

    @property
    def hash(self) -> str:
        """Ties readings and speak tests to this evidence. Labels have no part in it."""
        return [*self.hashes.values()][-1]

    def includes(self, other: "Named") -> bool:
        return other.hash in self.hashes.values()

    def grown(self, lm: LanguageModel, more: "Named") -> "Named":
        """With the boundaries of `more`. Its own entries and labels stay as they are."""
        ours, theirs = self.header, more.header
        header = replace(
            ours,
            axes_recovered=ours.axes_recovered + theirs.axes_recovered,
            controls_passed=ours.controls_passed + theirs.controls_passed,
            naming_order=ours.boundaries + theirs.boundaries,
        )
        grown = Named.of(lm, header, self.evidence | more.evidence)
        grown.take_labels(self)
        return grown

    def take_labels(self, other: "Named") -> None:
        for entry in other.lexicon:
            if entry.label_source != MECHANICAL and entry in self.lexicon:
                self.lexicon.relabel({entry.id: entry.label}, source=entry.label_source)

    def files(self, folder: Path) -> Files:
        """Labels that the folder has already are kept, for channels that have none here."""
        labels = stored_labels(folder) | written_labels(self.lexicon)
        files = evidence_files(self.header, self.evidence)
        return files | {"labels.json": storage.document("labels", labels)}


def written_labels(lexicon: Lexicon) -> dict[str, Label]:
    written = [entry for entry in lexicon if entry.label_source != MECHANICAL]
    return {e.id: Label(e.label, e.label_source, e.evidence_hash) for e in written}


def stored_labels(folder: Path) -> dict[str, Label]:
    path = folder / "labels.json"
    return storage.read_json(path, "labels", dict[str, Label]) if path.exists() else {}
