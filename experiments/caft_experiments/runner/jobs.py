"""Training a study's runs side by side, each in one of several jobs, under one display."""

import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

from caft.errors import CaftWarning
from caft.runs.folder import Busy
from caft_experiments.runner.messages import Advanced, Assignment, Doing, Ended, Message, Said, Stopped, Warned
from caft_experiments.runner.progress import Display
from caft_experiments.runner.runs import Runner
from caft_experiments.runner.slots import Slot
from caft_experiments.study.design import RunId
from caft_experiments.study.settings import Study

_SECONDS_TO_STOP = 60


class _Job:
    """The study's end of a job. It is a fresh interpreter, so a user's script needs no main guard."""

    def __init__(self, runner: Runner, slot: Slot) -> None:
        self.slot = slot
        self.run: RunId | None = None
        self.activity = "starting a job"
        self.connection, theirs = Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "caft_experiments.runner.job", str(theirs.fileno())],
                env=os.environ | variables | slot.variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches the study's process alone, which then stops its jobs.
            )
        self.send(Assignment(runner.study, runner.folder, runner.fingerprints, slot.threads))

    def send(self, message: Assignment | RunId) -> None:
        with suppress(OSError):  # A job that has died is noticed when it is next listened to.
            self.connection.send(message)

    def receive(self) -> Message | None:
        """The job's next message, or None if it has died."""
        try:
            return self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            return None

    def join(self) -> None:
        try:
            self.process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def next_run(study: Study, waiting: Sequence[RunId], running: Sequence[RunId]) -> RunId | None:
    """The first waiting run that does not go on from one that is still waiting or running."""
    for run in waiting:
        parent = study.arms[run.arm].continues
        if parent is None or RunId(parent, run.seed) not in (*waiting, *running):
            return run
    return None


class JobPool:
    def __init__(self, runner: Runner, display: Display, slots: Sequence[Slot]) -> None:
        self._runner = runner
        self._display = display
        self._free_slots = list(slots)
        self._jobs: list[_Job] = []

    def run(self, runs: Sequence[RunId]) -> None:
        """Train and evaluate `runs`. One that fails, or whose job dies, stops no other."""
        waiting = list(runs)
        try:
            while waiting or self._busy():
                self._hand_out(waiting)
                self._listen()
        finally:
            for job in self._jobs:
                job.connection.close()
            for job in self._jobs:
                job.join()

    def _busy(self) -> list[_Job]:
        return [job for job in self._jobs if job.run]

    def _hand_out(self, waiting: list[RunId]) -> None:
        while run := next_run(self._runner.study, waiting, [job.run for job in self._jobs if job.run]):
            job = self._idle_job()
            if job is None:
                return
            waiting.remove(run)
            job.run = run
            job.send(run)

    def _idle_job(self) -> _Job | None:
        if idle := [job for job in self._jobs if job.run is None]:
            return idle[0]
        if not self._free_slots:
            return None
        self._jobs.append(_Job(self._runner, self._free_slots.pop(0)))
        return self._jobs[-1]

    def _listen(self) -> None:
        self._display.doing(", ".join(job.activity for job in self._busy()))
        # A dead job's children may hold its connection open, so its process is looked at every second too.
        ready = wait([job.connection for job in self._jobs], timeout=1)
        for job in list(self._jobs):
            if job.connection in ready or job.process.poll() is not None:
                self._handle(job, job.receive())

    def _handle(self, job: _Job, message: Message | None) -> None:
        match message:
            case Doing(what):
                job.activity = what
            case Said(text):
                self._display.say(text)
            case Advanced(task, cost):
                self._display.advance(task, cost)
            case Warned(text):
                warnings.warn(text, CaftWarning, stacklevel=1)
            case Ended():
                self._display.finish(str(job.run))
                job.run = None
            case Stopped(error):
                raise error
            case None:
                self._note_death(job)

    def _note_death(self, job: _Job) -> None:
        job.connection.close()
        job.join()
        self._jobs.remove(job)
        self._free_slots.append(job.slot)
        if job.run is None:
            return
        reason = (
            f"its job ended with status {job.process.returncode}; see {self._runner.folder.log(*job.run)}. "
            "If memory ran out, give fewer --jobs"
        )
        run = self._runner.folder.run(*job.run)
        with suppress(Busy), run.claimed():
            run.set_failure(reason)
        self._display.finish(str(job.run))
        self._display.say(f"{job.run} failed: {reason}")
