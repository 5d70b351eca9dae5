"""Where a codec is, and where its model is."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from babel_lens.codec.codec import Codec
from babel_lens.errors import BabelError
from babel_lens.host import Host
from babel_lens.jobs import hub, storage
from babel_lens.jobs.folder import PARTIAL

FROZEN_NAMES = ("compact", "paper")  # reserved, so that shipping one never shadows a user's folder


def locate(source: storage.Folder, revision: str | None = None) -> Path:
    """A frozen codec by name, a folder, or OWNER/NAME[@REVISION] on the hub."""
    name, _, pinned = str(source).partition("@")
    if revision or (isinstance(source, str) and hub.is_id(name)):
        return hub.download(name, revision or pinned or None)
    frozen = {
        path.parent.name: path.parent for path in storage.shipped("frozen").glob("*/codec.json")
    }
    if isinstance(source, str) and source in FROZEN_NAMES:
        if Path(source, "codec.json").exists():
            raise BabelError(
                f"{source!r} is the name of a frozen codec, and of a folder here. Write "
                f"'./{source}' for the folder, or rename it."
            )
        if source in frozen:
            return frozen[source]
    if not (Path(source) / "codec.json").exists():
        unfinished = (Path(source) / PARTIAL).is_dir()
        advice = (
            "Run the same fit again to finish it"
            if unfinished
            else (f"Give a folder that `fit` wrote, or one of {sorted(frozen)}")
        )
        raise BabelError(f"There is no codec in {source}. {advice}.")
    return Path(source)


def note_model(codec: Codec, host: Host) -> None:
    """A local model's path is private, so it is kept in the user's cache and not with the codec."""
    if host.source != host.name:
        with suppress(OSError):  # without the note, the command asks for --model
            storage.write_bytes(_note(codec), os.fsencode(Path(host.source).resolve()))


def model_of(codec: Codec) -> str:
    """The hub name or folder to load for a codec."""
    with suppress(OSError):
        return os.fsdecode(_note(codec).read_bytes())
    return codec.header.provenance.model


def _note(codec: Codec) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "babel-lens", "models", codec.hash)
