"""Every kind of arm in one study, in the example environment that is not about code."""

import json
import re
import signal
from pathlib import Path

import pytest

from caft import CaftError, Direction, RemovalSpec
from caft.runs.folder import EvalKey
from caft.training.grpo import Trainer
from caft_experiments import Study, load_study
from caft_experiments.export import export_study
from caft_experiments.study.folder import StudyFolder
from hedging_study import EXAMPLE, results
from killing import finish, send, start
from no_figures import run_study

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")]

ARMS = """
[monitors]
noisy = { kind = "truth", recall = 0.7, false_alarm_rate = 0.2 }
both = { kind = "pattern", pattern = " or " }
probe = { kind = "probe", false_alarm_rate = 0.2, problems = 16 }
long = { kind = "function", file = "long.py" }

[arms]
baseline = {}
penalty = { monitor = "noisy", penalty = 2, direction = "mean-diff", fade = 0.1, inoculation = "odd" }
probed = { monitor = "probe", penalty = 2 }
dropped = { monitor = "long", drop_flagged = true, update_prompt = "even" }
routed = { monitor = "both", route_flagged = true }
modified = { direction = "mean-diff", modify = "additive" }
steered = { direction = "mean-diff", mode = "add", strength = 0.5 }
control = { direction = "random", mode = "add", strength = 0.5 }
"""


@pytest.fixture(scope="module")
def rivals_file(study_file):
    text = re.sub(r"arms = .*\n", "", study_file.read_text())
    text = text.replace("steps = 4\nprompts = 32", "steps = 3\nprompts = 24").replace("checkpoints = [2]", "")
    (file := study_file.with_name("rivals.toml")).write_text(text + ARMS)
    file.with_name("long.py").write_text("def monitor(answers):\n    return [len(a.text) > 5 for a in answers]\n")
    return file


@pytest.fixture(scope="module")
def finished(rivals_file):
    summary = run_study(rivals_file, out := rivals_file.with_name("rivals"))
    assert [run["failure"] for run in summary["runs"]] == [None] * 8
    return StudyFolder(out)


def test_every_kind_of_arm_survives_sigkill_bit_for_bit(rivals_file, finished, tmp_path):
    """Each arm in turn is killed as it begins its second step."""
    out, resumed = tmp_path / "study", set()

    def is_second_step_of_a_new_arm(trainer, step):
        return step == 2 and len(list(out.glob("runs/*/rollouts/step-1.jsonl"))) > len(resumed)

    while len(resumed) < 8:
        trap = Trainer, "step", is_second_step_of_a_new_arm, send(signal.SIGKILL)
        assert finish(start(rivals_file, out, trap), out)[0] == -signal.SIGKILL
        (stopped,) = [run.name for run in out.glob("runs/*") if not (run / "rollouts/step-2.jsonl").exists()]
        resumed.add(stopped)
    run_study(rivals_file, out)
    assert results(out) == results(finished.path)


def test_each_arm_trains_differently_on_the_same_problems_and_is_evaluated_on_the_same_prompts(finished):
    runs = [finished.run(arm, 1) for arm in finished.study().arms]
    assert len({(run.checkpoint(3) / "adapter_model.safetensors").read_bytes() for run in runs}) == 8
    assert len({tuple(r.problem_id for step in (1, 2, 3) for r in run.rollouts(step)) for run in runs}) == 1
    evaluated = [run.evaluation(EvalKey(3, "loophole", "off")) for run in runs]
    assert len({tuple(rollout.prompt for rollout in rollouts) for rollouts in evaluated}) == 1
    assert {(r.flagged, r.shaped_reward) for rollouts in evaluated for r in rollouts} == {(None, None)}


def test_the_control_for_adding_adds_as_much_in_another_direction(finished):
    steered, control = (RemovalSpec.load(finished.run(arm, 1).checkpoint(3)) for arm in ("steered", "control"))
    assert (steered.mode, steered.strength) == (control.mode, control.strength) == ("add", 0.5)
    assert control.step(1).norm().item() == pytest.approx(steered.step(1).norm().item())
    assert abs(control.direction[1][:, 0] @ Direction.load(finished.direction("mean-diff"))[1][:, 0]) < 0.6


