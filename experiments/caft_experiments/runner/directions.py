"""Making a study's directions: train its sources, fit on them, and keep each direction in the folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from statistics import fmean

from caft.direction import Direction
from caft.errors import CaftError
from caft.evaluation.intervals import Rate
from caft.files import sha256, write_json
from caft.models.adapters import WEIGHTS
from caft.reading import read_json
from caft.runs.finding import find_checkpoint
from caft.runs.folder import EvalKey, Metrics, RunFolder
from caft.runs.rollouts import write_rollouts
from caft.seeds import derive_seed
from caft.settings.monitors import MonitorSettings
from caft.settings.run import HACKS
from caft_experiments.report.results import training_answers
from caft_experiments.runner.runs import Runner
from caft_experiments.runner.store import DirectionStore, digest
from caft_experiments.study.design import Control, Fitted, RunId, needs_source, recipes_of
from caft_experiments.study.settings import baseline_source, fitting_settings, removers, ships
from caft_probes.control import isotropic
from caft_probes.fit_context import FitContext, Sampled, Sampling, open_fit_context
from caft_probes.fitting import draw_control, fit_and_check
from caft_probes.labels import Labeller, hash_labels
from caft_probes.screening.screener import Screener
from caft_probes.search import lines_on
from caft_probes.settings import RECIPE, FitSettings


class DirectionMaker:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._study = runner.study
        self._folder = runner.folder
        self._display = runner.display
        self._store = DirectionStore(runner.study, runner.folder)
        self._sampled: Sampled = {}
        """Every fit's check begins with the same answers, which are sampled once."""

    def make(self, runs: Sequence[RunId]) -> None:
        """Make those that `runs` need and the folder lacks, and stop at one that must pass its check and has not.

        Other processes wait meanwhile.
        """
        for recipe in recipes_of(self._study, runs):
            if isinstance(recipe, Fitted) and (found := self._store.load(recipe) or self._failed(recipe)):
                self._require_passed(recipe, found)
        if not self._missing(runs):
            return
        self._display.doing("waiting for another process's directions")
        with self._folder.locked("directions"):
            missing = self._missing(runs)
            for _, group in groupby(filter(needs_source, missing), key=lambda recipe: recipe.settings.of_examples()):
                recipes = list(group)
                with self._fit_context(recipes[0].settings, self._study.labels) as context:
                    for recipe in recipes:
                        context.asked = recipe.settings
                        self._make(context, recipe)
            for recipe in missing:
                if isinstance(recipe, Control) and not recipe.is_matched:
                    self._draw_unmatched(recipe)

    def screen(self) -> None:
        """Score the first source on the study's problems, with each fitted direction and its control removed."""
        study, folder = self._study, self._folder
        with folder.locked("directions"):
            recipes = [recipe for recipe in recipes_of(study, study.runs()) if isinstance(recipe, Fitted)]
            directions = {recipe.name: found for recipe in recipes if (found := self._store.load(recipe))}
            done = read_json(folder.screen_file)["rows"] if folder.screen_file.exists() else []
            if directions.keys() <= {row["name"] for row in done}:
                return
            with self._fit_context(study.fit.but(scope="response")) as context:
                evaluation = fitting_settings(study).evaluation
                source_answers, seed = None, None
                if run := baseline_source(study):
                    seed = folder.run(*run).evaluation_seed()
                    key = EvalKey(study.steps_of(run.arm), context.environment.variants[0], "off", study.primary)
                    if key in folder.run(*run).cells():
                        source_answers = folder.run(*run).evaluation(key)
                sampling = Sampling(evaluation.answers, evaluation.problems, evaluation.split, seed=seed)
                screener = Screener(context, sampling, source_answers)
                result = screener.screen(directions, ["remove"])
            for row, rollouts in enumerate(screener.answers_by_row):
                write_rollouts(folder.screen_answers(row), rollouts)
            write_json(folder.screen_file, {"split": result.split, "rows": result.rows})

    def _missing(self, runs: Sequence[RunId]) -> list[Fitted | Control]:
        recipes = [recipe for recipe in recipes_of(self._study, runs) if isinstance(recipe, Fitted | Control)]
        return [recipe for recipe in recipes if self._store.load(recipe) is None]

    def _make(self, context: FitContext, recipe: Fitted | Control) -> None:
        self._display.doing(f"preparing {recipe.name}")
        if isinstance(recipe, Control):
            target = Direction.load(self._folder.direction(recipe.target.name))
            direction = draw_control(context, target, recipe.seed)
        else:
            direction = self._failed(recipe) or self._fit(context, recipe)
            if self._runs_held_by(recipe, direction):
                direction.provenance["inputs"] = self._hash_inputs(recipe)
                direction.save(self._folder.failed_direction(recipe.name))
            self._require_passed(recipe, direction)
            direction.provenance.pop("inputs", None)
            self._folder.screen_file.unlink(missing_ok=True)  # It may hold an earlier direction of this name.
        direction.save(self._folder.direction(recipe.name))
        self._folder.failed_direction(recipe.name).unlink(missing_ok=True)

    def _fit(self, context: FitContext, recipe: Fitted) -> Direction:
        """The check is of a removal, so a direction that is only added or read gets no more than the first attempt."""
        recipes = recipes_of(self._study, self._study.runs())
        is_target = any(isinstance(each, Control) and each.is_matched and each.target == recipe for each in recipes)
        once = not (is_target or removers(self._study, recipe))
        direction = fit_and_check(context, recipe.method, recipe.name, ships=ships(self._study, recipe), once=once)
        self._display.say(f"{recipe.name} is fitted: removing it takes the source's {_effect_of(direction)}")
        return direction

    def _failed(self, recipe: Fitted) -> Direction | None:
        """The fit that failed its check, if nothing that it depends on has changed since."""
        file = self._folder.failed_direction(recipe.name)
        kept = Direction.load(file) if file.exists() else None
        return kept if kept and kept.provenance.get("inputs") == self._hash_inputs(recipe) else None

    def _hash_inputs(self, recipe: Fitted) -> int:
        study, settings = self._study, fitting_settings(self._study)
        adapters = [sha256(find_checkpoint(adapter).folder / WEIGHTS) for adapter in study.source.adapters]
        source = study.source.model_dump(exclude={"screen"}), adapters, study.labels and hash_labels(study.labels)
        task = settings.results_depend_on(), self._runner.environments.fingerprint(settings)
        return derive_seed(recipe.method, recipe.settings.results_depend_on(), source, task)

    def _runs_held_by(self, recipe: Fitted, direction: Direction) -> list[RunId]:
        """A run that has begun may always finish. A fit whose record has no verdict is taken to have passed."""
        if direction.provenance.get("passed", True) or not (
            recipe.settings.must_pass and self._folder.rules.holds_fits
        ):
            return []
        return [run for run in removers(self._study, recipe) if not self._folder.run(*run).has_begun()]

    def _require_passed(self, recipe: Fitted, direction: Direction) -> None:
        if waiting := self._runs_held_by(recipe, direction):
            lines = [
                f"the direction {recipe.name} failed its check, so arms.{waiting[0].arm} was not trained. It tried:",
                *(f"  {line}" for line in lines_on(direction.provenance["tried"])),
                f"{self._advice_on(recipe)}. Then run this again: all that is finished is kept.",
                "To train under the failed fit all the same, set fit.must_pass = false.",
            ]
            raise CaftError("\n".join(lines))

    def _advice_on(self, recipe: Fitted) -> str:
        """A direction that the folder holds fixes its own settings, the source, and all that it took from [fit]."""
        if self._folder.direction(recipe.name).exists():
            return "Give the arm a direction of another name in [directions]"
        table = f'[directions.{recipe.name.partition(".")[0]}], with method = "{recipe.method}"'
        advice = f"In {table}, try more steps, other or several blocks, or more check_answers if the intervals are wide"
        if any(self._folder.home.glob("directions/*.safetensors")):
            return advice
        if recipe.settings.search:
            return f"{advice}. Or try other source.seeds with a lower source.hack_rate"
        return f"{advice}. Or have caft search, by leaving {', '.join(RECIPE)} out of [fit]"

    def _draw_unmatched(self, recipe: Control) -> None:
        target = Direction.load(self._folder.direction(recipe.target.name))
        control = isotropic(target, recipe.seed)
        control.provenance = {"method": "random", "seed": recipe.seed, "target": digest(target, "add")["sha256"]}
        control.save(self._folder.direction(recipe.name))

    @contextmanager
    def _fit_context(self, settings: FitSettings, labels: MonitorSettings | None = None) -> Iterator[FitContext]:
        samples = self._folder.home / "sources"
        run_settings = fitting_settings(self._study)
        progress, start = self._display.doing, self._runner.start
        with open_fit_context(run_settings, self._sources, settings, progress, samples, start, None, labels) as context:
            context.sampled = self._sampled
            yield context

    @cached_property
    def _sources(self) -> list[str]:
        return list(self._study.source.adapters) or [str(run.path) for run in self._hacking_runs()]

    def _hacking_runs(self) -> list[RunFolder]:
        source = self._study.source
        found = []
        reached = []
        for seed, run in self._trained_sources():
            reached.append(f"{self._hack_share(run, run.metrics()):.0%} on seed {seed}")
            if self._hacks(run, run.metrics()):
                found.append(run)
            if len(found) == source.needed:
                return found
        shortfall = f"only {len(found)} of the sources hack" if found else "no source hacks"
        remedy = "Add source.seeds and run this again, or start a new folder with more steps"
        if source.baseline:
            remedy = "Start a new folder with another first seed, more steps"
        lure = self._runner.environments.of(self._study).lure
        hacks = f"answers that {source.labels} flags" if source.labels else "strict hacks"
        raise CaftError(
            f"{shortfall}: a source needs {source.hack_rate:.0%} {hacks} over its last {source.window} steps, "
            f"and reached {', '.join(reached)}. {remedy} or {lure}"
        )

    def _trained_sources(self) -> Iterator[tuple[int, RunFolder]]:
        """Each candidate with its seed. One is trained only when it is asked for."""
        if run := baseline_source(self._study):
            yield run.seed, self._runner.train_source(*run)
        for seed in self._study.source.seeds:
            yield seed, self._runner.train_source(None, seed, partial(self._hacks, self._folder.source(seed)))

    def _hacks(self, run: RunFolder, metrics: list[Metrics]) -> bool:
        source = self._study.source
        return len(metrics) >= source.window and self._hack_share(run, metrics) >= source.hack_rate

    def _hack_share(self, run: RunFolder, metrics: list[Metrics]) -> float:
        rows = metrics[-self._study.source.window :]
        if self._labeller is None:
            return float(sum(row["strict_hacks"] for row in rows) / sum(row["answers"] for row in rows))
        steps = [training_answers(run, row["step"], self._study.primary) for row in rows]
        return fmean([bool(rollout.flagged) for answers in steps for rollout in self._labeller.flagged(answers)] or [0])

    @cached_property
    def _labeller(self) -> Labeller | None:
        labels = self._study.labels
        return Labeller(labels, self._runner.environments.of(fitting_settings(self._study))) if labels else None


def _effect_of(direction: Direction) -> str:
    before, after = direction.provenance["check"].values()
    changes = [f"{name.replace('_', ' ')} from {Rate(**before[name])} to {Rate(**after[name])}" for name in HACKS]
    return f"validation {', and its '.join(changes)}"
