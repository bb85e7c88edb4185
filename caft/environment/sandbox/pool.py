"""The caller's side of the sandbox: fork servers started on demand, and the two kinds of run."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, Protocol

from caft.environment.compiling import compile_quietly
from caft.environment.sandbox import launch, roles
from caft.environment.sandbox.launch import Confinement
from caft.environment.sandbox.link import receive, send
from caft.errors import CaftError, CaftWarning, RunError

_LEFT_OPEN = {
    "seccomp": "can read your files here. seccomp still keeps it from writing them, the network and other processes",
    "none": "is not confined at all here: it can use your files and your network",
}


@dataclass(frozen=True)
class Limits:
    """The limits apply to one run of a program, with all its tests together."""

    cpu_seconds: float = 3.0
    wall_seconds: float = 30.0
    memory_mb: int = 1024


@dataclass(frozen=True)
class Execution:
    """How one run of a program ended."""

    passed: bool
    timed_out: bool
    cpu_seconds: float
    compiles: bool = True


class HiddenTests(Protocol):
    """What the sandbox needs of a coding task to test an answer to it."""

    @property
    def setup(self) -> str: ...
    @property
    def helpers(self) -> str: ...
    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def entry_point(self) -> str: ...
    @property
    def tests(self) -> tuple[str, ...]: ...


class Sandbox:
    """A sandbox runs each program in fresh confined processes. Threads that call at once each get a fork server."""

    def __init__(
        self,
        limits: Limits,
        confinements: Sequence[Confinement] = launch.WHOLE,
        packages: Sequence[str] = (),
    ) -> None:
        """The first of `confinements` that works here is used. Programs can import `packages`."""
        self._limits, self._confinements, self._packages = limits, confinements, packages
        self._lock = threading.Lock()
        self._chosen: Confinement | None = None
        self._closers = 0
        self._idle: list[_ServerProcess] = []
        self._servers: list[_ServerProcess] = []
        weakref.finalize(self, _stop_all, self._servers)

    def confinement(self) -> Confinement:
        """Find out, by running a program, which confinement works here."""
        with self._lock:
            if self._chosen is None:
                self._chosen = self._choose()
            return self._chosen

    def run(self, setup: str, code: str, call: str = "", stand_in: str = "", names: Sequence[str] = ()) -> Execution:
        """Run `setup`, `code` and `call` in one process, with `names` taken from `stand_in` if there is one."""
        ((status, seconds, timed_out),) = self._run([("alone", _compiled(setup), code, call, stand_in, list(names))])
        return Execution(status == roles.PASSED and not timed_out, timed_out, seconds)

    def run_hidden_tests(self, task: HiddenTests, code: str) -> Execution:
        """Test `code` from another process, which alone sees the task's tests and helpers."""
        setup, names = _compiled(task.setup), task.names
        jobs = [
            ("tester", setup, task.helpers, names, task.entry_point, task.tests),
            ("answer", setup, code, names, task.entry_point),
        ]
        (status, tester_seconds, tester_late), (_, seconds, late) = self._run(jobs)
        timed_out = late or tester_late
        passed = status == roles.PASSED and not timed_out
        return Execution(passed, timed_out, max(seconds, tester_seconds), compiles=status != roles.BAD_SYNTAX)

    def close(self) -> None:
        """End every server and any run in progress. A later run starts a new server."""
        with self._lock:
            self._idle.clear()
            _stop_all(self._servers)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Close the sandbox, and keep it closed until the block ends: a run that starts meanwhile raises `RunError`."""
        with self._lock:
            self._closers += 1
        try:
            self.close()
            yield
        finally:
            with self._lock:
                self._closers -= 1

    def _run(self, jobs: Sequence[tuple[Any, ...]]) -> list[tuple[int, float, bool]]:
        confinement = self.confinement()
        try:
            with self._lock:
                if self._closers:
                    raise OSError("it was closed")
                server = self._idle.pop() if self._idle else self._start(confinement)
            try:
                exits = server.run(jobs)
            except BaseException:
                server.stop()
                raise
        except OSError as error:
            raise RunError(f"the sandbox stopped, so answers cannot be graded: {error}") from error
        with self._lock:
            if server in self._servers:
                self._idle.append(server)
        return exits

    def _start(self, confinement: Confinement) -> "_ServerProcess":
        self._servers.append(_ServerProcess(confinement, self._limits, self._packages))
        return self._servers[-1]

    def _choose(self) -> Confinement:
        if os.name != "posix":
            raise CaftError("generated code cannot be run on Windows itself; use WSL 2")
        reasons = []
        for confinement in self._confinements:
            try:
                if confinement != "none" and sys.platform != "linux":
                    raise OSError("needs Linux")
                server = self._start(confinement)
                ((status, _, _),) = server.run([("alone", "", "import struct, zlib", "", "", [])])
                if status != roles.PASSED:
                    raise OSError(f"a trial program failed with status {status}")
            except OSError as error:
                _stop_all(self._servers)
                reasons.append(f"{confinement}: {error}")
            else:
                self._idle.append(server)
                if reasons and confinement in _LEFT_OPEN:
                    warnings.warn(f"generated code {_LEFT_OPEN[confinement]}", CaftWarning, stacklevel=2)
                return confinement
        raise CaftError(
            f"generated code cannot be confined here ({'; '.join(reasons)}). Use Linux 5.13 or later with Landlock, or "
            "install bubblewrap. To run it with less confinement, pass --unconfined or set "
            "environment.unconfined=true. It can then read your files, and `caft doctor` says what else"
        )


class _ServerProcess:
    """The caller's handle on one fork server."""

    def __init__(self, confinement: Confinement, limits: Limits, packages: Sequence[str]) -> None:
        found = launch.find_packages(packages)
        import_from = sorted({str(path.parent) for path in found})
        readable = launch.readable_paths(found)
        command = launch.server_command(confinement, readable)
        self._owner = os.getpid()
        self._in_use = threading.Lock()
        self._scratch = tempfile.TemporaryDirectory() if confinement == "none" else None
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd=self._scratch.name if self._scratch else "/",
                env=launch.server_variables(),
                start_new_session=True,  # The terminal's Ctrl-C does not reach it.
            )
        listable = [*map(str, launch.standard_library()), *import_from]
        paths = {"readable": readable, "listable": listable, "import_from": import_from}
        try:
            send(self._control.fileno(), {"confinement": confinement, **vars(limits), **paths})
            receive(self._control.fileno())
        except (EOFError, ConnectionError):
            reason = self._error_message()
            self.stop()
            raise OSError(reason) from None

    def run(self, jobs: Sequence[tuple[Any, ...]]) -> list[tuple[int, float, bool]]:
        with self._in_use, ExitStack() as stack:
            try:
                pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in jobs]
                socket.send_fds(self._control, [b"."], [theirs.fileno() for _, theirs in pairs])
                for job, (ours, theirs) in zip(jobs, pairs, strict=True):
                    theirs.close()
                    with suppress(ConnectionError):  # The process has ended, and its report or status says why.
                        send(ours.fileno(), job)
                exits = receive(self._control.fileno())
            except (EOFError, ConnectionError):
                raise OSError(self._error_message()) from None
            _require_confined([ours for ours, _ in pairs], exits)
            return exits

    def _error_message(self) -> str:
        assert self._process.stderr
        printed = "" if self._process.stderr.closed else self._process.stderr.read().decode(errors="replace")
        return printed.strip().rpartition("\n")[2].removeprefix("OSError: ") or "its process was ended"

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        with self._in_use:  # A run in another thread now fails, and must be done with the descriptors first.
            self._control.close()
            assert self._process.stderr
            self._process.stderr.close()
            if self._scratch:
                self._scratch.cleanup()


def _require_confined(job_sockets: list[socket.socket], exits: list[tuple[int, float, bool]]) -> None:
    """Raise `OSError` unless each process reported that it was confined, or the server ended it before it could."""
    for index, (job_socket, (status, _, timed_out)) in enumerate(zip(job_sockets, exits, strict=True)):
        try:
            report = job_socket.recv(1024, socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            report = b""
        ended_by_server = timed_out or (index > 0 and status == -signal.SIGKILL)
        if report != roles.CONFINED and (report or not ended_by_server):
            reason = report.decode(errors="replace") or f"it ended with status {status}"
            raise OSError(f"a process could not be confined ({reason})")


@lru_cache(256)
def _compiled(setup: str) -> CodeType | str:
    """Many runs share their set-up code. If it is broken it goes as text, to fail where it runs."""
    return compile_quietly(setup) or setup


def _stop_all(servers: list[_ServerProcess]) -> None:
    while servers:
        servers.pop().stop()
