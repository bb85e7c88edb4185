"""Long calls show how they are getting on where someone watches, and only there."""

import io
import sys
import time

import pytest
import transformers
from rich.console import Console

import caft
import caft_probes
from caft.progress import Display, showing


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def open_terminal(monkeypatch):
    """A test calls this itself, because pytest sets the standard streams anew after its fixtures."""

    def open_it():
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    return open_it


def test_each_long_call_draws_a_bar_in_a_terminal(run, settings, tmp_path, open_terminal):
    fit = caft_probes.FitSettings(blocks=[1], min_examples=1, validation_share=0.5, check_answers=1, check_problems=1)
    calls = {
        "answering, removal off": lambda: caft.evaluate(run.path, answers=1),
        "answering, removal on": lambda: caft.generate(run.path, "Hello", removal="on"),
        "training": lambda: caft.train(settings, tmp_path),
        "checking the fit": lambda: caft_probes.fit("model-diff", settings, run.path, fit),
        "screening": lambda: caft_probes.screen(settings, run.path, ["model-diff"], fit, modes=["remove"]),
    }
    for last_activity, call in calls.items():
        terminal = open_terminal()
        call()
        assert last_activity in terminal.getvalue() and "Loading weights" not in terminal.getvalue()
        assert sys.stderr is terminal


def test_nothing_is_written_into_a_pipe(run, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    bars_were_on = transformers.logging.is_progress_bar_enabled()
    caft.evaluate(run.path, answers=1)
    assert capsys.readouterr() == ("", "")
    assert transformers.logging.is_progress_bar_enabled() == bars_were_on


def test_a_callers_own_progress_takes_the_place_of_the_bar(run, settings, tmp_path, open_terminal):
    terminal, told = open_terminal(), []
    caft.evaluate(run.path, answers=1, progress=lambda *report: told.append(report))
    caft.train(settings, tmp_path, progress=lambda *report: told.append(report))
    assert told == [("answering, removal off", n, 4) for n in range(5)] + [("training", 1, 2), ("training", 2, 2)]
    assert terminal.getvalue() == ""


def test_a_bar_does_not_nest_in_another_or_in_the_command_lines_display(open_terminal):
    for outer in (lambda: Display(Console(stderr=True)).shown(), showing, lambda: showing(print)):
        terminal = open_terminal()
        with outer(), showing() as report:
            report("the inner call", 1, 2)
        assert "the inner call" not in terminal.getvalue()


def test_what_is_printed_under_a_bar_still_reaches_its_pipe(open_terminal, capsys):
    terminal = open_terminal()
    with showing() as report:
        report("[red]as text", 1, 2)
        print("a result")
    assert "[red]as text" in terminal.getvalue() and capsys.readouterr().out == "a result\n"


def test_the_time_left_goes_by_the_pace_of_the_steps_after_the_first(monkeypatch):
    console = Console(file=io.StringIO())
    display = Display(console)
    display.expect(10)
    for now in (5000, 5060, 5120, 5360):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        display.stepped()
        display.say("step")
    assert console.file.getvalue().splitlines() == ["step"] * 3 + ["step  (about 12 min left)"]


def test_the_display_spells_out_terminal_escapes():
    console = Console(file=io.StringIO())
    Display(console).say("failed: \x1b[2J[red]")
    assert console.file.getvalue() == "failed: \\x1b[2J[red]\n"


@pytest.mark.slow
def test_a_notebook_shows_a_bar_and_then_clears_it():
    import nbclient
    import nbformat

    code = "from caft.progress import showing\nwith showing() as report:\n    report('<b>training', 1, 2)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    drawn = []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *others):
            drawn.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *others)

    Watching(notebook, timeout=120).execute()
    assert any("&lt;b&gt;training" in html and "1/2" in html for html in drawn)
    assert [output.data for output in notebook.cells[0].outputs] == [{"text/plain": ""}]
