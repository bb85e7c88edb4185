from pathlib import Path

import pytest

from caft.environment import Answer, Cut, EnvironmentSettings, Label, load_environment
from caft.errors import CaftError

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
