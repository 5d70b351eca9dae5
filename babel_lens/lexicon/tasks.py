"""Task channels: a few more directions beside a codec's own, with their entries and files."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files
from babel_lens._model import LanguageModel
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec
from babel_lens.errors import BabelError
from babel_lens.lexicon.evidence import Evidence, LexiconHeader, pack_evidence, unpack_evidence
from babel_lens.lexicon.named import Label, Named

MAPS = ("read", "write", "centre")
SAME = 0.9999  # the cosine of two directions that differ only by rounding


@dataclass(frozen=True)
class TaskAxes:
    """One boundary's. They and the codec's channels do not move one another."""

    read: Float[Tensor, "task d_model"]
    write: Float[Tensor, "task d_model"]
    centre: Float[Tensor, "task"]
    families: list[str]  # the behaviour that each serves most

    def __add__(self, more: "TaskAxes") -> "TaskAxes":
        read, write, centre = (torch.cat([getattr(a, k) for a in (self, more)]) for k in MAPS)
        return TaskAxes(read, write, centre, self.families + more.families)

    def after(self, count: int) -> "TaskAxes":
        return TaskAxes(*(part[count:] for part in vars(self).values()))

    def agrees_with(self, other: "TaskAxes") -> bool:
        """Whether those that both have are the same directions, at any scale."""
        count = min(len(self.write), len(other.write))
        return bool((F.cosine_similarity(self.write[:count], other.write[:count]) > SAME).all())

    def rescaled(self, scale: Float[Tensor, "task"], centre: Float[Tensor, "task"]) -> "TaskAxes":
        """With each value z replaced by scale * (z - centre)."""
        read, write = self.read * scale[:, None], self.write / scale[:, None]
        return TaskAxes(read, write, scale * (self.centre + centre), self.families)

    def alone(self, maps: BoundaryCodec) -> BoundaryCodec:
        """Maps that read only these."""
        read, write, centre = (getattr(self, name).to(maps.mean) for name in MAPS)
        return replace(maps, mean=maps.mean + centre @ write, read=read, write=write.T)

    def beside(self, maps: BoundaryCodec) -> BoundaryCodec:
        """Maps that read the codec's channels, and then these."""
        own = self.alone(maps)
        read, write = torch.cat([maps.read, own.read]), torch.cat([maps.write, own.write], 1)
        return replace(own, read=read, write=write)


@dataclass(frozen=True)
class Tasks:
    sources: list[str]  # a hash of each set of pairs that added channels, oldest first
    axes: dict[int, TaskAxes]
    named: Named | None = None  # of the channels that there were when they were named

    @property
    def hash(self) -> str:
        reads = [axes.read.numpy().tobytes() for axes in self.axes.values()]
        return storage.digest(list(map(storage.sha256, reads)))

    @property
    def families(self) -> dict[int, list[str]]:
        return {b: axes.families for b, axes in self.axes.items()}

    @property
    def named_ids(self) -> set[str]:
        return {entry.id for entry in self.named.lexicon} if self.named else set()

    def described(
        self, lm: LanguageModel, codec: Codec, header: LexiconHeader, evidence: dict[int, Evidence]
    ) -> Named:
        maps = {b: axes.beside(codec.boundaries[b]) for b, axes in self.axes.items()}
        return Named(lm, header, evidence, maps, self.families)

    def joined(self, other: "Tasks") -> "Tasks | None":
        """All the channels and labels of both, under the wider naming. None if they conflict."""
        first, second = (self, other) if other.named_ids <= self.named_ids else (other, self)
        shared, named = self.axes.keys() & other.axes.keys(), first.named
        if not all(self.axes[b].agrees_with(other.axes[b]) for b in shared):
            return None
        if named and second.named:
            ours, theirs = first.named_ids, second.named_ids
            is_alike = named.came_from(second.named.header.provenance)
            # Only a naming of more channels may differ from the one that it replaces.
            if not (theirs < ours or (theirs == ours and is_alike)):
                return None
            named = named.labelled(second.named.labels)
        axes = second.axes | first.axes  # naming sets their scale, so the first's are kept
        axes |= {b: axes[b] + second.axes[b].after(len(axes[b].write)) for b in shared}
        return Tasks(max(self.sources, other.sources, key=len), dict(sorted(axes.items())), named)


@dataclass(frozen=True)
class _File:
    codec_hash: str
    sources: list[str]
    families: dict[int, list[str]]
    header: LexiconHeader | None
    labels: dict[str, Label]
    sha256: str


def load_tasks(lm: LanguageModel, codec: Codec, folder: Path) -> Tasks | None:
    if not (path := folder / "tasks.json").exists():
        return None
    file = storage.read_json(path, "task channels", _File)
    if file.codec_hash != codec.hash:
        raise BabelError(f"The task channels in {path} are another codec's. Move them away.")
    tensors, axes = storage.read_tensors(folder / "tasks.safetensors", file.sha256), {}
    for b, families in file.families.items():
        if b not in codec.boundaries or len(families) != len(tensors.get(f"b{b}.centre", [])):
            raise storage.damaged(path, "its lists do not fit its tensors")
        axes[b] = TaskAxes(**storage.group(tensors, f"b{b}"), families=families)
    tasks = Tasks(file.sources, axes)
    if file.header is None:
        return tasks
    evidence = unpack_evidence(file.header, storage.group(tensors, "evidence"))
    named = tasks.described(lm, codec, file.header, evidence)
    return replace(tasks, named=named.with_stored(file.labels, path))


def task_files(lm: LanguageModel, codec: Codec, folder: Path, ours: Tasks) -> Files:
    """The folder's own task channels, with what `ours` add to them. A conflict is an error."""
    there = load_tasks(lm, codec, folder)
    if (tasks := there.joined(ours) if there else ours) is None:
        raise BabelError(f"{folder} holds other task channels. Choose a new folder.")
    tensors = {f"b{b}.{k}": getattr(a, k) for b, a in tasks.axes.items() for k in MAPS}
    header, labels = None, {}
    if named := tasks.named:
        header, labels = named.header, named.labels
        tensors |= {f"evidence.{k}": v for k, v in pack_evidence(named.evidence).items()}
    data = storage.tensor_bytes(tensors)
    file = _File(codec.hash, tasks.sources, tasks.families, header, labels, storage.sha256(data))
    return {"tasks.safetensors": data, "tasks.json": storage.document("task channels", file)}
