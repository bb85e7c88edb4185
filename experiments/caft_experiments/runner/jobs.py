"""Training a study's runs side by side, each in one of several processes, under one display.

A job is a fresh interpreter that runs this module, so a user's script needs no main guard. It takes one run after
another, and so imports torch only once. Over its connection it gets the study and then each run, and sends back calls:
a method's name and its arguments. When the connection closes, the job stops at once, as it would on SIGTERM.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

from caft.errors import CaftError, CaftWarning
from caft.models.devices import release_freed_memory, using_threads
from caft.progress import Display
from caft.runs.folder import Busy
from caft.text import printable
from caft.training.environments import Environments
from caft_experiments.runner.runs import Runner
from caft_experiments.runner.slots import Slot
from caft_experiments.study.design import RunId
from caft_experiments.study.settings import Study

_SECONDS_TO_STOP = 60


def run_in_jobs(runner: Runner, runs: Sequence[RunId], slots: Sequence[Slot]) -> None:
    """Train and evaluate `runs`, with a job in each slot. A run that fails, or whose job dies, stops no other."""
    waiting, jobs = list(runs), [_Job(runner, slot) for slot in slots]
    try:
        while True:
            for job in jobs:
                if job.run is None and (run := next_run(runner.study, waiting, [job.run for job in jobs if job.run])):
                    waiting.remove(run)
                    job.take(run)
            if not (busy := [job for job in jobs if job.run]):
                return
            runner.display.doing(", ".join(job.activity for job in busy))
            # A dead job's children may hold its connection open, so its process is looked at every second too.
            ready = wait([job.connection for job in busy], timeout=1)
            for job in busy:
                if job.connection in ready or not job.is_alive():
                    job.listen()
    finally:
        for job in jobs:
            job.hang_up()
        for job in jobs:
            job.join()


def next_run(study: Study, waiting: Sequence[RunId], running: Sequence[RunId]) -> RunId | None:
    """The first waiting run that does not go on from one that is still waiting or running."""
    for run in waiting:
        parent = study.arms[run.arm].continues
        if parent is None or RunId(parent, run.seed) not in (*waiting, *running):
            return run
    return None


class _Job:
    """The study's end of a job. Its process starts with its first run, and again after it has died."""

    def __init__(self, runner: Runner, slot: Slot) -> None:
        self._runner, self._slot = runner, slot
        self._process: subprocess.Popen[bytes] | None = None
        self.run: RunId | None = None
        self.activity = "starting a job"

    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def take(self, run: RunId) -> None:
        self.run = run
        if not self.is_alive():
            self._start()
            _send(self.connection, self._runner.study, self._runner.folder, self._runner.fingerprints, self._slot)
        _send(self.connection, *run)

    def listen(self) -> None:
        """Act on the job's next message, or on its death."""
        message: tuple[Any, ...] = ()
        with suppress(EOFError, OSError):
            message = self.connection.recv() if self.connection.poll() else ()
        match message:
            case "doing", what:
                self.activity = what
            case "say", text:
                self._runner.display.say(text)
            case ("stepped",):
                self._runner.display.stepped()
            case "warn", text:
                warnings.warn(text, CaftWarning, stacklevel=1)
            case "raise", error:
                raise error
            case ("ended",):
                self.run = None
            case ():
                self._note_death()

    def hang_up(self) -> None:
        if self._process:
            self.connection.close()

    def join(self) -> int | None:
        if self._process is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_SECONDS_TO_STOP)
        self._process.kill()
        return self._process.wait()

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | variables | self._slot.variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches the study's process alone, which then stops its jobs.
            )

    def _note_death(self) -> None:
        assert self.run
        self.hang_up()
        folder = self._runner.folder
        reason = f"its job ended with status {self.join()}; see {folder.log(*self.run)}. "
        reason += "If memory ran out, give fewer --jobs"
        run = folder.run(*self.run)
        with suppress(Busy), run.claimed():
            run.set_failure(reason)
        self._runner.display.say(f"{self.run} failed: {reason}")
        self.run = None


class _RemoteDisplay(Display):
    """A job's display, which writes to the run's log and passes everything on to the study's process."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._lock = connection, threading.Lock()

    def send(self, *message: object) -> None:
        with self._lock:
            _send(self._connection, *message)

    def doing(self, what: str, done: int = 0, total: int = 1) -> None:
        self.send("doing", what)

    def say(self, text: str) -> None:
        print(printable(text), flush=True)
        self.send("say", text)

    def stepped(self) -> None:
        self.send("stepped")

    def show_warning(self, message: Warning | str, category: type[Warning], *place: Any, **_: Any) -> None:
        print(printable(warnings.formatwarning(message, category, *place[:2])), end="", flush=True)
        if issubclass(category, CaftWarning):
            self.send("warn", str(message))


def _send(connection: Connection, *message: object) -> None:
    with suppress(OSError):  # Each end notices that the other is gone when it next listens.
        connection.send(message)


def _work(connection: Connection) -> None:
    display = _RemoteDisplay(connection)
    warnings.showwarning = display.show_warning
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(connection.recv())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=receive, daemon=True).start()
    study, folder, fingerprints, slot = inbox.get()
    with Environments() as environments, using_threads(slot.threads), display.shown():
        runner = Runner(study, folder, fingerprints, environments, display)
        while run := RunId(*inbox.get()):
            _log_to(folder.log(*run))
            try:
                runner.attempt(run)
                display.send("ended")
            except (OSError, CaftError) as error:
                display.send("raise", error)  # An error that `attempt` lets through stops the whole study.
            release_freed_memory()  # Or the job would grow with each run.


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
        _work(Connection(descriptor))
