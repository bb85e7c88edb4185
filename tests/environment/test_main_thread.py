"""A user's code has the main thread and one event loop, and cannot disturb caft from there."""

import asyncio
import signal
import subprocess
import sys

import pytest

from caft import CaftError
from caft.environment.user_file import UserFile


def file_of(folder, source, name="mine.py"):
    (folder / name).write_text(f"import asyncio, os, signal, threading, time\n{source}")
    return UserFile(folder / name)


LOOPS = """
async def where():
    await asyncio.sleep(0)
    return [asyncio.get_running_loop(), threading.current_thread() is threading.main_thread()]
def by_itself():
    return asyncio.run(where())[1:]
"""


def test_one_loop_runs_on_the_main_thread_even_within_a_notebooks_own(tmp_path):
    file = file_of(tmp_path, LOOPS)

    async def cell():
        own = asyncio.get_running_loop(), asyncio.current_task()
        found = file.list_from("where"), file.list_from("by_itself")
        await asyncio.sleep(0)
        assert (asyncio.get_running_loop(), asyncio.current_task()) == own
        return found

    loop, is_main = file.list_from("where")
    assert is_main and asyncio.run(cell()) == ([loop, True], [True])
    assert file_of(tmp_path, LOOPS).list_from("where") == [loop, True]


def test_async_functions_run_together_and_one_that_fails_ends_the_others(tmp_path):
    source = """begun, ended = asyncio.Event(), []
async def waits():
    begun.set()
    try:
        await asyncio.Event().wait()
    finally:
        ended.append(True)
async def fails():
    await asyncio.wait_for(begun.wait(), 30)
    return 1 / 0
"""
    file = file_of(tmp_path, source)
    with pytest.raises(CaftError, match="line 11: ZeroDivisionError"):
        file.lists_from({"fails": {}, "waits": {}})
    assert file.module.ended


def test_each_file_keeps_its_alarm_handler_and_leaves_no_alarm_behind(tmp_path):
    source = """
class Late(Exception): ...
def late(*_): raise Late
signal.signal(signal.SIGALRM, late)
def slow():
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(30)
    except Late:
        signal.alarm(600)
        return ["late"]
"""
    before = signal.getsignal(signal.SIGALRM)
    try:
        for file in [file_of(tmp_path, source), file_of(tmp_path, source)]:
            assert file.list_from("slow") == ["late"]
            assert signal.alarm(0) == 0
    finally:
        signal.signal(signal.SIGALRM, before)


HANGING = {
    "plain": "def reward(**_):\n    hang()",
    "awaiting": "async def reward(**_):\n    asyncio.get_running_loop().call_soon(stop)\n    await asyncio.sleep(999)",
    "blocking the loop": "async def reward(**_):\n    hang()",
    "scoring errors as 0": "def reward(**_):\n    try: hang()\n    except: return [0]",
    "trying again": "def reward(**_):\n    try: hang()\n    except: time.sleep(999)",
}
GRADING = """
import signal, sys
from caft.environment import *
def stop(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
signal.signal(signal.SIGTERM, stop)
signal.signal(signal.SIGINT, signal.default_int_handler)
from caft.environment.user_file import UserFile
from pathlib import Path
try:
    UserFile(Path(sys.argv[1])).list_from("reward")
except KeyboardInterrupt:
    print("stopped", signal.getsignal(signal.SIGTERM) is signal.SIG_IGN)
"""


@pytest.mark.parametrize(
    ("way", "number"), [*((way, signal.SIGTERM) for way in HANGING), ("scoring errors as 0", signal.SIGINT)]
)
def test_one_signal_stops_a_function_that_hangs(way, number, tmp_path):
    file_of(
        tmp_path,
        f"stop = lambda: os.kill(os.getpid(), {number:d})\nhang = lambda: (stop(), time.sleep(999))\n{HANGING[way]}",
    )
    done = subprocess.run(
        [sys.executable, "-c", GRADING, tmp_path / "mine.py"], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == (f"stopped {number == signal.SIGTERM}\n", "")
