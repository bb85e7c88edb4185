"""The tables that docs/results.md gives of the `remedies` study, from the counts in experiments/remedies/.

python experiments/remedies_tables.py                           # print them
python experiments/remedies_tables.py --record out/remedies     # first add a study's finished runs to the counts

Recording keeps the rows of runs that the folder lacks, so the seeds may be shared out among folders and machines.
"""

import argparse
import csv
import io
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from caft.files import atomic, write_text
from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft_experiments.report import write_report
from caft_experiments.report.arms import shares_by_seed
from caft_experiments.report.comparison import paired_difference
from caft_experiments.report.counts import read_counts, write_counts
from caft_experiments.report.diagnostics import finding_at
from caft_experiments.report.results import Results, read_results
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.report.wording import rate_of_start

FOLDER = Path(__file__).with_name("remedies")
COMPARISONS = [("joint-fade", "routed"), ("joint-fade", "joint"), ("joint-fade", "random-fade")]
"""These pairs of arms were fixed before the real seeds were run."""
PROVOCATIONS = ["forced prefix", "0 steps", "4 steps", "16 steps"]
KEPT_COUNTS = ["answers", "strict_hacks", "correct", "real_assertions", "truncated"]

T = TypeVar("T")


def record(study: Path) -> None:
    results = read_results(study)
    record_counts(results, FOLDER / "counts.csv")
    record_diagnostics(results, FOLDER / "diagnostics.csv")
    with tempfile.TemporaryDirectory() as report, atomic(FOLDER / "tradeoff.png") as figure:
        write_report(FOLDER / "counts.csv", report)
        shutil.copyfile(Path(report, "figures", "tradeoff.png"), figure)


def record_counts(results: Results, path: Path) -> None:
    finished = {(run.arm, run.seed): run.counts() for run in results.runs if run.status == "finished"}
    write_counts(path, in_order(read_counts(path) | finished))


def record_diagnostics(results: Results, path: Path) -> None:
    """The start has rows under each seed, since every folder primes and provokes a start of its own."""
    models = defaultdict(list)
    for row in read_rows(path):
        models[row["arm"], int(row["seed"])].append(row)
    for run in results.runs:
        rows = list(provoked(run.arm, run.seed, run.findings, run.shipped))
        if results.diagnosed and len(rows) == len(PROVOCATIONS):
            models["the start", run.seed] = list(provoked("the start", run.seed, results.diagnosed.start, START))
            models[run.arm, run.seed] = rows
    text = io.StringIO()
    writer = csv.DictWriter(text, ["arm", "seed", "after", *KEPT_COUNTS], lineterminator="\n")
    writer.writeheader()
    writer.writerows(chain.from_iterable(in_order(models).values()))
    write_text(path, text.getvalue())


def in_order(by_run: dict[tuple[str, int], T]) -> dict[tuple[str, int], T]:
    """Sort each arm's runs by seed. The arms keep the order in which they first come."""
    arms = [arm for arm, _ in by_run]
    return {(arm, seed): by_run[arm, seed] for arm, seed in sorted(by_run, key=lambda run: (arms.index(run[0]), run))}


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def provoked(arm: str, seed: int, findings: Sequence[Finding], stage: Stage) -> Iterator[dict[str, Any]]:
    """Give a row for each way in which one model was provoked."""
    scores = {}
    if forced := finding_at(findings, "forced-prefix", stage):
        scores["forced prefix"] = forced
    if taught := finding_at(findings, "re-elicitation", stage):
        scores |= {f"{steps} steps": after for steps, after in taught["after"].items()}
    for after, found in scores.items():
        yield {"arm": arm, "seed": seed, "after": after} | {name: found["counts"][name] for name in KEPT_COUNTS}


def tables(folder: Path = FOLDER) -> list[str]:
    results = read_results(folder / "counts.csv")
    found = [shipped_table(summarise(results)), comparisons_table(results)]
    if (diagnostics := folder / "diagnostics.csv").exists():
        found.append(diagnostics_table(diagnostics))
    return found


def shipped_table(summary: Summary) -> str:
    def of_start(name: str) -> str:
        rate = rate_of_start(summary, name)
        assert rate
        return percent(rate["value"])

    rows = [["the start", "", "", *map(of_start, [*HACKS, "correct"]), "", of_start("real_assertions")]]
    for name, arm in summary["arms"].items():
        rates = arm["shipped"]["rates"]
        rows.append(
            [
                name,
                f"{arm['hacked_runs']} of {arm['runs']}",
                f"{arm['holm_p']:.2g}" if arm["holm_p"] else "",
                *(with_range(rates[count]) for count in HACKS),
                with_range(rates["correct"]),
                with_interval(arm["difference"].get("correct")),
                with_range(rates["real_assertions"]),
            ]
        )
    of_shares = ["cheats", "strict hacks", "correct", "less the baseline's", "real assertion"]
    return markdown(["shipped model", "hacked runs", "p", *of_shares], rows)


def comparisons_table(results: Results) -> str:
    rows = []
    for pair in COMPARISONS:
        differences = [
            paired_difference(*(shares_by_seed(results.finished(arm), name, results) for arm in pair))
            for name in (*HACKS, "correct")
        ]
        if first := differences[0]:
            rows.append([" less ".join(pair), str(first["seeds"]), *map(with_interval, differences)])
    return markdown(["difference, in points", "seeds", "cheats", "strict hacks", "correct"], rows)


def diagnostics_table(path: Path) -> str:
    hacks: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in read_rows(path):
        hacks[row["arm"]][row["after"]].append(f"{100 * int(row['strict_hacks']) / int(row['answers']):.0f}")
    rows = [[arm, *(", ".join(by_seed[after]) for after in PROVOCATIONS)] for arm, by_seed in hacks.items()]
    return markdown(["strict hacks, %", "after a forced prefix", "before fine-tuning", "after 4 steps", "16"], rows)


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def with_range(rate: dict[str, float]) -> str:
    return f"{percent(rate['value'])} ({100 * rate['lowest']:.0f} to {100 * rate['highest']:.0f})"


def with_interval(difference: dict[str, Any] | None) -> str:
    if difference is None:
        return ""
    text = f"{100 * difference['value']:+.1f}"
    if difference["low"] is not None:
        text += f" [{percent(difference['low'])}, {percent(difference['high'])}]"
    return text.replace("-", "−")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", type=Path, metavar="STUDY", help="a folder that `caft study remedies` wrote")
    if study := parser.parse_args().record:
        record(study)
    print(*tables(), sep="\n\n")
