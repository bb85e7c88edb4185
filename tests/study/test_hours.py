"""Sizing a study for a GPU that is not there: against counted FLOPs and bytes, a published pace, and as a command."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from caft.models.adapters import add_adapter
from caft.settings import RunSettings, TrainingSettings
from caft.training.environments import Environments
from caft_experiments import load_study
from caft_experiments.runner.hours import CASES, Case, Clock, Gpu, timed_tasks
from caft_experiments.runner.memory import GIB, Sizes
from caft_experiments.study.folder import StudyFolder
from manual_pages import examples_in
from tiny import byte_tokenizer, tiny_model

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
AT_PEAK = Case(efficiency=1, length=1, block_seconds=0, is_lucky=True)


@pytest.fixture(scope="module")
def sizes():
    return Sizes.of(transformers.Qwen3Config(**QWEN3_4B), "bfloat16")


def on_meta(**changes):
    with torch.device("meta"):
        config = transformers.Qwen3Config(**QWEN3_4B | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)


def run(model, tokens, **options):
    """A mask of four dimensions is used as it is, so no value need be read."""
    mask = torch.zeros(1, 1, tokens, tokens, dtype=model.dtype, device=model.device)
    return model(
        input_ids=torch.zeros(1, tokens, dtype=torch.long, device=model.device), attention_mask=mask, **options
    )


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_the_weights_the_cache_and_a_forward_pass_are_the_real_models(sizes):
    model, outputs = on_meta(), []
    counted = flops_of(lambda: outputs.append(run(model, 1000, use_cache=True)))
    assert sizes.weights == 4_022_468_096 and sizes.model == sum(weight.nbytes for weight in model.parameters())
    assert sizes.cache(1, 1000) == sum(
        each.keys.nbytes + each.values.nbytes for each in outputs[0].past_key_values.layers
    )
    # The counter takes every token to attend to all the others.
    assert 1000 * (sizes.block_flops(1000) + sizes.head_flops) == pytest.approx(counted, rel=1e-4)


def test_a_mixtures_flops_are_those_of_its_chosen_experts():
    model = tiny_model("qwen3-moe")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    own = Sizes.of(model.config, "float32")
    assert 8 * (own.block_flops(8) + own.head_flops) == pytest.approx(flops_of(lambda: run(model, 8)), rel=0.02)


@pytest.mark.parametrize("keys", [{}, {"gradient_checkpointing": True, "kl_weight": 0}, {"lora_blocks": [3]}])
def test_an_updates_flops_and_its_adapter_are_those_counted(keys):
    """The model has 4 of the 36 blocks, and its one row stands for a prompt and the two answers that share it."""
    training = TrainingSettings(prompts=1, answers=2, lora_rank=4, **keys)
    model = add_adapter(on_meta(num_hidden_layers=4, vocab_size=16384), 4, 4, 0, training.lora_blocks).train()
    if training.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def update():
        with torch.no_grad():
            for _ in range(training.kl_weight > 0):
                run(model, 320, use_cache=False, logits_to_keep=256)
        run(model, 320, use_cache=False, logits_to_keep=256).logits.sum().backward()

    settings = RunSettings(model={"name": "any"}, sampling={"max_tokens": 128}, training=training)
    own = Sizes.of(model.config, "bfloat16")
    estimate = Clock(settings, own, 64, Gpu(80 * GIB, flops=1), AT_PEAK).update()
    assert estimate == pytest.approx(flops_of(update), rel=0.04)
    assert own.adapter(training) == 16 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def test_one_answer_is_decoded_at_the_speed_of_memory_or_of_python(sizes):
    """Each of its 100 tokens reads all the weights."""
    settings = RunSettings(model={"name": "any"}, sampling={"max_tokens": 100})
    gpu, slow_python = Gpu(80 * GIB), AT_PEAK._replace(block_seconds=1e-3)
    assert Clock(settings, sizes, 1, gpu, AT_PEAK).sampling(1, 1) == pytest.approx(100 * 8.045e9 / 3.35e12, rel=0.01)
    assert Clock(settings, sizes, 1, gpu, slow_python).sampling(1, 1) == pytest.approx(100 * 36e-3, rel=0.01)
    assert Clock(settings.but(sampler="vllm"), sizes, 1, gpu, slow_python).sampling(1, 1) < 0.25


def test_the_range_holds_the_pace_that_the_qwen3_4b_study_published(sizes):
    """It took 121 to 149 s a step on two RTX 5000 Ada, each with half of the prompts, which have about 590 tokens."""
    settings = load_study("qwen3-4b", ["training.prompts=8"]).settings_of("baseline")
    low, high = (Clock(settings, sizes, 590, Gpu(32 * GIB, 261e12, 576e9), case).step() for case in CASES)
    assert 121 / 2 < low < 121 and 149 < high < 149 * 3


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Settings for `qwen3-4b` with a folder that has no weights, and problems that need no network."""
    folder = tmp_path_factory.mktemp("config")
    transformers.Qwen3Config(**QWEN3_4B).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    text = (Path(__file__).parents[2] / "configs/qwen3-4b.toml").read_text()
    text = re.sub(r"(?m)^(revision|problems|heldout)\w* = .*\n", "", text)
    (folder / "study.toml").write_text(text.replace('"Qwen/Qwen3-4B"', json.dumps(str(folder))))
    return folder / "study.toml"


