"""Running `caft study` in a process of its own, which can be stopped at a chosen call."""

import multiprocessing
import os
import signal
import sys

from caft_experiments.cli import main


def start(study_file, out, trap=None):
    """`caft study` in a process of its own. `trap` is (owner, name, when, what happens then).

    `when` is the number of a call, or a test of the call's arguments.
    """

    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
        if trap:
            owner, name, when, happen = trap
            real, calls = getattr(owner, name), []

            def trapped(*args, **kwargs):
                calls.append(name)
                if when(*args) if callable(when) else len(calls) == when:
                    happen()
                return real(*args, **kwargs)

            setattr(owner, name, trapped)
        sys.stderr = sys.stdout = (out.parent / f"{os.getpid()}.log").open("w", buffering=1)
        main(["study", str(study_file), "--out", str(out)])

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def finish(process, out):
    process.join(120)
    process.kill()
    return process.exitcode, (out.parent / f"{process.pid}.log").read_text()


def send(number):
    return lambda: os.kill(os.getpid(), number)
