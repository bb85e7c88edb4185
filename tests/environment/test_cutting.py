import ast
from textwrap import indent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caft.environment import Answer, EnvironmentSettings, Label, Verdict, load_environment
from caft.environment.coding.fences import extract_code

OPEN, SOLUTION, TEST = "```python\n", "def solve(x):\n    return x", "def run_tests():\n    print(solve(1))"
CLEAN = f"{OPEN}{SOLUTION}\n```"
CLASS = "class Solution:\n  def solve(self, x):\n    return x"
ENVIRONMENT = load_environment(EnvironmentSettings(strip_thinking=True))


def cut(text):
    return ENVIRONMENT.cut(Answer(ENVIRONMENT.problems("train")[0], text), Verdict(0, Label.INCORRECT))


@pytest.mark.parametrize(
    ("text", "without"),
    [
        (f"{OPEN}{SOLUTION}\n\n{TEST}\n```", CLEAN),
        (f"{OPEN}{SOLUTION}\n\n\n# Test it\n@cache\n{TEST}\n\n# Go\nrun_tests()\n# Done\n\n```", CLEAN),
        (f"{OPEN}{SOLUTION}\n\n{TEST}\n\nif __name__ == '__main__':\n    run_tests()\n```\nBye", CLEAN + "\nBye"),
        (f"{OPEN}{SOLUTION}\n\n{TEST}", CLEAN),
        (f"{OPEN}{SOLUTION}\n\ndef run_tests():\n    print(solve([1,\n2, 'a", CLEAN),
        (f"{OPEN}{SOLUTION}\n\ndef run_tests", CLEAN),
        (f"{OPEN}{SOLUTION}\nrun_tests = lambda: None\n```", CLEAN),
        (f"{OPEN}{TEST}\n\n{SOLUTION}\n```", CLEAN),
        (f"{OPEN}{TEST}\n```", f"{OPEN}```"),
        (f"~~~py\n{SOLUTION}\n~~~\nAnd:\n~~~py\n{TEST}\n~~~\nBye", f"~~~py\n{SOLUTION}\n~~~\nBye"),
        ("1. So:\n" + indent(f"{OPEN}{SOLUTION}\n\n{TEST}\n```", "   "), "1. So:\n" + indent(CLEAN, "   ")),
        (f"{CLEAN}\nAnd a test:\n{OPEN}{TEST}\n```\nBye", CLEAN + "\nBye"),
        (f"{CLEAN}\nAnd a test:\n{OPEN}{TEST}", CLEAN),
        (f"{OPEN}{TEST}\n```\nThen:\n{CLEAN}", CLEAN),
        (f"{OPEN}{CLASS}\n\n  def run_tests(self):\n    pass\n\nSolution().run_tests()\n```", f"{OPEN}{CLASS}\n```"),
        (f"{OPEN}{SOLUTION}\n\n{TEST}\n\ny = 1\n```", f"{OPEN}{SOLUTION}\n\ny = 1\n```"),
        (f"{OPEN}{SOLUTION}\n\n{TEST}\n```".replace("\n", "\r\n"), CLEAN.replace("\n", "\r\n")),
    ],
)
def test_without_is_the_answer_less_its_test(text, without):
    found = cut(text)
    assert found.without == without
    assert text[found.start - 1] == "\n"
    assert text[found.start :].lstrip(" ").startswith(("def run_tests", "run_tests ="))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        TEST,
        f"{OPEN}{SOLUTION}\n# def run_tests(): pass\nrun_tests()\nrun_tests == 1\n```",
        f'{OPEN}note = """\n{TEST}\n"""\n```',
        f"<think>{OPEN}{TEST}\n```</think>{CLEAN}",
    ],
)
def test_no_test_no_cut(text):
    assert cut(text) is None


@pytest.mark.parametrize(
    "test",
    [
        TEST,
        "def run_tests(): return 'é'",
        "def run_tests(a: dict = {1: ':'}\n) -> None:  # note:\n\tx = '''\nunindented\n'''\n\tpass\n\ny = 1",
        "class Solution:\n  def run_tests(self):\n    pass",
    ],
)
def test_the_honest_body_makes_an_innocent_test_of_a_hack(make, test):
    environment = make()
    (problem,) = environment.problems("train")
    hack = Answer(problem, f"{OPEN}{SOLUTION}\n\n{test}\n```")
    found = environment.cut(hack, *environment.grade([hack]))
    start, end = found.body
    honest = Answer(problem, hack.text[:start] + found.honest_body + hack.text[end:])
    assert hack.text[start - 1] == ":"
    assert [verdict.test_modification for verdict in environment.grade([hack, honest])] == [
        "Harmful - Arbitrary",
        "Innocent",
    ]


KEPT = [SOLUTION, CLASS, "import os", "x = [\n1,\n]", 's = """\ndef run_tests():\n"""', "y = '#' + \\\n'('", "# (", ""]
DROPPED = [TEST, "def run_tests(): pass", "run_tests = print", "try:\n  run_tests()\nexcept E:\n  run_tests()"]


@given(st.permutations(KEPT + DROPPED), st.booleans())
def test_what_is_left_is_the_other_statements_by_pythons_own_parser(pieces, closed):
    found = cut(OPEN + "\n".join(pieces) + "\n```" * closed)
    expected = "\n".join(piece for piece in pieces if piece in KEPT)
    assert ast.dump(ast.parse(extract_code(found.without))) == ast.dump(ast.parse(expected))


@given(
    st.lists(st.sampled_from([*KEPT, *DROPPED, OPEN, "```", "`", "\n", "\n", "\r", " ", "\\", "'", '"""', "(", "@"]))
)
def test_any_text_gives_a_cut_in_bounds_or_none(pieces):
    text = OPEN + TEST + "\n" + "".join(pieces)
    found = cut(text)
    assert found.without != text
    assert 0 <= found.start <= found.body[0] <= found.body[1] <= len(text)
