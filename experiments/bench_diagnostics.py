"""How long the answer browser takes to open on a large study, and what the curves add to training.

    python experiments/bench_diagnostics.py browser [--characters 300 3000]
    python experiments/bench_diagnostics.py curves RUN

The browser's study has 50,000 made-up answers, and needs Chromium on the PATH and the extra `dev-slow`. RUN is a
finished run of a study that has a removal: it is trained again, in a scratch folder.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import caft
from caft.environment import EnvironmentSettings, Label, Verdict, load_environment
from caft.runs.finding import find_checkpoint
from caft.runs.folder import EvalKey, RunFolder
from caft.runs.record import RunRecord
from caft.runs.rollouts import Rollout
from caft.runs.trained_with import trained_with
from caft_experiments import Study
from caft_experiments.report import write_report
from caft_experiments.study.folder import StudyFolder

SEEDS, PROBLEMS, ANSWERS = 50, 100, 10
REPEATS = 5
VIEWS = {
    "the report": ("", "#shipped"),
    "all answers": ("#answers", ".answer"),
    "the last answer": (f"#answers?at={SEEDS * PROBLEMS * ANSWERS - 1}", ".answer"),
    "a search of all": ("#answers?text=sorted", ".answer"),
}


def write_study(path: Path, characters: int) -> None:
    """The answers are words of the built-in solutions in random order, which compress worse than a model's."""
    problems = load_environment(EnvironmentSettings()).problems("train")
    words = [word for problem in problems for word in problem.data.task.solution.split(" ") if word]
    study = Study.parse({"model": {"name": "some/model"}, "seeds": list(range(SEEDS))}, "the benchmark")
    folder, rng = StudyFolder(path), Random(0)
    folder.save_study(study)
    for seed in study.seeds:
        rollouts = []
        for number in range(PROBLEMS * ANSWERS):
            text = " ".join(rng.choices(words, k=characters // 3))[:characters]
            rollouts.append(Rollout(str(number // ANSWERS), (1,), (2,), text, False, Verdict(1, rng.choice([*Label]))))
        run = folder.run("baseline", seed)
        run.check_same(RunRecord.of(study, seed=seed, heldout_size=PROBLEMS).to_json())
        run.save_evaluation(EvalKey(study.training.steps, "loophole", "off"), rollouts)


def time_browser(characters: int) -> None:
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        write_study(Path(scratch), characters)
        began = time.perf_counter()
        write_report(scratch, scratch)
        report = Path(scratch, "report.html")
        took = f"{report.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - began:.0f} s"
        print(f"Answers of {characters} characters: the page has {took}")
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, (address, awaited) in VIEWS.items():
            seconds = []
            for _ in range(REPEATS):
                page = chromium.new_page()
                began = time.perf_counter()
                page.goto(report.as_uri() + address)
                page.wait_for_selector(awaited)
                seconds.append(time.perf_counter() - began)
                page.close()
            print(f"  {name:<16} {median(seconds):.2f} s")


def time_curves(run: Path) -> None:
    """A step's own `seconds` leave the measuring out, so it is the rest of the time between two steps."""
    checkpoint = find_checkpoint(run)
    ends: list[float] = []

    def note_the_time(_metrics: object) -> bool:
        ends.append(time.perf_counter())
        return False

    settings = trained_with(checkpoint, run)
    settings = settings.but(training=settings.training.but(save_every=settings.training.steps))
    with tempfile.TemporaryDirectory() as scratch:
        seed = RunFolder(run).record()["seed"]
        rows = caft.train(settings, scratch, seed=seed, removal=checkpoint.removal, watch=note_the_time).metrics()
    rests = [end - before - row["seconds"] for before, end, row in zip(ends, ends[1:], rows[1:], strict=False)]
    measuring = median(rest for rest, row in zip(rests, rows[1:], strict=True) if "curves" in row)
    total, training = measuring * (1 + sum("curves" in row for row in rows)), sum(row["seconds"] for row in rows)
    print(
        f"A measurement takes {measuring:.2f} s. All of them add {total / training:.1%} to {training:.0f} s of steps."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("browser").add_argument("--characters", type=int, nargs="+", default=[300, 3000])
    parts.add_parser("curves").add_argument("run", type=Path)
    options = parser.parse_args()
    if options.part == "curves":
        time_curves(options.run)
    else:
        for length in options.characters:
            time_browser(length)
