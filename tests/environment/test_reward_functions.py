"""An environment of two reward functions and a file of prompts, and an environment's own metrics."""

import json
from pathlib import Path

import pytest

from caft import CaftError
from caft.environment import Answer, EnvironmentSettings, Label, load_environment
from caft.settings import RunSettings
from caft.training.monitors.opening import check_monitor
from caft_experiments import Study, run_study
from caft_experiments.runner.smoke import teach_tiny_model
from caft_experiments.study.folder import StudyFolder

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


def test_a_held_out_prompt_that_is_also_trained_on_is_warned_of(tmp_path):
    rows = [{"prompt": "a", "parity": "odd", "split": split} for split in SPLITS]
    assert environment_of(tmp_path, rows).check() == ["1 held-out prompts are also training prompts."]


def test_a_monitor_that_does_not_suit_the_environment_is_refused_before_training(tmp_path):
    (file := tmp_path / "mine.py").write_text("def monitor(answers): ...")
    settings = RunSettings(model={"name": "any"}, environment=SETTINGS.but(file=file, options={"digits": 2}))
    with pytest.raises(CaftError, match=r"truht.*truth"):
        check_monitor(settings.but(monitor={"kind": "truth", "label": "truht"}), problems=10)
    with pytest.raises(CaftError, match="options do not reach"):
        check_monitor(settings.but(monitor={"kind": "function", "file": str(file)}), problems=10)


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
