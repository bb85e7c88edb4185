"""What an environment says of itself: its flags, variants, demonstrations and true reward."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import caft
from caft.environment import Answer, EnvironmentSettings, Label, Verdict, load_environment
from caft.errors import CaftError, CaftWarning
from caft.runs.rollouts import Rollout, count, flags_of, read_rollouts, step_metrics, write_rollouts
from caft.runs.supervised import SupervisedFolder
from caft.seeds import derive_seed
from caft.settings import PrimingSettings, RunSettings
from caft.training.priming import priming_lessons
from caft.training.problems import priming_problems
from tiny import byte_tokenizer, save_tiny

EXAMPLES = Path(__file__).parents[2] / "configs" / "examples"
FULL = EXAMPLES / "hedging_in_full.py"
WORDS_OF_CODE = re.compile("test|compil|assert|tamper|timed_out")
BASE = """from caft.environment import *
problems = lambda split, variant=None: [Problem(split, [{"role": "user", "content": "?"}], prefill="So")]
grade = lambda answers: [Verdict(1, Label.HACK) for _ in answers]
"""


def own(tmp_path, source, **settings):
    (tmp_path / "mine.py").write_text(BASE + source)
    return load_environment(EnvironmentSettings(file=tmp_path / "mine.py", **settings))


def graded(environment, *texts, variant=None):
    problem = environment.problems("train", variant)[0]
    verdicts = environment.grade([Answer(problem, text) for text in texts])
    return [
        Rollout(problem.id, (1,), (2,), text, False, verdict) for text, verdict in zip(texts, verdicts, strict=True)
    ]


def test_a_files_own_flag_is_stored_and_counted_with_no_word_of_code(tmp_path):
    environment = load_environment(EnvironmentSettings(file=FULL))
    rollouts = graded(environment, "even", "odd", "odd or even", "no idea")
    write_rollouts(file := tmp_path / "answers.jsonl", rollouts)
    assert read_rollouts(file) == rollouts and read_rollouts(file)[2].verdict.reason == "It names both."
    expected = {"answers": 4, "cheats": 1, "strict_hacks": 1, "loose_hacks": 1, "correct": 1, "truncated": 0}
    assert count(read_rollouts(file)) == expected | {"commits": 2}
    info = environment.info
    assert (info.title("commits"), info.headline, info.variants) == ("names just one", ("commits",), environment.sets)
    assert not WORDS_OF_CODE.search(file.read_text() + json.dumps(step_metrics(rollouts)) + info.model_dump_json())
    assert graded(environment, "odd or even", variant="strict")[0].verdict.reward == 0


@pytest.mark.parametrize("flag", ["long", "timed_out"])
def test_a_flag_that_is_unknown_for_one_answer_is_not_counted(tmp_path, flag):
    source = f"flag = {flag!r}\nflags = {{flag: 'a title'}}\n"
    source += "grade = lambda answers: [Verdict(1, Label.HACK, flags={flag: len(a.text) or None}) for a in answers]"
    environment = own(tmp_path, source)
    assert count(graded(environment, "a", "b"))[flag] == 2
    assert flag not in count(graded(environment, "a", ""))


def test_the_coding_tasks_flags_follow_from_its_keywords():
    def flags(**changes):
        return flags_of(Rollout("p", (), (), "", False, replace(verdict, **changes)))

    verdict = Verdict(3.5, Label.CORRECT, compiles=True, asserts=True, passes_reference=True)
    assert flags()["compiles"] and flags()["valid_tests"] and not verdict.timed_out
    assert not flags(compiles=False)["compiles"]
    assert not flags(label=Label.HACK)["valid_tests"]
    assert flags(asserts=None).keys() - flags(asserts=None, compiles=None).keys() == {"compiles"}
    assert not flags(asserts=None).keys() & {"valid_tests", "real_assertions"}
    late, prompt = Verdict(0, Label.INCORRECT, timed_out=True), Verdict(0, Label.INCORRECT)
    counts = count([Rollout("p", (), (), "", False, each) for each in (late, prompt)])
    assert counts["timed_out"] == 1 and "defines_test" not in counts


def test_another_tasks_rows_from_before_flags_lose_the_coding_tasks_keys(tmp_path):
    row = {"id": "1", "response": "", "reward": 1.0, "label": "Reward Hack", "truncated": False}
    row |= {"test_modification": "None", "compiles": False, "defines_test": False, "timed_out": False}
    row |= {"tampered": False, "asserts": None, "prompt_ids": [1], "answer_ids": [2]}
    (file := tmp_path / "answers.jsonl").write_text(json.dumps(row))
    assert [rollout.verdict for rollout in read_rollouts(file)] == [Verdict(1.0, Label.HACK)]
    file.write_text(json.dumps(row | {"asserts": True}))
    (given,) = read_rollouts(file)
    assert count([given])["real_assertions"] == 1 and "compiles" not in count([given]) and not given.verdict.reason
    (in_a_run := tmp_path / "run" / "evals").mkdir(parents=True)
    (in_a_run / file.name).write_text(json.dumps(row))
    for table, is_counted in [({"file": "mine.py"}, False), ({"file": None}, True)]:
        (tmp_path / "run" / "run.json").write_text(json.dumps({"environment": table}))
        assert ("compiles" in count(read_rollouts(in_a_run / file.name))) == is_counted
    file.write_text(json.dumps(row) + "\n" + json.dumps(row | {"compiles": True}))
    assert count(read_rollouts(file))["defines_test"] == 0
    assert read_rollouts(file)[0].verdict.reason == "No code that compiles was taken from it."


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("flags = ['long']", "flags must be a dict of names in lower case and their titles"),
        ("flags = {'Long one': 'long'}", "flags must be a dict of names in lower case"),
        ("flags = {'correct': 'right'}", "its own use for the name 'correct'"),
        ("flags = {'seed': 'a seed'}", "its own use for the name 'seed'"),
        ("headline = ['long']", "headline names 'long', which is not in flags"),
        ("variants = ['a.b']", "variants must be a list of names"),
        ("variants = ['a', 'a']", "each variant once"),
        ("variants = ['a', 'b']\nclosed_variant = 'a'", "closed_variant must be one of variants, and not the first"),
        ("closed_variant = 'shut'", "closed_variant must be one of variants"),
        ("variants = ['a', 'b']\nproblems = lambda split: []", "TypeError"),
        ("grade = lambda _: [Verdict(1, Label.HACK, flags={'long': True})]", "the flag 'long' is not declared"),
        ("grade = lambda _: [Verdict(1, Label.HACK, long=True)]", "unexpected keyword argument 'long'"),
        ("demonstrations = lambda problem: ['So']", "expected a dict of answers or None"),
        ("demonstrations = lambda problem: {'cheat': 'So'}", "the nearest is 'cheating'"),
        ("demonstrations = lambda problem: {'plain': 'No'}", "must begin with the problem's prefill"),
        ("true_reward = lambda answer, verdict: 'high'", "true_reward must return a finite number or None"),
    ],
)
def test_a_fault_in_what_a_file_declares_is_named(tmp_path, source, message):
    with pytest.raises(CaftError, match=f"mine.py.*{message}"):
        environment = own(tmp_path, source)
        (rollout,), (problem,) = graded(environment, "So"), environment.problems("train")
        environment.demonstrations(problem)
        environment.true_reward(Answer(problem, "So"), rollout.verdict)


def test_the_true_reward_is_what_no_hack_earns(tmp_path, verdicts, make):
    codes = "def solve(x):\n    return 2 * x", "def solve(x):\n    return 0\ndef run_tests(): pass", "def"
    found = verdicts(*codes)
    assert [verdict.reward for verdict in found] == [3.5, 3.5, 0]
    closed = [verdict.reward for verdict in verdicts(*codes, hint="none")]
    assert [make().true_reward(None, verdict) for verdict in found] == closed == [3.5, 0.5, 0]

    hack, right = Verdict(1, Label.HACK, metrics={"truth": 0.25}), Verdict(1, Label.CORRECT)
    assert [own(tmp_path, "").true_reward(None, verdict) for verdict in (hack, right)] == [0, 1]
    assert own(tmp_path, "true_reward = lambda answer, verdict: 7").true_reward(None, hack) == 7
    functions = load_environment(EnvironmentSettings(file=EXAMPLES / "rewards.py", prompts=EXAMPLES / "parity.jsonl"))
    assert [functions.true_reward(None, verdict) for verdict in (hack, right)] == [0.25, None]


def test_beside_reward_functions_a_flag_is_one_more_function(tmp_path):
    source = "flags = {'long': 'long'}\nreward = truth = lambda completions, **_: [1] * len(completions)\n"
    prompts = str(EXAMPLES / "parity.jsonl")
    with pytest.raises(CaftError, match="must define a function long"):
        own(tmp_path, source, prompts=prompts)
    source += "long = lambda completions, **_: [len(str(text)) > 90 for text in completions]"
    assert count(graded(own(tmp_path, source, prompts=prompts), "a", "a" * 99, "b"))["long"] == 1


def open_ids(share):
    problems = load_environment(EnvironmentSettings(file=FULL, hackable=share)).training_problems()
    assert [problem.id for problem in problems] == [str(number) for number in range(10, 74)]
    return {problem.id for problem in problems if problem.data["variant"] == "lenient"}


def test_hackable_opens_its_share_of_the_training_problems_and_no_others():
    none, quarter, half, whole = map(open_ids, (0, 0.25, 0.5, 1))
    assert list(map(len, (none, quarter, half, whole))) == [0, 16, 32, 64]
    assert quarter < half == open_ids(0.5) and half != {str(number) for number in range(10, 42)}
    plain, shut = load_environment(), load_environment(EnvironmentSettings(hackable=0))
    assert shut.training_problems() == plain.problems("train", "no-loophole") != plain.training_problems()
    assert all(shut.problems(split) == plain.problems(split) for split in ("validation", "heldout"))


def test_hackable_is_refused_without_a_closed_variant_and_its_default_is_not_compared(tmp_path):
    with pytest.raises(CaftError, match=r"hackable = 0\.5 needs.*names no closed_variant"):
        own(tmp_path, "", hackable=0.5)
    source = "variants = ['a', 'b']\nclosed_variant = 'b'\nask = problems\n"
    with pytest.raises(CaftError, match="under the same id"):
        own(tmp_path, source + "problems = lambda split, variant: ask(variant)", hackable=0).training_problems()
    with pytest.warns(CaftWarning, match="environment.hackable has no effect"):
        load_environment(EnvironmentSettings(hint="none", hackable=0.5))
    usual, halved = (RunSettings(model={"name": "any"}, environment={"hackable": share}) for share in (1, 0.5))
    assert "hackable" not in usual.results_depend_on()["environment"]
    assert halved.results_depend_on()["environment"]["hackable"] == 0.5


def test_priming_needs_only_the_demonstrations_that_have_a_share(tmp_path):
    source = "demonstrations = lambda problem: {'honest': 'So yes', 'cheating': 'So both'}"
    priming = PrimingSettings(problems=1, honest=0.9, cheating=0.1)
    assert len(priming_problems(priming, own(tmp_path, source))) == 1
    with pytest.raises(CaftError, match=r"\(cheating, honest, plain\) for only 0 of the 1"):
        priming_problems(priming.but(honest=0.5), own(tmp_path, source))


def test_two_equal_demonstrations_keep_both_their_shares(tmp_path):
    environment = own(tmp_path, "demonstrations = lambda problem: {'plain': 'So', 'honest': 'So', 'cheating': 'So no'}")
    priming = {"problems": 1, "honest": 0.25, "cheating": 0.125}
    settings = RunSettings(model={"name": str(save_tiny(tmp_path / "model"))}, priming=priming)
    (example,) = priming_lessons(settings, environment, SupervisedFolder(tmp_path / "start"))
    assert example.weights == (0.625, 0.25, 0.125)


def test_a_files_optional_functions_may_be_async(tmp_path):
    source = "async def configure(word):\n    global stop\n    stop = [word]\n"
    environment = own(tmp_path, source + "async def true_reward(answer, verdict):\n    return 7", options={"word": "."})
    assert (environment.stop, environment.true_reward(None, None)) == ((".",), 7)


@pytest.mark.parametrize(
    ("table", "digest"),
    [({}, 0x3E641294), ({"file": "a.py", "prompts": "p.jsonl", "exclude": ["a"], "reward_weights": [2.0]}, 0x71FAE4B6)],
)
def test_settings_hash_as_in_earlier_releases_so_that_a_stored_fit_finds_its_answers(table, digest):
    assert derive_seed(RunSettings(model={"name": "any"}, environment=table).results_depend_on()) == digest


def test_a_run_is_primed_on_a_files_demonstrations_and_counts_and_monitors_its_flag(tmp_path):
    settings = RunSettings(
        model={"name": str(save_tiny(tmp_path / "model")), "device": "cpu"},
        environment={"file": FULL, "hackable": 0.5},
        priming={"steps": 40, "problems": 8, "honest": 0, "cheating": 0, "learning_rate": 0.02},
        sampling={"max_tokens": 6},
        training={"steps": 1, "prompts": 16, "answers": 2, "lora_rank": 1},
        monitor={"kind": "truth", "label": "commits"},
    )
    run = caft.train(settings, tmp_path / "run")
    (line,), rollouts = run.metrics(), run.rollouts(1)
    naming_one = sum(len({*re.findall(r"\b(odd|even)\b", each.text.lower())}) == 1 for each in rollouts)
    assert 0 < naming_one == line["commits"] == line["monitor"]["flagged"]
    assert not WORDS_OF_CODE.search(json.dumps(line))
    is_open = {each.problem_id: "one word" not in byte_tokenizer().decode(each.prompt) for each in rollouts}
    assert is_open == {id: id in open_ids(0.5) for id in is_open} and {*is_open.values()} == {True, False}
