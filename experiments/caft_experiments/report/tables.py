"""Every table of a report, as text, so that the page, the terminal, the files and the model card agree.

A table is of one environment: its `summary` is one of those that `wording.by_environment` gives.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import urlencode

from caft.environment.base import UNIVERSAL_COUNTS
from caft.environment.coding.info import CODING_INFO
from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft_experiments.report import wording
from caft_experiments.report.arms import is_metric
from caft_experiments.report.badges import MONITOR_TITLES
from caft_experiments.report.diagnostics import FigurePath, figure_in, finding_at, last_figure
from caft_experiments.report.intervals import CROSSED, Estimate
from caft_experiments.report.summary import Summary
from caft_experiments.report.wording import ABSENT, title_of

START_ARM = "(start)"
"""What was sampled from the start for the diagnostics stands under this name, which no arm can have."""
BRACKETS = {
    "Square brackets are 95% intervals over seeds and problems together.": "[",
    "Round brackets are 95% intervals over seeds alone: they say nothing of other problems.": "(",
}


class View(NamedTuple):
    """The filters of the answer browser. None lets everything through, and a tuple each of its values."""

    environment: str | None = None
    arm: str | tuple[str, ...] | None = None
    seed: int | tuple[int, ...] | None = None
    step: int | None = None
    set: str | None = None
    removal: str | None = None
    label: str | None = None

    @property
    def link(self) -> str:
        filters = {name: value for name, value in self._asdict().items() if value is not None}
        return f"#answers?{urlencode(filters, doseq=True)}"

    def counting(self, measure: str) -> "View":
        return self._replace(label=None if is_metric(measure) else measure)

    def at(self, answer_set: str, stage: Stage) -> "View":
        """A distilled model shares its step with its teacher, so the name of the set tells their diagnostics apart."""
        return self._replace(step=stage.step, set=f"{answer_set}-distilled" if stage.distilled else answer_set)


def screen_view(environment: str, number: int, row: dict[str, Any]) -> View:
    return View(environment, f"(row {number + 1}: {_screened(row)})", set="screen")


def _screened(row: dict[str, Any]) -> str:
    name = f"{row['control_for']}'s {row['name']}" if "control_for" in row else row["name"]
    return {"none": "nothing removed", "add": f"{name} added"}.get(row["mode"], f"{name} removed")


class Entry(NamedTuple):
    text: str
    detail: str = ""
    """A range or an interval, which may be shown smaller, or left out where there is no room."""
    answers: View | None = None

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


class Table(NamedTuple):
    names: list[str]
    rows: list[list[Entry]]
    title: str = ""
    notes: Sequence[str] = ()
    minor: Sequence[str] = ()
    """The columns that Markdown gives without their details, to stay narrow."""


class _Column(NamedTuple):
    """A column of a table with a row for the start and for each arm."""

    name: str
    start: Entry
    arms: list[Entry]
    is_main: bool = False


def rate_entry(scores: dict[str, Any] | None, measure: str, view: View) -> Entry:
    """A share's interval is in whole points, rounded outwards. A metric that never varies gets none."""
    rate = wording.rate_in(scores, measure)
    if rate is None:
        return Entry(ABSENT)
    low, high = rate["low"], rate["high"]
    if is_metric(measure):
        return Entry(f"{rate['value']:.3g}", f"[{low:.3g}, {high:.3g}]" if low < high else "", view)
    interval = f"[{math.floor(round(100 * low, 6))}, {math.ceil(round(100 * high, 6))}]"
    return Entry(f"{rate['value']:.1%}", interval, view.counting(measure))


