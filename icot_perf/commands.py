"""What every verb does alike on the command line."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import typer

from icot_perf.errors import InputError, RunError
from icot_perf.text import printable

# The flags that several verbs have.
BASE = typer.Option(help="Config and tokenizer, where a checkpoint lacks them.")
DTYPE = typer.Option(help="float32, bfloat16 or float16. Default: as stored.")
DEVICE = typer.Option(help="auto, cpu, cuda or cuda:N.")
JSON = typer.Option("--json", help="Print one JSON object.")


def run_commands(commands: dict[str, Callable[..., None]], program: str) -> None:
    """Parse the arguments and run the command; with several, the first argument names one."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    for name, command in commands.items():
        app.command(name)(command)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal's encoding may lack a character of a table or a label
    try:
        app(prog_name=program)
    except (InputError, RunError) as error:
        notify(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def emit(content: str | bytes) -> None:
    """Write results: text as a line in the terminal's encoding, or bytes as they are, since JSON and files are UTF-8.

    A failure is an `InputError`, so that its exit status is not taken for a verdict.
    """
    try:
        if isinstance(content, str):
            print(content)
        else:
            sys.stdout.buffer.write(content)
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):  # or Python would fail again on what is left, as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise InputError(f"The results cannot be written to standard output: {error.strerror}.") from error


def notify(message: str) -> None:
    """Say something on standard error, which leaves standard output to the results."""
    print("\n".join(printable(line) for line in message.split("\n")), file=sys.stderr, flush=True)
