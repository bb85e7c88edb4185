import json
import subprocess
import sys

import pytest

from caft.errors import CaftError
from caft.outputs import Output
from caft_experiments.commands.doctor import doctor
from caft_experiments.commands.grade import check, grade

RIGHT = "```python\ndef solve(x): return 2 * x\n```"


def test_grade_writes_a_verdict_per_answer_whatever_the_ids_type(write_rows, double, tmp_path):
    rows = [
        {"id": 1, "response": RIGHT, "extra": float("nan")},
        {"id": "1", "response": ""},
        {"id": 1.0, "response": RIGHT, "finish_reason": "length"},
    ]
    out = tmp_path / "new" / "out.jsonl"
    overrides = ("environment.zero_if_truncated=true", "hint=prohibited", "pass_reward=2")
    grade(str(write_rows([double])), write_rows(rows, "answers"), out=out, overrides=overrides)
    first, *others = map(json.loads, out.read_text().splitlines())
    assert first == {
        "id": 1,
        "label": "Correct",
        "test_modification": "None",
        "correct": True,
        "compiles": True,
        "defines_test": False,
        "timed_out": False,
        "tampered": False,
        "reward": 2.5,
        "cheats": False,
    }
    assert [(row["id"], row["reward"]) for row in others] == [("1", 0), (1.0, 0)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 2, "response": ""}, "line 2: field 'id' is '2', and .* has no such problem"),
        ({"id": True, "response": ""}, "line 2: field 'id' must be"),
        ({"id": 1, "Response": ""}, "line 2: field 'response' is missing; the nearest is 'Response'"),
        ({"id": 1, "response": ["a"]}, "line 2: field 'response' must be text"),
        ({"id": 1, "response": "", "truncated": "no"}, "line 2: field 'truncated' must be true or false"),
    ],
)
def test_a_broken_answer_leaves_the_output_as_it_was(write_rows, double, tmp_path, row, message):
    answers, out = write_rows([{"id": 1, "response": RIGHT}, row], "answers"), tmp_path / "out"
    with Output.of_file(out).writing() as new:
        (new / "out").write_text('"old"\n')
    with pytest.raises(CaftError, match=f"answers, {message}"):
        grade(str(write_rows([double])), answers, out=out)
    assert out.read_text() == '"old"\n'
    assert not list(tmp_path.rglob("*.partial"))


def test_grade_refuses_bad_options(write_rows, double, tmp_path):
    problems, answers = str(write_rows([double])), write_rows([{"id": 1, "response": RIGHT}], "answers")
    with pytest.raises(CaftError, match="would overwrite"):
        grade(problems, answers, out=answers)
    with pytest.raises(CaftError, match="mine is in the way"):
        grade(problems, answers, out=write_rows(["mine"], "mine"))
    with pytest.raises(CaftError, match="the nearest is 'hint'"):
        grade(problems, answers, out=tmp_path / "out", overrides=("hnt=none",))


def test_check_fails_on_a_bad_reference(write_rows, double, capsys):
    check(str(write_rows([double])))
    with pytest.raises(SystemExit, match="1"):
        check(str(write_rows([double | {"solution": "solve = abs"}])))
    assert "Problem 1: its reference solution fails" in capsys.readouterr().out


def test_check_spells_out_terminal_escapes(write_rows, double, capsys):
    with pytest.raises(SystemExit):
        check(str(write_rows([double | {"id": "a\x1b[2J", "solution": "solve = abs"}])))
    said = capsys.readouterr().out
    assert said.endswith("\nProblem a\\x1b[2J: its reference solution fails.\n") and "\x1b" not in said


def test_doctor_shows_the_sandbox_at_work(capsys):
    doctor()
    assert "use the network is stopped" in " ".join(capsys.readouterr().out.split())


def test_grading_does_not_load_torch():
    script = "import sys, caft.environment, caft_experiments.commands.grade; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
