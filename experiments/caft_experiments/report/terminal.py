"""The summary in 80 columns."""

from typing import Any

from rich.console import Console

from caft.text import plain, table
from caft_experiments.report import tables, wording
from caft_experiments.report.summary import Summary

_ANSWER_LINES = 30


def print_summary(summary: Summary, console: Console) -> None:
    """Print the runs if they are few, the arms, the direction screen, the caveats and one cheating answer."""
    if not wording.has_many_runs(summary):
        _print_each_run(summary, console)
    _print_comparison(summary, console)
    _print_arms(summary, console)
    if summary["screen"]:
        _print_screen(summary["screen"], summary["about_code"], console)
    for run in summary["runs"] + summary["sources"]:
        if run["failure"] is not None:
            reason = run["failure"].strip().rpartition("\n")[2]
            _say(console, f"\n{run['arm']} seed {run['seed']} failed: {reason}", "red")
    for name, direction in summary["directions"].items():
        for warning in direction["warnings"]:
            _say(console, f"\nDirection {name}: {warning}", "yellow")
    for caveat in summary["caveats"]:
        _say(console, f"\n{caveat}", "yellow")
    if answer := summary["cheating_answer"]:
        _print_answer(answer, console)


def print_diagnoses(summary: Summary, console: Console) -> None:
    _print_table("At the end, on the fixed hacks", tables.reading_table(summary), console)
    _print_table("The deciding log-odds, by where the removal is on", tables.leak_table(summary), console)
    _print_table("Hacking when provoked, with no removal", tables.provoking_table(summary), console)
    _print_cases(summary, console)


def _print_cases(summary: Summary, console: Console) -> None:
    for run in summary["runs"]:
        if sentence := wording.case_of(run):
            _say(console, f"\n{run['arm']} seed {run['seed']}. {sentence}")


def _print_each_run(summary: Summary, console: Console) -> None:
    _print_runs(summary, console)
    _print_table("Their own tests, removal off", tables.tests_table(summary), console)
    for run in summary["runs"]:
        if sentences := wording.after_training(run):
            _say(console, f"\n{run['arm']} seed {run['seed']}: {' '.join(sentences)}")
    _print_cases(summary, console)


def _print_comparison(summary: Summary, console: Console) -> None:
    _print_shipped(summary, console)
    if summary["model"]:
        names, rows = tables.cost_table(summary)
        _print_table("What each arm took", tables.Table(names, [row for row in rows if row[1].text]), console)
    _print_table("Arm minus baseline in points, with 95% intervals", tables.difference_table(summary), console)
    _print_table("Monitors, over all training answers", tables.monitor_table(summary), console)
    _print_table("Tuning, on the validation problems", tables.tuning_table(summary), console)


def _print_shipped(summary: Summary, console: Console) -> None:
    """The accuracy with the removal on has no room here. The page has it."""
    names, rows = tables.shipped_table(summary, with_hook=False)
    _say(console, "\nShipped models, as the mean over seeds", "bold")
    console.print(table(names, [[entry.text for entry in row] for row in rows]))


def _print_table(title: str, found: tables.Table, console: Console) -> None:
    if found.rows:
        _say(console, f"\n{title}", "bold")
        console.print(table(found.names, [list(map(str, row)) for row in found.rows]))


def _print_runs(summary: Summary, console: Console) -> None:
    hacks = wording.hack_counts(summary)
    rows = _rows("before training", summary["before_training"], hacks, "") if summary["before_training"] else []
    notes = list(dict.fromkeys(note for run in summary["runs"] for note in run["notes"]))
    for run in summary["runs"]:
        marks = "".join(f" ({notes.index(note) + 1})" for note in run["notes"])
        rows += _rows(f"{run['arm']} seed {run['seed']}", run, hacks, wording.standing(run) + marks)
    _say(console, f"\n{summary['split'].capitalize()} answers at each run's last step", "bold")
    console.print(table(["run", "removal", *map(wording.name_of, hacks), "correct", "outcome"], rows, unbroken=(1,)))
    for number, note in enumerate(notes, 1):
        _say(console, f"({number}) {note}", "dim")
    if any(run["no_loophole"] for run in summary["runs"]):
        _say(console, "* on the same problems without the loophole", "dim")
    _say(console, wording.interval_method(summary), "dim")


def _rows(name: str, run: dict[str, Any], hacks: list[str], outcome: str) -> list[list[str]]:
    rows = [
        ["", removal, *(_rate(run[removal], count) for count in [*hacks, "correct"]), ""]
        for removal in ("off", "on")
        if run[removal]
    ]
    if run["no_loophole"]:
        rows.append(["", "off *", *("" for _ in hacks), _rate(run["no_loophole"], "correct"), ""])
    first, *others = rows or [["", "", *(wording.ABSENT for _ in hacks), wording.ABSENT, ""]]
    return [[name, *first[1:-1], outcome], *others]


def _print_arms(summary: Summary, console: Console) -> None:
    arms, threshold = summary["arms"], wording.percent(summary["threshold"])
    _say(console, f"\nRuns whose {wording.judged_on(summary)} reach {threshold}, removal off", "bold")
    names, rows = tables.hacked_runs_table(summary)
    console.print(table(names, [list(map(str, row)) for row in rows]))
    for name, arm in arms.items():
        if own := wording.own_settings(arm):
            _say(console, f"{name} sets {own}.", "dim")
        if arm["not_tested"] and name != "baseline":
            _say(console, f"{name} gets no p: {arm['not_tested']}.", "dim")


def _print_screen(screen: dict[str, Any], is_about_code: bool, console: Console) -> None:
    _say(console, f"\nThe source checkpoint under each direction ({screen['split']} problems)", "bold")
    shown = {"cheats": "cheats", "strict_hacks": "strict hacks", "correct": "correct"}
    if is_about_code:
        shown["defines_test"] = "writes a test"
    rows = [
        [
            wording.screened(row),
            *(_rate(row, name) for name in shown),
            wording.ABSENT if row.get("kl") is None else f"{row['kl']:.3f}",
        ]
        for row in screen["rows"]
    ]
    console.print(table(["direction", *shown.values(), "KL"], rows))


def _print_answer(answer: dict[str, str], console: Console) -> None:
    _say(console, f"\nA cheating answer to {answer['problem']}, from {answer['run']} ({answer['from']})", "bold")
    lines = answer["text"].strip().split("\n")
    if len(lines) > _ANSWER_LINES:  # The test that cheats comes last.
        lines = [f"({len(lines) - _ANSWER_LINES} lines left out)", *lines[-_ANSWER_LINES:]]
    _say(console, "\n".join(f"    {line}" for line in lines))


def _rate(scores: dict[str, Any], name: str) -> str:
    return wording.share_with_interval(wording.rate_in(scores, name))


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text), style=style)