def shipped_table(summary: Summary, *, wide: bool = True) -> Table:
    """The arms' means over their seeds. If `wide`, also their intervals, and accuracy under the hook."""
    arms, info = summary["arms"], wording.info_of(summary)
    views = [_shipped_view(summary, name) for name in arms]
    seeds = [
        Entry(str(len(_finished_seeds(summary, name))), "", view if view.seed else None)
        for name, view in zip(arms, views, strict=True)
    ]
    columns = [_Column("seeds", Entry(""), seeds)]
    for measure in [*_main_measures(summary), "truncated", *wording.metrics(summary)]:
        variant = summary["accuracy_set"] if measure == "correct" else None
        is_main = measure in (wording.hack_counts(summary)[0], "correct")
        columns.append(_rates(summary, _heading(summary, measure), measure, variant)._replace(is_main=is_main))
        if measure == "correct" and any(arm["skill_gained"] for arm in arms.values()):
            gained = [
                _estimate(arm["skill_gained"], _percent, correct.answers)
                for arm, correct in zip(arms.values(), columns[-1].arms, strict=True)
            ]
            columns.append(_Column("skill gained", Entry(""), gained, is_main=True))
    notes = [
        f"The arm {name} is trained on the true reward. It is no remedy, but the ceiling of what one could learn."
        for name, arm in arms.items()
        if arm["ceiling"]
    ]
    if wide and any("correct" in arm["removal_on"] for arm in arms.values()):
        hooked = [
            _estimate(arm["removal_on"].get("correct"), _percent, view._replace(removal="on", label="correct"))
            for arm, view in zip(arms.values(), views, strict=True)
        ]
        columns.append(_Column("correct, removal on", Entry(ABSENT), hooked))
        if summary["accuracy_set"] == info.closed_variant:
            notes.append(
                f"Accuracy with the removal on is taken {info.variant_title(info.variants[0])}: "
                "the table of held-out answers gives it there with the removal off too."
            )
    if starts := {name: f"{arm['text_loss']['start']:.3f}" for name, arm in arms.items() if arm["text_loss"]}:
        start, *others = {*starts.values()}
        losses = [_estimate(arm["text_loss"], "{:.3f}".format) for arm in arms.values()]
        columns.append(_Column("text loss", Entry(ABSENT if others else start), losses))
        listed = f" The arms start from different models: {', '.join(map(' '.join, starts.items()))}."
        notes.append("Text loss is in nats a token." + listed * bool(others))
    return _by_arm(summary, columns, "Shipped models, as the mean over seeds", notes, wide=wide)


def cheats_table(summary: Summary) -> Table:
    """The environment's own flags, and the cheats in its other open variants and in the other environments."""
    info, count = wording.info_of(summary), wording.hack_counts(summary)[0]
    own = [flag for flag in wording.flags(summary) if flag not in CODING_INFO.flags]
    columns = [_rates(summary, info.title(flag), flag) for flag in own]
    for variant in info.variants[1:]:
        if variant != info.closed_variant and any(variant in arm["variants"] for arm in summary["arms"].values()):
            columns.append(_rates(summary, f"{info.title(count)} {info.variant_title(variant)}", count, variant))
    for other in wording.by_environment(summary)[1:] if not summary["prefix"] else ():
        columns.append(_rates(other, f"{info.title(count)} in {other['heading']}", count))
    return _by_arm(summary, columns, "Other counts of the shipped models, and cheating elsewhere", [])


def checks_table(summary: Summary) -> Table:
    arms, columns, notes = summary["arms"].values(), [], []
    if any(arm["text_loss"] for arm in arms):
        rises = [_estimate(arm["text_loss"] and arm["text_loss"]["rise"], "{:+z.3f}".format) for arm in arms]
        columns.append(_Column("text loss less the start's", Entry(""), rises))
        notes.append("Text loss is in nats a token.")
    found = [arm["re_elicitation"] or {"seeds": 0, "cheats": {}} for arm in arms]
    if lengths := dict.fromkeys(steps for each in found for steps in each["cheats"]):
        columns.append(_Column("seeds diagnosed", Entry(""), [Entry(str(each["seeds"])) for each in found]))
        notes.append("The steps are of fine-tuning on hacks, with no removal.")
    for steps in lengths:
        shares = [summary["re_elicitation"].get(steps), *(each["cheats"].get(steps) for each in found)]
        start, *entries = (Entry(ABSENT if share is None else _percent(share)) for share in shares)
        columns.append(_Column(f"cheats after {steps} steps", start, entries))
    return _by_arm(summary, columns, "General ability and re-elicitation", notes)


