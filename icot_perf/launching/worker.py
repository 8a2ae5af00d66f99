"""A child process that runs functions on request, and ends when this process does.

It is not one of multiprocessing's, which would run the caller's script again. Requests and answers are pickles on its
standard input and output, so a function must be importable by its name.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, Self, TypeVar

from icot_perf.errors import InputError, RunError, WorkerError
from icot_perf.launching.tied import describe_ending, kill_tree
from icot_perf.text import describe_error

Answer = TypeVar("Answer")


class Worker:
    def __init__(self, log: IO[bytes] | None = None) -> None:
        """All that the process prints goes to `log`, or else to our standard error."""
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        self._conversation = ThreadPoolExecutor(1)

    def submit(self, function: Callable[..., Answer], *arguments: Any) -> Future[Answer]:
        """Calls run one after another. `InputError` and `RunError` come back as they are, the rest as `WorkerError`."""
        return self._conversation.submit(self._ask, pickle.dumps((function, arguments)))

    def call(self, function: Callable[..., Answer], *arguments: Any, limit_s: float | None = None) -> Answer:
        try:
            return self.submit(function, *arguments).result(limit_s)
        except TimeoutError:
            self.close()
            raise WorkerError(f"it did not finish in {limit_s:g} s, and was stopped") from None

    def close(self) -> None:
        """Once this returns the process is gone, and with it its hold on a card."""
        if self._process.poll() is None:
            kill_tree(self._process.pid)
        self._conversation.shutdown(cancel_futures=True)
        with suppress(OSError):
            self._process.__exit__(None, None, None)
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, request: bytes) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            _send(request, self._process.stdin)
            answer, error = pickle.loads(pickle.load(self._process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerError(f"its process {describe_ending(self._process.wait())}") from None
        if error is not None:
            raise error
        return answer


def _send(message: bytes, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process, and says how to go on
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.register_at_fork(after_in_child=outgoing.close)  # a fork would hide this process's death from the parent
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """The pipe closes however the parent ends. Until then this thread sleeps, so it disturbs no clock."""
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(incoming))
        kill_tree(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    while True:
        answer = _answer(requests.get())
        sys.stdout.flush()
        _send(answer, outgoing)


def _answer(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((function(*arguments), None))
    except (InputError, RunError) as error:
        return pickle.dumps((None, error))
    except Exception as error:
        traceback.print_exc()
        return pickle.dumps((None, WorkerError(describe_error(error))))


if __name__ == "__main__":
    _serve()
