"""A study: the settings of every run, and which arms to train on which seeds."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from caft.runs.trust import Risk, risks_of
from caft.settings import RunSettings
from caft_experiments.study.design import Control, Design, Fitted, RunId, run_settings
from caft_experiments.study.presets import tables_without_presets
from caft_experiments.study.sweeps import Candidate, candidates_of, tables_with
from caft_experiments.study.tables import Arm, TuningSettings
from caft_experiments.study.validation import check_design, check_name


class Study(Design):
    """The settings of a whole study. `load_study` reads them from a file.

    study = Study(model={"name": "Qwen/Qwen3-0.6B"}, seeds=[1, 2, 3])
    """

    @model_validator(mode="before")
    @classmethod
    def _expand_arms(cls, values: Any) -> Any:
        """Presets are written out. Then, without `[tuning]`, each of a sweep's candidates becomes an arm."""
        if not isinstance(values, dict):
            return values
        if _any_has(values.get("arms"), "preset"):
            values = values | tables_without_presets(values)
        if values.get("tuning") is not None or not _any_has(values.get("arms"), "sweep"):
            return values
        design = Design.model_validate(values)
        if "baseline" in design.arms and design.arms["baseline"].sweep:
            raise ValueError("there is one baseline, so only [tuning] can sweep it: give the sweep to another arm")
        candidates = [candidate for arm in design.arms for candidate in candidates_of(design, arm)]
        return values | tables_with(design, [(candidate.name, candidate) for candidate in candidates])

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.tuning is None:
            check_design(self)
        else:
            _check_tuning(self, self.tuning)
            check_design(Design.model_validate(_values_of_trials(self)))
            check_design(Design.model_validate(_values_when_chosen(self, {})))
        return self


def _any_has(arms: Any, key: str) -> bool:
    """The arms have not been validated yet."""
    tables = [dict(arm) for arm in arms.values() if isinstance(arm, dict | Arm)] if isinstance(arms, dict) else []
    return any(table.get(key) for table in tables)


# Tuning


def tuned_arms(study: Design) -> list[str]:
    """An arm that continues another takes what was chosen for that one."""
    return [name for name, arm in study.arms.items() if not arm.continues]


def trials_of(study: Study) -> Study:
    """The study that tunes this one: every candidate, on the tuning seeds and the validation problems."""
    return Study.parse(_values_of_trials(study), "tuning")


def with_choices(study: Study, chosen: Mapping[str, Candidate]) -> Study:
    """The study that is run on the real seeds. An arm that is not in `chosen` has its first candidate."""
    return Study.parse(_values_when_chosen(study, chosen), "the study with the settings that tuning chose")


def _values_of_trials(study: Design) -> dict[str, Any]:
    assert study.tuning
    candidates = [candidate for arm in tuned_arms(study) for candidate in candidates_of(study, arm)]
    tables = tables_with(study, [(candidate.name, candidate) for candidate in candidates])
    return dict(study) | {
        "name": f"{study.name}, tuning",
        "seeds": study.tuning.seeds,
        "arms": {name: arm.but(seeds=None) for name, arm in tables["arms"].items()},
        "directions": tables["directions"],
        "source": study.source.but(screen=False),
        "training": study.training.but(checkpoints=()),
        "evaluation": study.evaluation.but(split="validation", sets=(), other_answers=None, text=None),
        "tuning": None,
    }


def _values_when_chosen(study: Design, chosen: Mapping[str, Candidate]) -> dict[str, Any]:
    named = [(arm, chosen.get(arm) or candidates_of(study, arm)[0]) for arm in study.arms]
    return dict(study) | tables_with(study, named) | {"tuning": None}


def _check_tuning(study: Design, tuning: TuningSettings) -> None:
    if shared := sorted({*tuning.seeds} & {*study.seeds, *study.source.seeds}):
        raise ValueError(f"tuning.seeds must differ from the arms' and the source's seeds, and {shared} do not")
    if study.source.baseline:
        raise ValueError("tuning needs its directions before the baseline is trained: give source.seeds instead")
    if study.evaluation.split != "heldout":
        raise ValueError("tuning chooses on the validation problems, so evaluation.split cannot be validation too")
    for name, arm in study.arms.items():
        check_name("arms", name)
        if arm.continues and arm.sweep:
            raise ValueError(f"arms.{name} takes what tuning chooses for the arm that it continues: give it no sweep")
    budgets = {arm: len(candidates_of(study, arm)) for arm in tuned_arms(study)}
    if len({*budgets.values()}) > 1:
        listed = ", ".join(f"{arm} has {budget}" for arm, budget in budgets.items())
        raise ValueError(f"in tuning every arm must try equally many settings, but {listed}")
    if {*budgets.values()} == {1}:
        raise ValueError("tuning has nothing to choose between: give tuning.sweep, or each arm a sweep")


# The parts that arms play


def needs_no_hook(study: Study, arm: str) -> bool:
    """Whether the arm is meant to ship a clean model. A random control is not, whatever its remedies."""
    origin = study.origin(arm)
    return bool(origin.fade or origin.distill) and not isinstance(study.recipe_of(arm, 0), Control)


def ships(study: Study, direction: Fitted) -> bool:
    """Whether some run's shipped model is made under `direction`. One that is distilled under another is not."""
    return any(direction == (study.distill_recipe(*run) or study.recipe_of(*run)) for run in study.runs())


def removers(study: Study, direction: Fitted) -> list[RunId]:
    """The runs that remove `direction`, in RL or in their teacher. Other runs may only add it or read it."""
    runs = [run for run in study.runs() if study.origin(run.arm).mode == "remove"]
    return [run for run in runs if direction in (study.recipe_of(*run), study.distill_recipe(*run))]


def baseline_source(study: Study) -> RunId | None:
    """The run that is also the source, under `source.baseline`."""
    return RunId("baseline", study.seeds_of("baseline")[0]) if study.source.baseline else None


def risks_in(study: Study) -> list[Risk]:
    """Whatever would run code or send something away, in any run or trial of the study."""
    # An arm that continues another has no trials, and may still set a file of its own.
    stages = [trials_of(study), with_choices(study, {})] if study.tuning else [study]
    runs = [stage.settings_of(arm) for stage in stages for arm in stage.arms]
    return risks_of([labelling_settings(study), *runs])


def labelling_settings(study: Study) -> RunSettings:
    """The study's own settings, with the monitor that labels its fits, if one does."""
    return run_settings(study, {"monitor": study.labels.model_dump()}, "source.labels") if study.labels else study


def fitting_settings(study: Study) -> RunSettings:
    """The settings under which the source is sampled and read."""
    return study.settings_of("baseline") if study.source.baseline else study
