"""The fork server: a small interpreter that starts a confined process for each job, and sees that it ends.

It never reads a job. Each process reads its own from a descriptor that the caller passed, so nothing of one program,
reference solution or test is left in the memory that the next one inherits.

Before it reads its job, a process reports on that same descriptor that it is confined, or why it is not. It closes the
descriptor before any program runs. So a program, which can exit with any status, cannot forge or withdraw the report.
"""

import gc
import importlib
import math
import os
import random
import resource
import select
import signal
import socket
import sys
import time
import types
from contextlib import suppress
from typing import Any, NoReturn

from . import linux
from .link import receive, send
from .roles import CONFINED, FAILED, MODULE, ROLES

MAX_THREADS = 32

_PRELOADED = "bisect collections datetime decimal fractions functools heapq itertools operator re string typing"
_JOB, _LINK = 3, 4
_TICK_SECONDS = 0.05


class ForkServer:
    def __init__(self, control: socket.socket, options: dict[str, Any]) -> None:
        self._control = control
        self._cpu_seconds: float = options["cpu_seconds"]
        self._wall_seconds: float = options["wall_seconds"]
        self._memory_bytes: int = options["memory_mb"] * 2**20
        self._filter: linux.SystemCallFilter | None = None
        self._parent = os.getppid()

        for module in _PRELOADED.split():
            importlib.import_module(module)
        sys.path += options["import_from"]
        sys.modules[MODULE] = types.ModuleType(MODULE)  # Dataclasses look their module up.
        sys.set_int_max_str_digits(0)  # The limit guards against slow conversions, as the limit on time does here.
        os.environ.clear()
        os.putenv("OPENBLAS_NUM_THREADS", "1")  # Otherwise numpy starts more threads than an answer may have.

        self._wake, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

        if options["confinement"] != "none":
            self._filter = linux.SystemCallFilter(read_only=options["confinement"] == "seccomp")
            linux.drop_privileges()
        if options["confinement"] == "landlock":
            linux.restrict_files(options["readable"], options["listable"])
        # The first use of the compiler builds tables that each child would otherwise build again.
        compile("assert x", "", "exec")
        gc.freeze()

    def serve(self) -> None:
        """Each request is a descriptor per process to start. The reply is how each ended."""
        send(self._control.fileno(), "ready")
        while True:
            while not select.select([self._control], [], [], 1)[0]:
                if os.getppid() != self._parent:
                    return
            _, jobs, _, _ = socket.recv_fds(self._control, 1, 2)
            if not jobs:
                return
            ends = [end.detach() for end in socket.socketpair()]
            children = [self._start(job, end) for job, end in zip(jobs, ends, strict=False)]
            for descriptor in jobs + ends:
                os.close(descriptor)
            send(self._control.fileno(), self._wait(children))

    def _start(self, job: int, peer: int) -> int:
        server = os.getpid()
        if child := os.fork():
            return child
        leave, status = os._exit, FAILED
        try:
            os.dup2(job, _JOB)
            try:
                self._confine(peer, server)
            except Exception as error:
                os.write(_JOB, f"{type(error).__name__}: {error}".encode())
                raise
            os.write(_JOB, CONFINED)
            role, *arguments = receive(_JOB)
            os.close(_JOB)
            random.seed(0)
            status = ROLES[role](_LINK, *arguments)
        finally:
            leave(status)

    def _confine(self, peer: int, server: int) -> None:
        signal.set_wakeup_fd(-1)
        os.setpgid(0, 0)
        os.dup2(peer, _LINK)
        os.closerange(_LINK + 1, 64)
        os.dup2(1, 0)
        os.dup2(1, 2)
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_FSIZE, 0)
        _limit(resource.RLIMIT_NOFILE, 64)
        _limit(resource.RLIMIT_CPU, math.ceil(self._cpu_seconds) + 1)  # A program can disarm the timer.
        signal.setitimer(signal.ITIMER_PROF, self._cpu_seconds)
        if sys.platform == "linux":
            _limit(resource.RLIMIT_AS, self._memory_bytes)
            linux.end_with_parent()
        if os.getppid() != server:
            raise ProcessLookupError("the fork server has ended")
        if self._filter:
            self._filter.install()

    def _wait(self, children: list[int]) -> list[tuple[int, float, bool]]:
        """Return each child's exit status, the CPU seconds it used, and whether it ran out of time."""
        deadline = time.monotonic() + self._wall_seconds
        exits: dict[int, tuple[int, float, bool]] = {}
        late = False
        while running := [child for child in children if child not in exits]:
            ready = select.select([self._wake, self._control.fileno()], [], [], _TICK_SECONDS)[0]
            if self._control.fileno() in ready or os.getppid() != self._parent:
                self._kill_and_exit(running)
            if ready:
                os.read(self._wake, 256)
            late = late or (children[0] in running and time.monotonic() > deadline)
            for child in running:
                # The first child decides the run, so the other has nothing left to do once it has gone.
                if late or children[0] in exits or (not ready and _threads(child) > MAX_THREADS):
                    _kill(child)
                ended, status, usage = os.wait4(child, 0 if late or children[0] in exits else os.WNOHANG)
                if ended:
                    if not self._filter:
                        _kill_group(child)
                    code, seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
                    exits[child] = code, seconds, late or code == -signal.SIGPROF or seconds >= self._cpu_seconds
        return [exits[child] for child in children]

    def _kill_and_exit(self, running: list[int]) -> NoReturn:
        for child in running:
            _kill(child)
            os.waitpid(child, 0)
        sys.exit()


def _limit(kind: int, most: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    most = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
    resource.setrlimit(kind, (most, most))


def _threads(process: int) -> int:
    try:
        return os.stat(f"/proc/{process}/task").st_nlink - 2  # noqa: PTH116
    except OSError:
        return 1


def _kill(child: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)
    _kill_group(child)


def _kill_group(child: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)


def main() -> None:
    """Standard input is a socket to the caller, who first sends the options."""
    control = socket.socket(fileno=0)
    with suppress(ConnectionError, EOFError):
        ForkServer(control, receive(0)).serve()
