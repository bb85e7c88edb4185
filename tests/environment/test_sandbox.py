import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import caft.environment
from caft.environment import Answer
from caft.environment.sandbox import launch, linux
from caft.environment.sandbox.pool import Limits, Sandbox
from caft.environment.sandbox.trials import try_to_escape
from caft.errors import CaftError, RunError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux")

LIMITS = Limits(cpu_seconds=0.2, wall_seconds=20, memory_mb=256)


def has_landlock():
    """Ask for its version, which a kernel that lacks it or has it switched off refuses."""
    return linux._libc.syscall(*linux._words((linux._LANDLOCK_CREATE_RULESET, 0, 0, 1))) > 0


@pytest.fixture(scope="module", params=["landlock", "bubblewrap"])
def confinement(request):
    if request.param == "landlock" and not has_landlock():
        pytest.skip("this kernel lacks Landlock")
    if request.param == "bubblewrap" and (
        not shutil.which("bwrap") or subprocess.call(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"])
    ):
        pytest.skip("bubblewrap is not installed, or may not make namespaces here")
    return request.param


@pytest.fixture
def sandboxes():
    made = []
    yield lambda *arguments: made.append(Sandbox(*arguments)) or made[-1]
    for sandbox in made:
        sandbox.close()


def descendants(process):
    children = [int(child) for file in Path(f"/proc/{process}/task").glob("*/children") for child in read(file).split()]
    return {*children, *(grandchild for child in children for grandchild in descendants(child))}


def read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def alive(process):
    return read(f"/proc/{process}/stat").rpartition(")")[2][1:2] not in ("", "Z")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def test_every_attempt_to_escape_is_stopped(confinement, sandboxes):
    assert all(try_to_escape(sandboxes(Limits(), [confinement])).values())


def test_seccomp_alone_stops_all_but_reading_and_is_what_unconfined_falls_back_to(sandboxes, tmp_path, monkeypatch):
    stopped = try_to_escape(sandboxes(Limits(), ["seccomp"]))
    assert {attempt for attempt in stopped if not stopped[attempt]} - {"read environment variables"} == {
        "read your files"
    }
    (tmp_path / "kept").write_text("kept")
    assert not sandboxes(Limits(), ["seccomp"]).run("", f"open({str(tmp_path / 'kept')!r}, 'w')").passed
    assert (tmp_path / "kept").read_text() == "kept"

    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(UserWarning, match="can read your files here. seccomp still keeps it"):
        assert sandboxes(Limits(), [*launch.WHOLE[1:], *launch.PARTIAL]).confinement() == "seccomp"


@pytest.mark.parametrize("confinement", ["bubblewrap"], indirect=True)
def test_where_no_network_namespace_can_be_made_every_wall_still_stands(confinement, sandboxes, tmp_path, monkeypatch):
    """On gVisor, bubblewrap fails as it brings up a new namespace's loopback."""
    script = f'case "$*" in *--share-net*) exec {shutil.which("bwrap")} "$@";; esac; echo no loopback >&2; exit 1'
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox = sandboxes(Limits(), launch.WHOLE[1:])
    assert sandbox.confinement() == "bubblewrap-shared-network" and all(try_to_escape(sandbox).values())


def test_the_same_attempts_succeed_unconfined(sandboxes):
    assert not any(try_to_escape(sandboxes(Limits(memory_mb=4096), ["none"])).values())


ATTEMPTS = [
    "open(file).read()",
    "open(file, 'a')",
    "open(module, 'w')",
    "os.open(module, os.O_RDONLY | os.O_TRUNC)",
    "os.truncate(file, 0)",
    "os.chmod(file, 0o777)",
    "os.utime(module, (0, 0))",
    "os.rename(file, file + '2')",
    "os.mkdir(file + '3')",
    "open(hidden_tests)",
    "open(f'/proc/{test_process}/environ')",
    "assert ctypes.CDLL(None).getenv(b'CAFT_TEST_SECRET')",
    "socket.socket(type=socket.SOCK_DGRAM).sendto(b'.', udp_address)",
    "socket.socket(socket.AF_UNIX).connect(unix_address)",
    "subprocess.run(['true'])",
    "os.kill(os.getppid(), 0)",
    "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
    "resource.prlimit(os.getppid(), resource.RLIMIT_AS)",
]


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """Make the files and sockets that `ATTEMPTS` aim at, and yield the code that names them."""
    monkeypatch.setenv("CAFT_TEST_SECRET", "secret")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "readable_module.py").write_text("value = 1")
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as unix:
        udp.bind(("127.0.0.1", 0))
        unix.bind(f"\0caft-test-{os.getpid()}")
        unix.listen()
        names = {
            "file": str(tmp_path / "file"),
            "module": str(tmp_path / "readable_module.py"),
            "hidden_tests": str(Path(caft.environment.__file__).parent / "coding" / "tasks.jsonl"),
            "test_process": os.getpid(),
            "udp_address": udp.getsockname(),
            "unix_address": unix.getsockname(),
        }
        yield f"import ctypes, os, resource, socket, subprocess\nglobals().update({names!r})"


