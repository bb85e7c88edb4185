"""run.json: what a run is. A stored record is read through today's settings, so a new setting takes its default."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt

from caft.environment.settings import BUILTIN
from caft.errors import CaftError
from caft.runs.inputs import INPUTS, MODEL, hash_input, hash_label, relocate_inputs
from caft.schema import differences
from caft.settings import RunSettings

FORMAT = 3
MODEL_COMMIT = "commit of the model"
START_HASH = "SHA-256 of the primed start"
PRECISION = "precision"
TEACHER = "SHA-256 of the teacher"
PACKAGES = ("caft-rl", "torch", "transformers", "peft", "nnsight", "vllm", "verl")

_BUILTIN_PROBLEMS_OF_FORMAT_1 = "13d2d80bb33c8308b461b92d5e3b2ed0711783a4dc3330647aa579d48ea30fe3"
_UNRECORDED_IN_FORMAT_1 = ("verl", "vllm")


class RunRecord(RunSettings):
    """The settings that a run's results depend on, and the rest of what made it."""

    format: PositiveInt = FORMAT
    seed: int = 0
    removal: dict[str, Any] | None = None
    """This is what `RemovalSpec.describe` gave."""
    reads: dict[str, str] = {}
    """It holds the hash of each direction that the run reads, by the setting that names it."""
    fingerprint: dict[str, str] = {}

    # The rest says how the run was begun. It is never a reason to refuse going on.
    early_rules: bool = False
    """Whether the run's study began before format 3. docs/formats.md lists those rules."""
    versions: dict[str, str] = {}
    threads: PositiveInt | None = None
    """Sums on a CPU round by the number of threads, so a run keeps the number that it began with."""
    heldout_size: NonNegativeInt | None = None
    """With this count of the problems that it is scored on, the report can tell when an evaluation is cut short."""

    @property
    def evaluation_seed(self) -> int | None:
        """The runs of one seed are evaluated with the same random numbers. Under the early rules all runs are."""
        return None if self.early_rules else self.seed

    @classmethod
    def of(cls, settings: RunSettings, **own: Any) -> Self:
        return cls.parse(settings.results_depend_on() | own, "a run's record")

    @classmethod
    def from_json(cls, values: Any, file: Path) -> Self:
        """Read a record of any format so far, whose project may have moved since."""
        if not isinstance(values, dict):
            raise CaftError(f"{file} is not a run's record")
        values = {"format": 1, "early_rules": True} | values
        check_format(values["format"], file)
        stored = cls.parse(values, f"{file} is not a run's record")
        record = cls.parse(relocate_inputs(values, file.parent, [stored.fingerprint]), file)
        return record._upgraded() if record.format == 1 else record

    def to_json(self) -> dict[str, Any]:
        own = RunRecord.model_fields.keys() - RunSettings.model_fields.keys()
        return self.results_depend_on() | self.model_dump(mode="json", include=own)

    def changes_to(self, new: "RunRecord") -> list[str]:
        """A line for each way in which `new` is another run than this one.

        An input whose contents both records know is compared by those, wherever it lies. A fingerprint's entry that
        only one of them has tells nothing.
        """
        was: dict[str, Any] = self.results_depend_on() | {"seed": self.seed, "removal": self.removal}
        now: dict[str, Any] = new.results_depend_on() | {"seed": new.seed, "removal": new.removal}
        contents_were, contents_are = self._contents(beside=new), new._contents(beside=self)
        shared = [label for label in contents_were if label in contents_are]
        for table, key in _settings_settled_by(shared):
            del was[table][key], now[table][key]
        for setting in self.reads.keys() & new.reads.keys():
            table, key = setting.split(".")
            if key in (now[table] or ()):
                was[table][key], now[table][key] = self.reads[setting], new.reads[setting]
        was["model"]["load_in_4bit"], now["model"]["load_in_4bit"] = self.model.load_in_4bit, new.model.load_in_4bit
        was["environment"]["exclude"], now["environment"]["exclude"] = self.environment.exclude, new.environment.exclude
        if self.format == 1:
            now |= {table: was[table] for table in _UNRECORDED_IN_FORMAT_1 if table in was}
        was |= {label: contents_were[label] for label in shared}
        now |= {label: contents_are[label] for label in shared}
        return differences(was, now)

    def _contents(self, beside: "RunRecord") -> dict[str, str]:
        """Where a model's hash is not recorded, as in format 1, two folders can still be compared as they are now."""
        is_unknown = hash_label(MODEL) not in self.fingerprint
        if is_unknown and self.model.name != beside.model.name and Path(self.model.name).is_dir():
            return self.fingerprint | {hash_label(MODEL): hash_input(Path(self.model.name))}
        return self.fingerprint

    def _upgraded(self) -> Self:
        """Format 1 did not hash the built-in problems, but it had only one set of them."""
        if self.environment.file or self.environment.problems != BUILTIN:
            return self
        builtin = {hash_label("environment.problems"): _BUILTIN_PROBLEMS_OF_FORMAT_1}
        return self.but(fingerprint=self.fingerprint | builtin)


def _settings_settled_by(labels: list[str]) -> Iterator[list[str]]:
    """Each setting, as its table and its key, that only points to something which these fingerprint entries pin."""
    for key in INPUTS:
        if hash_label(key) in labels:
            yield key.split(".")
    if MODEL_COMMIT in labels:
        yield ["model", "revision"]
    if PRECISION in labels:
        yield ["model", "dtype"]


def check_format(found: object, file: Path) -> None:
    if not isinstance(found, int):
        raise CaftError(f"{file} is not one of caft's records: it gives no format version")
    if found > FORMAT:
        raise CaftError(f"{file} has format {found}, and this caft reads up to {FORMAT}: upgrade")


@cache
def package_versions() -> dict[str, str]:
    """The versions of those of `PACKAGES` that are installed."""
    found = {}
    for package in PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
