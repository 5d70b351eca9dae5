"""The options and the steps that commands share."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

import babel_lens as bl
from babel_lens.errors import BabelError


def path(text: str) -> Path:
    """An unset shell variable gives an empty path, which would mean the working folder."""
    if not str(text).strip():
        raise FileNotFoundError("A path is empty. Give a file or a folder, or '.' for this one.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (it leaves "~nobody" alone)


def path_option(help: str) -> Any:
    return typer.Option(parser=path, metavar="PATH", help=help)


LENS_HELP = "A frozen codec's name, a folder, or OWNER/NAME[@REVISION] on the hub."
Source = Annotated[str, typer.Argument(metavar="LENS", help=LENS_HELP)]
OwnModel = Annotated[
    str | None, typer.Option("--model", help="Hub name or folder. Default: the codec's own model.")
]
LensOption = Annotated[str, typer.Option("--lens", help=LENS_HELP)]
Boundaries = Annotated[
    list[int] | None, typer.Option("--boundary", help="Repeat it for several. Default: all.")
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or mps.")]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"], typer.Option(help="Of the model's weights.")
]
OptionalLens = Annotated[
    str | None, typer.Option("--lens", help=f"{LENS_HELP} A bare model will do.")
]
AnyModel = Annotated[
    str | None, typer.Option("--model", help="Hub name or folder. Default: the lens's, or gpt2.")
]
Chat = Annotated[
    bool,
    typer.Option("--chat", help="A prompt is a user's message, or a JSON list of messages."),
]
Reply = Annotated[str | None, typer.Option(help="How the model's reply starts. It implies --chat.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def corpus_of(names: list[str], data: Path | None, column: list[str] | None = None) -> "bl.Corpus":
    if names == ["paper"]:
        return bl.Corpus.paper(data)
    if data:
        raise BabelError("--data goes with --corpus paper.")
    if names == ["builtin"]:
        return bl.Corpus.builtin()
    if {"paper", "builtin"} & set(names):
        raise BabelError("--corpus paper and --corpus builtin go alone. Write ./paper for a path.")
    regimes = dict(map(_regime, names))
    if len(regimes) < len(names):
        raise BabelError("Two regimes have one name. Give each its own, as in --corpus NAME=PATH.")
    return bl.Corpus.from_files(regimes, column=column)


def _regime(option: str) -> tuple[str, str]:
    from babel_lens.data.corpora import name_of

    name, is_named, source = option.partition("=")
    return (name, source) if is_named and not Path(option).exists() else (name_of(option), option)


def prompt_of(given: Any, is_chat: bool, reply: str | None) -> Any:
    """Plain text, or a chat's messages. A file of pairs may hold messages already."""
    if not (is_chat or reply):
        return given
    if isinstance(given, str) and re.match(r"\s*\[\s*\{", given):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            raise BabelError("The chat is not JSON. Check its quotes and brackets.") from None
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [*messages, {"role": "assistant", "content": reply}] if reply else messages


def load_on(name: str, device: str, dtype: str = "float32") -> Any:
    import torch

    from babel_lens._jobs import workers

    workers.join()
    if device == "cuda":  # under torchrun, each worker takes a GPU of its own
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return bl.load_model(name, device=device, dtype=getattr(torch, dtype))


def model_for(
    source: str,
    model: str | None,
    device: str,
    dtype: str,
    text: "bl.Corpus | None" = None,
    recipe: str | None = None,
) -> Any:
    """A codec's model. Loading is slow, so any job's `text` and `recipe` are checked first."""
    from babel_lens.codec.codec import load_codec, locate, model_of
    from babel_lens.data.corpora import check_corpus
    from babel_lens.data.recipe import Recipe
    from babel_lens.paper.codec import PaperCodec

    if recipe is not None:
        Recipe.load(recipe)
    if text or not model:
        codec = load_codec(locate(source), PaperCodec)
        model = model or model_of(codec)
    if text:  # it is split as the codec's own text was, whatever the job's recipe says
        check_corpus(text, Recipe.load(codec.header.provenance.recipe).splits)
    try:
        return load_on(model, device, dtype)
    except BabelError as error:
        advice = " If it has moved, give --model." * ("the model" in str(error))
        raise BabelError(f"{error}{advice}") from error


def open_lens(
    source: str,
    model: str | None,
    device: str,
    dtype: str,
    text: "bl.Corpus | None" = None,
    recipe: str | None = None,
) -> "bl.BabelLens":
    return bl.BabelLens.from_pretrained(
        model_for(source, model, device, dtype, text, recipe), source
    )


def lens_or_model(source: str | None, model: str | None, device: str, dtype: str) -> Any:
    """For work that needs no codec: the model is taken bare unless a lens is named."""
    if source is None:
        return load_on(model or "gpt2", device, dtype)
    return open_lens(source, model, device, dtype)


def destination(source: str, out: Path | None) -> Path:
    """Results go beside the user's own codec, and never into the installed package."""
    from babel_lens._jobs.storage import path_of
    from babel_lens.codec.codec import locate

    is_own = locate(source) == path_of(source)
    return out or (path_of(source) if is_own else Path(f"babel-{source.replace('/', '-')}"))


def require_free(page: Path | None, kind: str) -> None:
    """Refuse a page that is someone else's before the work, and not after it."""
    from babel_lens._jobs.storage import page_path

    if page:
        page_path(page, kind)


def save_account_page(result: "bl.Account", out: Path) -> None:
    """Beside the stored account that `result` is all or part of."""
    from babel_lens.report.page import write_account

    for file in out.glob("account-*.json"):
        if is_first() and result.cells[0] in (stored := bl.Account.load(file)).cells:
            tell(f"The account is in {write_account(stored, file.with_suffix('.html'))}")


def save_plot(figure: Any, page: Path) -> None:
    from babel_lens._jobs.storage import save_page

    if is_first():
        save_page(page, "plot", figure.to_html())
        tell(f"A plot is in {page}")


def tell(message: str) -> None:
    print(message, file=sys.stderr)


def is_first() -> bool:
    """Under torchrun, one worker speaks for all."""
    from babel_lens._jobs import workers

    return workers.is_first()


def show(result: Any, as_json: bool) -> None:
    if not is_first():
        return
    if as_json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 110).print(result)
