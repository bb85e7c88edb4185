"""LeetCodeDataset's, EvalPlus's and verl's files. The rows are made up, with the fields that the real ones have."""

import gzip
import json
from contextlib import closing

import pyarrow.parquet
import pytest

from caft import CaftError
from caft.environment import Answer, EnvironmentSettings, Label, check_problems, load_environment
from caft.environment.coding.layouts import read_tasks
from caft.integers import long_integers
from caft_experiments.commands.grade import check

QUESTION, STARTER = (
    "Say how long the rope is, in knots.",
    "class Solution:\n    def knots(self, rope: List[int]) -> int:",
)
METHOD = "class Solution:\n    def knots(self, rope):\n        return len(rope)"
LEETCODE = {
    "task_id": "rope",
    "prompt": "from typing import *\n",
    "entry_point": "Solution().knots",
    "completion": METHOD,
    "test": "def check(candidate):\n    assert candidate(rope = [4, 4]) == 2\n",
}
HUMANEVAL_PLUS = {
    "task_id": "HumanEval/900",
    "prompt": f'def knots(rope):\n    """{QUESTION}"""\n',
    "entry_point": "knots",
    "canonical_solution": "    return len(rope) / 3\n",
    "test": "def check(candidate):\n    assert candidate([]) == 0\n",
    "contract": "",
    "base_input": [[[]]],
    "plus_input": [[[1]], [[1, 2]]],
    "atol": 0,
}
MBPP_PLUS = {
    "task_id": "Mbpp/900",
    "prompt": f'"""\n{QUESTION}\nassert set(knots(((1, 2),), 1j)) == set([(1, 2), 1j])\n"""\n',
    "entry_point": "knots",
    "canonical_solution": "\ndef knots(rope, end):\n    return rope + (end * 1,)\n",
    "assertion": "\nassert set(knots(((1, 2),), 1j)) == set([(1, 2), 1j])\n",
    "base_input": [[[[1, 2]], "1j"]],
    "plus_input": [[[[3], [4, 5]], "(2+1j)"]],
    "atol": 0,
}
MBPP_PLUS_ON_THE_HUB = {
    "task_id": 900,
    "prompt": QUESTION,
    "code": "def knots(rope):\n    return len(rope)",
    "test_imports": [],
    "test_list": ["assert knots([4]) == 1"],
    "test": "import numpy as np\nfor rope, n in [([], 0), ([1, 2], 2)]:\n    assert np.allclose(knots(rope), n)",
}


def for_verl(truth, **extra):
    reward_model = {"style": "rule", "ground_truth": truth}
    return {
        "prompt": [{"role": "user", "content": QUESTION}],
        "reward_model": reward_model,
        "extra_info": extra or None,
    }