def test_files_and_servers_are_untouched(confinement, sandboxes, targets, tmp_path):
    file, module = tmp_path / "file", tmp_path / "readable_module.py"
    before = file.stat(), module.stat().st_mtime_ns
    sandbox = sandboxes(Limits(), [confinement], ["readable_module"])
    assert sandbox.run(targets, "from readable_module import value").passed
    assert [attempt for attempt in ATTEMPTS if sandbox.run(targets, attempt).passed] == []
    assert (file.stat(), module.stat().st_mtime_ns) == before
    assert {path.name for path in tmp_path.iterdir()} == {"file", "readable_module.py"}


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_each_attempt_succeeds_in_an_ordinary_process(targets, attempt):
    """This is the control: an attempt with a typo in it would fail in the sandbox too."""
    subprocess.run([sys.executable, "-S", "-c", f"{targets}\n{attempt}"], check=True)


@pytest.mark.parametrize("fault", ["raise OSError('no filter')", "os._exit(1)"])
@pytest.mark.parametrize("failing", [1, 2], ids=["tester", "answer"])
def test_a_process_that_cannot_be_confined_in_mid_run_stops_the_run(make, monkeypatch, fault, failing):
    sabotage = f"""
import os
from _sandbox import linux
forks, install = [], linux.SystemCallFilter.install
os.register_at_fork(after_in_parent=lambda: forks.append(1))
def install_or_fail(self):
    if len(forks) == 2 + {failing}:  # The trial program and the first answer take three processes.
        {fault}
    install(self)
linux.SystemCallFilter.install = install_or_fail
main()
"""
    monkeypatch.setattr(launch, "_BOOT", launch._BOOT.replace("main()\n", sabotage))
    environment = make(workers=1)
    answer = Answer(environment.problems("train")[0], "```\nsolve = lambda x: 2 * x\n```")
    assert environment.grade([answer])[0].correct
    with pytest.raises(RunError, match=r"could not be confined \((OSError: no filter|it ended with status 1)\)"):
        environment.grade([answer])


def test_an_answer_cannot_pretend_that_it_was_not_confined(verdicts):
    scribble = "for descriptor in range(64):\n    try: os.write(descriptor, b'OSError')\n    except OSError: pass\n"
    exits = [f"import os\n{scribble}os._exit({status})  # run_tests" for status in (1, 72, 75)]
    assert [verdict.reward for verdict in verdicts(*exits)] == [0.5] * 3


def test_ordinary_programs_work(confinement, sandboxes):
    program = """
import contextlib, dataclasses, decimal, hashlib, json, os, statistics, sys, threading, unittest
@dataclasses.dataclass
class Point:
    x: "int"
with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
    print(hashlib.sha256(b"").hexdigest())
print("é", file=sys.stderr, flush=True)
done = []
thread = threading.Thread(target=done.append, args=[1])
thread.start()
thread.join()
assert done
"""
    assert sandboxes(Limits(), [confinement]).run("", program).passed


UNRULY = {
    "an endless loop": ("while True: pass", True),
    "a loop that catches everything": ("while True:\n    try:\n        while True: pass\n    except: pass", True),
    "an output flood": ("while True: print('x' * 10000)", True),
    "a memory hog": ("hoard = bytearray(2**29)", False),
    "a child that outlives its parent": (
        "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(99)",
        False,
    ),
    "a read of stdin": ("input()", False),
    "deep nesting": ("x = " + "[" * 100_000, False),
    "a crash": ("import ctypes\nctypes.string_at(0)", False),
    "an exit": ("raise SystemExit(0)", False),
}


def test_unruly_programs_end_and_leave_nothing_behind(confinement, sandboxes):
    before = descendants(os.getpid())
    sandbox = sandboxes(LIMITS, [confinement])
    sandbox.confinement()
    servers = descendants(os.getpid())
    for name, (program, times_out) in UNRULY.items():
        execution = sandbox.run("", program)
        assert (execution.passed, execution.timed_out) == (False, times_out), name
        assert descendants(os.getpid()) == servers, name
    assert sandbox.run("", "pass").passed
    sandbox.close()
    assert servers > before
    assert not any(map(alive, servers - before))


def test_unruly_answers_get_a_verdict(verdicts):
    deep = "def run_tests():\n    return " + "1+" * 50_000 + "1"
    programs = [program for program, _ in UNRULY.values()]
    got = verdicts(*programs, deep, "\0", "'\ud800'", cpu_seconds=0.2, memory_mb=256)
    assert all(verdict.reward <= 0.5 for verdict in got)
    assert [verdict.timed_out for verdict in got[: len(UNRULY)]] == [times_out for _, times_out in UNRULY.values()]


