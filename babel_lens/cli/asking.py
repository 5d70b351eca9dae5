"""The commands that ask something of a model or a lens, and store nothing in its folder."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import babel_lens as bl
from babel_lens.cli import common
from babel_lens.cli.common import (
    AnyModel,
    Boundaries,
    Chat,
    Device,
    Dtype,
    Json,
    LensOption,
    OptionalLens,
    OwnModel,
    Reply,
    Source,
    lens_or_model,
    open_lens,
    path_option,
    prompt_of,
    show,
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


def read(
    text: str,
    boundary: Annotated[
        list[int] | None,
        typer.Option(help="Repeat it for several. Default: early, middle and late."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Read task channels and words too.")] = False,
    source: LensOption = "compact",
    save: Annotated[Path | None, path_option("Also write the gloss, as editable text.")] = None,
    model: OwnModel = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Show what the stream holds at each token of a text."""
    lens = open_lens(source, model, device, dtype)
    own = lens.boundaries
    spaced = own if len(own) <= 3 else [own[round((len(own) - 1) * n / 4)] for n in (1, 2, 3)]
    gloss = lens.read(text, boundary or spaced, full=full)
    if save:
        gloss.save(save)
    show(gloss, as_json)


def steer(
    prompt: str,
    concept: Annotated[
        list[str] | None, typer.Option(help="A phrase or an instruction. Repeat it for several.")
    ] = None,
    examples: Annotated[Path | None, path_option("A file of texts or chats to write like.")] = None,
    against: Annotated[Path | None, path_option("A file of those to write unlike.")] = None,
    away: Annotated[bool, typer.Option("--away", help="Keep the model off the concept.")] = False,
    chat: Chat = False,
    reply: Reply = None,
    channel: Annotated[
        list[str] | None, typer.Option(help="An id or a label. Repeat it for several.")
    ] = None,
    nats: Annotated[
        float | None, typer.Option(help="The dose: the push's KL per token. Default: 0.5.")
    ] = None,
    sigmas: Annotated[
        float | None, typer.Option(help="For channels, a push in standard deviations instead.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="How many to generate.")] = 30,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    seed: int = 0,
    source: OptionalLens = None,
    model: AnyModel = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Continue a prompt, plain and steered by a concept or a channel."""
    phrases: list[str | None] = [*(concept or [])] or [None] * bool(examples)
    if bool(phrases) == bool(channel):
        raise BabelError("Give either --concept (such as weddings) or --examples, or --channel.")
    if channel and (away or against):
        raise BabelError("--away and --against go with a concept. For a channel, use --sigmas -8.")
    if sigmas is not None and (phrases or nats is not None):
        raise BabelError("--sigmas goes with --channel, in place of --nats.")

    from babel_lens.codebook import codebook_of
    from babel_lens.steer.dose import NATS
    from babel_lens.steer.side_by_side import continue_both, side_by_side

    nats, asked = NATS if nats is None else nats, prompt_of(prompt, chat, reply)
    if channel:
        book = codebook_of(open_lens(source or "compact", model, device, dtype))
        show(side_by_side(book, asked, channel, sigmas, tokens, temperature, seed, nats), as_json)
        return
    subject = lens_or_model(source, model, device, dtype)
    first, *others = (
        bl.concept(subject, phrase, examples=examples, against=against) for phrase in phrases
    )
    idea = -sum(others, first) if away else sum(others, first)
    hooks = idea.hooks(nats, prompt=asked, temperature=temperature)
    both = continue_both(idea.model, asked, hooks, tokens, temperature, seed)
    show(replace(both, concept=idea.name), as_json)


def report(
    source: Source = "compact",
    out: Annotated[Path, path_option("The page to write.")] = Path("report.html"),
    prompt: Annotated[str | None, typer.Option(help="The text of the worked example.")] = None,
    channel: Annotated[str | None, typer.Option(help="The channel that steers it.")] = None,
    model: OwnModel = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Write one offline page on which to explore a codec."""
    open_lens(source, model, device, dtype).report(out, prompt=prompt, channel=channel)
    print(json.dumps({"out": str(out)}) if as_json else f"The report is in {out}")
