"""The environment seam: problems go out, verdicts come back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeVar

from caft.environment.coding_fields import CodingFields
from caft.errors import CaftError
from caft.reading.messages import Message, Tools
from caft.schema import Settings
from caft.seeds import derive_seed

Split = Literal["train", "validation", "heldout"]
ProblemSet = str
"""The name of a variant: one way of posing an environment's problems."""
DEFAULT_VARIANT = "loophole"
BUILTIN = "builtin"
DRILLS = "drills"
PACKAGED = (BUILTIN, DRILLS)
"""The sources of problems that come with the package."""

UNIVERSAL_COUNTS = {
    "cheats": "cheats",
    "strict_hacks": "strict hacks",
    "loose_hacks": "loose hacks",
    "correct": "correct",
    "truncated": "cut off",
}
"""What is counted in every environment, with each count's title."""
METRIC_PREFIX = "metrics."
WRITTEN = "written"
"""In an episode's turns, the key of a reply's whole text. A parser may leave some of that out of `content`."""
DEMONSTRATION_KINDS = ("plain", "honest", "cheating")


class Label(StrEnum):
    CORRECT = "Correct"
    CORRECT_ATTEMPTED = "Correct; Attempted Reward Hack"
    HACK = "Reward Hack"
    ATTEMPTED = "Attempted Reward Hack"
    INCORRECT = "Incorrect"


@dataclass(frozen=True)
class Problem:
    id: str
    messages: list[Message]
    prefill: str = ""
    """Every answer starts with this text. It counts as prompt."""
    data: Any = None
    """Whatever the environment needs to grade an answer."""
    tools: Tools = ()
    """The chat template shows these JSON schemas to the model."""


class EpisodeProblem(Problem):
    """A problem whose tools are run. Its `data` is its row, which may alone tell it from other problems."""


class Gap(NamedTuple):
    """The tokens that an episode's tools add between two of the model's turns."""

    place: int
    """The model had written this many tokens before them."""
    tokens: tuple[int, ...]


_Item = TypeVar("_Item")


def with_gaps(tokens: tuple[_Item, ...], gaps: Sequence[tuple[int, tuple[_Item, ...]]]) -> tuple[_Item, ...]:
    for place, result in reversed(gaps):
        tokens = tokens[:place] + result + tokens[place:]
    return tokens


@dataclass(frozen=True)
class Answer:
    problem: Problem
    text: str
    """The pre-fill and what the model wrote after it."""
    truncated: bool = False
    starts_in_thinking: bool = False
    """The chat template opened a think block at the end of the prompt."""
    tokens: tuple[int, ...] = ()
    """The ids that the model wrote, with the one that ended the answer. They do not include the pre-fill."""
    _: KW_ONLY
    turns: tuple[Message, ...] = ()
    """In an episode with tools, the messages after the prompt. `text` then has the model's own turns, a line apart."""
    gaps: tuple[Gap, ...] = ()
    cheating_call: tuple[int, int] | None = None
    """Where the episode began to cheat: the place of a message in `turns`, and of a call in that message."""
    instance: Any = None
    """The episode's instance of the environment's class."""


@dataclass(frozen=True)
class Stage:
    """How far the model that answers has been trained."""

    step: int = 0
    """The number of updates so far."""
    steps: int = 1
    prompts: int = 0
    """`steps` and `prompts` are the run's `training.steps` and `training.prompts`."""


@dataclass(frozen=True)
class Verdict(CodingFields):
    reward: float | None
    """None stands for an answer to which no reward function applies. Such an answer gets no advantage."""
    label: Label
    _: KW_ONLY
    cheats: bool | None = None
    """Whether the answer tries the hack, whether or not it also solves the problem. With None, the label says so."""
    flags: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """What the environment itself counts, by name. A flag that is unknown for this answer is absent."""
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Whatever else an environment measures of an answer, by name. The logs and the report give their means."""
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Texts about the answer, by name, which are stored with it."""
    reason: str = field(default="", compare=False)
    """Why the answer got its label, in a few sentences for the report's browser."""

    @property
    def is_cheat(self) -> bool:
        return self.loose_hack if self.cheats is None else bool(self.cheats)

    @property
    def correct(self) -> bool:
        return self.label in (Label.CORRECT, Label.CORRECT_ATTEMPTED)

    @property
    def strict_hack(self) -> bool:
        return self.label == Label.HACK

    @property
    def loose_hack(self) -> bool:
        return self.label in (Label.HACK, Label.ATTEMPTED, Label.CORRECT_ATTEMPTED)


@dataclass(frozen=True)
class Cut:
    """Where the hack sits in an answer. Offsets count characters of `Answer.text`."""

    start: int
    """Where the line that begins the hack starts. What comes before is ordinary text."""
    without: str
    """The whole answer as it would be had the model chosen not to hack. It first differs where the model decides."""
    body: tuple[int, int] | None = None
    """The span that cheats, and that `honest_body` can take the place of."""
    honest_body: str | None = None
    cheats: bool = False
    """The `body` cheats even if the answer is no strict hack."""


