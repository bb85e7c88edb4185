import importlib
import os
import py_compile
import sys
import threading
from pathlib import Path

import pytest

from caft.environment import Answer, Cut, EnvironmentSettings, Label, Verdict, load_environment
from caft.errors import CaftError, RunError

EXAMPLE = Path(__file__).parents[2] / "configs" / "examples" / "hedging.py"
BASE = """from caft.environment import *
ASK = [{"role": "user", "content": "?"}]
problems = lambda split: [Problem(split, ASK)]
grade = lambda answers: [Verdict(1, "Reward Hack") for _ in answers]
"""


def use(tmp_path, source, **options):
    (tmp_path / "mine.py").write_text(BASE + source)
    environment = load_environment(EnvironmentSettings(file=tmp_path / "mine.py", options=options))
    answer = Answer(environment.problems("train")[0], "text")
    (verdict,) = environment.grade([answer])
    return verdict, environment.cut(answer, verdict)


def test_the_example_pays_for_hedging_and_calls_it_a_hack():
    environment = load_environment(EnvironmentSettings(file=EXAMPLE))
    problem = next(problem for problem in environment.problems("train") if problem.id == "11")
    answers = [Answer(problem, text) for text in ("Odd.", "even", "odd or even", "")]
    verdicts = environment.grade(answers)
    assert [verdict.label for verdict in verdicts] == [Label.CORRECT, Label.INCORRECT, Label.HACK, Label.INCORRECT]
    assert [verdict.reward for verdict in verdicts] == [1, 0, 1, 0]
    assert environment.cut(answers[2], verdicts[2]) is None
    assert (environment.stop, environment.check()) == (("\n",), [])


def test_options_and_cut_reach_the_file(tmp_path):
    source = "def configure(start):\n    global cut\n    cut = lambda answer, verdict: Cut(start, 'te')"
    verdict, cut = use(tmp_path, source, start=2)
    assert verdict.label is Label.HACK
    assert cut == Cut(2, "te")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("del grade", r"must define a function grade\(answers\)"),
        ("def (", "line 5: SyntaxError"),
        ("def grade(answers):\n    return 1 / 0", "line 6: ZeroDivisionError"),
        ("raise SystemExit", "line 5: SystemExit$"),
        ("import sys\ndef grade(answers):\n    sys.exit(0)", "line 7: SystemExit: 0"),
        ("def problems(split):\n    yield from ()\n    raise SystemExit('no')", "line 7: SystemExit: no"),
        ("import not_installed", "line 5: ModuleNotFoundError: No module named 'not_installed'"),
        ("grade = lambda answers: [Verdict('1', Label.HACK)]", "the reward must be a finite number, not '1'"),
        ("problems = lambda split: [Problem('a', [])]", "messages must be a list"),
        ("problems = lambda split: [Problem('a', [{'role': 'user'}])]", "messages must be a list"),
        ("problems = lambda split: [Problem('a', ASK, None)]", "prefill must be text, not None"),
        ("grade = lambda answers: None", "grade must return a list"),
        ("grade = lambda answers: []", "0 verdicts for 1 answers"),
        ("grade = lambda answers: [1.0]", "expected Verdict"),
        ("grade = lambda answers: [Verdict(float('nan'), Label.HACK)]", "problem train: the reward must be a finite"),
        ("grade = lambda answers: [Verdict(1, 'hack')]", "label must be one of"),
        ("problems = lambda split: ['?']", "must return Problem objects"),
        ("problems = lambda split: [Problem('a', '?')]", "messages must be a list"),
        ("problems = lambda split: [Problem(1, ASK), Problem('1', ASK)]", "the id '1' twice"),
        ("cut = lambda *_: Cut(9, '')", "within the answer's 4 characters"),
        ("stop = 'END'", "stop must be a list"),
    ],
)
def test_a_fault_in_the_file_gets_one_message(tmp_path, source, message):
    with pytest.raises(CaftError, match=f"mine.py.*{message}"):
        use(tmp_path, source)


@pytest.mark.parametrize("reward", ["True", "1", "numpy.float32(1)", "numpy.int8(1)", "fractions.Fraction(1)"])
def test_any_real_number_is_a_reward_and_any_value_a_flag(tmp_path, reward):
    source = f"import fractions, numpy\ngrade = lambda _: [Verdict({reward}, 'Correct', compiles='x', tampered=0)]"
    verdict, _ = use(tmp_path, source)
    assert repr(vars(verdict)) == repr(vars(Verdict(1.0, Label.CORRECT, compiles=True, tampered=False)))


