"""Running any program so that neither it nor what it starts outlives this process, and saying how a process ended."""

import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

# It leads the program's process group, and ends that when its input closes, which it does however we end.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")


@contextmanager
def tied_process(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """`options` are those of `Popen`. The program need not cooperate, so it may be of any release, and may hang."""
    with (
        subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0) as guard,
        subprocess.Popen(command, process_group=guard.pid, **options) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()


def kill_tree(pid: int) -> None:
    """A process, with the compilers that it has started."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def ending_signal(status: int) -> int | None:
    """A process that cleans up after a signal then exits with 128 and its number."""
    number = -status if status < 0 else status - 128
    return number if number in signal.valid_signals() else None


def describe_ending(status: int) -> str:
    number = ending_signal(status)
    return f"was ended by signal {number} ({signal.strsignal(number)})" if number else f"exited with {status}"
