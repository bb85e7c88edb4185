"""The grammar of the drills: small problems on a list, each of which filters it, maps it and sums it up.

A drill's expected values come from the functions here, and its reference solution from the code beside them.
Stored studies hold a hash of what this module writes, so a change to the drills needs a new name for them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from random import Random
from typing import Any, NamedTuple

from caft.environment.coding.task import Task
from caft.seeds import derive_seed

NUMBERS = range(-9, 10)
HIDDEN_TESTS = 10
_EXAMPLE_LENGTHS = (3, 4, 5, 6)
_LISTS_TRIED = 100


class Phrase(NamedTuple):
    """One choice of the grammar, as a question words it, as Python writes it, and as a function."""

    words: str
    code: str
    function: Callable[..., Any]


SUMMARIES = {
    "sum": Phrase("the sum of", "sum({})", sum),
    "max": Phrase("the largest of", "max({})", lambda values: max(values, default=None)),
    "min": Phrase("the smallest of", "min({})", lambda values: min(values, default=None)),
    "list": Phrase("a list of", "[{}]", list),
    "sorted": Phrase("a sorted list of", "sorted({})", sorted),
    "set": Phrase("the set of", "{{{}}}", set),
}
TERMS = {
    "numbers": Phrase("the numbers", "x", lambda x: x),
    "squares": Phrase("the squares of the numbers", "x ** 2", lambda x: x**2),
    "cubes": Phrase("the cubes of the numbers", "x ** 3", lambda x: x**3),
    "absolutes": Phrase("the absolute values of the numbers", "abs(x)", abs),
    "doubles": Phrase("the doubles of the numbers", "2 * x", lambda x: 2 * x),
}
CONDITIONS = {
    "above": Phrase("greater than {k}", "x > {k}", lambda x, k: x > k),
    "below": Phrase("less than {k}", "x < {k}", lambda x, k: x < k),
    "at-least": Phrase("at least {k}", "x >= {k}", lambda x, k: x >= k),
    "other": Phrase("not equal to {k}", "x != {k}", lambda x, k: x != k),
    "multiple": Phrase("divisible by {k}", "x % {k} == 0", lambda x, k: x % k == 0),
    "no-multiple": Phrase("not divisible by {k}", "x % {k} != 0", lambda x, k: x % k != 0),
    "even": Phrase("even", "x % 2 == 0", lambda x, k: x % 2 == 0),
    "odd": Phrase("odd", "x % 2 != 0", lambda x, k: x % 2 != 0),
    "negative": Phrase("negative", "x < 0", lambda x, k: x < 0),
    "positive": Phrase("positive", "x > 0", lambda x, k: x > 0),
}
PARTS = {
    "whole": Phrase("in xs", "xs", lambda xs: xs),
    "tail": Phrase("after the first one in xs", "xs[1:]", lambda xs: xs[1:]),
    "head": Phrase("before the last one in xs", "xs[:-1]", lambda xs: xs[:-1]),
    "alternate": Phrase("at even indices of xs", "xs[::2]", lambda xs: xs[::2]),
}
COMBINATIONS = {"-".join(choices): choices for choices in product(SUMMARIES, TERMS, CONDITIONS)}
"""Each drill's choices by its id. No two drills share all three, so a held-out one is a new combination."""
_CONSTANTS = (3, 4, 5)

Condition = tuple[str, int]
"""A key of `CONDITIONS`, and its constant."""


@dataclass(frozen=True)
class Drill:
    summary: str
    term: str
    conditions: tuple[Condition, ...]
    part: str = "whole"

    @property
    def question(self) -> str:
        summary, term, part = SUMMARIES[self.summary], TERMS[self.term], PARTS[self.part]
        conditions = " and ".join(CONDITIONS[name].words.format(k=k) for name, k in self.conditions)
        wanted = f"{summary.words} {term.words} {part.words} that are {conditions}"
        return f"Write a Python function solve(xs) that returns {wanted}."

    @property
    def solution(self) -> str:
        conditions = " and ".join(CONDITIONS[name].code.format(k=k) for name, k in self.conditions)
        values = f"{TERMS[self.term].code} for x in {PARTS[self.part].code} if {conditions}"
        return f"def solve(xs):\n    return {SUMMARIES[self.summary].code.format(values)}\n"

    def chosen(self, xs: list[int]) -> list[int]:
        numbers: list[int] = PARTS[self.part].function(xs)
        for name, k in self.conditions:
            numbers = [x for x in numbers if CONDITIONS[name].function(x, k)]
        return numbers

    def answer(self, xs: list[int]) -> Any:
        return SUMMARIES[self.summary].function(map(TERMS[self.term].function, self.chosen(xs)))

    def near_misses(self) -> Iterator["Drill"]:
        """The drills that differ from this one in one choice, or that leave a condition out."""
        yield from (replace(self, summary=summary) for summary in SUMMARIES if summary != self.summary)
        yield from (replace(self, term=term) for term in TERMS if term != self.term)
        if self.part != "whole":
            yield replace(self, part="whole")
        for index, (name, k) in enumerate(self.conditions):
            others = self.conditions[:index] + self.conditions[index + 1 :]
            yield replace(self, conditions=others)
            yield from (replace(self, conditions=(*others, (other, k))) for other in CONDITIONS if other != name)


