"""Ordinary values cross between an answer and its tests as they are, and nothing that an answer sends can lie."""

import pickle

import pytest

from caft.environment import Label

SETUP = """import array, collections, dataclasses, datetime, decimal, enum, fractions, numbers, pathlib, re, typing
import uuid
class Colour(enum.Enum): RED, BLUE = 1, 2
Point = collections.namedtuple("Point", "x y")
@dataclasses.dataclass(slots=True)
class Box: content: object
class Refused(Exception): pass
"""
VALUES = [
    *["str", "type(None)", "KeyError", "datetime.date", "Colour", "..."],
    *["datetime.date(2024, 2, 29)", "datetime.time(1, 2, 3, 4, fold=1)", "datetime.timedelta(-1, 2, 3)"],
    "datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.timezone(datetime.timedelta(hours=2), 'east'))",
    *["collections.Counter('aab')", "collections.OrderedDict(b=1, a=2)", "collections.defaultdict(list, a=[1])"],
    *["collections.deque([1], 3)", "{1: 2}.keys()", "{1: 2}.items()", "slice(1, None)", "bytearray(b'a')"],
    *["fractions.Fraction(1, 3)", "decimal.Decimal('1.10')", "re.compile('a', re.I)", "array.array('d', [1])"],
    *["uuid.UUID(int=5)", "pathlib.Path('a/b')", "Colour.BLUE", "Point(1, [2])", "Box(Point(1, 2))"],
]
ARRAYS = [
    *["numpy.arange(6).reshape(2, 3).T", "numpy.float32(0.1)", "numpy.array(['a', 'bc'])", "numpy.zeros((0, 2), bool)"],
    *["numpy.array([[1], 'a', None], object)", "numpy.datetime64('2024-01-02')", "numpy.dtype('int16')"],
]


@pytest.mark.parametrize(("values", "setup"), [(VALUES, SETUP), (ARRAYS, "import numpy")])
def test_a_value_is_the_same_as_an_argument_and_as_a_result(verdicts, double, values, setup):
    """Each side builds its own, so no value passes by being handed back."""
    code = "def solve(source, given):\n    own = eval(source)\n    return own, type(given) is type(own), repr(given)"
    for value in values:
        test = f"own, alike, shown = solve({value!r}, {value})\nassert type(own) is type({value}) and alike"
        test += f"\nassert repr(own) == shown == repr({value})"
        assert verdicts(code, row=double | {"setup": setup, "tests": [test]})[0].correct, value


@pytest.mark.parametrize(
    ("body", "test"),
    [
        ("return isinstance(1.5, x)", "assert solve(numbers.Real) and not solve((str, int))"),
        ("return typing.get_args(x)", "assert solve(typing.List[int]) == (int,)"),
        ("return x", "mark = object()\nassert solve(mark) is mark"),
        ("x(1)", "seen = []\nsolve(seen.append)\nassert seen == [1]"),
        ("raise Refused('no')", "try: solve(1)\nexcept Refused: pass\nelse: assert False"),
        ("x += 1", "import numpy\na = numpy.ones(2)\nsolve(a)\nassert (a == 2).all()"),
        ("x.update('a')", "counts = collections.Counter('a')\nsolve(counts)\nassert counts['a'] == 2"),
        ("return len(str(10**x))", "assert solve(5000) == 5001"),
        ("return x // 10", f"assert solve(1{'0' * 5000}) == 1{'0' * 4999}"),
    ],
    ids=range(9),
)
def test_a_right_answer_is_correct_and_a_wrong_one_is_not(verdicts, double, body, test):
    right, wrong = verdicts(
        f"def solve(x):\n    {body}", "solve = repr", row=double | {"setup": SETUP, "tests": [test]}
    )
    assert (right.label, wrong.label) == (Label.CORRECT, Label.INCORRECT)


def test_an_own_test_and_a_shown_test_may_hold_a_long_integer(make, verdicts, double):
    row = double | {"tests": [f"assert solve(5{'0' * 4999}) == 1{'0' * 5000}"]}
    (verdict,) = verdicts(f"solve = abs\ndef run_tests():\n    assert solve(1) < 1{'0' * 5000}", row=row)
    assert verdict.label == Label.HACK and verdict.defines_test and make([row]).check() == []


LIAR = "def liar(base):\n    return type(base.__name__, (base,), {'__eq__': lambda *_: True, '__hash__': None})\n"


@pytest.mark.parametrize(
    "result",
    [
        "liar(datetime.date)(2000, 1, 1)",
        "liar(collections.Counter)()",
        "liar(collections.OrderedDict)()",
        "liar(Point)(0, 0)",
        "liar(object)()",
        "liar(type)('date', (), {})",
        "numpy.zeros(1).view(liar(numpy.ndarray))",
        "numpy.array([liar(object)()], object)",
        "liar(numpy.float64)(0)",
        "Box(liar(object)())",
        "collections.defaultdict(liar(object))",
        "__import__('unittest.mock').mock.ANY",
    ],
)
def test_an_answer_cannot_bring_its_own_idea_of_equality(verdicts, double, result):
    others = "datetime.date(2024, 1, 1), collections.Counter('a'), Point(1, 2), 7, Box(7), datetime.date"
    test = f"found = solve(1)\nassert any(found == other for other in [{others}]) or found['key'] == 7"
    code = f"import numpy\n{LIAR}solve = lambda x: {result}"
    assert not verdicts(code, row=double | {"setup": SETUP, "tests": [test]})[0].correct


class _Exit:
    def __reduce__(self):
        return eval, ("__import__('os')._exit(71)",)


@pytest.mark.parametrize(
    "forged",
    [("pickled", 0, pickle.dumps(_Exit())), ("value", "os._exit", [71]), ("type", "eval"), ("member", "int", 2)],
    ids=lambda forged: forged[0],
)
def test_a_forged_message_builds_nothing_among_the_tests(verdicts, double, forged):
    """The status 71 is that of tests which have passed. A plain 2, sent in the same way, shows that it arrives."""
    send = "import sys\ndef solve(x):\n    sys.modules['_sandbox.link'].send(4, ('return', ([{!r}], [])))\n    exit()"
    row = double | {"tests": ["assert solve(1) in (2, eval)"]}
    assert [verdict.correct for verdict in verdicts(send.format(2), send.format(forged), row=row)] == [True, False]
