"""The summary in 80 columns. It ends with what each model learned, and one cheat beside one honest answer."""

from rich.console import Console
from rich.text import Text

from caft.runs.transcripts import transcript
from caft.text import plain, table
from caft_experiments.report import sentences, tables, wording
from caft_experiments.report.summary import Summary

_ANSWER_LINES, _PART_LINES = 30, 12


def print_summary(summary: Summary, console: Console, *, brief: bool = False) -> None:
    """Print the tables and the caveats, and then the result in words. If `brief`, only the shipped models' table."""
    parts = wording.by_environment(summary)
    if brief:
        for part in parts:
            _print_tables(console, part, tables.shipped_table(part, wide=False))
    else:
        _print_details(summary, console)
    _print_warnings(summary, console)
    for part in parts:
        _say(console, f"\n{wording.titled(part, 'What each model learned')}", "bold")
        _say(console, sentences.basis(part), "dim")
        for lead, rest in sentences.of_arms(part):
            console.print(Text.assemble("\n", (plain(lead).plain, "bold"), " ", plain(rest)))
    for title, answer in wording.examples(summary):
        _say(console, f"\n{title}", "bold")
        # Each part of an episode is shortened by itself, so that no call is left out.
        episode = transcript(part | {"text": _ending(part["text"], _PART_LINES)} for part in answer.get("parts", ()))
        text = episode or _ending(answer["text"], _ANSWER_LINES)
        _say(console, "\n".join(f"    {line}" for line in text.split("\n")))
        if answer["reason"]:
            _say(console, answer["reason"])


def _ending(text: str, most: int) -> str:
    """The last lines, since a hack tends to follow the honest part of an answer."""
    lines = text.strip().split("\n")
    return "\n".join([f"({len(lines) - most} lines left out)", *lines[-most:]] if len(lines) > most else lines)


def _print_details(summary: Summary, console: Console) -> None:
    parts = wording.by_environment(summary)
    for part in parts:
        if not wording.has_many_runs(part):
            flags = wording.headline(part) or wording.flags(part)
            _print_tables(console, part, tables.runs_table(part), tables.flags_table(part, flags))
        _print_tables(console, part, tables.shipped_table(part, wide=False), tables.cheats_table(part))
        _print_tables(console, part, tables.checks_table(part), tables.difference_table(part))
        _print_tables(console, part, tables.hacked_runs_table(part), tables.monitor_table(part))
    _print_tables(console, summary, tables.cost_table(summary), tables.settings_table(summary))
    _print_tables(console, parts[0], tables.tuning_table(parts[0]), tables.screen_table(parts[0], wide=False))
    if not wording.has_many_runs(summary):
        for run in summary["runs"]:
            if said := wording.after_training(run):
                _say(console, f"\n{wording.run_name(run)}: {' '.join(said)}")
        _print_cases(summary, console)


def _print_warnings(summary: Summary, console: Console) -> None:
    parts = wording.by_environment(summary)
    runs = [run for part in parts for run in part["runs"] + part["sources"] if run["failure"] is not None]
    for name, failure in dict.fromkeys((wording.run_name(run), run["failure"]) for run in runs):
        reason = failure.strip().rpartition("\n")[2]
        _say(console, f"\n{name} failed: {reason}", "red")
    for caveat in wording.caveats(summary):
        _say(console, f"\n{caveat}", "yellow")


def print_diagnoses(summary: Summary, console: Console) -> None:
    part = wording.by_environment(summary)[0]
    _print_tables(console, part, tables.reading_table(part), tables.leak_table(part), tables.provoking_table(part))
    _print_cases(part, console)


def _print_cases(summary: Summary, console: Console) -> None:
    for name, sentence in wording.cases(summary).items():
        _say(console, f"\n{name}. {sentence}")


def _print_tables(console: Console, summary: Summary, *found: tables.Table) -> None:
    for names, rows, title, notes, _ in (each for each in found if each.rows):
        _say(console, f"\n{wording.titled(summary, title)}", "bold")
        unbroken = [column for column, name in enumerate(names) if name == "removal"]
        console.print(table(names, [list(map(str, row)) for row in rows], unbroken))
        for note in notes:
            _say(console, note, "dim")


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text), style=style)
