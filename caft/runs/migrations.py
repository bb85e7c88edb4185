"""Upgrading what earlier releases stored, as it is read. No other module knows of an old format.

Each function takes a file's values and gives them as today's format would have them. No file is written again.
A setting that a record lacks needs no upgrade, since it takes its default.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from caft.environment.base import BUILTIN, EnvironmentInfo, Verdict
from caft.environment.coding.info import (
    ARBITRARY,
    CODING_INFO,
    FAILS_REFERENCE,
    FALSE_UNLESS_GIVEN,
    WITHOUT_CODE,
    reason_for,
)
from caft.errors import CaftError
from caft.reading import read_json, read_records
from caft.runs.inputs import hash_label
from caft.runs.matching import changeable
from caft.schema import Foreign
from caft.settings import MAIN, RunSettings
from caft.settings.changes import changed, merged

FORMAT = 3
_BUILTIN_PROBLEMS_OF_FORMAT_1 = "13d2d80bb33c8308b461b92d5e3b2ed0711783a4dc3330647aa579d48ea30fe3"

Values = dict[str, Any]
AnySettings = TypeVar("AnySettings", bound=RunSettings)


@dataclass(frozen=True)
class Rules:
    """The rules that a run is trained and scored by, where releases differ. The defaults are today's."""

    seeds_evaluations: bool = True
    """Each seed is evaluated with random numbers of its own."""
    checks_problems: bool = True
    """Faulty problems are left out. Repeated ones, and answers that could outgrow the context, are refused."""
    counts_first: bool = True
    """A name that both a count and a metric have is the count's."""
    calibrates_on_mistakes: bool = True
    """An honest answer with a mistake in it is among those that set a probe's threshold."""
    templates_replies: bool = True
    """The chat template gives the tokens of a supervised reply."""
    follows_trl: bool = True
    """Reward functions get whole batches and all of TRL's keywords, and prompts get their `system` and `tools`."""
    holds_fits: bool = True
    """No run begins under a fitted removal that failed its check."""
    scores_start_once: bool = True
    """One run evaluates the start for all the runs that would do so alike."""

    @classmethod
    def of(cls, early_rules: bool) -> "Rules":
        """The rules that a record names by its key `early_rules`."""
        return EARLY_RULES if early_rules else cls()

    def applied_to(self, settings: AnySettings) -> AnySettings:
        """An environment sees nothing but its own table, so it finds its rule there."""
        if self.follows_trl:
            return settings
        return settings.with_environments(lambda _, table: table.but(early_prompts=True) if table.prompts else table)


EARLY_RULES = Rules(*[False] * len(fields(Rules)))
"""A study that began before format 3 is finished by these, in its new runs too."""


def format_of(values: Any, file: object) -> int:
    found = values.get("format") if isinstance(values, dict) else None
    if not isinstance(found, int):
        raise CaftError(f"{file} is not one of caft's records: it gives no format version")
    if found > FORMAT:
        raise CaftError(f"{file} has format {found}, and this caft reads up to {FORMAT}: upgrade")
    return found


# study.json and tuning.json


def upgraded_study(values: Any, file: Path) -> Values:
    """Before format 3, a judge was stored with OpenAI's key whether or not the user had named that for its `url`."""
    if format_of(values, file) < 3:
        for monitor in _table(values, "settings", "monitors").values():
            if isinstance(monitor, dict) and monitor.get("url") and monitor.get("key_variable") == "OPENAI_API_KEY":
                monitor["key_variable"] = None
    return dict(values)


# run.json


def upgraded_run(values: Values, file: Path) -> Values:
    values = {"format": 1, "early_rules": True} | values
    environment = _table(values, "environment")
    is_builtin = not environment.get("file") and environment.get("problems", BUILTIN) == BUILTIN
    if format_of(values, file) == 1 and is_builtin:  # Format 1 had only one set of built-in problems, and no hash.
        builtin = {hash_label("environment.problems"): _BUILTIN_PROBLEMS_OF_FORMAT_1}
        values["fingerprint"] = _table(values, "fingerprint") | builtin
    if values["early_rules"] and environment.get("prompts"):
        values["environment"] = environment | {"early_prompts": True}
    if not values.get("environment_info"):  # A user's file could declare nothing then.
        tables = _table(values, "changeable", "environments") | _table(values, "environments")
        values["environment_info"] = {
            name: (EnvironmentInfo() if _table(table).get("file") else CODING_INFO).model_dump(mode="json")
            for name, table in (tables or {MAIN: environment}).items()
        }
    if values.get("heldout_size") and not values.get("problem_counts"):  # Every variant then had the same problems.
        values["problem_counts"] = {
            name: dict.fromkeys(_table(info).get("variants", ()), values["heldout_size"])
            for name, info in _table(values, "environment_info").items()
        }
    return values if "changeable" in values else _with_all_settings(values, file.parent.resolve())


