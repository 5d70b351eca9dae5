"""Publishing a lens on the Hugging Face Hub, with a card."""

from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent

from huggingface_hub import ModelCardData

from babel_lens import codebook
from babel_lens._jobs import hub, storage
from babel_lens.account import Account
from babel_lens.codebook import Codebook

CARD = """\
---
{metadata}
---

# A babel-lens codec of {model}

A codec reads a language model's residual stream as a few linear channels, and writes it back.
Boundary b is the stream after b blocks.

{ranks}

```python
import babel_lens as bl

model = bl.load_model("{model}")
lens = bl.BabelLens.from_pretrained(model, "{name}")
print(lens.read("Any text at all", {boundary}))
```

It loads only for the weights that it was fitted on. `codec.json` holds its recipe and the hashes of
its text.

## What it costs

{accounts}

## Its channels

{lexicon}
"""


def push(book: Codebook, name: str, private: bool | None) -> str:
    with TemporaryDirectory() as scratch:
        # Files that the user saved beside the codec may hold their prompts.
        codebook.save(book, folder := Path(scratch), listed_only=True)
        (folder / hub.CARD).write_bytes(storage.stamped(card(book, folder, name).encode(), "card"))
        return hub.upload(folder, name, private)


def card(book: Codebook, folder: Path, name: str) -> str:
    def block(result: object) -> str:
        return indent(str(result), "    ")  # as code, in which users' text stays text

    model, accounts = book.lm.name, map(Account.load, sorted(folder.glob("account-*.json")))
    metadata = ModelCardData(library_name="babel-lens", tags=["interpretability"])
    if "/" in model:  # the hub refuses a base model that it does not know
        metadata["base_model"], metadata["base_model_relation"] = model, "adapter"
    return CARD.format(
        metadata=metadata,
        model=model,
        name=name,
        boundary=book.boundaries[len(book.boundaries) // 2],
        ranks="\n".join(f"- Boundary {b}: {book.rank(b)} channels" for b in book.boundaries),
        accounts="\n\n".join(map(block, accounts)) or "It has not been priced.",
        lexicon=block(book.lexicon.overview()) if book.named else "They have not been named.",
    )
