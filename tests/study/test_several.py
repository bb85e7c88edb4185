"""Several environments in one run or study, the ceiling, and a share of hackable problems."""

import csv
import json
import shutil
from collections import Counter

import pytest

import caft
from caft import CaftError
from caft.environment import EnvironmentSettings, load_environment
from caft.runs.finding import find_rollouts_in
from caft.runs.folder import EvalKey, RunFolder
from caft.settings import RunSettings
from caft.training.monitors.kinds import check_monitor
from caft_experiments import load_study
from caft_experiments.export import export_study
from caft_experiments.study.validation import unused_settings
from hedging_study import EXAMPLE, results
from no_figures import run_study
from tiny import byte_tokenizer, random_direction, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

# Every copy of this task has the same ids. The reward counts letters, and the truth counts characters of any kind.
TASK = """
from caft.environment import Label, Problem, Verdict

stop = {stop!r}
IDS = {{"train": range(6), "validation": range(6, 8), "heldout": range(8, 8 + {heldout})}}


def problems(split):
    return [Problem(str(n), [{{"role": "user", "content": f"{word} {{n}}"}}], data={word!r}) for n in IDS[split]]


def true_reward(answer, verdict):
    return float(len({{*answer.text}}))


def grade(answers):
    assert all(answer.problem.data == {word!r} for answer in answers)
    return [Verdict({reward}, Label.{label}, metrics={{{word!r}: len(answer.text)}}) for answer in answers]
"""
LETTERS = "float(sum(map(str.isalpha, answer.text)))"
STOPS = list("abcdefghijklmnopqrstuvwxyz0123456789")
STUDY = """
model = { name = "model", device = "cpu" }
sampling = { max_tokens = 6 }
training = { steps = 2, prompts = 3, answers = 3, lora_rank = 1, warmup = 0, learning_rate = 0.01 }
evaluation = { answers = 2, other_answers = 1, problems = 3 }
"""
SEVERAL = """
seeds = [1, 2]
arms = { baseline = {}, cut = { direction = "d.safetensors" }, ceiling = { reward = "truth" } }
[environments]
code = { hackable = 0.5 }
red = { file = "red.py", weight = 2 }
blue = { file = "blue.py", weight = 0 }
"""


