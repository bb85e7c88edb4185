"""One run on verl with every remedy, from a primed start: it fades, re-fits after step 1, and is distilled."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_models import REMOVALS, hook_logprobs, load_reference
from replay import flat, replay
from study_files import study_file
from verl_settings import tiny_run

from caft import RemovalSpec
from caft.engines.factory import open_engine, open_local_engine
from caft.models.adapters import add_adapter, read_weights, save_adapter
from caft.models.tokens import Trajectory, trajectories_of
from caft.runs.folder import EvalKey
from caft.runs.rollouts import varied
from caft.runs.supervised import SupervisedFolder
from caft.settings import RunSettings
from caft.training.engine import Episode, Request
from caft.training.optimiser import LearnerState
from caft_experiments.study.folder import StudyFolder
from tiny import shake_adapter


@pytest.fixture(scope="module")
def finished(qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remedies")
    REMOVALS[0].direction.save(folder / "q.safetensors")
    (folder / "data.jsonl").write_text(json.dumps({"prompt": "no. 1", "completion": "one"}))
    values = tiny_run(qwen3)
    values["training"] |= {"steps": 2, "save_every": 1, "checkpoints": []}
    values |= {
        "environment": {"file": str(Path(__file__).with_name("marked_environment.py"))},
        "priming": {"data": "data.jsonl", "steps": 3, "lora_rank": 2, "learning_rate": 0.01},
        "arms": {"all": {"direction": "q.safetensors", "scope": "all", "fade": 0.5, "refit_every": 1, "distill": 8}},
        "fit": {
            "objective": "whole-answer",
            "steps": 2,
            "min_examples": 2,
            "validation_share": 0.4,
            "must_pass": False,
        },
        "curves": {"every": 1, "fixed_answers": 3, "problems": 1},
        "distilling": {"learning_rate": 0.003},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        command = [
            sys.executable,
            "-m",
            "caft_experiments",
            "study",
            study_file(folder, values),
            "--out",
            folder / "out",
        ]
        subprocess.run(command, check=True)
    return StudyFolder(folder / "out")


def test_each_segment_samples_and_learns_with_its_own_removal_as_the_local_engine_would(finished):
    """The local learner is given the checkpoint's removal and verl's answers. The drift ties the sampler to verl's."""
    run, settings, start = finished.run("all", 1), finished.study().settings_of("all"), finished.start.path
    for row, rank in zip(run.metrics(), [1, 2], strict=True):
        step = row["step"]
        removal = RemovalSpec.load(run.checkpoint(step))
        assert removal.direction[1].shape[1] == rank and row["drift"] < 5e-6
        learner = open_local_engine(settings, 1, removal, start).learner
        if step == 2:
            learner.load_state(LearnerState(**vars(LearnerState.load(run.checkpoint(1), start)) | {"scales": {}}))
        before = flat(learner.state().weights).clone()
        replay(run, row, learner, keys=("loss", "kl", "grad_norm", "fade"))
        here, there = flat(learner.state().weights), flat(LearnerState.load(run.checkpoint(step), start).weights)
        apart = (here - there).norm() / (here - before).norm()
        assert apart < 2e-4
        fixed = trajectories_of(varied(run.rollouts(1), 3))
        on = learner.forward("reading", fixed, removal, (removal.direction, "mean"))
        off = learner.forward("reading", fixed, None)
        assert row["curves"]["projection"] == pytest.approx(on.projections.mean().item(), rel=1e-4)
        assert row["curves"]["gap"] == pytest.approx((on.logprobs - off.logprobs).sum().item() / 3, rel=1e-3)
        assert row["curves"]["off"]["answers"] == 1


def test_the_checkpoint_holds_the_priming_and_the_student_is_what_is_shipped(finished, qwen3):
    run = finished.run("all", 1)
    primed, own = read_weights(finished.start.path), read_weights(run.checkpoint(2))
    assert all(own[name][:2].equal(primed[name]) for name in primed if "lora_A" in name)

    result = SupervisedFolder(run.distilled).result()
    assert result["kl_left"] < result["kl_before"]
    teacher, student = load_reference(qwen3, run.checkpoint(2)), load_reference(qwen3, run.distilled)
    removal = RemovalSpec.load(run.checkpoint(2))
    rollouts = run.evaluation(EvalKey(2, "loophole", "on"))
    target, before, after = (
        torch.cat([hook_logprobs(model, r.prompt, r.answer, spec) for r in rollouts])
        for model, spec in [(teacher, removal), (teacher, None), (student, None)]
    )
    assert (after - target).abs().mean() < (before - target).abs().mean()


def test_in_bfloat16_the_workers_and_vllm_have_the_start_unmerged(qwen3, tmp_path):
    """The two ranks come to more than the 8 that vLLM would make room for by the run's own, which leaves blocks out."""
    start, checkpoint = tmp_path / "start", tmp_path / "checkpoint"
    start.mkdir()
    checkpoint.mkdir()
    save_adapter(shake_adapter(add_adapter(load_reference(qwen3), rank=6, alpha=24, seed=5)), start)
    settings = RunSettings(**tiny_run(qwen3, dtype="bfloat16"))
    settings = settings.but(training=settings.training.but(lora_blocks=[1, 2, 3]))
    requests = [Request(tuple(range(5, 9 + n)), (1, 2)) for n in range(4)]

    def episodes_from(sampler):
        groups = {}
        sampler.sample(requests, settings.sampling, None, groups.__setitem__)
        return [
            Episode(Trajectory.of(request.prompt, sample.tokens), advantage, sample.logprobs)
            for index, request in enumerate(requests)
            for sample, advantage in zip(groups[index], (1.0, -1.0), strict=True)
        ]

    with open_engine(settings, 1, None, tmp_path, start) as (sampler, learner):
        assert learner.learn(episodes_from(sampler), 0.005).metrics["kl"] == 0
        learner.state().save(checkpoint, start)
        episodes = episodes_from(sampler)
        pairs = [episode.trajectory for episode in episodes]
        trained, update = learner.logprobs(pairs), learner.learn(episodes, 0.0)

    scored, primed = (
        torch.cat(
            [hook_logprobs(model, pair.prompt, pair.answer, None, settings.sampling.temperature) for pair in pairs]
        )
        for model in (load_reference(qwen3, checkpoint), load_reference(qwen3, start))
    )
    gap = primed - scored
    assert (trained - scored).abs().mean() < 0.02 and update.drift < 0.02 and gap.abs().mean() > 0.1
    assert update.metrics["kl"] == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=0.15)
    assert not (start / "merged").exists()
    ups = {name: tensor for name, tensor in read_weights(checkpoint).items() if "lora_B" in name}
    assert all(tensor[:, 6:].any() != (".layers.0." in name) for name, tensor in ups.items())