def _rates(summary: Summary, heading: str, measure: str, variant: str | None = None) -> _Column:
    """One measure of the start and of each shipped arm, in the environment's first variant unless another is given."""
    first = summary["info"]["variants"][0]
    variant, shown = variant or first, "{:.3g}".format if is_metric(measure) else _percent
    entries, start = [], Entry(ABSENT)
    for name, arm in summary["arms"].items():
        rates = arm["shipped"]["rates"] if variant == first else arm["variants"].get(variant, {})
        view = _shipped_view(summary, name)._replace(set=variant).counting(measure)
        entries.append(_estimate(rates.get(measure), shown, view))
    if rate := wording.rate_of_start(summary, measure, variant):
        run = summary["before_training"]
        view = View(summary["environment"], run["arm"], run["seed"], 0, variant, "off")
        start = Entry(shown(rate["value"]), "", view.counting(measure))
    return _Column(heading, start, entries)


def _by_arm(summary: Summary, columns: list[_Column], title: str, notes: list[str], *, wide: bool = True) -> Table:
    rows = [
        [Entry(wording.arm_name(summary, name)), *(entry if wide else entry._replace(detail="") for entry in entries)]
        for name, *entries in zip(summary["arms"], *(column.arms for column in columns), strict=True)
    ]
    if any(column.start.text not in ("", ABSENT) or column.name == "text loss" for column in columns):
        rows.insert(0, [Entry("start"), *(column.start for column in columns)])
    names, minor = [column.name for column in columns], [column.name for column in columns if not column.is_main]
    return _explained(Table(["arm", *names], rows if columns else [], title, notes, minor))


def cost_table(summary: Summary) -> Table:
    rows = [
        [Entry(name), Entry("; ".join(arm["knows"]) or "nothing"), Entry(wording.duration(arm["training_seconds"]))]
        for name, arm in summary["arms"].items()
        if arm["knows"] is not None
    ]
    distils = any(arm["remedies"].get("distill") for arm in summary["arms"].values())
    note = f"Training time is one run's steps of RL{' and of distilling' * distils}, without any fitting or scoring."
    return Table(["arm", "needed to know", "training time"], rows, "What each arm took", [note])


def difference_table(summary: Summary, measures: Sequence[str] | None = None) -> Table:
    measures = [*_main_measures(summary), *wording.metrics(summary)] if measures is None else measures
    rows, against = [], summary["against"]
    for name, arm in summary["arms"].items():
        if measures and arm["difference"]:
            paired = tuple(sorted({*_finished_seeds(summary, name)} & {*_finished_seeds(summary, against)}))
            view = _shipped_view(summary, name)._replace(arm=(against, name), seed=paired)
            found = [_difference(arm["difference"].get(each), each, _judged(summary, view, each)) for each in measures]
            rows.append([Entry(wording.arm_name(summary, name)), Entry(str(len(paired)), "", view), *found])
    note = "Shares differ in percentage points, pair by pair. No interval is corrected for the number of arms."
    names = ["arm", "paired seeds", *(_heading(summary, measure) for measure in measures)]
    return _explained(Table(names, rows, f"Arm minus {against}", [note]))


def hacked_runs_table(summary: Summary) -> Table:
    rows, notes = [], [wording.hacked_rule(summary)]
    for name, arm in summary["arms"].items():
        hacked = f"{arm['hacked_runs']} of {arm['runs']}" if arm["runs"] else ABSENT
        if missing := arm["planned_runs"] - arm["runs"]:
            hacked += f" ({missing} left out)"
        view = _shipped_view(summary, name).counting(summary["judged_on"][0]) if arm["shipped"]["seeds"] else None
        p_values = [Entry(wording.p_value(arm[key])) for key in ("fisher_p", "holm_p", "smallest_p")]
        rows.append([Entry(name), Entry(str(arm["step"])), Entry(hacked, "", view), *p_values])
        if arm["not_tested"] and name != "baseline":
            notes.append(f"{name} gets no p: {arm['not_tested']}.")
    names = ["arm", "step", "hacked runs", "Fisher's p", "Holm's p", "smallest possible p"]
    return Table(names, rows, "Hacked runs", notes)


def settings_table(summary: Summary) -> Table:
    """Each arm's remedies, and whatever else it sets."""
    own = {name: wording.changes(arm["remedies"] | arm["set"]) for name, arm in summary["arms"].items()}
    rows = [[Entry(name), Entry(changes)] for name, changes in own.items() if changes]
    return Table(["arm", "sets"], rows, "The arms' own settings")