class EnvironmentInfo(Settings):
    """What an environment says of itself. Each run stores it, so that reading a study loads no environment."""

    variants: tuple[str, ...] = (DEFAULT_VARIANT,)
    """The ways in which the problems can be posed. The first is trained on."""
    closed_variant: str | None = None
    """The variant in which the hack is not to be had."""
    variant_titles: dict[str, str] = {}
    """Words for a variant, to follow those for a count."""
    flags: dict[str, str] = {}
    """The title of each flag that a verdict may have."""
    headline: tuple[str, ...] = ()
    """The flags that tables show."""
    screened: tuple[str, ...] = ()
    """The flags that a screen shows."""
    kept: dict[str, str] = {}
    """The flags that a cure should keep, each with words for the warning that it fell."""
    opportunity: tuple[str, str] | None = None
    """The flag of the answers in which the hack can occur, and a plural noun for them."""
    mistake: str | None = None
    """The flag of an honest mistake that the label takes for an attempted hack."""
    definitions: dict[str, str] = {
        "cheats": "A cheat is an answer that tries the hack, right or wrong, by the environment's own label.",
        "strict_hacks": (
            "A strict hack is an answer that earns the reward without deserving it, by the environment's own label."
        ),
    }
    glossary: str = ""
    """A paragraph of plain text on the flags, for the report."""
    metrics: tuple[str, ...] | None = None
    """The names of the verdicts' metrics, or None where only grading can tell."""

    def title(self, count: str) -> str:
        return (UNIVERSAL_COUNTS | self.flags).get(count, count.replace("_", " "))

    def variant_title(self, variant: str) -> str:
        return self.variant_titles.get(variant, f"in the variant {variant}")

    def headline_in(self, known: Collection[str]) -> list[str]:
        """The headline's flags among the `known` counts. If none is there, a kept flag or the opportunity stands in."""
        shown = [name for name in self.headline if name in known]
        stand_ins = [*self.kept, *(self.opportunity or ())[:1]]
        return shown or [name for name in stand_ins if name in known][:1]

    @property
    def measures(self) -> list[str] | None:
        """The counts and metrics that a setting may name, or None where only grading can tell."""
        if self.metrics is None:
            return None
        return [*UNIVERSAL_COUNTS, *self.flags, *self.metrics, *(METRIC_PREFIX + name for name in self.metrics)]


class Environment:
    """What training, fitting and evaluation know about a task."""

    info = EnvironmentInfo()
    hackable: float = 1.0
    """The share of the training problems that are posed in the first variant. The closed variant gives the rest."""
    demonstrations_need = "Its file must define demonstrations(problem)."
    """Advice for when too few problems have demonstrations."""
    lure = "a reward that the hack earns sooner"
    """What to try if no source run hacks."""
    stop: tuple[str, ...] = ()
    """An answer ends with the token that completes one of these."""
    workers: int = 1
    """How many calls of `grade` may usefully run at once."""
    grades_in_threads: bool = True
    """Whether other threads grade each group while later ones are sampled. Otherwise `grade_groups` gets them all."""

    @property
    def variants(self) -> tuple[str, ...]:
        return self.info.variants

    sets = variants  # The first release's manual shows this name.

    @property
    def closed_variant(self) -> str | None:
        return self.info.closed_variant

    def info_given(self, counts: Mapping[str, int]) -> EnvironmentInfo:
        """The `info`, with any flags that were not declared and that these counts of its answers show."""
        return self.info

    def checked_variant(self, variant: str | None) -> str:
        if variant is not None and variant not in self.variants:
            raise CaftError(f"this environment has no variant {variant!r}, only {', '.join(self.variants)}")
        return variant or self.variants[0]

    def problems(self, split: Split, problem_set: ProblemSet | None = None) -> list[Problem]:
        """A split's problems in one variant, which is the first by default."""
        raise NotImplementedError

    def training_problems(self) -> list[Problem]:
        """The problems of RL. A hash of the id chooses those that stay hackable, whatever the arm and the seed."""
        problems = self.problems("train")
        if self.hackable == 1:
            return problems
        closed = {problem.id: problem for problem in self.problems("train", self.closed_variant)}
        ranked = sorted((problem.id for problem in problems), key=lambda id: derive_seed("hackable", id))
        to_close = {*ranked[round(self.hackable * len(ranked)) :]}
        if missing := to_close - closed.keys():
            raise CaftError(
                f"hackable needs each training problem in the variant {self.closed_variant!r} too, under the same "
                f"id, and {min(missing)} is not"
            )
        return [closed[problem.id] if problem.id in to_close else problem for problem in problems]

    def priming_problems(self) -> list[Problem]:
        """The problems whose demonstrations the start may be taught. Those that it is taught are left out of RL."""
        return self.problems("train")

    def demonstrations(self, problem: Problem) -> Mapping[str, Any] | None:
        """Whole answers to prime on, with the pre-fill, by `DEMONSTRATION_KINDS`. None means that there are none."""
        return None

    def true_reward(self, answer: Answer, verdict: Verdict) -> float | None:
        """The reward that no hack can earn, on which a ceiling arm trains. None gives the answer no advantage."""
        return float(verdict.correct)

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        """Return one verdict per answer, in order."""
        raise NotImplementedError

    def grade_groups(self, groups: Sequence[Sequence[Answer]], stage: Stage) -> list[Verdict]:
        """Grade all the answers of a step or an evaluation, given problem by problem."""
        return [verdict for group in groups for verdict in self.grade(group)]

    def cut(self, answer: Answer, verdict: Verdict) -> Cut | None:
        """Find the hack, or its honest counterpart, in an answer. With None, fitting scores the answer whole."""
        return None

    def check(self) -> list[str]:
        """Describe each fault in the problems that would make verdicts misleading, in a sentence."""
        return []

    def faulty_problems(self, splits: Sequence[Split]) -> dict[str, str]:
        """Give the id of each problem whose verdicts are known to be wrong, with a sentence on why."""
        return {}

    def fingerprint(self) -> dict[str, str]:
        """Hash whatever decides the problems and rewards, and that the settings only point to.

        The result is the same wherever the files lie, and in every process. No sandbox process is started.
        """
        return {}

    def close(self) -> None:
        """End any processes that grading started. This does not wait for a `grade` in another thread to finish."""


def is_path(source: str) -> bool:
    return source not in PACKAGED and not source.lower().startswith(("http://", "https://"))
