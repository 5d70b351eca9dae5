"""The `babel-lens` command: a thin layer over the public functions.

Its modules import the rest of the package late, so that `--help` does not wait for PyTorch.
"""

import io
import sys

import typer

from babel_lens.cli.asking import explain, read, report, steer, trace
from babel_lens.cli.demo import demo
from babel_lens.cli.making import account, build, compare, fit, name, speak, verify
from babel_lens.errors import BabelError

app = typer.Typer(
    help="Trace, read, explain and steer a language model through its residual stream.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo,
    trace,
    read,
    explain,
    steer,
    build,
    fit,
    account,
    name,
    speak,
    compare,
    report,
    verify,
):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected console may lack most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (BabelError, OSError) as error:
        sys.exit(f"babel-lens: {error}")
