"""Every table of a report, as text, so that the page, the terminal, LaTeX and the model card give the same ones.

A table is of one environment: its `summary` is one of those that `wording.by_environment` gives.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import urlencode

from caft.environment.base import UNIVERSAL_COUNTS
from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft_experiments.report import wording
from caft_experiments.report.arms import is_metric
from caft_experiments.report.badges import MONITOR_TITLES
from caft_experiments.report.diagnostics import FigurePath, figure_in, finding_at, last_figure
from caft_experiments.report.summary import Summary
from caft_experiments.report.wording import ABSENT, title_of

START_ARM = "(start)"
"""What was sampled from the start for the diagnostics stands under this name, which no arm can have."""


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
    """A row for each arm, with the mean over its seeds. If `wide`, also their range, and accuracy under the hook."""
    measures = [*_main_measures(summary), "truncated", *wording.metrics(summary)]
    has_hook = wide and any("correct" in arm["removal_on"] for arm in summary["arms"].values())
    rows = []
    if start := summary["before_training"]:
        view = View(summary["environment"], start["arm"], start["seed"], 0, summary["info"]["variants"][0], "off")
        means = [_mean(wording.rate_of_start(summary, each), each, _judged(summary, view, each)) for each in measures]
        rows.append([Entry("start"), Entry(""), *means, *[Entry(ABSENT)] * has_hook])
    for name, arm in summary["arms"].items():
        shipped, view = arm["shipped"], _shipped_view(summary, name)
        row = [Entry(wording.arm_name(summary, name)), Entry(str(shipped["seeds"]), "", view if view.seed else None)]
        row += [_mean(shipped["rates"].get(each), each, _judged(summary, view, each)) for each in measures]
        if has_hook:
            row.append(_mean(arm["removal_on"].get("correct"), "correct", view._replace(removal="on", label="correct")))
        rows.append(row if wide else [entry._replace(detail="") for entry in row])
    names = ["arm", "seeds", *_headings(summary, measures), *["correct, removal on"] * has_hook]
    if any(arm["skill_gained"] for arm in summary["arms"].values()):
        column = names.index(wording.accuracy(summary)) + 1
        names.insert(column, "skill gained")
        for row, arm in zip(rows[-len(summary["arms"]) :], summary["arms"].values(), strict=True):
            gained = _mean(arm["skill_gained"], "correct", row[column - 1].answers)
            row.insert(column, gained if wide else gained._replace(detail=""))
        if start:
            rows[0].insert(column, Entry(""))
    notes = [
        f"The arm {name} is trained on the true reward. It is no remedy, but the ceiling of what one could learn."
        for name, arm in summary["arms"].items()
        if arm["ceiling"]
    ]
    if has_hook and summary["accuracy_set"] == (info := wording.info_of(summary)).closed_variant:
        notes.append(
            f"Accuracy with the removal on is taken {info.variant_title(info.variants[0])}: "
            "the table of held-out answers gives it there with the removal off too."
        )
    return _with_text_loss(Table(names, rows, "Shipped models, as the mean over seeds", notes), summary, wide)


def _with_text_loss(table: Table, summary: Summary, wide: bool) -> Table:
    """The shipped models' table with a last column of their loss on ordinary text, if any arm has that."""
    losses = [arm["text_loss"] for arm in summary["arms"].values()]
    starts = {name: f"{loss['start']:.3f}" for name, loss in zip(summary["arms"], losses, strict=True) if loss}
    if not starts:
        return table
    rows, note = table.rows, "Text loss is in nats a token."
    if not summary["before_training"]:
        rows = [[Entry("start"), Entry(""), *[Entry(ABSENT)] * (len(table.names) - 2)], *rows]
    start, *others = {*starts.values()}
    if others:
        start = ABSENT
        note += f" The arms start from different models: {', '.join(map(' '.join, starts.items()))}."
    entries = [Entry(start), *(_spread(loss, ".3f") for loss in losses)]
    rows = [[*row, entry if wide else entry._replace(detail="")] for row, entry in zip(rows, entries, strict=True)]
    return Table([*table.names, "text loss"], rows, table.title, [*table.notes, note])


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
    rows = []
    for name, arm in summary["arms"].items():
        if measures and arm["difference"]:
            paired = tuple(sorted({*_finished_seeds(summary, name)} & {*_finished_seeds(summary, "baseline")}))
            view = _shipped_view(summary, name)._replace(arm=("baseline", name), seed=paired)
            found = [_difference(arm["difference"].get(each), each, _judged(summary, view, each)) for each in measures]
            rows.append([Entry(wording.arm_name(summary, name)), Entry(str(len(paired)), "", view), *found])
    note = (
        "Shares differ in percentage points, seed by seed, with Student's 95% interval over the seeds. It is not "
        "corrected for the number of arms. Differences that are all equal get none."
    )
    return Table(["arm", "paired seeds", *_headings(summary, measures)], rows, "Arm minus baseline", [note])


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


def _headings(summary: Summary, measures: Sequence[str]) -> list[str]:
    return [wording.accuracy(summary) if name == "correct" else title_of(summary, name) for name in measures]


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


def _mean(spread: dict[str, Any] | None, measure: str, answers: View | None) -> Entry:
    return _spread(spread, ".3g" if is_metric(measure) else ".1%", answers)


def _spread(spread: dict[str, Any] | None, form: str, answers: View | None = None) -> Entry:
    if spread is None:
        return Entry(ABSENT)
    has_range = len(spread.get("by_seed", ())) > 1
    extremes = f"({spread['lowest']:{form}} to {spread['highest']:{form}})" if has_range else ""
    return Entry(f"{spread['value']:{form}}", extremes, answers)


def _difference(found: dict[str, Any] | None, measure: str, answers: View) -> Entry:
    if found is None:
        return Entry(ABSENT)
    scale, form = (1, "+.3g") if is_metric(measure) else (100, "+.1f")
    interval = "" if found["low"] is None else f"[{scale * found['low']:{form}}, {scale * found['high']:{form}}]"
    return Entry(f"{scale * found['value']:{form}}", interval, answers)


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
