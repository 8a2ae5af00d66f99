"""What every verb does alike on the command line."""

import sys
from collections.abc import Callable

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
    try:
        app(prog_name=program)
    except (InputError, RunError) as error:
        notify(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def notify(message: str) -> None:
    """Say something on standard error, which leaves standard output to the results."""
    print("\n".join(printable(line) for line in message.split("\n")), file=sys.stderr, flush=True)