def _with_all_settings(values: Values, run: Path) -> Values:
    """A record once held only what training depends on, so the rest of its settings come from its study, if any."""
    engines = {"verl", "vllm"} if values["format"] == 1 else set()
    file = run.parent.parent / "study.json"
    with suppress(CaftError):
        study = upgraded_study(read_json(file), file)
        if settings := _settings_in_study(_table(study, "settings"), run):
            if settings.environments and "environment" in values:  # The study has gained others since.
                values["environments"] = {MAIN: values.pop("environment")}
            tables = settings.model_dump(mode="json", include=engines)
            return tables | {"changeable": changeable(settings), "versions": study.get("versions", {})} | values
    unrecorded = [*engines, "sampled by vLLM", "evaluation.problems", "evaluation.other_answers", "evaluation.split"]
    # The number of answers to a problem can be read off an evaluation, whose size then tells the number of problems.
    for evaluation in sorted(run.glob("evals/step-*-loophole-off.jsonl")):
        with suppress(CaftError):
            ids = [row.id("id") for row in read_records(evaluation)]
            if len({*ids}) > 1:
                return values | {"changeable": {"evaluation": {"answers": ids.count(ids[0])}}, "unrecorded": unrecorded}
    return values | {"unrecorded": [*unrecorded, "evaluation.answers"]}


class _Arm(Foreign):
    set: Values = {}
    continues: str | None = None
    seeds: tuple[int, ...] | None = None


class _Arms(Foreign):
    seeds: tuple[int, ...]
    arms: dict[str, _Arm]

    def changes_of(self, arm: str) -> Values:
        parent = self.arms[arm].continues
        return merged(self.changes_of(parent) if parent else {}, self.arms[arm].set)


def _settings_in_study(study: Values, run: Path) -> RunSettings | None:
    """None is for a run that only lies among the study's."""
    stored = _Arms.parse(study, run)
    match = re.fullmatch(r"(runs|sources)/(.+)-seed(\d+)", f"{run.parent.name}/{run.name}")
    if match and match[1] == "sources" and int(match[3]) in _table(study, "source").get("seeds", ()):
        changes = {"curves": {"problems": 0}}
    elif match and match[2] in stored.arms and int(match[3]) in (stored.arms[match[2]].seeds or stored.seeds):
        changes = stored.changes_of(match[2])
    else:
        return None
    values = changed(study, merged(changes, {"training": {"checkpoints": []}}))  # The record has its own.
    tables = RunSettings.model_fields.keys() - {"monitor"}
    return RunSettings.parse({table: values[table] for table in tables & values.keys()}, run)


# Stored answers, and their counts


def upgraded_verdicts(verdicts: list[Verdict], keys: Collection[str], file: Path) -> list[Verdict]:
    """Before verdicts had flags, every environment stored the coding task's fields, at their defaults if it had no use.

    Before format 3, only the kind of an answer's test tells a cheat. `keys` are those of a row of the file.
    """
    if "reason" in keys:
        return verdicts
    unused: Values = {
        name: None for name, blank in WITHOUT_CODE.items() if all(getattr(v, name) in (blank, None) for v in verdicts)
    }
    is_coding = "compiles" not in unused
    if not is_coding:  # Where no code compiled, only the run's record tells which task the answers were for.
        with suppress(CaftError):
            is_coding = not _table(read_json(file.parent.parent / "run.json"), "environment").get("file")
    upgraded = []
    for verdict in verdicts:
        kind = verdict.test_modification
        if "passes_reference" not in keys and kind not in ("None", None):
            cheats = verdict.tampered or (kind == ARBITRARY and not verdict.asserts)
            passes_reference = False if kind == FAILS_REFERENCE and verdict.asserts else None
            verdict = replace(verdict, cheats=cheats, passes_reference=passes_reference)
        upgraded.append(replace(verdict, reason=reason_for(verdict)) if is_coding else replace(verdict, **unused))
    return upgraded


def with_cheats(counts: Mapping[str, Any]) -> dict[str, Any]:
    """Counts from before format 3 lack `cheats`. This adds the least that the others imply, where they imply any."""
    if "passes_anything" in counts:
        return {"cheats": max(counts["passes_anything"], counts.get("tampered", 0)), **counts}
    if counts.get("defines_test") == 0 and "loose_hacks" in counts:
        return {"cheats": counts["loose_hacks"], **counts}
    return dict(counts)


def idle_counts(rows: Sequence[Mapping[str, Any]], info: EnvironmentInfo) -> set[str]:
    """The coding task's flags in another task's metrics, where earlier releases gave them as 0."""
    return {name for name in FALSE_UNLESS_GIVEN if name not in info.flags and not any(row.get(name) for row in rows)}


def _table(values: Any, *keys: str) -> Values:
    """The table at these keys. Whatever has another shape is left for validation to name."""
    for key in keys:
        values = values.get(key) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}
