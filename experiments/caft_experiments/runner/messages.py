"""What passes between a study's process and its jobs."""

from typing import NamedTuple

from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study


class Assignment(NamedTuple):
    """A job gets this once, before its first run."""

    study: Study
    folder: StudyFolder
    fingerprints: dict[str, dict[str, str]]
    threads: int | None


class Doing(NamedTuple):
    what: str


class Said(NamedTuple):
    text: str


class Advanced(NamedTuple):
    task: str
    cost: float


class Warned(NamedTuple):
    text: str


class Ended(NamedTuple):
    """The job is free for another run."""


class Stopped(NamedTuple):
    """The job has met something that stops the whole study."""

    error: Exception


Message = Doing | Said | Advanced | Warned | Ended | Stopped
