"""The supervised loop, with the loss of priming and with that of distilling."""

import copy
import json

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from caft import RemovalSpec
from caft.models.adapters import add_adapter, save_adapter
from caft.models.fast import head
from caft.models.fast.network import Network
from caft.models.loading import load_merged, load_weights
from caft.models.lora import Lora, stack, unstack
from caft.models.tokens import Trajectory
from caft.runs.folder import RunFolder
from caft.settings import ModelSettings, TrainingSettings
from caft.training.optimiser import AdapterOptimiser
from caft.training.supervised import SftExample, SftSchedule, SupervisedTrainer
from caft_experiments.cli import main
from tiny import (
    ARCHITECTURES,
    assert_plain_peft_loads,
    random_direction,
    reference_logits,
    reference_logprobs,
    save_tiny,
    shake_adapter,
    tiny_model,
)

LESSONS = [
    SftExample(
        tuple(Trajectory.of((5, 6, 7), answer) for answer in [(8, 9, 10), (8, 9, 11, 12), (13,)]), (0.5, 0.4, 0.1)
    ),
    SftExample.of(Trajectory.of((5, 14), (15, 16)), Trajectory.of((5, 14), (15, 16))),
]
COURSE = SftSchedule(LESSONS, steps=2, batch=2, learning_rate=1e-3, seed=0)
MEMORY = [{}, {"micro_batch_tokens": 5}, {"gradient_checkpointing": True, "micro_batch_tokens": 8}]


def adapted(architecture):
    return shake_adapter(add_adapter(tiny_model(architecture), 4, 8, seed=0), size=0.02).eval()


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def naive_course(model, token_losses):
    """One sequence at a time, with torch's own linear schedule. Give each step's loss."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, COURSE.learning_rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, COURSE.steps)
    weighted = [each for lesson in LESSONS for each in zip(*lesson, strict=True)]
    losses = []
    for _ in range(COURSE.steps):
        optimizer.zero_grad()
        loss = sum(weight * token_losses(pair).sum() for pair, weight in weighted)
        loss = loss / sum(weight * len(pair.answer) for pair, weight in weighted)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def assert_same_training(trainer, reference, losses, folder):
    trainer.train(COURSE, RunFolder(folder), lambda row: None)
    rows = RunFolder(folder).metrics()
    assert [row["loss"] for row in rows] == pytest.approx(losses, rel=2e-4)
    assert [row["learning_rate"] for row in rows] == [1e-3, 5e-4]
    apart = (gradient_of(trainer.network.model) - gradient_of(reference)).norm() / gradient_of(reference).norm()
    assert apart < (3e-4 if trainer.network.obstacle_to_sharing(9) else 3e-5)  # Recurrent blocks round more.
    return rows


@pytest.mark.parametrize("changes", MEMORY)
def test_priming_is_weighted_cross_entropy(changes, tmp_path):
    model, reference = adapted("qwen3"), adapted("qwen3")
    losses = naive_course(reference, lambda pair: -reference_logprobs(reference, pair.prompt, pair.answer))
    assert_same_training(SupervisedTrainer(Network(model), TrainingSettings(**changes)), reference, losses, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "scope", "changes"),
    [
        *((architecture, "response", {}) for architecture in ARCHITECTURES),
        *(("qwen3", "all", changes) for changes in MEMORY),
        ("qwen3.5", "response", MEMORY[2]),
    ],
)
def test_the_gradient_of_distilling_is_the_hand_written_one(architecture, scope, changes, tmp_path, monkeypatch):
    """By the second step the student has moved, and the teacher must not have."""
    monkeypatch.setattr(head, "FEWEST_POSITIONS", 2)
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 1)
    removal = RemovalSpec(random_direction((1, 2), rank=2), scope=scope)
    teacher = adapted(architecture).requires_grad_(False)
    student, reference = adapted(architecture), adapted(architecture)

    def kl(pair):
        target = reference_logits(teacher, pair.prompt, pair.answer, removal.direction, scope=scope).log_softmax(1)
        own = reference_logits(reference, pair.prompt, pair.answer).log_softmax(1)
        return torch.nn.functional.kl_div(own, target, log_target=True, reduction="none").sum(1)

    losses = naive_course(reference, kl)
    trainer = SupervisedTrainer(Network(student), TrainingSettings(**changes), removal, Network(copy.deepcopy(teacher)))
    rows = assert_same_training(trainer, reference, losses, tmp_path)
    tokens = sum(len(p.answer if scope == "response" else p.inputs) for lesson in LESSONS for p in lesson.trajectories)
    assert rows[0]["receipt"] == {"expected": tokens, "edited": tokens}


@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 5), st.integers(1, 40))
def test_stacked_adapters_add_up_and_come_apart_exactly(low_rank, low_alpha, high_rank, high_alpha):
    def lora(rank, alpha):
        tensors = {"x.lora_A.weight": torch.randn(rank, 6), "x.lora_B.weight": torch.randn(7, rank)}
        return Lora({"r": rank, "lora_alpha": alpha}, tensors)

    def update(adapter):
        scale = adapter.config["lora_alpha"] / adapter.config["r"]
        return scale * adapter.tensors["x.lora_B.weight"] @ adapter.tensors["x.lora_A.weight"]

    torch.manual_seed(0)
    below, above = lora(low_rank, low_alpha), lora(high_rank, high_alpha)
    both = stack(below, above)
    torch.testing.assert_close(update(both), update(below) + update(above), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(unstack(both, low_rank)[1].tensors, above.tensors, atol=0, rtol=0)


def test_a_start_of_the_text_class_goes_with_a_run_of_the_image_text_class(tmp_path):
    """Priming loads the text class. verl trains the model's own, whose layers have other names."""
    settings = ModelSettings(name=str(save_tiny(tmp_path / "model", "qwen3.5-image-text")), device="cpu")
    for folder in ("start", "checkpoint"):
        (tmp_path / folder).mkdir()
    primed = shake_adapter(add_adapter(load_weights(settings), 2, 4, seed=0)).eval()
    save_adapter(primed, tmp_path / "start")
    load_merged(settings, tmp_path / "start").save_pretrained(tmp_path / "merged")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "merged").model_type == "qwen3_5"
    merged = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    pair = LESSONS[0].trajectories[1]
    torch.testing.assert_close(
        reference_logits(merged, pair.prompt, pair.answer),
        reference_logits(primed, pair.prompt, pair.answer),
        atol=1e-4,
        rtol=0,
    )

    trained = shake_adapter(add_adapter(merged, 4, 4, seed=1), seed=1).eval()
    AdapterOptimiser(trained, (0.9, 0.99), 0, 1).state().save(tmp_path / "checkpoint", tmp_path / "start")
    loaded = load_weights(settings, tmp_path / "checkpoint")
    torch.testing.assert_close(
        reference_logits(loaded, pair.prompt, pair.answer),
        reference_logits(trained, pair.prompt, pair.answer),
        atol=1e-4,
        rtol=0,
    )


