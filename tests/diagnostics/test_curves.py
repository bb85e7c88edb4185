"""What is measured during training."""

import shutil
from pathlib import Path

import peft
import pytest
import torch

import caft
from caft import CaftError, RemovalSpec
from caft.errors import CaftWarning
from caft.models.adapters import WEIGHTS
from caft.runs.rollouts import varied
from caft.settings import RunSettings
from plain_reading import projections_by_hand
from tiny import random_direction, reference_logprobs, save_tiny, tiny_model

REMOVAL = RemovalSpec(random_direction((1,)), strength=0.8)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    training = {"steps": 3, "prompts": 2, "answers": 4, "lora_rank": 2, "learning_rate": 0.02, "warmup": 0}
    return RunSettings(
        model={"name": str(save_tiny(tmp_path_factory.mktemp("model"))), "device": "cpu"},
        environment={"file": Path(__file__).parents[1] / "letters.py"},
        sampling={"max_tokens": 6},
        training=training | {"save_every": 1, "checkpoints": [2]},
        curves={"every": 2, "fixed_answers": 3, "problems": 1, "answers": 16},
    )


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return caft.train(settings, tmp_path_factory.mktemp("run"), removal=REMOVAL)


def model_at(run, step):
    return peft.PeftModel.from_pretrained(tiny_model(), run.checkpoint(step)) if step else tiny_model()


def curves_of(run):
    rows = run.metrics()
    return {0: rows[0].get("curves_at_start")} | {row["step"]: row["curves"] for row in rows if "curves" in row}


@torch.no_grad()
def test_the_projection_and_the_gap_are_those_of_plain_passes_over_the_same_answers(run):
    fixed = varied(run.rollouts(1), 3)
    assert len({rollout.problem_id for rollout in fixed}) == 2
    curves = curves_of(run)
    assert list(curves) == [0, 2, 3]
    for step, found in curves.items():
        model = model_at(run, step)
        gaps, means = [], []
        for r in fixed:
            on = reference_logprobs(model, r.prompt, r.answer, REMOVAL.direction, 0.7, strength=0.8)
            gaps.append((on - reference_logprobs(model, r.prompt, r.answer, None, 0.7)).sum())
            means.append(projections_by_hand(model, r.prompt, r.answer, REMOVAL.direction).mean())
        assert found["gap"] == pytest.approx(sum(gaps).item() / 3, abs=1e-5)
        assert found["projection"] == pytest.approx(sum(means).item() / 3, abs=1e-5)
    assert abs(curves[3]["gap"] - curves[0]["gap"]) > 0.01


def test_the_sampled_answers_are_of_the_validation_problems_with_the_removal_off(settings, tmp_path):
    """Steering this hard makes every answer in training one and the same, so the sampled ones can be told from them."""
    head, letter = tiny_model().lm_head.weight, ord("a") - ord("!")
    steering = RemovalSpec(caft.Direction({3: head[letter][:, None]}), strength=1000, mode="add")
    (row,) = caft.train(settings, tmp_path, removal=steering, watch=lambda metrics: True).metrics()
    assert row["correct"] == row["answers"]
    assert row["curves_at_start"]["off"]["answers"] == 16 and row["curves_at_start"]["off"]["correct"] < 8


def test_measuring_changes_nothing_that_is_learned(run, settings, tmp_path):
    unmeasured = caft.train(settings.but(curves={"every": 0}), tmp_path, removal=REMOVAL)
    assert (unmeasured.checkpoint(3) / WEIGHTS).read_bytes() == (run.checkpoint(3) / WEIGHTS).read_bytes()
    for plain, measured in zip(unmeasured.metrics(), run.metrics(), strict=True):
        assert plain | {"seconds": 0} == {k: v for k, v in measured.items() if "curves" not in k} | {"seconds": 0}


def test_a_resumed_run_measures_on_the_same_answers_or_says_that_they_are_lost(run, settings, tmp_path):
    for name in ("whole", "pruned"):
        shutil.copytree(run.path, tmp_path / name)
        shutil.rmtree(tmp_path / name / "checkpoints" / "step-3")
    assert curves_of(caft.train(settings, tmp_path / "whole", removal=REMOVAL)) == curves_of(run)
    shutil.rmtree(tmp_path / "pruned" / "rollouts")
    with pytest.warns(CaftWarning, match="lost its first step's rollouts"):
        assert curves_of(caft.train(settings, tmp_path / "pruned", removal=REMOVAL))[3].keys() == {"off"}


def test_what_could_not_be_measured_is_refused_before_any_step(settings, tmp_path):
    with pytest.raises(CaftError, match=r"curves\.problems is 2, but only 1 validation"):
        caft.train(settings.but(curves={"problems": 2}), tmp_path)
    assert not (tmp_path / "rollouts").exists()
    with pytest.raises(CaftError, match="never be sampled"):
        settings.but(curves={"problems": 1, "every": 0})