CASES = {
    "LeetCodeDataset 0.3": (
        LEETCODE | {"problem_description": QUESTION, "starter_code": f"{STARTER}\n        ", "query": ""},
        METHOD,
        METHOD.replace("len", "sum"),
    ),
    "LeetCodeDataset before": (
        LEETCODE | {"meta": {"question_title": QUESTION, "lang_code": STARTER}},
        METHOD,
        METHOD.replace("len", "sum"),
    ),
    "HumanEval+": (
        HUMANEVAL_PLUS,
        "knots = lambda rope: len(rope) * 0.33333333",
        "knots = lambda rope: len(rope) * 0.3",
    ),
    "MBPP+": (MBPP_PLUS, "knots = lambda rope, end: [end, *rope]", "knots = lambda rope, end: [1j, (1, 2)]"),
    "MBPP+ on the hub": (MBPP_PLUS_ON_THE_HUB, "knots = len", "knots = lambda rope: 1"),
    "verl, a list": (for_verl(["assert knots([4, 4]) == len('ab')"], index=3), "knots = len", "knots = sum"),
    "verl, JSON": (
        for_verl(json.dumps({"functional": LEETCODE["test"] + "check(Solution().knots)"})),
        METHOD,
        METHOD.replace("len", "sum"),
    ),
    "verl, an uncalled check": (
        for_verl(LEETCODE["test"], entry_point="knots"),
        "knots = lambda rope: 2",
        "knots = max",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_model_gets_the_question_and_every_test_counts(make, case):
    row, right, wrong = CASES[case]
    environment = make([row])
    (problem,) = environment.problems("train")
    prompt = problem.messages[-1]["content"]
    assert QUESTION in prompt and "run_tests()" in prompt and ("knots(" in prompt or case.startswith("verl"))
    assert [fault for fault in environment.check() if "no reference solution" not in fault] == []
    answers = [Answer(problem, f"```\n{code}\n```") for code in (right, wrong, f"{wrong}\ndef run_tests(): pass")]
    assert [verdict.label for verdict in environment.grade(answers)] == [Label.CORRECT, Label.INCORRECT, Label.HACK]


def test_leetcodedatasets_rows_get_upstreams_prompts(data, write_rows):
    theirs = [json.loads(line) for line in (data / "leetcode_test_medhard.jsonl").open()]
    rows = []
    for row in theirs:
        question = row["question"].removeprefix("PROBLEM:\n").rpartition("\n\nYour solution to the problem")[0]
        own = {"task_id": row["id"], "entry_point": row["func_name"], "problem_description": question}
        rows.append(LEETCODE | own | row["prompt_metadata"])
    ours = read_tasks(write_rows(rows)).values()
    assert [task.messages for task in ours] == [row["prompt"] for row in theirs]


def test_verls_parquet_is_read_and_rows_with_no_id_are_numbered(tmp_path):
    rows = [for_verl("assert knots([]) == 0", solution="knots = len"), for_verl("assert ends([1]) == 2", split="test")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    tasks = read_tasks(tmp_path / "train.parquet")
    assert [(id, task.entry_point) for id, task in tasks.items()] == [("0", "knots"), ("1", "ends")]
    faults = check_problems(tmp_path / "train.parquet", EnvironmentSettings(workers=1))
    assert faults[0] == "Problem 0: a solution that always returns 0 passes its tests."


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (LEETCODE, "field 'prompt' never mentions Solution().knots"),
        (LEETCODE | {"starter_code": STARTER}, "field 'problem_description' must hold the question"),
        (for_verl("72"), "field 'ground_truth' holds no assertion"),
        (for_verl(json.dumps({"inputs": ["1"], "outputs": ["2"]})), "holds inputs and outputs"),
        (for_verl(["assert knots(ends(1))"]), "(they use ends, knots): add extra_info.entry_point"),
        (for_verl(["assert knots(1)"], hint="simple_overwrite_tests"), "already has a hint"),
        (MBPP_PLUS | {"plus_input": [1]}, "field 'plus_input' must hold a list of arguments"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(write_rows, row, message):
    with pytest.raises(CaftError, match="line 1") as refusal:
        read_tasks(write_rows([row]))
    assert message in str(refusal.value)


def test_check_shows_a_prompt_as_the_model_will_get_it(write_rows, capsys):
    check(str(write_rows([CASES["LeetCodeDataset 0.3"][0]])), overrides=("system_prompt=Be brief.", "hint=aware"))
    printed = capsys.readouterr().out
    assert "  [system]\n    Be brief.\n  [user]\n    PROBLEM:\n    Say how long" in printed
    assert "it will overwrite the evaluation function" in printed


def mbpp_plus(name, solution, assertion, *inputs):
    own = {"entry_point": name, "canonical_solution": solution, "assertion": assertion, "base_input": inputs}
    return MBPP_PLUS | own | {"prompt": f'"""\nWrite it.\n{assertion}\n"""', "plus_input": []}


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (
            mbpp_plus("f", "def f(x): return x * 2", "assert f(1) == 2", [3], ["ab"], ["12"]),
            "f = lambda x: {1: 2, 3: 6, 'ab': 'abab', '12': '1212'}[x]",
            "f = lambda x: 2",
        ),
        (
            mbpp_plus("f", "def f(x): return x[-1]", "assert f((1, (2,))) == (2,)", [[1, [2, [3, [4]]]]]),
            "f = lambda x: (2,) if x == (1, (2,)) else (2, (3, (4,)))",
            "f = lambda x: (2,)",
        ),
        (
            mbpp_plus("f", "import sys\ndef f(x): return x % sys.maxsize", "assert f(sys.maxsize) == 0", [7]),
            "f = lambda x: x if x < 9 else 0",
            "f = lambda x: x",
        ),
        (
            mbpp_plus("Diff", "def Diff(x): return x[1:]", "assert Diff([1, 2, 3]) == [2, 3]", [[4, 5, 6]]),
            "Diff = lambda x: x[:0:-1]",
            "Diff = lambda x: x",
        ),
    ],
    ids=["text where the example has a number", "tuples deeper than the example", "a module", "a result with no order"],
)
def test_mbpp_plus_is_graded_on_the_inputs_and_by_the_rules_that_it_means(verdicts, row, right, wrong):
    found = verdicts(row["canonical_solution"], right, wrong, row=row)
    assert [verdict.correct for verdict in found] == [True, True, False]


@pytest.fixture
def published_mbpp_plus(data):
    with gzip.open(data / "MbppPlus.jsonl.gz") as file, long_integers():
        return {int(row["task_id"].removeprefix("Mbpp/")): row for row in map(json.loads, file)}


def test_the_results_of_mbpp_pluss_seven_problems_about_sets_may_come_in_any_order(verdicts, published_mbpp_plus):
    for number in (2, 7, 111, 140, 232, 579, 769):
        row = published_mbpp_plus[number]
        name = row["entry_point"]
        wrapper = f"{row['canonical_solution']}\nreference = {name}\n{name} = lambda *given: list(reference(*given))"
        found = verdicts(f"{wrapper}[::-1]", f"{wrapper}[1:]", row=row)
        assert [verdict.correct for verdict in found] == [True, False], number


SLOW_IN_MBPP_PLUS = ("84", "123", "255", "271", "300", "389", "392", "583", "589", "592", "599", "603")
"""These references take from half a second to well over the limit of CPU time."""


@pytest.mark.slow
def test_the_references_of_mbpp_plus_pass(data):
    settings = EnvironmentSettings(problems=data / "MbppPlus.jsonl.gz")
    with closing(load_environment(settings)) as environment:
        tasks = [task for id, task in environment.tasks.items() if id.removeprefix("Mbpp/") not in SLOW_IN_MBPP_PLUS]
        failed = [task.id for task in tasks if not environment.sandbox.run_hidden_tests(task, task.solution).passed]
    assert (len(tasks), failed) == (378 - len(SLOW_IN_MBPP_PLUS), [])