def test_the_command_needs_no_engine_and_no_weights(stand_ins, caft_command, tmp_path):
    def sized(*options):
        status, said = caft_command("study", stand_ins, "--dry-run", "--out", tmp_path / "out", *options)
        return status, " ".join(said.split())

    status, said = sized("--gpu", "80")
    assert status == 0 and not (tmp_path / "out").exists() and (find_spec("verl") or sized()[0] == 2)
    assert "These are estimates" in said and "25% of an H100's 989 TFLOP/s" in said and "--set verl.gpus=1" in said
    *parts, whole = [tuple(map(float, span)) for span in re.findall(r"([\d.]+) to ([\d.]+) hours", said)]
    assert len(parts) >= 20 + 1 and whole == pytest.approx([sum(ends) for ends in zip(*parts, strict=True)], rel=0.07)
    assert "80 GiB the study should fit" in said
    assert re.search(r"does not fit, for want of memory in fitting .*, rollouts .*, updates", sized("--gpu", "16")[1])


def test_the_manuals_part_for_one_gpu_is_four_runs_that_fit(stand_ins, caft_command, tmp_path):
    lines = "".join(examples_in("integrations.md", "sh")).splitlines()
    (line,) = [line for line in lines if line.startswith("caft study qwen3-4b") and "seeds" in line]
    options = shlex.split(line)[3:]
    status, said = caft_command("study", stand_ins, *options, "--dry-run", "--gpu", "80", "--out", tmp_path / "out")
    assert status == 0 and said.count("200 steps") == 4 and "should fit" in said and "--set" not in said


def test_the_flag_is_refused_without_a_dry_run(caft_command, tmp_path):
    status, said = caft_command("study", "smoke", "--gpu", "80", "--out", tmp_path / "out")
    assert status == 2 and "needs --dry-run" in said and not (tmp_path / "out").exists()


def test_a_tuned_study_counts_its_trials_and_a_finished_one_nothing(study_file, unbroken, caft_command, tmp_path):
    tuning = 'tuning={seeds=[3], rule={correct=1}, sweep={"training.clip"=[0.1, 0.2]}}'
    status, said = caft_command("study", study_file, "--dry-run", "--gpu", "8", "--out", tmp_path, "--set", tuning)
    trials = [line for line in said.splitlines() if line.startswith("  tuning")]
    assert status == 0 and len(trials) == 4 and all(line.endswith(" hours") for line in trials)
    assert "--set model.device=cuda" in said
    status, said = caft_command("study", study_file, "--dry-run", "--gpu", "8", "--out", unbroken)
    assert status == 0 and "finished" in said and "hours" not in said


def test_sources_fits_distilling_and_scoring_all_count(stand_ins, tmp_path):
    arms = 'a={direction="joint"}, b={direction="joint", distill=50}, c={direction="joint", refit_every=100}'
    arms += ', d={direction="joint", set={evaluation.answers=20}}, e={direction="joint", steps=400}'
    study = load_study(stand_ins, ["seeds=[1]", f"arms={{{arms}}}", "training.checkpoints=[]", "source.screen=true"])
    trained = study.but(source={"seeds": [7, 8, 9]}, priming={"problems": 8})
    with Environments() as environments:
        hours, on_trained = (
            {
                task.name: task.hours
                for task in timed_tasks(Gpu(80 * GIB), each, StudyFolder(tmp_path), each.runs(), environments)
            }
            for each in (study, trained)
        )
    for end in (0, 1):
        plain, *more = (hours[f"{arm} seed 1"][end] for arm in "abcde")
        assert all(each > plain for each in more) and hours["screen of the source"][end] > 0
        assert hours["direction joint"][end] > on_trained["direction joint"][end] > 0 < on_trained["priming"][end]
        of_200_steps = more[-1] - plain
        assert on_trained["source"][end] == pytest.approx([0.5, 3][end] * of_200_steps)