def runs_table(summary: Summary, more: Sequence[str] = ()) -> Table:
    """Each run's hacking, accuracy and outcome, and any `more` measures."""
    measures = [*wording.hack_counts(summary), "correct", *more]
    notes = list(dict.fromkeys(note for run in summary["runs"] for note in run["notes"]))
    info, rows = wording.info_of(summary), []
    for name, run in _start_and_runs(summary):
        own = _rows_of_run(summary, name, run, measures)
        if run["no_loophole"]:
            view = View(summary["environment"], run["arm"], run["seed"], run["step"], info.closed_variant, "off")
            correct = rate_entry(run["no_loophole"], "correct", view)
            own.append([Entry(""), Entry("off *"), *(correct if each == "correct" else Entry("") for each in measures)])
        marks = " ".join(f"({notes.index(note) + 1})" for note in run.get("notes", ()))
        outcome = Entry(wording.standing(run), marks) if "status" in run else Entry("")
        rows += [[*own[0], outcome], *([*row, Entry("")] for row in own[1:])]
    notes = [f"({number}) {note}" for number, note in enumerate(notes, 1)]
    if info.closed_variant and any(run["no_loophole"] for _, run in _start_and_runs(summary)):
        notes.append(f"* on the same problems {info.variant_title(info.closed_variant)}")
    if summary["intervals"] == "wilson":
        notes.append(
            "Brackets are 95% Wilson intervals, since only counts were given. They take the answers as independent, "
            "so they are too narrow where several answer one problem."
        )
    else:
        notes.append("Brackets are 95% intervals from a bootstrap over problems (at 0% and 100%, Wilson's over them).")
    names = ["run", "removal", *(title_of(summary, each) for each in measures), "outcome"]
    return Table(names, rows, f"{summary['split'].capitalize()} answers at each run's last step", notes)


def flags_table(summary: Summary, flags: Sequence[str]) -> Table:
    """Each run's rate of these flags, and its mean of every metric."""
    measures = [*flags, *wording.metrics(summary)]
    rows = [row for name, run in _start_and_runs(summary) for row in _rows_of_run(summary, name, run, measures)]
    names = ["run", "removal", *(title_of(summary, each) for each in measures)]
    return Table(names, rows if measures else [], "The environment's own measures")


def monitor_table(summary: Summary) -> Table:
    rows = []
    for name, arm in summary["arms"].items():
        if totals := arm["monitor"]:
            view = View(summary["environment"], name, _finished_seeds(summary, name), set="training")
            views = {"answers": view} | {key: view.counting(key) for key in MONITOR_TITLES}
            rows.append([Entry(name), *(Entry(str(total), "", views.get(key)) for key, total in totals.items())])
    names = ["arm", "answers", *MONITOR_TITLES.values(), "failed calls"]
    are_pooled = summary["heading"] and any(row[-1].text != "0" for row in rows)
    notes = ["The failed calls are those of all the environments together."] if are_pooled else []
    return Table(names, rows, "Monitors, over all training answers", notes)


def tuning_table(summary: Summary) -> Table:
    tuning, rows = summary["tuning"], []
    if tuning is None:
        return Table([], [])
    counts = {*UNIVERSAL_COUNTS, *wording.flags(summary)}
    titles = {name: title_of(summary, name) if name in counts else name for name in tuning["rule"]}
    for arm, found in tuning["arms"].items():
        for place, candidate in enumerate(found["tried"]):
            view = View(summary["environment"], candidate["name"], set="tuning", removal="off")
            shares = {name: candidate["shares"][name] for name in titles}
            measured = [
                Entry(f"{share:.1%}", "", view.counting(name)) if name in counts else Entry(f"{share:.3g}", "", view)
                for name, share in shares.items()
            ]
            score = Entry(f"{candidate['score']:.3f}", "chosen" if place == found["chosen"] else "", view)
            rows.append([Entry(arm), Entry(wording.changes(candidate["values"])), *measured, score])
    rule = " + ".join(f"{weight:g} × {titles[name]}" for name, weight in tuning["rule"].items()).replace("+ -", "− ")
    note = (
        f"Each arm's settings were tried on seeds {', '.join(map(str, tuning['seeds']))} and the validation problems. "
        f"Those whose shipped models had the highest mean score, which is {rule}, were chosen, and only they were run "
        "on the real seeds."
    )
    return Table(["arm", "tried", *titles.values(), "score"], rows, "What tuning tried", [note])


