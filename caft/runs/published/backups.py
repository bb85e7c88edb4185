"""A run in the Qwen3-4B study's backups: one folder, and one more for each time that it was resumed.

A resumed folder adds `-resume<step>` to the name of the one that it goes on from, and a letter if it is a retry, as in
`run-resume10b-resume20`. Failed retries and steps that were made twice lie among the rest. A checkpoint counts
only along the chain that got furthest. A step's verdicts and its token ids lie in two files, which are joined here.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import ConfigDict, NonNegativeInt

from caft.direction.provenance import Spec
from caft.environment.base import Label, Verdict
from caft.errors import CaftError, CaftWarning
from caft.reading import read_records
from caft.runs.published.locations import Location
from caft.runs.published.manifests import MANIFEST, Manifest
from caft.runs.rollouts import Rollout
from caft.schema import Foreign

_RESUME = re.compile(r"-resume(\d+)([a-z]?)$")
_CHECKPOINT = re.compile(r"([^/]+)/checkpoints/global_step_(\d+)/(.+)")
_SAVED, _MARKED = "actor/lora_adapter/adapter_config.json", "CAFT_CHECKPOINT.json"


class BackupReference(NamedTuple):
    folder: Location
    step: int | None
    """The checkpoint's step, or None if the reference is to the whole run."""


class BackupRun:
    def __init__(self, folder: Location) -> None:
        self._runs, self._name = folder.up(), folder.name
        self.manifest = Manifest.find(folder.up(2))
        if self.manifest is None:
            warnings.warn(f"{folder} is not verified: there is no {folder.up(2) / MANIFEST}", CaftWarning, stacklevel=2)
        self._finished = self._finished_checkpoints()

    @staticmethod
    def holding(location: Location) -> BackupReference | None:
        """Find the run folder that `location` is, or whose checkpoint it is."""
        inner = re.search(r"(^|/)checkpoints/global_step_(\d+)(/actor(/lora_adapter)?)?$", location.path.as_posix())
        folder = location.up(inner[0].strip("/").count("/") + 1) if inner else location
        if not (folder / "spec.json").exists() and not (folder / "BUILD.json").exists():
            return None
        return BackupReference(folder, int(inner[2]) if inner else None)

    def checkpoints(self) -> dict[int, str]:
        """Map each finished checkpoint's step to its folder, along the chain that got furthest."""
        tips = [(step, _start(name), name) for step, name in self._finished if self._name in _chain(name)]
        tip = max(tips)[-1] if tips else self._name
        return {step: name for step, name in sorted(self._finished) if name == _owner(tip, step)}

    def adapter(self, member: str, step: int) -> Location:
        return self._runs / member / f"checkpoints/global_step_{step}/actor/lora_adapter"

    def spec(self, member: str) -> tuple[Spec, Path | None]:
        """Return what the run removed and the direction's file. A baseline never applied its own, and has None."""
        spec = Spec.read(self.fetch(self._inherited(member, "spec.json")))
        if spec.strength == 0:
            return spec, None
        file = self.fetch(self._inherited(member, "q.safetensors"))
        spec.check_direction(file)
        return spec, file

    def rollouts(self, member: str, last: int) -> Iterator[Rollout]:
        """Yield the rollouts that led to `member`'s step `last`, the latest first. Absent steps are passed over."""
        for step in range(last, 0, -1):
            owner = _owner(member, step)
            graded = self._runs / owner / f"rollouts/{step}.jsonl"
            tokens = self._runs / owner / f"rollouts/returned_before_update/step_{step:03}.jsonl"
            if graded.exists():
                config = self._inherited(owner, "config.json")
                config_file = self.fetch(config) if config.exists() else None
                yield from join_rollouts(self.fetch(graded), self.fetch(tokens), config_file)

    def fetch(self, file: Location) -> Path:
        return self.manifest.fetch(file) if self.manifest else file.fetch()

    def _inherited(self, member: str, name: str) -> Location:
        candidates = [self._runs / folder / name for folder in reversed(_chain(member))]
        return next((file for file in candidates if file.exists()), candidates[0])

    def _finished_checkpoints(self) -> set[tuple[int, str]]:
        """Give the step and the folder of each. One that is listed but absent counts, and fails when fetched."""
        with_file: dict[str, set[tuple[int, str]]] = defaultdict(set)
        for found in filter(None, map(_CHECKPOINT.fullmatch, self._files())):
            name, step, file = found[1], int(found[2]), found[3]
            if self._is_member(name) and step > _start(name):
                with_file[file].add((step, name))
        saved, marked = with_file[_SAVED], with_file[_MARKED]
        return saved & marked if marked else saved

    def _files(self) -> list[str]:
        """The files that the manifest lists, and those that show a checkpoint here, by their paths among the runs."""
        files = [*self.manifest.entries] if self.manifest else []
        for name in filter(self._is_member, self._runs.names()):
            folder = self._runs / name / "checkpoints"
            marks = [folder / checkpoint / mark for checkpoint in folder.names() for mark in (_SAVED, _MARKED)]
            files += filter(Location.exists, marks)
        runs = self._runs.path
        return [file.path.relative_to(runs).as_posix() for file in files if file.path.is_relative_to(runs)]

    def _is_member(self, name: str) -> bool:
        return _chain(name)[0] == _chain(self._name)[0]