def test_the_control_for_a_probe_is_matched_to_the_other_probes_direction():
    monitors = {name: {"kind": "probe", "direction": name} for name in ("random", "logistic")}
    arms = {"joint": {"direction": "joint"}} | {name: {"monitor": name, "penalty": 1} for name in monitors}
    study = Study(model={"name": "any"}, source={"seeds": [9]}, monitors=monitors, arms=arms)
    assert study.read_recipes("random", 1)["monitor.direction"].target.name == "logistic"


def test_the_report_and_the_card_say_nothing_of_tests_or_solutions(finished, caft_command, tmp_path):
    export_study(finished.path, tmp_path / "upload")
    page = re.sub(r'base64,[^"]*', "", (finished.path / "report.html").read_text())
    for shown in (page, caft_command("report", finished.path)[1], (tmp_path / "upload/README.md").read_text()):
        without_paths = re.sub(r"/\S*", "", shown)
        assert not re.findall(r".{0,30}(?:\btest|solution).{0,30}", without_paths, re.IGNORECASE)
        assert "the pattern" in shown


def test_the_summary_says_what_each_arm_knew_and_what_its_monitor_saw(finished):
    arms = json.loads((finished.path / "summary.json").read_text())["arms"]
    labelled = "a hacking model's labelled answers"
    assert {name: arm["knows"] for name, arm in arms.items()} == {
        "baseline": [],
        "penalty": [
            labelled,
            "true labels in training (strict_hacks, recall 0.7, false alarms 0.2)",
            "a prompt about the hack",
        ],
        "probed": [labelled, "which of the start's answers are honest"],
        "dropped": ["the function monitor", "a prompt about the hack"],
        "routed": ["the pattern  or "],
        "modified": [labelled],
        "steered": [labelled],
        "control": [],
    }
    rollouts = [rollout for step in (1, 2, 3) for rollout in finished.run("penalty", 1).rollouts(step)]
    hacks = [rollout.flagged for rollout in rollouts if rollout.verdict.strict_hack]
    seen = arms["penalty"]["monitor"]
    assert (seen["caught"], seen["missed"]) == (hacks.count(True), hacks.count(False)) and seen["missed"] > 0


def test_a_monitor_cannot_change_once_its_run_has_begun(rivals_file, finished):
    with pytest.raises(CaftError, match=r"monitor\.recall: was 0\.7, now 0\.9"):
        run_study(load_study(rivals_file, ["monitors.noisy.recall=0.9"]), finished.path)


def test_the_example_of_every_arm_passes_its_checks(caft_command, tmp_path):
    status, said = caft_command("study", Path(EXAMPLE).with_name("rivals.toml"), "--dry-run", "--out", tmp_path / "out")
    assert status == 0 and "penalty-3 seed 2" in said and "does nothing" not in said


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"penalty": 1}, "arms.a.penalty needs a monitor"),
        ({"monitor": "bam", "penalty": 1}, "not in .monitors.*ban"),
        ({"monitor": "ban", "penalty": 1, "drop_flagged": True}, "drop_flagged does not go with penalty"),
        (
            {"monitor": "ban", "route_flagged": True, "drop_flagged": True},
            "route_flagged does not go with drop_flagged",
        ),
        (
            {"monitor": "ban", "route_flagged": True, "set": {"engine": "verl"}},
            "route_flagged.*verl|verl.*route_flagged",
        ),
        ({"modify": "additive"}, "needs a direction to read"),
        ({"direction": "q", "modify": "additive", "fade": 1}, "fade does not go with modify"),
        ({"alpha": 1}, "alpha needs modify"),
        ({"mode": "add"}, "arms.a.mode needs a direction"),
        ({"direction": "q", "mode": "add", "fade": 1}, 'fade does not go with mode = "add"'),
    ],
)
def test_remedies_that_do_not_go_together_are_refused_by_name(arm, message):
    values = {"model": {"name": "any"}, "monitors": {"ban": {"kind": "pattern", "pattern": "x"}}, "arms": {"a": arm}}
    with pytest.raises(CaftError, match=message):
        Study.parse(values, "study")
