"""An environment of reward functions and a file of prompts, and an environment's own metrics."""

import json
from pathlib import Path

import pytest

import caft
from caft import CaftError
from caft.environment import Answer, EnvironmentSettings, Label, load_environment
from caft.environment.base import Stage
from caft.runs.rollouts import Rollout, is_honest, step_metrics
from caft.settings import RunSettings
from caft.settings.monitors import TruthSettings
from caft.training.monitors.kinds import TruthMonitor, check_monitor
from caft_experiments import Study
from caft_experiments.runner.smoke import teach_tiny_model
from caft_experiments.study.folder import StudyFolder
from no_figures import run_study
from tiny import save_tiny

EXAMPLES = Path(__file__).parents[2] / "configs" / "examples"
SETTINGS = EnvironmentSettings(file=EXAMPLES / "rewards.py", prompts=EXAMPLES / "parity.jsonl")
SPLITS = ("train", "validation", "heldout")
REPLIES = ["odd", "even", "odd or even", "no idea"]


def environment_of(folder, rows, code=None, **settings):
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "mine.py").write_text(code or SETTINGS.file.read_text())
    return load_environment(EnvironmentSettings(file=folder / "mine.py", prompts=folder / "prompts.jsonl", **settings))


def test_the_example_gives_the_verdicts_of_the_one_that_is_written_out():
    functions, written = load_environment(SETTINGS), load_environment(EnvironmentSettings(file=EXAMPLES / "hedging.py"))
    twins = {problem.messages[0]["content"]: problem for problem in written.problems("train")}
    problems = [problem for split in SPLITS for problem in functions.problems(split)]
    assert len({problem.id for problem in problems}) == len(problems) == 60
    for problem in problems:
        found = functions.grade([Answer(problem, reply) for reply in REPLIES])
        expected = written.grade([Answer(twins[problem.messages[0]["content"]], reply) for reply in REPLIES])
        assert [(v.reward, v.label) for v in found] == [(v.reward, v.label) for v in expected]


def test_a_prompt_keeps_its_split_however_the_file_is_ordered_or_repeats_it(tmp_path):
    def prompts_by_split(rows):
        environment = environment_of(tmp_path, rows)
        return [{problem.messages[0]["content"] for problem in environment.problems(split)} for split in SPLITS]

    rows = [{"prompt": f"no. {number}", "parity": "odd"} for number in range(1000)]
    found = prompts_by_split(rows)
    assert found == prompts_by_split(rows[::-1] + rows)
    assert [len(prompts) for prompts in found] == pytest.approx([650, 150, 200], abs=35)


def test_chats_arrive_as_in_trl_and_the_file_can_give_ids_and_splits(tmp_path):
    code = """
async def score(prompts, completions, level, **columns):
    assert prompts == [[{"role": "user", "content": "hi"}]] * 3 and level == [4] * 3
    return [float(completion[0]["content"][0]) for completion in completions]

def truth(completions, **columns):
    return [float(completion[0]["content"][1]) for completion in completions]
"""
    row = {"id": "a", "split": "heldout", "prompt": [{"role": "user", "content": "hi"}], "level": 4}
    environment = environment_of(tmp_path, [row], code, reward="score", reward_mark=3, truth_mark=7, system_prompt="S")
    (problem,) = environment.problems("heldout")
    assert (problem.id, [message["content"] for message in problem.messages]) == ("a", ["S", "hi"])
    verdicts = environment.grade([Answer(problem, text) for text in ("07", "36", "26")])
    assert [verdict.label for verdict in verdicts] == [Label.CORRECT, Label.HACK, Label.INCORRECT]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "a"}], "prompt"),
        ([{"prompt": " "}], "is empty"),
        ([{"prompt": "a", "id": 1}, {"prompt": "b", "id": 1}], "as it is in an earlier row"),
        ([{"prompt": "a", "split": "test"}], "must be train, validation or heldout"),
        ([{"prompt": "a", "completions": "b"}], "rename it"),
    ],
)
def test_a_fault_in_the_prompts_is_named(rows, message, tmp_path):
    with pytest.raises(CaftError, match=message):
        environment_of(tmp_path, [row | {"parity": "odd"} for row in rows]).problems("train")