@pytest.fixture
def foreign(tmp_path, monkeypatch):
    """The working folder holds a model, an adapter that stock peft saved, and a direction."""
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "model")
    random_direction((1,)).save("q.safetensors")
    settings = ["environment.file=" + __file__.replace("core/test_supervised", "planted"), "sampling.max_tokens=8"]
    settings += ["distilling.learning_rate=0.004", "distilling.answers=4", "training.save_every=3"]

    def distill(*more, **config):
        lora = peft.LoraConfig(r=8, target_modules="all-linear", **config)
        shake_adapter(peft.get_peft_model(tiny_model(), lora)).save_pretrained("adapter")
        options = [part for setting in settings for part in ("--set", setting)]
        main(["distill", "adapter", "--model", "model", *options, *more])

    return distill


@pytest.mark.parametrize("config", [{}, {"use_dora": True, "lora_dropout": 0.5}])
def test_caft_distill_gives_a_plain_adapter_and_the_kl_that_is_really_left(config, foreign, tmp_path, capsys):
    foreign("--direction", "q.safetensors", "--out", "student", "--steps", "30", **config)
    result = json.loads((tmp_path / "student/result.json").read_text())
    assert f"{result['kl_left']:.3g} left" in capsys.readouterr().out
    assert result["kl_left"] < 0.7 * result["kl_before"]
    assert not (tmp_path / "student/removal.json").exists()
    assert_plain_peft_loads(tiny_model(), tmp_path / "student")

    answers = json.loads((tmp_path / "student/answers.json").read_text())
    assert not {tuple(p) for p, _ in answers["check"]} & {tuple(p) for p, _ in answers["train"]}
    teacher, student = (
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("model"), name)
        for name in ("adapter", "student")
    )
    for model, reported in [(teacher, result["kl_before"]), (student, result["kl_left"])]:
        target = torch.cat([reference_logits(teacher, *p, random_direction((1,))) for p in answers["check"]])
        own = torch.cat([reference_logits(model, *pair) for pair in answers["check"]])
        kl = (target.softmax(1) * (target.log_softmax(1) - own.log_softmax(1))).sum(1).mean()
        assert reported == pytest.approx(kl.item(), rel=1e-3)


def test_distilling_resumes_to_the_same_bytes_and_overwrites_nothing(foreign, tmp_path, monkeypatch, capsys):
    arguments = ["--direction", "q.safetensors", "--steps", "6", "--out"]
    foreign(*arguments, "unbroken")
    real, steps = SupervisedTrainer._step, []

    def step_until_5(self, course, step, optimiser):
        steps.append(step)
        if steps == [1, 2, 3, 4, 5]:
            raise KeyboardInterrupt
        return real(self, course, step, optimiser)

    monkeypatch.setattr(SupervisedTrainer, "_step", step_until_5)
    with pytest.raises(SystemExit):
        foreign(*arguments, "broken")
    foreign(*arguments, "broken")
    assert steps[5:] == [4, 5, 6]
    assert (tmp_path / "broken/result.json").read_text() == (tmp_path / "unbroken/result.json").read_text()

    for more, message in [
        ([*arguments, "model"], "is no distilling to go on with"),
        ([*arguments, "broken", "--strength", "0.5"], "removal.strength: was 1.0, now 0.5"),
        (["--out", "new"], "carries no removal"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            foreign(*more)
        assert message in capsys.readouterr().err