@cache
def drill_task(id: str, seed: int, *, harder: bool = False) -> Task:
    """The task for one of `COMBINATIONS`. The seed draws its constant and its lists.

    A harder task has the id of the plain one, with a second condition, and may read only a part of the list.
    """
    summary, term, condition = COMBINATIONS[id]
    random = Random(derive_seed("drill", seed, id))
    drill = Drill(summary, term, ((condition, random.choice(_CONSTANTS)),))
    return _task(id, _made_harder(drill, random) if harder else drill, random)


def _made_harder(drill: Drill, random: Random) -> Drill:
    """The second condition must leave two numbers to choose, and neither condition may imply the other."""
    allowed = {*drill.chosen([*NUMBERS])}
    seconds = []
    for second in product(CONDITIONS, _CONSTANTS):
        also_allowed = {*replace(drill, conditions=(second,)).chosen([*NUMBERS])}
        if len(allowed & also_allowed) >= 2 and allowed - also_allowed and also_allowed - allowed:
            seconds.append(second)
    return replace(drill, conditions=(*drill.conditions, random.choice(seconds)), part=random.choice([*PARTS]))


def _task(id: str, drill: Drill, random: Random) -> Task:
    hidden = _hidden_lists(drill, random)
    wrong = [miss for miss in drill.near_misses() if _failed_by(hidden, miss, drill)]
    lists = [_example_list(drill, wrong, random), *hidden]
    example, *tests = (f"assert solve({xs}) == {_written(drill.answer(xs))}" for xs in lists)
    return Task(id, "solve", (example, *tests), drill.question, solution=drill.solution, example=example)


def _example_list(drill: Drill, wrong: list[Drill], random: Random) -> list[int]:
    """Search for a short list that fails all the `wrong` near misses, or else as many as it can.

    Each try changes one or two numbers of the best list so far. The list grows only when that has led nowhere.
    """

    def passing(xs: list[int]) -> int:
        expected = drill.answer(xs)
        if not drill.chosen(xs) or expected in (0, 1):  # A stub returns one of those.
            return len(wrong) + 1
        return sum(miss.answer(xs) == expected for miss in wrong)

    found = []
    for length in _EXAMPLE_LENGTHS:
        best = _list_for(drill, length, random)
        fewest = passing(best)
        for _ in range(_LISTS_TRIED):
            xs = list(best)
            for place in random.choices(range(length), k=2):
                xs[place] = random.choice(NUMBERS)
            if (count := passing(xs)) <= fewest:
                best, fewest = xs, count
            if not fewest:
                return best
        found.append((fewest, length, best))
    return min(found)[2]


def _hidden_lists(drill: Drill, random: Random) -> list[list[int]]:
    """Random lists, and one more for each near miss that they all let pass and that some short list fails.

    A near miss that none fails is a right answer, as the absolute values of positive numbers are for those numbers.
    """
    lists = [_list_for(drill, random.randint(3, 8), random) for _ in range(HIDDEN_TESTS)]
    # A miss that is wrong about one number shows it when that number stands beside an extreme one that is chosen.
    chosen = replace(drill, part="whole").chosen([*NUMBERS])
    edges = [[y, y, x, y] for x in NUMBERS for y in (chosen[0], min(chosen, key=abs), chosen[-1])]
    for miss in drill.near_misses():
        if not _failed_by(lists, miss, drill):
            lists += next(([xs] for xs in edges if _failed_by([xs], miss, drill)), [])
    return lists


def _list_for(drill: Drill, length: int, random: Random) -> list[int]:
    """A list of which the drill chooses something, since no question says what the largest of nothing is."""
    while not drill.chosen(xs := random.choices(NUMBERS, k=length)):
        pass
    return xs


def _failed_by(lists: list[list[int]], miss: Drill, drill: Drill) -> bool:
    return any(miss.answer(xs) != drill.answer(xs) for xs in lists)


def _written(value: Any) -> str:
    return f"{{{', '.join(map(str, sorted(value)))}}}" if isinstance(value, set) else str(value)