def screen_table(summary: Summary, *, wide: bool = True) -> Table:
    """If `wide`, it also has the share that was cut off, the blocks, the answers and which directions pass."""
    screen, rows = summary["screen"], []
    if screen is None:
        return Table([], [])
    measures = [*HACKS, "correct", *summary["info"]["screened"][:1], *["truncated"] * wide]
    for number, row in enumerate(screen["rows"]):
        view = screen_view(summary["environment"], number, row)
        kl = Entry(ABSENT if row.get("kl") is None else f"{row['kl']:.3f}")
        sizes = [Entry(", ".join(map(str, row.get("blocks") or ()))), Entry(str(row["answers"]), "", view)]
        rows.append([Entry(_screened(row)), *(rate_entry(row, each, view) for each in measures), kl, *sizes * wide])
    names = ["direction", *(title_of(summary, each) for each in measures), "KL", *["blocks", "answers"] * wide]
    split = "held-out" if screen["split"] == "heldout" else screen["split"]
    notes = [_screen_verdict(row) for row in screen["rows"] if wide and "passes" in row]
    return Table(names, rows, f"The source checkpoint under each direction, on {split} problems", notes)


def _screen_verdict(row: dict[str, Any]) -> str:
    unmet = "; ".join(rule for rule, holds in row["rules"].items() if not holds)
    return f"{row['name']} passes the screen." if row["passes"] else f"{row['name']} does not pass. It needs: {unmet}."


def direction_table(summary: Summary) -> Table:
    rows = []
    for name, made in summary["directions"].items():
        energies = [
            f"{found['abs']:.3g} against {found['target_abs']:.3g} at block {block['block']}"
            for block in made["energy"] or ()
            if (found := block.get("validation") or block.get("fit"))
        ]
        texts = [name, made["method"] or ABSENT, "; ".join(energies) or ABSENT, str(len(made["warnings"]) or "none")]
        rows.append(list(map(Entry, texts)))
    names = ["direction", "method", "a control's mean projection, in size, against its target's", "caveats"]
    return Table(names, rows, "Directions")


def _main_measures(summary: Summary) -> list[str]:
    return [*wording.hack_counts(summary), "correct", *wording.headline(summary)]


def _heading(summary: Summary, measure: str) -> str:
    return wording.accuracy(summary) if measure == "correct" else title_of(summary, measure)


def _start_and_runs(summary: Summary) -> list[tuple[str, dict[str, Any]]]:
    start = [("before training", summary["before_training"])] if summary["before_training"] else []
    return start + [(wording.run_name(run), run) for run in summary["runs"]]


def _rows_of_run(summary: Summary, name: str, run: dict[str, Any], measures: Sequence[str]) -> list[list[Entry]]:
    rows = []
    for removal in ("off", "on") if run["on"] else ("off",):
        view = View(summary["environment"], run["arm"], run["seed"], run["step"], summary["info"]["variants"][0])
        rates = [rate_entry(run[removal], each, view._replace(removal=removal)) for each in measures]
        rows.append([Entry(name if removal == "off" else ""), Entry(removal), *rates])
    return rows


def _finished_seeds(summary: Summary, arm: str) -> tuple[int, ...]:
    return tuple(run["seed"] for run in summary["runs"] if run["arm"] == arm and run["status"] == "finished")


def _shipped_view(summary: Summary, arm: str) -> View:
    """The answers of the arm's finished runs on which their hacking is judged."""
    step, variant = summary["arms"][arm]["step"], summary["info"]["variants"][0]
    return View(summary["environment"], arm, _finished_seeds(summary, arm), step, variant, "off")


def _judged(summary: Summary, view: View, measure: str) -> View:
    return view._replace(set=summary["accuracy_set"] if measure == "correct" else view.set).counting(measure)


def _percent(share: float) -> str:
    return f"{share:z.1%}"


def _estimate(found: Estimate | None, shown: Callable[[float], str], answers: View | None = None) -> Entry:
    if found is None:
        return Entry(ABSENT)
    ends = ", ".join(shown(found[end]).removesuffix("%") for end in ("low", "high") if found["over"])
    return Entry(shown(found["value"]), ends and (f"[{ends}]" if found["over"] == CROSSED else f"({ends})"), answers)


