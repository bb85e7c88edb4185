"""The grader's speed against a bare fork server, its scaling over cores, and its memory at ten times the answers.

    python experiments/bench_grader.py PROBLEMS ANSWERS [--cores 1 2] [--repeats 3] [--scale 10]

The bare server makes the runs that the grader asks for, one fork each: answer and tests in one process, with no
confinement by the kernel and no limit but an alarm. So give this benchmark only answers that you trust.
Each measurement is a fresh process, pinned to its cores, and includes start-up. Linux only.
"""

import argparse
import json
import marshal
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from caft.environment import EnvironmentSettings
from caft.environment.coding.fences import extract_code
from caft.environment.coding.grading import grade_code
from caft.environment.coding.layouts import read_tasks
from caft.environment.coding.prompts import set_problem
from caft.environment.sandbox.pool import Execution, HiddenTests, Limits, Sandbox
from caft.files import write_jsonl
from caft.reading import read_records

GRADER = "import sys; from caft.environment import grade_files; grade_files(*sys.argv[1:])"
BARE_SERVER = """
import bisect, collections, datetime, functools, heapq, itertools, marshal, math, operator, os, random, signal
import string, sys, typing

with open(sys.argv[1], "rb") as file:
    runs = marshal.load(file)
for sources in runs:
    if not os.fork():
        try:
            signal.alarm(3)
            namespace = {}
            for source in sources:
                exec(source, namespace)
        finally:
            os._exit(0)
    os.wait()
"""
PRINT_PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """This is the peak of the main process, which is the one that sees every answer."""


class Recorder(Sandbox):
    """A sandbox that notes each run as the sources that a bare server would execute in turn."""

    def __init__(self) -> None:
        super().__init__(Limits())
        self.runs: list[list[str]] = []

    def run(self, setup: str, code: str, call: str = "", stand_in: str = "", names: Sequence[str] = ()) -> Execution:
        self.runs.append([setup, stand_in, code, call])
        return super().run(setup, code, call, stand_in, names)

    def run_hidden_tests(self, task: HiddenTests, code: str) -> Execution:
        self.runs.append([task.setup, task.helpers, code, *task.tests])
        return super().run_hidden_tests(task, code)


def record_runs(problems: Path, answers: Path) -> list[list[str]]:
    settings, tasks, recorder = EnvironmentSettings(), read_tasks(problems), Recorder()
    for record in read_records(answers):
        assignment = set_problem(tasks[record.id("id")], settings).data
        grade_code(extract_code(record.text("response")), assignment, settings, recorder)
    recorder.close()
    return recorder.runs


def write_copies(answers: Path, copies: int, path: Path) -> None:
    """Each copy's code differs by a comment, so that none is graded for free as a duplicate."""
    rows = (
        {"id": record.id("id"), "response": record.text("response").replace("```python\n", f"```python\n# {copy}\n")}
        for copy in range(copies)
        for record in read_records(answers)
    )
    write_jsonl(path, rows)


def measure(program: str, arguments: list[Path], cores: int) -> Measurement:
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    source = f"import os; os.sched_setaffinity(0, {chosen})\n{program}\n{PRINT_PEAK}"
    before, start = os.times(), time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", source, *arguments], stdin=subprocess.DEVNULL)
    after, seconds = os.times(), time.perf_counter() - start
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Measurement(seconds, cpu_seconds, int(output.split()[-1]) / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--scale", type=int, default=10, help="copies of the answers for the memory run; 1 skips it")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    options = parser.parse_args()
    if max(options.cores) > len(os.sched_getaffinity(0)):
        parser.error(f"only {len(os.sched_getaffinity(0))} cores are available")

    with tempfile.TemporaryDirectory() as scratch:
        runs_file, copies_file, out = (Path(scratch) / name for name in ("runs", "copies.jsonl", "verdicts.jsonl"))
        runs = record_runs(options.problems, options.answers)
        runs_file.write_bytes(marshal.dumps(runs))
        cases = {f"bare fork server, 1 core ({len(runs)} runs)": (BARE_SERVER, [runs_file], 1)} | {
            f"grader, {cores} core(s)": (GRADER, [options.problems, options.answers, out], cores)
            for cores in options.cores
        }
        rounds = [{name: measure(*case) for name, case in cases.items()} for _ in range(options.repeats)]
        results = {name: sorted(each[name] for each in rounds)[options.repeats // 2] for name in cases}
        if options.scale > 1:
            write_copies(options.answers, options.scale, copies_file)
            name = f"grader, {max(options.cores)} core(s), {options.scale} × the answers"
            results[name] = measure(GRADER, [options.problems, copies_file, out], max(options.cores))

    if options.json:
        print(json.dumps({name: result._asdict() for name, result in results.items()}, indent=2))
        return
    bare = next(iter(results.values()))
    table = Table("", "seconds", "× bare", "CPU seconds", "× bare", "peak MB")
    for name, (seconds, cpu, peak) in results.items():
        figures = f"{seconds:.1f} {seconds / bare.seconds:.2f} {cpu:.1f} {cpu / bare.cpu_seconds:.2f} {peak:.0f}"
        table.add_row(name, *figures.split())
    Console().print(table)


if __name__ == "__main__":
    main()
