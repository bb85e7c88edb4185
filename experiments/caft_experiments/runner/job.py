"""A job: a process that takes runs from the study's own process, one after another, and reports back to it.

It is started as `python -m caft_experiments.runner.job DESCRIPTOR`. The descriptor is a connection, over which come
first an `Assignment` and then each run. When the connection closes, the job stops at once, as it would on SIGTERM.
"""

import os
import queue
import signal
import sys
import threading
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from caft.errors import CaftError, CaftWarning
from caft.models.fast.cpu import release_freed_memory
from caft.models.threads import using_threads
from caft.training.environments import Environments
from caft_experiments.runner.messages import Advanced, Assignment, Doing, Ended, Message, Said, Stopped, Warned
from caft_experiments.runner.runs import Runner
from caft_experiments.text import printable


class _Line:
    """The job's `Listener`, which passes everything on to the study's process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        with self._lock, suppress(OSError):  # If the other end is gone, the job is being stopped already.
            self._connection.send(message)

    def doing(self, what: str, done: int = 0, total: int = 1) -> None:
        self.send(Doing(what))

    def say(self, text: str) -> None:
        print(printable(text), flush=True)
        self.send(Said(text))

    def advance(self, task: str, cost: float) -> None:
        self.send(Advanced(task, cost))

    def show_warning(self, message: Warning | str, category: type[Warning], *place: Any, **_: Any) -> None:
        print(printable(warnings.formatwarning(message, category, *place[:2])), end="", flush=True)
        if issubclass(category, CaftWarning):
            self.send(Warned(str(message)))


def main(connection: Connection) -> None:
    line = _Line(connection)
    warnings.showwarning = line.show_warning
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()

    assignment: Assignment = inbox.get()
    with Environments() as environments, using_threads(assignment.threads):
        runner = Runner(assignment.study, assignment.folder, assignment.fingerprints, environments, line)
        while run := inbox.get():
            _log_to(assignment.folder.log(*run))
            try:
                runner.attempt(run)
                line.send(Ended())
            except (OSError, CaftError) as error:
                line.send(Stopped(error))
            release_freed_memory()  # Or the job would grow with each run.


def _receive(connection: Connection, inbox: "queue.SimpleQueue[Any]") -> None:
    with suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv())
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _log_to(file: Path) -> None:
    """From now on, all that this process and its children print goes to `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def _stop(_number: int, _frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not break off the cleaning up.
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _stop)
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    with suppress(KeyboardInterrupt):
        main(Connection(descriptor))
