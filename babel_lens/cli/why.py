"""The commands that ask why a model gives an answer. Both take the same questions."""

from pathlib import Path
from typing import Annotated, Any

import typer

import babel_lens as bl
from babel_lens.cli import common
from babel_lens.cli.common import (
    Boundaries,
    Chat,
    Device,
    Dtype,
    Json,
    LensOption,
    OwnModel,
    Reply,
    path_option,
)
from babel_lens.errors import BabelError

Prompt = Annotated[str | None, typer.Argument(help="Leave it out with --pairs.")]
Answer = Annotated[
    str | None, typer.Argument(help="With its space, as in ' Mary'. Default: the model's own.")
]
Against = Annotated[str | None, typer.Option(help="A rival answer.")]
Baseline = Annotated[str | None, typer.Option(help="A like prompt to compare with.")]
PairsFile = Annotated[Path | None, path_option("A .csv or .jsonl file of pairs, as the question.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", help="A column of your own name, as in prompt=clean. Repeat it."),
]
Page = Annotated[Path | None, path_option("Also write a page to click through, as HTML.")]
Save = Annotated[Path | None, path_option("Also save the result, as JSON.")]


def explain(
    prompt: Prompt = None,
    answer: Answer = None,
    against: Against = None,
    baseline: Baseline = None,
    pairs: PairsFile = None,
    column: Columns = None,
    chat: Chat = False,
    reply: Reply = None,
    boundary: Boundaries = None,
    sae: Annotated[
        str | None, typer.Option(help="Read with this SAE: a folder, or RELEASE:ID.")
    ] = None,
    plot: Annotated[Path | None, path_option("Also write a picture, as HTML.")] = None,
    report: Page = None,
    save: Save = None,
    source: LensOption = "compact",
    model: OwnModel = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Show which parts of the stream made the model give an answer."""
    asked, other = _question(prompt, baseline, pairs, column, chat, reply)
    common.require_free(plot, "plot")
    common.require_free(report, "explanation")
    why = common.open_lens(source, model, device, dtype).explain(
        asked, answer, against=against, baseline=other, boundary=boundary or None, sae=sae
    )
    _hand_over(why, report, save, as_json)
    if plot:
        common.save_plot(why.plot(), plot)


def trace(
    prompt: Prompt = None,
    answer: Answer = None,
    against: Against = None,
    baseline: Baseline = None,
    pairs: PairsFile = None,
    column: Columns = None,
    chat: Chat = False,
    reply: Reply = None,
    report: Page = None,
    save: Save = None,
    source: common.OptionalLens = None,
    model: common.AnyModel = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Find the heads and MLPs behind a behaviour, in any model."""
    asked, other = _question(prompt, baseline, pairs, column, chat, reply)
    common.require_free(report, "circuit")
    subject = common.lens_or_model(source, model, device, dtype)
    circuit = bl.trace(subject, asked, answer, against=against, baseline=other)
    _hand_over(circuit, report, save, as_json)


def _question(
    prompt: str | None,
    baseline: str | None,
    pairs: Path | None,
    columns: list[str] | None,
    chat: bool,
    reply: str | None,
) -> tuple[Any, Any]:
    """The prompt and its baseline, or the pairs that hold both."""
    if pairs and prompt is None:
        if not all("=" in column for column in columns or []):
            raise BabelError("Write --column FIELD=NAME, as in --column prompt=clean.")
        names = dict(column.split("=", 1) for column in columns or [])
        rows = [
            pair._replace(
                prompt=common.prompt_of(pair.prompt, chat, reply),
                other_prompt=common.prompt_of(pair.other_prompt, chat, reply),
            )
            for pair in bl.Pairs.load(pairs, columns=names)
        ]
        return bl.Pairs(rows), baseline
    if pairs or columns or prompt is None:
        raise BabelError("Give either a prompt, or --pairs FILE with any --column.")
    other = None if baseline is None else common.prompt_of(baseline, chat, reply)
    return common.prompt_of(prompt, chat, reply), other


def _hand_over(result: Any, report: Path | None, save: Path | None, as_json: bool) -> None:
    """The result is printed first, so that a file that cannot be written does not lose it."""
    common.show(result, as_json)
    if save:
        result.save(save)
    if report:
        common.tell(f"The page is in {result.report(report)}")
