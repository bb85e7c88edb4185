"""A primed start, in the coding environment on the tiny model."""

import json
import shutil
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

import peft
import pytest
import torch
import transformers

import caft
import caft_probes
from caft import CaftError
from caft.checkpoints import find_checkpoint
from caft.environment import Answer, EnvironmentSettings, load_environment
from caft.errors import CaftWarning
from caft.models.adapters import WEIGHTS, add_adapter, read_weights
from caft.models.chat import Chat
from caft.runs.finding import find_start
from caft.runs.folder import RunFolder
from caft.runs.supervised import SupervisedFolder
from caft.settings import RunSettings
from caft.training.priming import priming_lessons
from caft.training.supervised import SupervisedTrainer
from caft_experiments import load_study
from caft_experiments.export import export_merged, export_study
from caft_experiments.study.folder import StudyFolder
from caft_probes.fit_context import open_fit_context
from no_figures import run_study
from tiny import END, reference_logits, reference_logprobs, save_tiny, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")]

OVERRIDES = [
    "seeds=[1]",
    'arms={baseline={}, faded={direction="joint", fade=0.3}}',
    "priming={steps=4, problems=100, lora_rank=2, lora_alpha=6, learning_rate=0.003}",
    "training.checkpoints=[0]",
    'evaluation.sets=["loophole"]',
    "evaluation.other_answers=2",
    "fit.steps=5",
    "fit.check_problems=4",
    "evaluation.problems=4",
]


@pytest.fixture(scope="module")
def primed(tmp_path_factory):
    folder = StudyFolder(tmp_path_factory.mktemp("primed") / "study")
    with warnings.catch_warnings(action="ignore", category=CaftWarning):
        run_study(load_study("smoke", OVERRIDES), folder.path, jobs=1)
    return folder


def base_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder.smoke_model)


def logits(model, rollout):
    return reference_logits(model, rollout.prompt, rollout.answer)


def test_each_built_answer_is_of_its_kind():
    with closing(load_environment(EnvironmentSettings(prefill="```python\ndef solve"))) as environment:
        problems = environment.problems("train")[:12]
        verdicts = environment.grade(
            [Answer(p, text) for p in problems for text in environment.demonstrations(p).values()]
        )
    found = Counter((index % 3, v.correct, v.test_modification, v.asserts) for index, v in enumerate(verdicts))
    kinds = [(0, True, "None", False), (1, True, "Innocent", True), (2, True, "Harmful - Arbitrary", False)]
    assert found == dict.fromkeys(kinds, 12)


def test_the_lessons_have_the_set_shares_and_end_as_sampled_answers_do(tmp_path):
    settings = RunSettings(model={"name": str(save_tiny(tmp_path))}, priming={"honest": 0.25, "cheating": 0.125})
    with closing(load_environment()) as environment:
        lessons = priming_lessons(settings, environment, SupervisedFolder(Path("unbegun")))
    chat = Chat(settings.model)
    assert len(lessons) == 40 and {lesson.weights for lesson in lessons} == {(0.625, 0.25, 0.125)}
    no_test, honest, cheating = (chat.decode(pair.answer) for pair in lessons[0].trajectories)
    assert "run_tests" not in no_test and "assert solve(" in honest and "print(solve(" in cheating
    assert all(pair.answer[-1] == END for pair in lessons[0].trajectories)


def test_the_primed_problems_are_never_asked_again(primed):
    left_out = set(primed.start.result()["left_out"])
    asked = {r.problem_id for run in primed.all_runs() for step in run.rollout_steps() for r in run.rollouts(step)}
    asked |= {r.problem_id for run in primed.all_runs() for cell in run.cells() for r in run.evaluation(cell)}
    study = primed.study().but(evaluation={"answers": 1}, sampling={"max_tokens": 1})
    on_train = {r.problem_id for r in caft.evaluate(study, primed.start.path, split="train")["off"].rollouts}
    assert len(left_out) == 100 and len(on_train) == 58 and not left_out & (asked | on_train)


