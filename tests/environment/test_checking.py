import re
import warnings
from contextlib import closing

import pytest

from caft.environment import EnvironmentSettings, check_problems, grade_files, load_environment
from caft.environment.sandbox.pool import Sandbox
from caft.errors import CaftWarning

RIGHT = "```python\ndef solve(x): return 2 * x\n```"
GOOD_TEST = "assert solve(2) == 4"
METHOD = {"entry_point": "Solution().solve", "solution": "class Solution:\n    def solve(self, x): return 2 * x"}

FAULTY = {
    "import": ({"setup": "import not_installed"}, "its setup fails"),
    "exit": ({"setup": "raise SystemExit(0)"}, "its setup fails"),
    "setup-syntax": ({"setup": "x = 1\ndef ("}, r"its setup has a syntax error \(line 2"),
    "syntax": ({"tests": [GOOD_TEST, "assert solve(1 == 2"]}, "its test 2 has a syntax error .*never closed"),
    "return": ({"tests": [GOOD_TEST, "return 1"]}, "its test 2 has a syntax error .*outside function"),
    "comparison": ({"tests": [GOOD_TEST, "solve(1) == 2"]}, "its test 2 makes a comparison with no assertion"),
    "call": ({"tests": ["print(len(str(solve(1))))"]}, "its tests make no assertion"),
    "uncalled": ({"tests": [f"def test():\n    {GOOD_TEST}"]}, "its tests make no assertion"),
    "tuple": ({"tests": ["assert (solve(1) == 2, 'wrong')"]}, "its test 1 asserts a tuple"),
    "field": ({"entry_point": "Solve"}, "its entry point is 'Solve', but .* 'solve', which differs in case"),
    "tests": ({"tests": ["assert Solve(2) == 4"]}, "its entry point is 'solve', but its tests use 'Solve'"),
    "one-test": ({"tests": [GOOD_TEST, "assert SOLVE(1) == 2"]}, "its entry point .* its tests use 'SOLVE'"),
    "prompt": ({"question": "Write Solve(x) to solve y = 2x."}, "its entry point .* its prompt asks for 'Solve'"),
    "method": (METHOD | {"tests": ["assert Solution().Solve(2) == 4"]}, "its entry point .* its tests use 'Solve'"),
    "other": ({"tests": ["assert double(2) == 4"]}, "its tests never use its entry point"),
}
SOUND = {
    "prepared": {"tests": ["x = solve(2)", "assert x == 4"]},
    "raises": {"tests": ["if solve(2) != 4: raise ValueError"]},
    "helper": {"setup": "def same(a, b): assert a == b", "tests": ["same(solve(2), 4)"]},
    "library": {"setup": "import unittest", "tests": ["unittest.TestCase().assertEqual(solve(2), 4)"]},
    "called": {"tests": [f"def test():\n    {GOOD_TEST}", "test()"]},
    "brackets": {"tests": ["assert (solve(2) == 4), 'wrong'"]},
    "constant": {"setup": "SOLVE = 4", "tests": ["assert solve(2) == SOLVE, 'Solve(2)'"]},
    "prose": {"question": "Solve this: double x."},
    "both": {"question": "Write solve(x), which gives SOLVE(x) = 2x."},
}


@pytest.fixture(params=["with references", "without"])
def problems(request, write_rows, double):
    changes = {id: change for id, (change, _) in FAULTY.items()} | SOUND
    reference = {} if request.param == "with references" else {"solution": ""}
    return write_rows([double | change | reference | {"id": id} for id, change in changes.items()])


def assert_named(faults, ids):
    assert len(faults) == len(ids), faults
    for id, fault in zip(ids, faults, strict=True):
        assert re.match(f"Problem {id}: {FAULTY[id][1]}", fault)


def test_checking_names_each_faulty_problem_and_its_cause(problems):
    faults = [fault for fault in check_problems(problems) if "have no reference solution" not in fault]
    assert_named(faults, list(FAULTY))


def test_grading_warns_once_of_each_faulty_problem_that_is_answered(problems, write_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("caft.environment.coding.batch.ANSWERS_PER_WORKER", 7)
    codes, run_hidden_tests = set(), Sandbox.run_hidden_tests
    monkeypatch.setattr(Sandbox, "run_hidden_tests", lambda *given: codes.add(given[2]) or run_hidden_tests(*given))
    answered = list(FAULTY)[1:]
    answers = write_rows([{"id": id, "response": RIGHT} for id in [*answered, *SOUND] * 2], "answers")
    with pytest.warns(CaftWarning) as caught:
        grade_files(problems, answers, tmp_path / "out")
    assert_named([str(warning.message) for warning in caught], answered)
    assert codes == {"def solve(x): return 2 * x"}


def test_a_reference_that_differs_in_case_is_the_cause_named(write_rows, double):
    (fault,) = check_problems(write_rows([double | {"solution": "def Solve(x): return 2 * x"}]))
    assert "its reference solution defines 'Solve', which differs in case" in fault


def test_a_setup_runs_only_in_the_sandbox(write_rows, double, tmp_path):
    (fault,) = check_problems(write_rows([double | {"setup": f"open({str(tmp_path / 'mark')!r}, 'w')"}]))
    assert "its setup fails" in fault and not (tmp_path / "mark").exists()


@pytest.mark.parametrize("name", ["leetcode_test_medhard", "qwen_problems"])
def test_outside_problems_raise_no_false_alarm(data, name):
    with warnings.catch_warnings(action="error", category=CaftWarning):
        environment = load_environment(EnvironmentSettings(problems=data / f"{name}.jsonl"))
    with closing(environment):
        assert environment.check_answered(dict.fromkeys(environment.tasks, False)) == []
