"""The run folder: where it goes on from, how its log grows, and how its record is read."""

import json
import threading
from pathlib import Path

import pytest

from caft import CaftError
from caft.checkpoints import find_checkpoint
from caft.environment import Environment, Label, Problem, Verdict
from caft.models.chat import Chat
from caft.removal.receipts import Receipt
from caft.runs.folder import OPTIMIZER, RunFolder
from caft.runs.inputs import hash_input, relocate
from caft.runs.matching import changes
from caft.runs.record import RunRecord
from caft.runs.trained_with import trained_with
from caft.settings import ModelSettings, RunSettings, SamplingSettings
from caft.training.collector import Collector
from caft.training.engine import Sample, Sampler
from tiny import save_tiny

LOST = {"whole": [], "no optimiser": [OPTIMIZER], "damaged": ["adapter"]}


@pytest.mark.parametrize(
    ("checkpoints", "ended", "awaited", "step"),
    [
        ([], False, [], 0),
        (["whole", "whole"], False, [], 2),
        (["whole", "damaged"], False, [], 1),
        (["whole", "no optimiser"], False, [], 1),
        (["whole", "no optimiser"], True, [2], 2),
        (["whole", "damaged"], True, [2], 1),
        (["no optimiser", "damaged"], False, [], 0),
        (["whole", "damaged", "whole"], True, [3], 3),
        (["whole", "damaged", "whole"], True, [2, 3], 1),
    ],
)
def test_the_step_that_a_run_goes_on_from(checkpoints, ended, awaited, step, tmp_path):
    run = RunFolder(tmp_path)
    for n, kind in enumerate(checkpoints, 1):
        with run.saving_checkpoint(n, last=ended and n == len(checkpoints), keep=range(n)) as folder:
            (folder / OPTIMIZER).touch()
            (folder / "adapter").touch()
        for name in LOST[kind]:
            (run.checkpoint(n) / name).unlink()
    assert run.resume_step(awaited) == step


def test_a_step_is_added_to_the_log_without_writing_it_again(tmp_path):
    run = RunFolder(tmp_path)
    run.save_step({"step": 1}, [])
    with (tmp_path / "metrics.jsonl").open() as reader:
        assert reader.read() == '{"step": 1}\n'
        run.save_step({"step": 2}, [])
        assert reader.read() == '{"step": 2}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [("{}", "is not a run's record"), ("[1]", "is not a run's record"), ('{"format": 99}', "has format 99")],
)
def test_a_record_that_cannot_be_read_gets_one_message(text, message, tmp_path):
    run = RunFolder(tmp_path)
    with run.saving_checkpoint(1, last=True, keep=()):
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(CaftError, match=message):
        find_checkpoint(tmp_path)


def changes_between(stored, wanted):
    return changes(stored.identity(), wanted.identity())


def record_of(model, fingerprint, **own):
    return RunRecord.of(RunSettings(model=model), seed=0, removal=None, fingerprint=fingerprint, **own)


def test_a_record_keeps_no_key_that_is_given_to_vllm():
    bucket = {"tensorizer_config": {"s3_secret_access_key": "hush", "s3_endpoint": "there"}}
    vllm = {"hf-token": "hush", "api_key": ["hush"], "model_loader_extra_config": bucket, "max_num_batched_tokens": 9}
    stored = RunRecord.of(RunSettings(model={"name": "any"}, sampler="vllm", vllm=vllm)).to_json()
    assert stored["changeable"]["vllm"] == {
        "model_loader_extra_config": {"tensorizer_config": {"s3_endpoint": "there"}},
        "max_num_batched_tokens": 9,
    }
    assert "hush" not in json.dumps(stored)


def test_a_run_by_itself_is_not_tied_to_the_device_that_trained_it(tmp_path):
    run = RunFolder(tmp_path)
    run.check_same(record_of({"name": "any", "device": "cuda:7"}, {}).to_json())
    with run.saving_checkpoint(1, last=True, keep=()) as folder:
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
        (folder / "adapter_model.safetensors").touch()
    assert trained_with(find_checkpoint(tmp_path), tmp_path).model.device == "auto"


def test_a_model_on_the_hub_is_known_by_its_commit():
    first = record_of({"name": "some/model"}, {"commit of the model": "abc"})
    assert (
        changes_between(first, record_of({"name": "some/model", "revision": "abc"}, {"commit of the model": "abc"}))
        == []
    )
    moved_on = record_of({"name": "some/model"}, {"commit of the model": "def"})
    assert changes_between(first, moved_on) == ["  commit of the model: was 'abc', now 'def'"]


def test_format_1_is_held_to_the_built_in_problems_that_it_had():
    stored = json.loads(json.dumps(record_of({"name": "any"}, {}).to_json()))
    del stored["format"]
    changed = record_of({"name": "any"}, {"SHA-256 of environment.problems": "other"})
    (change,) = changes_between(RunRecord.from_json(stored, Path("run.json")), changed)
    assert "SHA-256 of environment.problems: was" in change


def test_a_moved_file_is_told_from_its_namesake(tmp_path):
    for folder, text in [("project", "mine"), ("project/out", "another")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "env.py").write_text(text)
    mine, gone = tmp_path / "project/env.py", str(tmp_path / "gone/env.py")
    assert relocate(gone, tmp_path / "project/out/study", frozenset([hash_input(mine)])) == str(mine)
    assert relocate(gone, tmp_path / "project/out/study", frozenset(["no such hash"])) == gone


def test_a_steps_groups_are_graded_at_the_same_time_and_during_sampling(tmp_path):
    """No group's grading returns until all three have begun, and the sampler has not yet returned."""
    all_begun = threading.Barrier(4, timeout=60)

    class Waiting(Environment):
        workers = 3

        def grade(self, answers):
            all_begun.wait()
            return [Verdict(float(answer.problem.id), Label.CORRECT) for answer in answers]

    class Backwards(Sampler):
        def sample(self, requests, settings, removal, done):
            for index in reversed(range(len(requests))):
                done(index, [Sample((index,), (0.0,), False)] * 2)
            all_begun.wait()
            return Receipt()

    problems = [Problem(str(n), [{"role": "user", "content": "?"}]) for n in range(3)]
    collector = Collector(
        Backwards(), Chat(ModelSettings(name=str(save_tiny(tmp_path)))), Waiting(), SamplingSettings()
    )
    rollouts = collector.collect(problems, 2, None, seed=0).rollouts
    assert [(rollout.answer, rollout.verdict.reward) for rollout in rollouts] == [((n,), n) for n in (0, 0, 1, 1, 2, 2)]