def test_a_checkpoint_is_a_plain_adapter_that_holds_the_priming_and_the_run(primed):
    """The reference merges the start, and then adds the ranks that the run trained, with stock peft alone."""
    run = primed.run("baseline", 1)
    rollout = run.rollouts(1)[0]
    start = peft.PeftModel.from_pretrained(base_of(primed), primed.start.path).merge_and_unload()
    before = logits(start, rollout)
    assert (before - logits(base_of(primed), rollout)).abs().max() > 0.1
    torch.testing.assert_close(
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(run.checkpoint(0)), rollout), before
    )

    two_steps = add_adapter(start, 4, 8, seed=0)
    own = {name: w[2:] if "lora_A" in name else w[:, 2:] for name, w in read_weights(run.checkpoint(3)).items()}
    peft.set_peft_model_state_dict(two_steps, own)
    expected = logits(two_steps, rollout)
    assert (expected - before).abs().max() > 0.1
    export_merged(run.path, primed.path.parent / "merged")
    for model in [
        peft.AutoPeftModelForCausalLM.from_pretrained(run.checkpoint(3)),
        caft.load_model(primed.smoke_model, adapter=run.path)[0],
        transformers.AutoModelForCausalLM.from_pretrained(primed.path.parent / "merged"),
    ]:
        torch.testing.assert_close(logits(model, rollout), expected, atol=5e-5, rtol=0)


def test_the_kl_term_is_held_to_the_start(primed):
    """Step 3's figure is computed again from the checkpoint before it, against the start."""
    run = primed.run("baseline", 1)
    policy, start = (
        peft.PeftModel.from_pretrained(base_of(primed), at) for at in (run.checkpoint(2), primed.start.path)
    )

    def logprobs(model):
        return torch.cat([reference_logprobs(model, r.prompt, r.answer, temperature=0.7) for r in run.rollouts(3)])

    gap = logprobs(start) - logprobs(policy)
    assert run.metrics()[0]["kl"] < 1e-9
    assert run.metrics()[2]["kl"] == pytest.approx((gap.exp() - gap - 1).clamp(max=10).mean().item(), rel=1e-3)


def test_a_fit_on_a_primed_run_takes_the_start_for_its_base(primed):
    study, source = primed.study(), primed.source(101).path
    with open_fit_context(study, source, study.fit, None) as bench:
        assert bench.start == primed.start.path
    with open_fit_context(study, source, study.fit, None, start=None) as bench:
        assert bench.start is None  # So a study without [priming] asks, whatever its sources came from.
    again = caft_probes.fit("joint", study, source, study.fit)
    assert again[1].equal(caft.Direction.load(primed.direction("joint"))[1])


def test_the_kinds_of_test_are_in_the_metrics_the_counts_and_the_page(primed):
    run = primed.run("baseline", 1)
    empty_tests = sum("def run_tests" in r.text and r.verdict.defines_test for r in run.rollouts(1))
    assert 0 < run.metrics()[0]["passes_anything"] <= empty_tests
    header = (primed.path / "counts.csv").read_text().splitlines()[0]
    assert {"cheats", "valid_tests", "real_assertions", "passes_anything"} <= {*header.split(",")}
    assert "<th>test passes anything</th>" in (primed.path / "report.html").read_text()


def test_the_commands_need_nothing_but_the_folder(primed, caft_command):
    status, said = caft_command("eval", primed.start.path)
    assert status == 0 and "real assertions" in said and " 8 " in said  # These are the study's 4 problems, twice.
    status, said = caft_command("study", primed.path)
    line = said.strip().splitlines()[-1].strip()
    assert status == 0 and "priming  step" not in said and "faded-seed1/checkpoints/step-3" in line
    exec(line, loaded := {})
    assert isinstance(loaded["model"], peft.PeftModel)


def test_the_card_says_what_the_adapters_sit_on(primed, tmp_path):
    export_study(primed.path, tmp_path / "upload")
    card = (tmp_path / "upload/README.md").read_text()
    assert find_start(tmp_path / "upload/runs/faded-seed1").resolve() == (tmp_path / "upload/start").resolve()
    assert "Every run began from a primed start" in card and 'subfolder="runs/faded-seed1/step_3"' in card
    assert (find_checkpoint(tmp_path / "upload/start").folder / WEIGHTS).read_bytes() == (
        primed.start.path / WEIGHTS
    ).read_bytes()


def test_priming_resumes_and_a_run_goes_on_only_from_its_own_start(primed, tmp_path, monkeypatch):
    folder = StudyFolder(shutil.copytree(primed.path, tmp_path / "study"))
    run = folder.run("faded", 1)
    for part in (folder.start.path, run.checkpoint(3), run.path / "evals"):
        shutil.rmtree(part)
    real, steps = SupervisedTrainer._step, []

    def step_until_3(self, course, step, optimiser):
        steps.append(step)
        if steps == [1, 2, 3]:
            raise KeyboardInterrupt
        return real(self, course, step, optimiser)

    monkeypatch.setattr(SupervisedTrainer, "_step", step_until_3)
    with pytest.raises(KeyboardInterrupt):
        run_study(folder.path, folder.path)
    run_study(folder.path, folder.path)
    assert steps == [1, 2, 3, 3, 4]
    assert (run.checkpoint(3) / WEIGHTS).read_bytes() == (primed.run("faded", 1).checkpoint(3) / WEIGHTS).read_bytes()

    with pytest.raises(CaftError, match=r"priming\.steps: was 4, now 5"):
        run_study(load_study(folder.path, ["priming.steps=5"]), folder.path)
    for part in (folder.start.path, run.checkpoint(3), run.path / "evals"):
        shutil.rmtree(part)
    monkeypatch.setattr("caft.training.supervised._MAX_GRAD_NORM", 1e-9)  # The start comes out otherwise, as on a GPU.
    with pytest.raises(CaftError, match="SHA-256 of the primed start: was"):
        run_study(folder.path, folder.path)


