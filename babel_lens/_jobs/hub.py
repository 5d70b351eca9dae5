"""A codec's folder on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from babel_lens._jobs.folder import MANIFEST, read_manifest
from babel_lens._jobs.storage import is_own_page
from babel_lens.errors import BabelError

OURS = ["*.json", "*.safetensors"]
CARD = "README.md"
FRESH = {".gitattributes", CARD}  # what a new repository may hold


def is_id(source: str) -> bool:
    """OWNER/NAME, unless there is a folder OWNER here: then it is a path, perhaps mistyped."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not Path(source).parent.exists()


@contextmanager
def explained(what: str) -> Iterator[None]:
    """The hub's client, SAE-Lens, Arrow and pandas have no common base for their failures."""
    try:
        yield
    except BabelError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400] or "it is empty."
        raise BabelError(f"{what}: {reason}") from error


def download(name: str, revision: str | None) -> Path:
    """Into the hub's cache, which also serves it when there is no connection."""
    with explained(f"There is no codec in {name} here, and it could not be read from the hub"):
        # A model's id, given by mistake, must not bring its weights.
        first = HfApi().hf_hub_download(name, "codec.json", revision=revision)
        commit = Path(first).parent.name
        return Path(str(HfApi().snapshot_download(name, revision=commit, allow_patterns=OURS)))


def upload(folder: Path, name: str, private: bool | None) -> str:
    """One commit, which also removes an earlier codec's files. It returns the commit's hash."""
    if "/" not in name:
        raise BabelError(f"Give the repository's owner too, as in 'owner/{name}'.")
    with explained(f"Could not push to {name}"):
        api = HfApi()
        api.create_repo(name, private=private is not False, exist_ok=True)
        if private and not api.repo_info(name).private:
            raise BabelError(f"{name} exists and is public. Make it private, or choose a new one.")
        there = set(api.list_repo_files(name))
        if there - FRESH and "codec.json" not in there:
            raise BabelError(f"{name} holds files that are no codec's. Choose a new repository.")
        held = {n: Path(str(api.hf_hub_download(name, n))) for n in there & {MANIFEST, CARD}}
        stale = list(read_manifest(held[MANIFEST].parent)) if MANIFEST in held else []
        if CARD in held and not is_own_page(held[CARD].read_bytes(), "card"):
            (folder / CARD).unlink()  # somebody wrote or edited theirs
        return api.upload_folder(repo_id=name, folder_path=folder, delete_patterns=stale).oid