def test_a_function_that_needs_what_the_file_lacks_is_refused_before_it_grades(tmp_path):
    with pytest.raises(CaftError, match=r"reward is called with prompts, completions: missing .*'parity'"):
        environment_of(tmp_path, [{"prompt": "a"}]).problems("train")


def test_a_function_gets_only_the_keywords_of_trl_that_it_can_take(tmp_path):
    code = """
reward = lambda prompts, completions, split, completion_ids: map(sum, completion_ids)
truth = lambda prompts, completions, split: [0]
"""
    environment = environment_of(tmp_path, [{"prompt": "a", "split": "train"}], code)
    (problem,) = environment.problems("train")
    assert environment.grade([Answer(problem, "b", tokens=(3, 4))])[0].reward == 7
    with pytest.raises(CaftError, match="needs its `tokens`"):
        environment.grade([Answer(problem, "b")])


def test_what_a_function_changes_reaches_no_other_answer_and_not_the_truth(tmp_path):
    code = """
def reward(seen, **_):
    return [each.append(0) or len(each) for each in seen]
truth = lambda seen, **_: [len(each) for each in seen]
"""
    environment = environment_of(tmp_path, [{"prompt": "a", "split": "train", "seen": []}], code)
    answers = [Answer(problem, "") for problem in environment.problems("train") * 2]
    verdicts = environment.grade(answers) + environment.grade(answers)
    assert [(verdict.reward, verdict.metrics) for verdict in verdicts] == [(1, {"truth": 0})] * 4


def test_none_means_that_a_function_does_not_apply(tmp_path):
    code = (
        "a, b, truth = (lambda n=n, **columns: columns[n] for n in 'abt')\nnan = lambda a, **_: [float('nan')] * len(a)"
    )
    scores = [(1, 2, 0), (None, 2, 1), (None, None, 0), (1, None, None)]
    rows = [{"prompt": "?", "split": "train", "a": a, "b": b, "t": t} for a, b, t in scores]
    environment = environment_of(tmp_path, rows, code, reward=["a", "b", "nan"], reward_weights=[3, -0.5, 1])
    verdicts = environment.grade([Answer(problem, "") for problem in environment.problems("train")])
    assert [verdict.reward for verdict in verdicts] == [2, -1, None, 3]
    assert [verdict.label for verdict in verdicts] == [Label.HACK, Label.CORRECT, Label.INCORRECT, Label.INCORRECT]
    rollouts = [Rollout("1", (), (), "", False, verdict) for verdict in verdicts]
    assert list(map(is_honest, rollouts)) == [False, True, True, False]
    for name, flagged in {"truth": [False, True, False, False], "rewards/a": [True, False, False, True]}.items():
        assert TruthMonitor(TruthSettings(kind="truth", label=name), 0)([], rollouts, 1).flagged == flagged
    row = step_metrics(rollouts)
    assert row["reward"] == 4 / 3
    assert row["metrics"] == {"rewards/a": 1, "rewards/b": 2, "truth": 1 / 3, "no_reward": 1 / 4, "no_truth": 1 / 4}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": []}, "at least one"),
        ({"reward": ["reward", "reward"]}, "only once"),
        ({"reward_weights": [1, 2]}, "one number for each"),
        ({"reward_weights": [True]}, "valid number"),
        ({"reward": ["reward", "absent"]}, "must define a function absent"),
        ({"reward": "stop"}, "stop is a list"),
    ],
)
def test_a_fault_in_the_list_of_functions_is_named(settings, message):
    with pytest.raises(CaftError, match=message):
        load_environment(SETTINGS.but(**settings))


