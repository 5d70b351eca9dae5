"""A lexicon with the evidence behind it, its labels, and their files."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self

import torch

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files
from babel_lens._model import LanguageModel
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import same_inputs
from babel_lens.errors import BabelError
from babel_lens.lexicon.direction import MECHANICAL
from babel_lens.lexicon.entries import Channel, Entry, channels_of, entries_of
from babel_lens.lexicon.evidence import Evidence, LexiconHeader, evidence_files, load_evidence
from babel_lens.lexicon.lexicon import Lexicon


@dataclass(frozen=True)
class Label:
    """One that somebody wrote. Of two for one channel, the later stands, whoever saves last."""

    text: str
    source: str
    evidence_hash: str
    time: float = 0


@dataclass(frozen=True)
class Named:
    """What naming gave. Its `lexicon` is the part that users hold, and may relabel."""

    lm: LanguageModel
    header: LexiconHeader
    evidence: dict[int, Evidence]  # in the order in which the boundaries were named
    lexicon: Lexicon

    @classmethod
    def of(
        cls,
        lm: LanguageModel,
        channels: dict[int, list[Channel]],
        header: LexiconHeader,
        evidence: dict[int, Evidence],
    ) -> Self:
        listed = torch.cat([part.tokens for part in evidence.values()]).unique().tolist()
        spelt, entries = dict(zip(listed, lm.spell(listed), strict=True)), list[Entry]()
        for b in sorted(evidence):
            entries += entries_of(channels[b], header, evidence[b], spelt)
        return cls(lm, header, evidence, Lexicon(lm, header, entries))

    @cached_property
    def hashes(self) -> dict[int, str]:
        """The hash that it had when each boundary was its last. What was made then still holds."""
        parts = [[e.evidence_hash for e in self.lexicon if e.boundary == b] for b in self.evidence]
        return dict(zip(self.evidence, map(storage.digest, accumulate(parts)), strict=True))

    @property
    def hash(self) -> str:
        """Ties readings and speak tests to this evidence. Labels have no part in it."""
        return [*self.hashes.values()][-1]

    @property
    def labels(self) -> dict[str, Label]:
        written = [entry for entry in self.lexicon if entry.label_source != MECHANICAL]
        return {
            e.id: Label(e.label, e.label_source, e.evidence_hash, e.label_time) for e in written
        }

    def labelled(self, labels: dict[str, Label]) -> Self:
        """A copy, with each of `labels` for which it has no label that is as new."""
        entries = [
            replace(entry, label=new.text, label_source=new.source, label_time=new.time)
            if (new := labels.get(entry.id))
            and (entry.label_source == MECHANICAL or new.time > entry.label_time)
            else entry
            for entry in self.lexicon
        ]
        return replace(self, lexicon=Lexicon(self.lm, self.header, entries))

    def with_stored(self, labels: dict[str, Label], path: Path) -> Self:
        for key, label in labels.items():
            if key not in self.lexicon or self.lexicon[key].evidence_hash != label.evidence_hash:
                raise BabelError(
                    f"The label of {key} in {path} is about another lexicon. Move it away."
                )
        return self.labelled(labels)

    def succeeding(self, earlier: "Named | None") -> Self:
        """With the labels of `earlier`, and inside its lexicon, which a user may be holding."""
        if earlier is None:
            return self
        vars(earlier.lexicon).update(vars(self.labelled(earlier.labels).lexicon))
        return replace(self, lexicon=earlier.lexicon)

    def is_like(self, other: "Named") -> bool:
        """Whether both were named on the same text, by the same recipe."""
        return same_inputs(self.header.provenance, other.header.provenance)

    def has_axes_of(self, other: "Named") -> bool:
        """Whether each id that both have means the same direction in both."""
        shared = self.evidence.keys() & other.evidence.keys()
        return all(
            torch.allclose(self.evidence[b].mixing, other.evidence[b].mixing) for b in shared
        )

    def joined(self, codec: Codec, other: "Named") -> "Named":
        """With the boundaries that only `other` has, and its newer labels."""
        if not (more := [b for b in other.evidence if b not in self.evidence]):
            return self.labelled(other.labels)
        evidence = self.evidence | {b: other.evidence[b] for b in more}
        grown = name_codec(self.lm, codec, self.header.joined(other.header), evidence)
        return grown.labelled(self.labels).labelled(other.labels)


def name_codec(
    lm: LanguageModel, codec: Codec, header: LexiconHeader, evidence: dict[int, Evidence]
) -> Named:
    if header.codec_hash != codec.hash:
        raise BabelError("The lexicon is another codec's. Move it away and name this one again.")
    if lacking := sorted(evidence.keys() - codec.boundaries.keys()):
        raise BabelError(f"The lexicon has boundaries {lacking} too. Load its folder again.")
    channels = {b: channels_of(lm, b, turned(codec, b, part)) for b, part in evidence.items()}
    return Named.of(lm, channels, header, evidence)


def turned(codec: Codec, boundary: int, evidence: Evidence) -> BoundaryCodec:
    """The maps whose coordinates are the lexicon's channels."""
    return codec.boundaries[boundary].rotate(evidence.mixing, evidence.centre)


def load_named(lm: LanguageModel, codec: Codec, folder: Path) -> Named | None:
    if not (folder / "lexicon.json").exists():
        return None
    return _with_labels_in(folder, name_codec(lm, codec, *load_evidence(folder)))


def lexicon_files(folder: Path, codec: Codec, named: Named) -> Files:
    """The folder's own lexicon, with what `named` adds to it. A conflict is an error."""
    if (there := load_named(named.lm, codec, folder)) is None:
        named = _with_labels_in(folder, named)
    elif there.is_like(named) and there.has_axes_of(named):
        named = there.joined(codec, named)
    else:
        raise BabelError(f"{folder} already holds another lexicon. Choose a new folder.")
    labels = storage.document("labels", named.labels)
    return evidence_files(named.header, named.evidence) | {"labels.json": labels}


def _with_labels_in(folder: Path, named: Named) -> Named:
    path = folder / "labels.json"
    labels = storage.read_json(path, "labels", dict[str, Label]) if path.exists() else {}
    return named.with_stored(labels, path)