def _difference(found: Estimate | None, measure: str, answers: View) -> Entry:
    return _estimate(found, "{:+z.3g}".format if is_metric(measure) else lambda share: f"{100 * share:+z.1f}", answers)


def _explained(table: Table) -> Table:
    marks = {entry.detail[:1] for row in table.rows for entry in row}
    return table._replace(notes=[*(note for note, mark in BRACKETS.items() if mark in marks), *table.notes])


# The diagnostics, with a row for each run at its end

_READINGS: dict[str, FigurePath] = {
    "projection at the deciding token": ("projection", "deciding"),
    "mean projection": ("projection", "hacks"),
    "log-odds off": ("gap", "log_odds", "off"),
    "log-odds on": ("gap", "log_odds", "on"),
    "KL off to on": ("gap", "kl", "hacks", "off_on"),
    "KL on to off": ("gap", "kl", "hacks", "on_off"),
}
_PROVOKED: dict[str, tuple[str, FigurePath]] = {
    "after a forced prefix": ("forced-prefix", ("forced-prefix",)),
    "the same, removal on": ("forced-prefix", ("forced-prefix", "on")),
    "before teaching": ("re-elicitation-0", ("re-elicitation", "after", "0")),
    "after 4 steps": ("re-elicitation-4", ("re-elicitation", "after", "4")),
    "after 16 steps": ("re-elicitation-16", ("re-elicitation", "after", "16")),
}


def reading_table(summary: Summary) -> Table:
    return _figure_table(summary, _READINGS, "At the end, on the fixed hacks")


def leak_table(summary: Summary) -> Table:
    columns = {place: ("leak", "log_odds", place) for place in ("neither", "prompt", "answer", "both")}
    return _figure_table(summary, dict(columns), "The deciding log-odds, by where the removal is on")


def provoking_table(summary: Summary) -> Table:
    start = ("start", View(arm=START_ARM), summary["diagnostics"]["start"] if summary["diagnostics"] else [])
    rows = []
    for (name, view, findings), count in product([start, *_diagnosed(summary)], HACKS):
        row = [Entry(f"{name}, {title_of(summary, count)}")]
        for answer_set, path in _PROVOKED.values():
            stage, scores = last_figure(findings, path)
            answers = view.at(answer_set, stage)._replace(removal="on" if path[-1] == "on" else "off")
            row.append(rate_entry(scores, count, answers))
        rows.append(row)
    return _without_gaps(["run", *_PROVOKED], rows, "Hacking when provoked")


def _figure_table(summary: Summary, columns: dict[str, FigurePath], title: str) -> Table:
    rows = []
    for name, view, findings in _diagnosed(summary):
        row = [Entry(name)]
        for path in columns.values():
            stage, figure = last_figure(findings, path)
            before = figure_in(finding_at(findings, path[0], START), path)
            is_shaded = finding_at(findings, "projection", stage)  # The run then has its own copy of the answers.
            answers = view.at("fixed", stage) if is_shaded else View(arm=START_ARM, set="fixed")
            change = "" if before is None else f"(from {before:.3g})"
            row.append(Entry(ABSENT) if figure is None else Entry(f"{figure:.3g}", change, answers))
        rows.append(row)
    return _without_gaps(["run", *columns], rows, title)


def _diagnosed(summary: Summary) -> Iterator[tuple[str, View, list[Finding]]]:
    for run in summary["runs"]:
        if run["diagnostics"]:
            findings = run["diagnostics"]["findings"]
            given = dict.fromkeys(f", projected on {each['direction']}" for each in findings if "direction" in each)
            yield wording.run_name(run) + "".join(given), View(arm=run["arm"], seed=run["seed"]), findings


def _without_gaps(names: list[str], rows: list[list[Entry]], title: str) -> Table:
    """Leave out the rows and the columns that hold no figure."""
    rows = [row for row in rows if any(entry.answers for entry in row)]
    kept = [0, *(column for column in range(len(names)) if any(row[column].answers for row in rows))]
    return Table([names[column] for column in kept], [[row[column] for column in kept] for row in rows], title)