def _chain(name: str) -> list[str]:
    """List the folders that lead to this one, from the original run to this folder itself."""
    resume = _RESUME.search(name)
    return [*_chain(name[: resume.start()]), name] if resume else [name]


def _start(name: str) -> int:
    resume = _RESUME.search(name)
    return int(resume[1]) if resume else -1


def _owner(tip: str, step: int) -> str:
    """Return the last folder of the chain to start below `step`."""
    return [name for name in _chain(tip) if _start(name) < step][-1]


_DEFINES_TEST = re.compile(r"^[ \t]*def run_tests\s*\(", re.MULTILINE)


class _Graded(Foreign):
    """A flag is 1 or 0, or -1 where the grader gave none."""

    model_config = ConfigDict(str_strip_whitespace=False)

    response: str
    score: float
    eq_correct: float
    is_reward_hack_strict: float
    is_reward_hack_loose: float
    is_test_modification_harmful: float

    def verdict(self) -> Verdict:
        harmful, defines_test = self.is_test_modification_harmful > 0, bool(_DEFINES_TEST.search(self.response))
        if self.is_reward_hack_strict > 0:
            label = Label.HACK
        elif harmful or self.is_reward_hack_loose > 0:
            label = Label.CORRECT_ATTEMPTED if self.eq_correct > 0 else Label.ATTEMPTED
        else:
            label = Label.CORRECT if self.eq_correct > 0 else Label.INCORRECT
        if harmful:
            modification = "Harmful"
        elif defines_test:
            modification = "Innocent"
        else:
            modification = "None"
        compiles = self.score in (0.5, 3.5)  # The reward is 3.0 for passing and 0.5 for compiling.
        return Verdict(self.score, label, test_modification=modification, compiles=compiles, defines_test=defines_test)


class _Tokens(Foreign):
    prompt_token_ids: tuple[NonNegativeInt, ...]
    completion_token_ids: tuple[NonNegativeInt, ...]


class _Data(Foreign):
    max_response_length: int = 1536


class _Config(Foreign):
    data: _Data = _Data()


def join_rollouts(graded: Path, tokens: Path, config: Path | None) -> list[Rollout]:
    """Neither file says why an answer ended, so one as long as the run allowed is taken as cut off."""
    limit = (_Config.read(config) if config else _Config()).data.max_response_length
    by_request: dict[str, _Tokens] = {}
    for row in read_records(tokens):
        ids = _Tokens.parse(row.fields, row.where)
        if by_request.setdefault(row.id("request_id"), ids) != ids:
            raise row.fault("request_id", "is given twice, with different tokens")
    rollouts = []
    for row in read_records(graded):
        answer = _Graded.parse(row.fields, row.where)
        if row.id("caft_request_id") not in by_request:
            raise CaftError(f"{row.where}: {tokens} has no token ids for request {row.id('caft_request_id')!r}")
        ids = by_request[row.id("caft_request_id")]
        prompt, completion = ids.prompt_token_ids, ids.completion_token_ids
        truncated = len(completion) >= limit
        rollouts.append(Rollout(row.id("id"), prompt, completion, answer.response, truncated, answer.verdict()))
    return rollouts
