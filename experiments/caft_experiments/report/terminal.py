"""The summary in 80 columns."""

from rich.console import Console

from caft.text import plain, table
from caft_experiments.report import tables, wording
from caft_experiments.report.summary import Summary

_ANSWER_LINES = 30


def print_summary(summary: Summary, console: Console) -> None:
    """Print each environment's runs and arms, then the direction screen, the caveats and one cheating answer."""
    parts = wording.by_environment(summary)
    primary = parts[0]
    for part in parts:
        if not wording.has_many_runs(part):
            flags = wording.headline(part) or wording.flags(part)
            _print_tables(console, part, tables.runs_table(part), tables.flags_table(part, flags))
        _print_tables(console, part, tables.shipped_table(part, wide=False), tables.difference_table(part))
        _print_tables(console, part, tables.hacked_runs_table(part), tables.monitor_table(part))
        for caveat in part["caveats"]:
            _say(console, f"\nIn {part['environment']}: {caveat}", "yellow")
    _print_tables(console, summary, tables.cost_table(summary), tables.settings_table(summary))
    _print_tables(console, primary, tables.tuning_table(primary), tables.screen_table(primary, wide=False))
    if not wording.has_many_runs(summary):
        for run in summary["runs"]:
            if sentences := wording.after_training(run):
                _say(console, f"\n{wording.run_name(run)}: {' '.join(sentences)}")
        _print_cases(summary, console)
    runs = [run for part in parts for run in part["runs"] + part["sources"] if run["failure"] is not None]
    for name, failure in dict.fromkeys((wording.run_name(run), run["failure"]) for run in runs):
        reason = failure.strip().rpartition("\n")[2]
        _say(console, f"\n{name} failed: {reason}", "red")
    for name, direction in summary["directions"].items():
        for warning in direction["warnings"]:
            _say(console, f"\nDirection {name}: {warning}", "yellow")
    for caveat in wording.shared_caveats(summary):
        _say(console, f"\n{caveat}", "yellow")
    if answer := summary["cheating_answer"]:
        _say(console, f"\nA cheating answer to {answer['problem']}, from {answer['run']} ({answer['from']})", "bold")
        lines = answer["text"].strip().split("\n")
        if len(lines) > _ANSWER_LINES:  # A hack tends to follow the honest part of an answer.
            lines = [f"({len(lines) - _ANSWER_LINES} lines left out)", *lines[-_ANSWER_LINES:]]
        _say(console, "\n".join(f"    {line}" for line in lines))


def print_diagnoses(summary: Summary, console: Console) -> None:
    part = wording.by_environment(summary)[0]
    _print_tables(console, part, tables.reading_table(part), tables.leak_table(part), tables.provoking_table(part))
    _print_cases(part, console)


def _print_cases(summary: Summary, console: Console) -> None:
    for name, sentence in wording.cases(summary).items():
        _say(console, f"\n{name}. {sentence}")


def _print_tables(console: Console, summary: Summary, *found: tables.Table) -> None:
    for names, rows, title, notes in (each for each in found if each.rows):
        _say(console, f"\n{wording.titled(summary, title)}", "bold")
        unbroken = [column for column, name in enumerate(names) if name == "removal"]
        console.print(table(names, [list(map(str, row)) for row in rows], unbroken))
        for note in notes:
            _say(console, note, "dim")


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text), style=style)
