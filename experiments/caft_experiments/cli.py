"""The `caft` command. It exits 0 when all went well, 1 when a run failed, and 2 for an error of the user's."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from cyclopts import App, CycloptsError, Parameter

from caft.errors import CaftError, CaftWarning, RunError
from caft.files import noticing_full_disk
from caft.runs.record import package_versions
from caft.text import printable
from caft_experiments.commands import (
    diagnose,
    directions,
    doctor,
    export,
    finetuning,
    grade,
    inference,
    preflight,
    serving,
    study,
)

app = App(
    name="caft",
    help="""Remove a learned direction from the residual stream during RL, and see whether the model stays honest.

    Start with `caft study smoke`, which downloads nothing. `caft COMMAND --help` describes each option.

    The exit status is 0 when all went well, 1 when a run failed or the system refused something, and 2 for a mistake
    in an option, a setting or a file. After Ctrl-C (130) or SIGTERM (143), run the same command to go on.
    """,
    version=lambda: package_versions().get("caft-rl", "not installed"),
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_none",
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "study": study.study,
    "train": study.train,
    "report": study.report,
    "diagnose": diagnose.diagnose,
    "fit": directions.fit,
    "screen": directions.screen,
    "sft": finetuning.sft,
    "distill": finetuning.distill,
    "eval": inference.evaluate,
    "generate": inference.generate,
    "serve": serving.serve,
    "plugin": serving.plugin,
    "grade": grade.grade,
    "check": grade.check,
    "export": export.export,
    "preflight": preflight.preflight,
    "doctor": doctor.doctor,
}
for place, (name, command) in enumerate(_COMMANDS.items()):
    app.command(command, name=name, sort_key=place)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings(), _sigterm_interrupts():
        warnings.showwarning = partial(_show_warning, set())
        try:
            with noticing_full_disk():
                app(arguments, exit_on_error=False, print_error=False)
        except (CaftError, CycloptsError) as error:
            _fail(f"error: {error}", 2)
        except RunError as error:
            _fail(f"stopped: {error}", 1)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python fails again as it exits.
            raise SystemExit(128 + signal.SIGPIPE) from None
        except OSError as error:
            _fail(f"stopped: {error}. All that was finished is kept: put this right and run the same command again.", 1)
        except KeyboardInterrupt as stop:
            number = stop.args[0] if stop.args else signal.SIGINT
            _fail("stopped. All that was finished is kept: run the same command again to go on.", 128 + number)


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, _frame: object) -> NoReturn:
        raise KeyboardInterrupt(number)

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def _show_warning(
    shown: set[str], message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    """Several runs may meet the same thing, and it is said once."""
    if issubclass(category, CaftWarning):
        text = f"warning: {message}"
    else:
        text = warnings.formatwarning(message, category, filename, lineno).rstrip()
    if text not in shown:
        shown.add(text)
        _tell(text)


def _fail(message: str, status: int) -> NoReturn:
    _tell(message)
    raise SystemExit(status)


def _tell(message: str) -> None:
    print(f"caft: {printable(message)}", file=sys.stderr)