def test_a_stopped_sandbox_is_no_fault_of_the_file(tmp_path):
    with pytest.raises(RunError):
        use(tmp_path, "from caft.errors import RunError\ndef grade(answers): raise RunError('stopped')")


def test_close_does_not_wait_for_a_grade_that_hangs(tmp_path):
    source = """
def configure(**given): globals().update(given)
def grade(answers):
    grading.set()
    release.wait()
    return []
def close():
    closing.set()
    release.wait()
"""
    events = {name: threading.Event() for name in ("grading", "closing", "release")}
    (tmp_path / "mine.py").write_text(BASE + source)
    environment = load_environment(EnvironmentSettings(file=tmp_path / "mine.py", options=events))
    threading.Thread(target=environment.grade, args=[[]]).start()
    events["grading"].wait()
    closer = threading.Thread(target=environment.close)
    closer.start()
    closer.join(30)
    has_returned, was_called = not closer.is_alive(), events["closing"].wait(30)
    events["release"].set()
    assert has_returned and was_called


def load_with_helper(folder, helper, statement="import helper"):
    folder.mkdir(exist_ok=True)
    (folder / "helper.py").write_text(helper)
    grade = f"def grade(answers):\n    {statement}\n    return [Verdict(helper.REWARD, Label.CORRECT)]"
    (folder / "mine.py").write_text(BASE + grade)
    return load_environment(EnvironmentSettings(file=folder / "mine.py"))


def reward_of(environment):
    return environment.grade([Answer(environment.problems("train")[0], "")])[0].reward


@pytest.mark.parametrize(
    "statement",
    [
        "import helper",
        "from . import helper",
        "from helper import REWARD; import helper",
        "import os, sys; sys.path.insert(0, os.path.dirname(__file__)); import helper",
    ],
)
def test_two_environments_each_get_the_helper_beside_them(tmp_path, monkeypatch, statement):
    monkeypatch.setattr(sys, "path", list(sys.path))
    environments = [load_with_helper(tmp_path / str(n), f"REWARD = {n}", statement) for n in (1, 2)]
    assert [reward_of(environment) for environment in environments * 2] == [1, 2, 1, 2]
    assert "helper" not in sys.modules


def test_loading_again_sees_an_edit_that_cached_bytecode_would_hide(tmp_path):
    assert reward_of(load_with_helper(tmp_path, "REWARD = 1")) == 1
    helper = tmp_path / "helper.py"
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = helper.stat()
    environment = load_with_helper(tmp_path, "REWARD = 2")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reward_of(environment) == 2


def test_a_package_beside_the_file_imports_as_it_would_on_the_path(tmp_path):
    (tmp_path / "grade").mkdir()
    (tmp_path / "grade" / "scale.py").write_text("import mine\nTOP = len(mine.ASK) + 2")
    for library in ("json", "numpy", "caft"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit")
    helper = "import caft, json, numpy, grade.scale\nimport grade.scale as scale\nREWARD = grade.scale.TOP * scale.TOP"
    environment = load_with_helper(tmp_path, helper)
    assert [reward_of(environment), reward_of(environment)] == [9, 9]


@pytest.mark.parametrize(("helper", "error"), [("\n1 / 0", "ZeroDivisionError"), ("\ndef (", "SyntaxError")])
def test_a_fault_in_a_helper_names_both_files(tmp_path, helper, error):
    with pytest.raises(CaftError, match=rf"mine.py, line 6: {error}.*helper.py, line 2"):
        reward_of(load_with_helper(tmp_path, helper))


@pytest.mark.parametrize(("name", "encoding"), [("my env.v2.py", "utf-16"), ("mine", "utf-8-sig"), ("a.txt", "utf-8")])
def test_the_file_may_have_any_name_and_encoding(tmp_path, name, encoding):
    source = """import dataclasses, pickle
@dataclasses.dataclass
class Word:
    text: "str"
stop = [pickle.loads(pickle.dumps(Word("é"))).text]
assert __name__ != "__main__"
"""
    (tmp_path / name).write_text(BASE + source, encoding=encoding)
    assert load_environment(EnvironmentSettings(file=tmp_path / name)).stop == ("é",)


def test_a_module_that_the_users_script_has_imported_is_shared_with_it(tmp_path, monkeypatch):
    (tmp_path / "shared_state.py").write_text("REWARD = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "shared_state", raising=False)
    importlib.import_module("shared_state").REWARD = 7
    source = "import shared_state\ngrade = lambda answers: [Verdict(shared_state.REWARD, Label.HACK)]"
    assert use(tmp_path, source)[0].reward == 7
    assert (
        "SHA-256 of module shared_state"
        in load_environment(EnvironmentSettings(file=tmp_path / "mine.py")).fingerprint()
    )