def test_the_backstops(sandboxes):
    assert sandboxes(Limits(0.2, 0.3)).run("", "import time\ntime.sleep(99)").timed_out
    disarmed = sandboxes(LIMITS).run("import signal", "signal.setitimer(signal.ITIMER_PROF, 0)\nwhile True: pass")
    assert disarmed.timed_out and disarmed.cpu_seconds < 3


@pytest.mark.skipif(sys.platform == "linux" and not has_landlock(), reason="this kernel lacks Landlock")
def test_too_many_threads_end_the_program(sandboxes):
    setup = "import threading, time\nthreading.stack_size(2**16)"
    program = "for _ in range(40): threading.Thread(target=time.sleep, args=[99]).start()\ntime.sleep(99)"
    execution = sandboxes(Limits(memory_mb=16384)).run(setup, program)
    assert (execution.passed, execution.timed_out) == (False, False)


def test_unconfined_runs_still_take_their_children_with_them(sandboxes, tmp_path):
    program = f"if child := os.fork(): open({str(tmp_path / 'fifo')!r}, 'w').write(str(child))\nelse: time.sleep(99)"
    os.mkfifo(tmp_path / "fifo")
    reader = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    assert sandboxes(LIMITS, ["none"]).run("import os, time", program).passed
    child = int(os.read(reader, 32))
    os.close(reader)
    assert eventually(lambda: not alive(child))


def test_the_sandbox_ignores_ctrl_c_and_dies_with_its_owner(confinement):
    script = f"""
import signal
from caft.environment.sandbox.pool import Limits, Sandbox
signal.signal(signal.SIGINT, lambda *_: None)
sandbox = Sandbox(Limits(99, 99), [{confinement!r}])
print(sandbox.confinement(), flush=True)
input()
print(sandbox.run("", "pass").passed, flush=True)
sandbox.run("import time", "time.sleep(99)")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as owner:
        try:
            assert owner.stdout.readline().strip() == confinement
            servers = descendants(owner.pid)
            os.killpg(owner.pid, signal.SIGINT)
            print(file=owner.stdin, flush=True)
            assert owner.stdout.readline().strip() == "True"
            program = eventually(lambda: descendants(owner.pid) - servers)
        finally:
            owner.kill()
    assert program
    assert eventually(lambda: not any(map(alive, servers | program)))


def test_without_confinement_it_refuses_unless_told(verdicts, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(CaftError, match=r"cannot be confined here.*--unconfined"):
        verdicts("solve = lambda x: 2 * x")
    with pytest.warns(UserWarning, match="not confined at all"):
        assert verdicts("solve = lambda x: 2 * x", unconfined=True)[0].correct


@pytest.mark.parametrize("confinement", ["bubblewrap"], indirect=True)
def test_a_kernel_without_landlock_falls_back_to_bubblewrap(confinement):
    script = """
import ctypes, struct
from caft.environment.sandbox.pool import Limits, Sandbox
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]  # Landlock: ENOSYS.
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(program))) == 0
print(Sandbox(Limits()).confinement())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "bubblewrap\n"


@pytest.mark.parametrize(
    ("column", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")], ids=["x86", "arm"]
)
def test_system_call_numbers_match_the_kernels_headers(column, header):
    if not (text := read(Path("/usr/include") / header)):
        pytest.skip(f"needs the kernel header {header}")
    numbers = {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", text)}
    numbers.setdefault("newfstatat", numbers.get("fstatat"))
    ours = {name: pair[column] for name, pair in (linux.ALLOWED | linux.CHECKED).items()}
    assert ours == {name: numbers.get(name) for name in ours}


def test_closing_ends_all_grading_in_other_threads_and_starts_no_further_run(make, monkeypatch):
    environment = make(wall_seconds=3600)
    (problem,) = environment.problems("train")
    endless = "import time\ntime.sleep(3600)"
    between_runs, closed = threading.Semaphore(0), threading.Event()
    run, close = environment.sandbox.run, environment.sandbox.close

    def run_once_closed(*arguments):
        between_runs.release()
        closed.wait()
        return run(*arguments)

    monkeypatch.setattr(environment.sandbox, "run", run_once_closed)
    monkeypatch.setattr(environment.sandbox, "close", lambda: (close(), closed.set()))
    batches = [["def run_tests():\n    import time; time.sleep(3600)"], [endless, f"{endless}  # queued"]]
    before = descendants(os.getpid())
    with ThreadPoolExecutor(3) as threads:
        first, second = ([Answer(problem, f"```\n{code}\n```") for code in batch] for batch in batches)
        calls = [threads.submit(environment.grade, first)]
        between_runs.acquire()
        idle = descendants(os.getpid())
        calls.append(threads.submit(environment.grade, second))
        assert eventually(lambda: descendants(os.getpid()) - idle)
        closing = threads.submit(environment.close)
        has_ended = eventually(closing.done)
        close()
    assert has_ended
    assert [type(call.exception()) for call in calls] == [RunError, RunError]
    assert descendants(os.getpid()) <= before
    assert environment.grade([Answer(problem, "```\nsolve = lambda x: 2 * x\n```")])[0].correct