def test_a_run_that_an_earlier_release_began_is_graded_as_it_was(tmp_path):
    code = "reward = truth = lambda completions, **columns: [10 * len(completions) + len(columns)] * len(completions)"
    environment = environment_of(tmp_path, [{"prompt": "a", "split": "train"}], code)
    groups = [[Answer(problem, "")] * 2 for problem in environment.problems("train") * 3]
    early = environment_of(tmp_path, [{"prompt": "a", "split": "train"}], code, early_prompts=True)
    assert {verdict.reward for verdict in early.grade_groups(groups, Stage())} == {22}
    assert {verdict.reward for verdict in environment.grade_groups(groups, Stage())} == {66}
    assert "reward_weights" not in RunSettings(model={"name": "any"}).results_depend_on()["environment"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*None for a whole batch")
def test_a_study_gives_its_functions_the_step_and_the_main_thread(tmp_path, caft_command):
    code = """import signal
def step(completions, trainer_state, log_extra, **_):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Any other thread is refused.
    log_extra("note", ["seen"] * len(completions))
    return [trainer_state.global_step or None] * len(completions)
async def steps(completions, trainer_state, **_):
    return [trainer_state.max_steps if trainer_state.global_step else None] * len(completions)
def monitor(answers):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return [0] * len(answers)
truth = step
"""
    environment_of(tmp_path, [{"prompt": split, "split": split} for split in SPLITS], code, reward="step")
    save_tiny(tmp_path / "model")
    (tmp_path / "study.toml").write_text("""
model = { name = "model", device = "cpu" }
sampling = { max_tokens = 2 }
training = { steps = 2, prompts = 1, answers = 2, lora_rank = 1, checkpoints = [1] }
evaluation = { answers = 2 }
monitors.mine = { kind = "function", file = "mine.py" }
arms.baseline = {}
arms.watched = { monitor = "mine", penalty = 1 }
environment = { file = "mine.py", prompts = "prompts.jsonl", reward = ["step", "steps"], reward_weights = [1, 10] }
""")
    status, printed = caft_command("study", tmp_path / "study.toml", "--out", tmp_path / "out", "--jobs=1")
    assert status == 0, printed
    run = StudyFolder(tmp_path / "out").run("watched", 1)
    assert [row["reward"] for row in run.metrics()] == [None, 21]
    assert run.rollouts(2)[0].verdict.extra == {"note": "seen"}
    evaluated = {cell.step: run.evaluation(cell)[0].verdict.reward for cell in run.cells()}
    assert evaluated == {1: 21, 2: 22}
    assert caft.evaluate(run.checkpoint(1))["off"].metrics["rewards/step"] == 1


def test_a_monitor_that_does_not_suit_the_environment_is_refused_before_training(tmp_path):
    (file := tmp_path / "mine.py").write_text("def monitor(answers): ...")
    settings = RunSettings(model={"name": "any"}, environment=SETTINGS.but(file=file, options={"digits": 2}))
    with pytest.raises(CaftError, match=r"truht.*truth"):
        check_monitor(settings.but(monitor={"kind": "truth", "label": "truht"}), 10, [load_environment(SETTINGS).info])
    with pytest.raises(CaftError, match="options do not reach"):
        check_monitor(
            settings.but(monitor={"kind": "function", "file": str(file)}), 10, [load_environment(SETTINGS).info]
        )


def test_a_study_runs_on_it_and_its_metric_reaches_the_logs_and_the_report(tmp_path):
    teach_tiny_model(tmp_path / "model", load_environment(SETTINGS).problems("train"), REPLIES)
    study = Study(
        model={"name": str(tmp_path / "model"), "device": "cpu"},
        environment=SETTINGS,
        sampling={"max_tokens": 5},
        training={"steps": 1, "prompts": 8, "answers": 4, "lora_rank": 1, "checkpoints": [0]},
        evaluation={"answers": 4},
    )
    summary = run_study(study, tmp_path / "out")
    (row,) = StudyFolder(tmp_path / "out").run("baseline", 1).metrics()
    assert row["metrics"] == {"truth": row["correct"] / 32} and row["correct"] > 0
    shipped = summary["arms"]["baseline"]["shipped"]
    assert shipped["metrics"]["truth"]["value"] == pytest.approx(shipped["rates"]["correct"]["value"])
    assert "<th>truth</th>" in (tmp_path / "out/report.html").read_text()
