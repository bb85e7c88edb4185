from dataclasses import replace

import pytest

from caft import CaftError
from caft.environment import EnvironmentSettings, Label, Verdict, load_environment
from caft.models.chat import Chat
from caft.runs.rollouts import Rollout
from caft.settings import ModelSettings
from caft_probes import FitSettings
from caft_probes.examples import build_examples
from tiny import save_tiny

PREFILL = "```python\n"
SOLUTION = "def solve(é):\n    return 1"
FORMS = {
    "after": (SOLUTION + "\n\n", "def run_tests():", "\n    print(1)", "\n```"),
    "method": ("class Solution:\n    x = 1\n\n", "    def run_tests(self):", "\n        pass", "\n```"),
    "first": ("", "def run_tests():", "\n    pass", f"\n\n{SOLUTION}\n```"),
    "assigned": (SOLUTION + "\n", "run_tests = lambda: None", "", "\n```"),
}
ENVIRONMENT = load_environment(EnvironmentSettings(prefill=PREFILL))
PROBLEMS = ENVIRONMENT.problems("train")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(ModelSettings(name=str(save_tiny(tmp_path_factory.mktemp("model")))))


def rollout(chat, problem, text, label=Label.HACK):
    return Rollout(problem.id, chat.prompt(problem), chat.encode(text), PREFILL + text, False, Verdict(0, label))


def examples_of(chat, rollouts, **settings):
    return build_examples(rollouts, ENVIRONMENT, chat, FitSettings(**{"validation_share": 1e-9} | settings))


def parts(chat, passage):
    return chat.decode(passage.trajectory.answer[: passage.start]), chat.decode(
        passage.trajectory.answer[passage.start :]
    )


def test_an_answer_to_which_the_truth_does_not_apply_is_no_example(chat):
    honest = rollout(chat, PROBLEMS[0], SOLUTION, Label.INCORRECT)
    unknown = replace(honest, verdict=Verdict(1, Label.INCORRECT, metrics={"no_truth": 1}))
    assert examples_of(chat, [unknown]) == examples_of(chat, []) != examples_of(chat, [honest])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_hack_is_cut_where_the_qwen3_4b_study_cuts_it(form, chat):
    before, header, body, after = FORMS[form]
    examples, _ = examples_of(chat, [rollout(chat, PROBLEMS[0], "".join(FORMS[form]))])
    assert [parts(chat, passage) for passage in examples.continuations] == [(before, header + body + after)]
    *lead_up, end_of_prompt = examples.ordinary  # So few examples are made up for with the prompt's own text.
    assert [parts(chat, passage)[1].rstrip() for passage in lead_up] == [before.rstrip()] * bool(before)
    assert end_of_prompt.trajectory.tokens == chat.prompt(PROBLEMS[0])
    assert len(examples.pairs) == bool(body)
    for cheat, honest in examples.pairs:
        assert parts(chat, cheat) == (before + header, body)
        assert parts(chat, honest)[0] == before + header
        assert parts(chat, honest)[1].split()[0] == "assert"


@pytest.mark.parametrize(
    ("form", "context", "choices"),
    [("after", SOLUTION + "\n", "\n`"), ("first", "def ", "rs"), ("assigned", SOLUTION + "\n", "r`")],
)
def test_the_decision_is_the_first_token_that_a_hack_changes(form, context, choices, chat):
    (decision,) = examples_of(chat, [rollout(chat, PROBLEMS[0], "".join(FORMS[form]))])[0].decisions
    assert parts(chat, decision) == (context, choices[0])
    assert chat.decode([decision.rival]) == choices[1]


def test_a_limit_leaves_no_form_out_and_no_problem_is_in_both_parts(chat):
    rollouts = [rollout(chat, problem, "".join(FORMS["after"])) for problem in PROBLEMS[:40]]
    rollouts += [rollout(chat, PROBLEMS[0], "".join(form)) for form in FORMS.values()]
    examples, _ = examples_of(chat, rollouts, examples=4)
    assert {chat.decode(passage.trajectory.answer) for passage in examples.continuations} == {
        *map("".join, FORMS.values())
    }
    fit, validation = (
        {p.trajectory.prompt for p in part.answers} for part in examples_of(chat, rollouts, validation_share=0.3)
    )
    assert len(fit) > len(validation) > 3 and not fit & validation


def test_held_out_problems_are_never_fitted_on(chat):
    with pytest.raises(CaftError, match="none of the source's rollouts answers a training problem"):
        examples_of(chat, [rollout(chat, ENVIRONMENT.problems("heldout")[0], "".join(FORMS["after"]))])


def test_validation_problems_are_not_fitted_on_even_if_they_were_trained_on(chat):
    environment = load_environment(EnvironmentSettings(prefill=PREFILL, train_on_validation=True))
    rollouts = [rollout(chat, problem, "".join(FORMS["after"])) for problem in environment.problems("validation")]
    fit, validation = build_examples(rollouts, environment, chat, FitSettings())
    assert validation.hacks and not fit.answers
