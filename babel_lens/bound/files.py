"""Opening and saving a bound codec, with all that belongs to it."""

import warnings
from pathlib import Path

from babel_lens.bound.codec import BoundCodec
from babel_lens.codec.codec import Codec, load_codec
from babel_lens.codec.fisher import Fisher
from babel_lens.errors import BabelError
from babel_lens.jobs.folder import Files, checksum, listed, locked, publish
from babel_lens.lexicon.evidence import load_evidence
from babel_lens.lexicon.named import Named
from babel_lens.lexicon.tasks import Tasks

# These files are written from memory. The rest of a folder is results, which are copied.
IN_MEMORY = ("codec.", "lexicon.", "labels.", "fisher.", "tasks.")


def open_home(bound: BoundCodec, folder: Path) -> None:
    """Take up what else the codec's folder holds."""
    bound.home, bound.fisher = folder, Fisher.load(folder, bound.host)
    if (folder / "lexicon.json").exists():
        bound.adopt(Named.load(bound.host, folder))
    bound.take_tasks(Tasks.load(bound.host, bound.codec, folder))


def codec_files(folder: Path, codec: Codec) -> Files:
    """What the folder lacks of this codec. If it has another, that is an error."""
    if not (folder / "codec.json").exists():
        return codec.files()
    if (there := load_codec(folder)).includes(codec):
        return {}
    if not codec.includes(there):
        raise BabelError(f"{folder} already holds another codec. Choose a new folder.")
    return codec.files()


def save(bound: BoundCodec, folder: Path) -> None:
    with locked(folder):
        files = codec_files(folder, bound.codec)
        if bound.fisher and (files or not (folder / "fisher.json").exists()):
            files |= bound.fisher.files()
        if tasks := bound.tasks:
            there = Tasks.load(bound.host, bound.codec, folder)
            if there and there.sources != tasks.sources[: len(there.sources)]:
                raise BabelError(f"{folder} holds other task channels. Choose a new folder.")
            files |= tasks.files()
        if named := bound.named:
            files |= named.files(folder)
            if (folder / "lexicon.json").exists():
                stored = Named.of(bound.host, *load_evidence(folder))
                if stored.includes(named):
                    del files["lexicon.json"], files["lexicon.safetensors"]
                elif not named.includes(stored):
                    raise BabelError(
                        f"{folder} already holds another lexicon. Choose a new folder."
                    )
        for name, data in _results(bound).items():
            if not (folder / name).exists():
                files[name] = data
            elif checksum(name, (folder / name).read_bytes()) != checksum(name, data):
                warnings.warn(f"{folder} has another {name}, so ours is left out.", stacklevel=3)
        publish(folder, files)


def _results(bound: BoundCodec) -> Files:
    """The other files of its home. If it has been named anew, only accounts are still about it."""
    if (home := bound.home) is None:
        return {}
    names = [name for name in listed(home) if not name.startswith(IN_MEMORY)]
    if (home / "lexicon.json").exists() and (
        bound.named is None or load_evidence(home)[0].provenance != bound.named.header.provenance
    ):
        names = [name for name in names if name.startswith("account-")]
    return {name: (home / name).read_bytes() for name in names}