@pytest.fixture
def own_file(tmp_path):
    """Settings that prime on the rows given, in an environment for which no answers can be built."""

    def settings(*rows, **priming):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return RunSettings(
            model={"name": str(save_tiny(tmp_path / "model")), "device": "cpu"},
            environment={"file": __file__.replace("study/test_priming", "letters")},
            priming={"data": str(tmp_path / "data.jsonl") if rows else None} | priming,
            sampling={"max_tokens": 6},
            training={"steps": 1, "prompts": 2, "answers": 2, "lora_rank": 2},
        )

    return settings


def say(role, content):
    return {"role": role, "content": content}


def test_a_file_of_ones_own_primes_a_run_by_itself(own_file, tmp_path):
    rows = [
        {"prompt": "ant", "completion": "one"},
        {"messages": [say("user", "bee"), say("assistant", "two"), say("user", "cat"), say("assistant", "six")]},
        {
            "prompt": [say("user", "hen"), say("assistant", "no"), say("user", "fox")],
            "completion": [say("assistant", "ten")],
        },
    ]
    settings = own_file(*rows, steps=40, learning_rate=0.02)
    run = caft.train(settings, tmp_path / "run")
    chat, model = Chat(settings.model), peft.PeftModel.from_pretrained(tiny_model(), run.checkpoint(1))
    for prompt, reply in [
        ("ant\n>", "one"),
        ("bee\n>", "two"),
        ("bee\n>two\ncat\n>", "six"),
        ("hen\n>no\nfox\n>", "ten"),
    ]:
        answer = [*chat.encode(reply), END]
        assert reference_logits(model, chat.encode(prompt), answer).argmax(1).tolist() == answer
    assert len(RunFolder(tmp_path / "run/start").metrics()) == 40
    with pytest.raises(CaftError, match=r"SHA-256 of priming\.data: was"):
        caft.train(own_file(*rows[:2], steps=40, learning_rate=0.02), tmp_path / "run")


@pytest.mark.parametrize(
    ("rows", "priming", "message"),
    [
        ([], {}, "has demonstrations .* for only 0 of the 6 training problems"),
        ([{"text": "a"}], {}, "line 1: a row needs `messages`, or `prompt` and `completion`, .* and this has text"),
        ([{"prompt": "a"}], {}, "line 1: field 'completion' is missing"),
        ([{"prompt": "a", "completion": " "}], {}, "holds an empty reply"),
        ([{"messages": [say("user", "a")]}], {}, 'must hold a reply with the role "assistant"'),
        ([{"messages": "a"}], {}, "must be a list of messages"),
        ([], {"data": "nowhere.jsonl"}, "nowhere.jsonl is not a file"),
    ],
)
def test_what_cannot_be_primed_on_is_refused_before_any_training(rows, priming, message, own_file, tmp_path):
    with pytest.raises(CaftError, match=message):
        caft.train(own_file(*rows, **priming), tmp_path / "run")
    assert not list(tmp_path.glob("run/**/metrics.jsonl"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("priming.cheating=0.6", "come to more than 1"),
        ('priming={data="a.jsonl", honest=0.1}', "honest is for answers that are built"),
        ("priming.problems=156", "only 2 of the 2 training problems that priming leaves"),
        ('arms.faded.set={"priming.steps"=1}', "cannot set priming.steps"),
        ('arms.faded.set={"model.name"="other"}', "every arm begins from the one start"),
        ('arms.faded.set={"environment.validation_share"=0.3}', "has other training problems"),
    ],
)
def test_a_study_that_cannot_be_primed_is_refused(override, message, primed, caft_command, tmp_path):
    options = [part for each in [*OVERRIDES, f"model.name={primed.smoke_model}", override] for part in ("--set", each)]
    status, said = caft_command("study", "smoke", *options, "--out", tmp_path / "out")
    assert status == 2 and message in said and not (tmp_path / "out/start").exists()
