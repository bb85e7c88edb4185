"""A study's directions: train its sources, fit on them, and keep each direction in the folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caft.direction import Direction
from caft.errors import CaftError
from caft.evaluation.intervals import Rate
from caft.files import write_json
from caft.reading import read_json
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Cell, Metrics, RunFolder, Watcher
from caft.settings import RunSettings
from caft_experiments.runner.progress import Display, direction_names
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import SourceSettings, Study
from caft_probes.fitting import draw_control, fit_and_check
from caft_probes.screening.screener import Screener
from caft_probes.settings import METHODS
from caft_probes.workbench import Workbench, open_workbench

Train = Callable[[RunSettings, RunFolder, int, Watcher], None]


def hack_share(metrics: list[Metrics], source: SourceSettings) -> float:
    rows = metrics[-source.window :]
    return float(sum(row["strict_hacks"] for row in rows) / sum(row["answers"] for row in rows))


def keep_given(study: Study, folder: StudyFolder, shape: tuple[int, int]) -> None:
    """Copy in the directions that arms name by file, so that the folder needs nothing outside it."""
    for name, arm in study.arms.items():
        if arm.direction and not arm.is_fitted:
            kept = folder.direction(f"{name}.given")
            try:
                given = Direction.load(arm.direction)
            except CaftError as error:
                if kept.exists():
                    continue
                methods = ", ".join(METHODS)
                raise CaftError(f"arms.{name}.direction is no method ({methods}), and as a file: {error}") from None
            given.check_fits(*shape)
            begun = any(folder.run(name, seed).has_begun() for seed in study.seeds)
            if not (kept.exists() and begun):
                given.save(kept)
            elif RemovalSpec(given).describe() != RemovalSpec(Direction.load(kept)).describe():
                raise CaftError(f"{arm.direction} has changed since arms.{name} began to train: give it a new arm")


class Directions:
    def __init__(self, study: Study, folder: StudyFolder, display: Display, train: Train) -> None:
        self._study, self._folder, self._display, self._train = study, folder, display, train

    def make(self, runs: list[tuple[str, int]]) -> None:
        """Fit those that `runs` need and the folder lacks. Other processes wait meanwhile."""
        names = direction_names(self._study, runs)
        if all(self._folder.direction(name).exists() for name in names):
            return
        self._display.doing("waiting for another process's directions")
        with self._folder.locked("directions"):
            if missing := [name for name in names if not self._folder.direction(name).exists()]:
                with self._workbench() as bench:
                    for name in missing:
                        self._make(bench, name).save(self._folder.direction(name))

    def screen(self) -> None:
        """Score the first source on the held-out problems, with each fitted direction and its control removed."""
        study, folder = self._study, self._folder
        names = [name for name in direction_names(study, study.runs()) if name in METHODS]
        with folder.locked("directions"):
            done = read_json(folder.screen_file)["rows"] if folder.screen_file.exists() else []
            if {*names} <= {row["name"] for row in done}:
                return
            with self._workbench() as bench:
                screener = Screener(bench, "heldout", (study.evaluation.answers, study.evaluation.problems))
                run, cell = folder.run("baseline", study.seeds[0]), Cell(study.training.steps, "loophole", "off")
                if study.source.baseline and cell in run.cells():
                    screener.answers[bench.sources[0].adapter, None] = run.evaluation(cell)
                result = screener.screen({name: Direction.load(folder.direction(name)) for name in names}, ["remove"])
            write_json(folder.screen_file, {"split": result.split, "rows": result.rows})

    def _make(self, bench: Workbench, name: str) -> Direction:
        self._display.doing(f"preparing {name}")
        if name not in METHODS:
            target = Direction.load(self._folder.direction(self._study.control_target))
            return draw_control(bench, target, int(name.removeprefix("random-seed")))
        direction = fit_and_check(bench, name)
        before, after = (Rate(**rates["strict_hacks"]) for rates in direction.provenance["check"].values())
        self._display.say(f"{name} is fitted: removing it takes the source's validation hacks from {before} to {after}")
        return direction

    @contextmanager
    def _workbench(self) -> Iterator[Workbench]:
        sources = self._study.source.adapters or [str(run.path) for run in self._hacking_runs()]
        with open_workbench(self._study, sources, self._study.fit, self._display.doing) as bench:
            bench.keep_samples_in = self._folder.path / "sources"
            yield bench

    def _hacking_runs(self) -> list[RunFolder]:
        study, source = self._study, self._study.source

        def hacks(metrics: list[Metrics]) -> bool:
            return len(metrics) >= source.window and hack_share(metrics, source) >= source.hack_rate

        found, tried = [], []
        for seed in study.seeds[:1] if source.baseline else source.seeds:
            if source.baseline:
                run = self._folder.run("baseline", seed)
                self._train(study.settings_of("baseline"), run, seed, lambda metrics: False)
            else:
                run = self._folder.source(seed)
                self._train(study.source_settings(), run, seed, hacks)
            tried.append(f"{hack_share(run.metrics(), source):.0%} on seed {seed}")
            found += [run] * hacks(run.metrics())
            if len(found) == source.needed:
                return found
        raise CaftError(
            f"{f'only {len(found)} of the sources hack' if found else 'no source hacks'}: a source needs "
            f"{source.hack_rate:.0%} strict hacks over its last {source.window} steps, and reached {', '.join(tried)}. "
            "Add source.seeds and run this again, or start a new folder with more steps or another environment.hint"
        )