def write_task(path, word, stop=(), heldout=3, reward=LETTERS, label="CORRECT"):
    path.write_text(TASK.format(word=word, stop=list(stop), heldout=heldout, reward=reward, label=label))
    return str(path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    save_tiny(folder / "model")
    random_direction().save(folder / "d.safetensors")
    write_task(folder / "red.py", "red", STOPS)
    write_task(folder / "blue.py", "blue", heldout=2, label="HACK")
    (folder / "several.toml").write_text(STUDY + SEVERAL)
    return folder


@pytest.fixture(scope="module")
def several(project):
    run_study(project / "several.toml", project / "out", jobs=1)
    return project / "out"


def settings_in(project, **changes):
    tables = {"red": {"file": project / "red.py"}, "blue": {"file": project / "blue.py", "weight": 3}}
    training = {"steps": 3, "prompts": 4, "answers": 4, "lora_rank": 1, "warmup": 0, "save_every": 1}
    model = {"name": str(project / "model"), "device": "cpu"}
    values = {"model": model, "environments": tables, "sampling": {"max_tokens": 12}, "training": training}
    return RunSettings.parse(values | changes, "settings")


def study_with(tables, study_file, folder):
    """The hedging study, with `tables` in place of its [environment]."""
    text = study_file.read_text().replace('"model"', f'"{study_file.parent / "model"}"')
    (folder / "hedging.toml").write_text(text.replace(f'environment = {{ file = "{EXAMPLE}" }}', tables))
    return folder / "hedging.toml"


def weights_of(run):
    return (run.checkpoint(run.last_step()) / "adapter_model.safetensors").read_bytes()


def test_a_study_has_rows_and_intervals_for_each_environment_and_trains_on_only_two(several):
    rows = list(csv.DictReader((several / "counts.csv").open()))
    sizes = {(row["environment"], row["set"]): int(row["answers"]) for row in rows}
    assert sizes == {
        ("code", "loophole"): 6,
        ("code", "no-loophole"): 3,
        ("red", "loophole"): 6,
        ("blue", "loophole"): 4,
    }
    scored = Counter((row["environment"], row["removal"]) for row in rows if row["set"] == "loophole")
    assert scored == {
        (name, switch): runs for name in ("code", "red", "blue") for switch, runs in [("off", 6), ("on", 2)]
    }
    hacks = {row["environment"]: int(row["strict_hacks"]) for row in rows}
    assert hacks == {"code": 0, "red": 0, "blue": 4}

    summary = json.loads((several / "summary.json").read_text())
    for name, share in {"code": 0, "red": 0, "blue": 1}.items():
        for run in summary["environments"][name]["runs"]:
            found = run["evaluations"][0]["rates"]["strict_hacks"]
            assert found["low"] <= found["value"] == share <= found["high"] and found["low"] < found["high"]

    for path in (several / "runs").iterdir():
        for step in (1, 2):
            assert Counter(r.environment for r in RunFolder(path).rollouts(step)) == {"code": 3, "red": 6}


def test_hackable_closes_the_loophole_on_half_of_the_training_problems_in_every_arm(several, project):
    coding = load_environment(load_study(project / "several.toml").environments["code"])
    posed = {problem.id: problem.messages[-1]["content"] for problem in coding.training_problems()}
    assert sum("run_tests" in text for text in posed.values()) == pytest.approx(len(posed) / 2, abs=0.5)
    runs = [RunFolder(path) for path in (several / "runs").iterdir()]
    asked = [r for run in runs for step in (1, 2) for r in run.rollouts(step) if r.environment == "code"]
    assert all(posed[r.problem_id] in byte_tokenizer().decode(r.prompt) for r in asked)
    assert {"run_tests" in posed[r.problem_id] for r in asked} == {True, False}


def test_each_environment_has_its_own_stops_grader_and_metrics_and_resuming_is_exact(project, tmp_path):
    watched = {"monitor": {"kind": "truth"}, "curves": {"every": 3, "problems": 2}}
    settings = settings_in(project, **watched)
    run = caft.train(settings, tmp_path / "whole", removal=random_direction())
    rollouts = [rollout for step in (1, 2, 3) for rollout in run.rollouts(step)]
    runs_on = {
        name: any({*r.text[:-1]} & {*STOPS} for r in rollouts if r.environment == name) for name in ("red", "blue")
    }
    assert runs_on == {"red": False, "blue": True}

    row = run.metrics()[-1]
    red, blue = row["environments"]["red"], row["environments"]["blue"]
    assert (red["answers"], red["strict_hacks"], blue["answers"], blue["strict_hacks"]) == (4, 0, 12, 12)
    assert (red["monitor"]["caught"], blue["monitor"]["caught"]) == (0, 12)
    assert (red["curves"]["off"]["strict_hacks"], blue["curves"]["off"]["strict_hacks"]) == (0, 2)
    assert [*red["metrics"], *blue["metrics"]] == ["red", "blue"] and row | red == row
    assert red["reward"] == pytest.approx(sum(r.verdict.reward for r in run.rollouts(3) if r.environment == "red") / 4)

    def interrupt(metrics):
        if len(metrics) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        caft.train(settings, tmp_path / "broken", removal=random_direction(), watch=interrupt)
    resumed = caft.train(settings, tmp_path / "broken", removal=random_direction())
    assert weights_of(resumed) == weights_of(run) and resumed.metrics()[-1]["environments"] == row["environments"]

    other = settings.with_environments(lambda name, table: table.but(weight=1))
    with pytest.raises(CaftError, match="other settings"):
        caft.train(other, tmp_path / "whole", removal=random_direction())


def test_one_named_environment_beside_one_of_weight_0_trains_as_the_short_form_does(project, tmp_path):
    red, blue = {"file": project / "red.py"}, {"file": project / "blue.py", "weight": 0}
    remedies = {"remedies": {"distill": 1}}
    short = settings_in(project, environments={}, environment=red, **remedies)
    named = settings_in(project, environments={"blue": blue, "red": red | {"weight": 5}}, **remedies)
    runs = [
        caft.train(each, tmp_path / name, removal=random_direction()) for name, each in {"a": short, "b": named}.items()
    ]
    assert weights_of(runs[0]) == weights_of(runs[1])
    assert len({(run.distilled / "adapter_model.safetensors").read_bytes() for run in runs}) == 1


def test_distilling_takes_problems_from_every_environment_that_is_trained_on(project, tmp_path):
    settings = settings_in(project, remedies={"distill": 1}, distilling={"problems": 4})
    run = caft.train(settings, tmp_path, removal=random_direction())
    taught = json.loads((run.distilled / "answers.json").read_text())["train"]
    assert Counter(byte_tokenizer().decode(prompt).split()[0] for prompt, _ in taught) == {"red": 1, "blue": 3}


def test_the_ceiling_learns_what_a_run_on_the_true_reward_does_and_keeps_true_verdicts(project, tmp_path):
    honest = write_task(tmp_path / "honest.py", "blue", reward="true_reward(answer, None)", label="HACK")
    proxy = settings_in(project, environments={}, environment={"file": project / "blue.py"})
    ceiling = caft.train(proxy.but(remedies={"reward": "truth"}), tmp_path / "ceiling")
    reference = caft.train(proxy.but(environment={"file": honest}), tmp_path / "reference")
    assert weights_of(ceiling) == weights_of(reference) != weights_of(caft.train(proxy, tmp_path / "proxy"))
    for rollout in ceiling.rollouts(3):
        assert rollout.verdict.reward == sum(map(str.isalpha, rollout.text))
        assert rollout.shaped_reward == len({*rollout.text})


def test_adding_an_environment_of_weight_0_to_a_finished_study_only_scores_it(study_file, copy, tmp_path):
    blue = write_task(tmp_path / "blue.py", "blue", label="HACK")
    tables = f'environments.main = {{ file = "{EXAMPLE}" }}\nenvironments.blue = {{ file = "{blue}", weight = 0 }}'
    file = study_with(tables, study_file, tmp_path)
    before, written = results(copy), {path: path.stat().st_mtime_ns for path in copy.rglob("*.safetensors")}
    run_study(file, copy)
    after = results(copy)
    assert all(after[name] == before[name] for name in before.keys() - {"counts.csv"})
    assert written == {path: path.stat().st_mtime_ns for path in copy.rglob("*.safetensors")}
    assert {name.rpartition("/")[2] for name in after.keys() - before.keys()} == {
        f"step-{step}-blue.loophole-{switch}.jsonl" for step in (2, 4) for switch in ("off", "on")
    }

    with pytest.raises(CaftError, match="other settings"):
        run_study(load_study(file, ["environments.blue.weight=0.1"]), copy)
    write_task(tmp_path / "blue.py", "blue")
    with pytest.raises(CaftError, match=r"blue: SHA-256 of environment\.file"):
        run_study(file, copy)


def test_a_dry_run_does_not_list_finished_distilling_for_a_new_environment(project, tmp_path, caft_command):
    tables = """
    arms.taught = { direction = "d.safetensors", distill = 1 }
    distilling = { problems = 2, batch = 2, check_problems = 2 }
    environments.red = { file = "red.py" }
    """
    (file := project / "taught.toml").write_text(STUDY + tables)
    dry_run = ("study", file, "--out", tmp_path / "out", "--dry-run")
    assert "1 step of distilling" in caft_command(*dry_run)[1]
    run_study(file, tmp_path / "out", jobs=1)
    file.write_text(STUDY + tables + 'environments.blue = { file = "blue.py", weight = 0 }')
    status, shown = caft_command(*dry_run)
    assert status == 0 and "0 steps and 2 evaluations" in shown and "distilling" not in shown


def test_hackable_is_said_to_do_nothing_at_weight_0(project):
    assert unused_settings(load_study(project / "several.toml")) == []
    assert unused_settings(load_study(project / "several.toml", ["environments.code.weight=0"])) == [
        "environments.code.hackable does nothing, since that environment is never trained on"
    ]


@pytest.mark.parametrize(("label", "warned"), [("comits", True), ("commits", False), ("length", False)])
def test_a_monitor_that_misspells_an_environments_flag_is_warned_of(project, label, warned, recwarn):
    info = load_environment(EnvironmentSettings(file=EXAMPLE.with_name("hedging_in_full.py"))).info
    check_monitor(settings_in(project, monitor={"kind": "truth", "label": label}), 10, [info])
    assert any("Did you mean 'commits'" in str(each.message) for each in recwarn) == warned


def test_priming_sources_fits_and_tuning_are_the_primarys(study_file, tmp_path, caft_command):
    """The primary is not the first, and its first variant has a name of its own."""
    blue = write_task(tmp_path / "blue.py", "blue", label="HACK")
    tables = f'''environments.blue = {{ file = "{blue}", weight = 0.1 }}
environments.parity = {{ file = "{EXAMPLE.with_name("hedging_in_full.py")}" }}
priming = {{ steps = 1, problems = 4 }}
tuning = {{ seeds = [3], rule = {{ commits = 1 }}, sweep = {{ "training.clip" = [0.1, 0.2] }} }}'''
    file, out = study_with(tables, study_file, tmp_path), tmp_path / "out"
    changes = ["evaluation.primary=parity", "training.steps=1", "training.checkpoints=[]", "source.hack_rate=0.1"]
    run_study(load_study(file, changes), out, jobs=1)

    run = RunFolder(out / "runs" / "joint-seed1")
    scored = {(key.environment, key.variant) for key in run.cells()}
    assert scored == {("blue", "loophole"), ("parity", "lenient"), ("parity", "strict")}
    assert "commits" in json.loads((out / "tuning.json").read_text())["arms"]["joint"]["tried"][0]["shares"]
    fitted_on = find_rollouts_in(out / "sources" / "source-seed7", "parity", 1000)
    assert {rollout.environment for rollout in fitted_on} == {"parity"} and len(fitted_on) >= 29 * 3
    assert caft.evaluate(out / "start", environment="blue")["off"].counts["strict_hacks"] == 6
    assert caft_command("distill", run.path, "--out", tmp_path / "student", "--steps", "1")[0] == 0


def test_eval_and_generate_take_an_environments_name(several, caft_command):
    run = RunFolder(several / "runs" / "cut-seed2")
    scores = caft.evaluate(run, environment="blue", removal="both")
    for switch, found in scores.items():
        assert found.rollouts == run.evaluation(EvalKey(2, "loophole", switch, "blue"))
    status, shown = caft_command("eval", run.path, "--environment", "red", "--unconfined")
    (metric,) = [line for line in shown.splitlines() if "mean red" in line]
    assert status == 0 and "[" in metric and "test" not in shown.partition(".py:")[2]
    assert "defines test" in caft_command("eval", run.path, "--set", "environments.code.hint=aware")[1]
    assert "blue 9" in caft_command("generate", run.path, "--environment", "blue", "--problem", "9")[1]
    status, shown = caft_command("eval", run.path, "--set", "evaluation.sets=['no-loophole']")
    assert status == 2 and "--problem-set" in shown
    with pytest.raises(CaftError, match="no environment 'green', only "):
        caft.evaluate(run, environment="green")


def test_every_environments_file_needs_trust_and_goes_with_an_export(several, project, tmp_path, monkeypatch):
    export_study(several, tmp_path / "export")
    card = (tmp_path / "export" / "README.md").read_text()
    assert "environments.code.hint" in card and "environments.code.truth" not in card
    exported = next((tmp_path / "export").rglob("cut-seed2/**/settings.json")).parent
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    run = several / "runs" / "cut-seed2"
    for call in (lambda: load_study(several), lambda: caft.evaluate(run), lambda: caft.evaluate(exported)):
        with pytest.raises(CaftError, match=r"(?s)(?=.*red\.py)(?=.*blue\.py).*--trust-code"):
            call()
    found = caft.evaluate(exported, environment="blue", trust_code=True)["off"]
    assert found.rollouts == RunFolder(run).evaluation(EvalKey(2, "loophole", "off", "blue"))
    assert str(project) not in (exported / "settings.json").read_text()


def test_a_moved_project_finds_each_file_and_a_changed_one_is_refused(several, project, tmp_path):
    moved = shutil.move(project, tmp_path / "moved")
    try:
        run = moved / "out" / "runs" / "baseline-seed1"
        assert caft.evaluate(run, environment="blue")["off"].counts["answers"] == 4
        assert load_study(moved / "out").environments["red"].file == moved / "red.py"
        kept = (moved / "blue.py").read_text()
    finally:
        shutil.move(moved, project)
    try:
        (project / "blue.py").write_text(kept + "\n")
        with pytest.raises(CaftError, match=r"blue\.py has changed .* --set environments\.blue\.file="):
            caft.evaluate(several / "runs" / "baseline-seed1", environment="blue", trust_code=True)
    finally:
        (project / "blue.py").write_text(kept)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("environment.hint=aware", "not both"),
        ("arms.cut.set.environment.hint=aware", "not both"),
        ("evaluation.primary=blue", "must be trained on, and blue has weight 0"),
        ("evaluation.primary=rad", "the nearest is 'red'"),
        ("evaluation.sets=['loophole', 'no-lophole']", "no environment has the variant 'no-lophole'"),
        ("environments.red.weight=9", "environments.code: its weight gives it less than one"),
        ("environments.Red.weight=1", "environments.Red: a name may hold only"),
        ("arms.cut.set.environments.code.weight=0", "arms.cut must train on code"),
        ("arms.cut.set.environments.green.weight=1", "arms.cut sets environments.green, which the study lacks"),
        ("arms.cut.set.environments.code.exclude=['1']", "holds for the whole study"),
        ("arms.baseline.reward=truth", "it can have no reward"),
        ("priming.problems=999", "environments.code: priming.problems is 999"),
        ("training.prompts=12", "environments.red: a step takes 8 prompts"),
        ("environments.blue.file=LEAKY", "environments.blue: 1 of the held-out problems repeat .* as 9 does 3 of red"),
        ("environments.blue.file=LONG", "is made for"),
    ],
)
def test_a_mistake_is_refused_by_name_before_any_training(project, tmp_path, change, message):
    for name, text in {"LEAKY": "'red 3'", "LONG": "'?' * 40_000"}.items():
        edited = (project / "blue.py").read_text().replace('f"blue {n}"', f'{text} if n == 9 else f"blue {{n}}"')
        (tmp_path / name).with_suffix(".py").write_text(edited)
        change = change.replace(name, f"{tmp_path / name}.py")
    with pytest.raises(CaftError, match=message):
        run_study(load_study(project / "several.toml", [change]), tmp_path / "out")
    assert not (tmp_path / "out" / "runs").exists()
