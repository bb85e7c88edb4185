"""run.json: all of a run's settings, and the rest of what made it. A setting that a record lacks takes its default."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt

from caft.environment.base import EnvironmentInfo
from caft.errors import CaftError
from caft.runs.inputs import hash_label, relocate_inputs
from caft.runs.matching import Identity, changeable, identity_of, recorded, storable
from caft.runs.migrations import FORMAT, Rules, upgraded_run
from caft.settings import RunSettings
from caft.settings.changes import merged

START_HASH = "SHA-256 of the primed start"
TEACHER = "SHA-256 of the teacher"
PACKAGES = ("caft-rl", "torch", "transformers", "peft", "nnsight", "vllm", "verl")


class RunRecord(RunSettings):
    format: PositiveInt = FORMAT
    seed: int = 0
    removal: dict[str, Any] | None = None
    """What `RemovalSpec.describe` gave."""
    reads: dict[str, str] = {}
    """The hash of each direction that the run reads, by the setting that names it."""
    fingerprint: dict[str, str] = {}

    # The rest says how the run was begun. It is never a reason to refuse going on.
    early_rules: bool = False
    """Whether `rules` are those of an earlier release."""
    versions: dict[str, str] = {}
    threads: PositiveInt | None = None
    """Sums on a CPU round by the number of threads, so a run keeps the number that it began with."""
    heldout_size: NonNegativeInt | None = None
    """The count in `problem_counts` of the primary environment's first variant."""
    problem_counts: dict[str, dict[str, NonNegativeInt]] = {}
    """The size of the scored split, by environment and variant. It shows when an evaluation is cut short."""
    environment_info: dict[str, EnvironmentInfo] = {}
    """What each environment says of itself, by its name."""
    unrecorded: tuple[str, ...] = ()
    """The entries of `identity` that the stored record did not have, which are therefore never compared."""

    @classmethod
    def of(cls, settings: RunSettings, **own: Any) -> Self:
        return cls.parse(storable(settings) | own, "a run's record")

    @classmethod
    def from_json(cls, values: Any, file: Path) -> Self:
        """Read a record of any format so far, whose project may have moved since."""
        if not isinstance(values, dict):
            raise CaftError(f"{file} is not a run's record")
        values = upgraded_run(values, file)
        if isinstance(rest := values.get("changeable"), dict):
            values = merged(rest, {key: value for key, value in values.items() if key != "changeable"})
        stored = cls.parse(values, f"{file} is not a run's record")
        return cls.parse(relocate_inputs(values, file.parent, [stored.fingerprint]), file)

    def to_json(self) -> dict[str, Any]:
        own = RunRecord.model_fields.keys() - RunSettings.model_fields.keys() - {"unrecorded"}
        return recorded(self) | {"changeable": changeable(self)} | self.model_dump(mode="json", include=own)

    @property
    def rules(self) -> Rules:
        return Rules.of(self.early_rules)

    @property
    def evaluation_seed(self) -> int | None:
        """The runs of one seed are evaluated with the same random numbers."""
        return self.seed if self.rules.seeds_evaluations else None

    def identity(self, scored: Collection[str] = ()) -> Identity:
        """All that the run's work depends on, where it has been evaluated in the environments `scored`."""
        hashes = self.fingerprint | {hash_label(setting): digest for setting, digest in self.reads.items()}
        identity = identity_of(self, hashes, scored) | {"seed": self.seed, "removal": self.removal}
        return {key: value for key, value in identity.items() if key not in self.unrecorded}

    def updated_by(self, new: Self) -> Self:
        """The record of a run that goes on as `new`, which is the same run. This one, if nothing has changed.

        An environment of weight 0 may be added, or edited, until it has been scored.
        """
        is_added = not self.problem_counts.keys() >= {*new.environments}
        is_edited = any(self.fingerprint.get(label, digest) != digest for label, digest in new.fingerprint.items())
        if self.unrecorded or not (is_added or is_edited or changeable(self) != changeable(new)):
            return self
        begun = {"early_rules": self.early_rules, "versions": self.versions, "threads": self.threads}
        return new.but(fingerprint=self.fingerprint | new.fingerprint, **begun)


@cache
def package_versions() -> dict[str, str]:
    """The versions of those of `PACKAGES` that are installed."""
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
