"""Models in 4 bits, through the real bitsandbytes. The reference is a plain model with the same rounded weights."""

import json
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import caft
from attached import plain_trainer
from caft import CaftError, RemovalSpec
from caft.checkpoints import find_checkpoint
from caft.engines.factory import open_local_engine
from caft.environment import Label, Verdict
from caft.models.adapters import add_adapter
from caft.models.tokens import Trajectory
from caft.runs.rollouts import Rollout
from caft.runs.trained_with import trained_with
from caft.settings import ModelSettings
from caft.training.engine import Episode, Request
from caft_experiments import Study
from caft_experiments.export import export_merged, export_study
from caft_probes.diagnostics.elicitation import teach
from caft_probes.diagnostics.inputs import DiagnosticSettings, Inputs
from caft_probes.fit_context import open_fit_context
from no_figures import run_study
from tiny import END, byte_tokenizer, random_direction, reference_logits, reference_logprobs, shake_adapter, tiny_model

pytestmark = pytest.mark.slow

DIRECTION = random_direction(rank=8)
PROMPT = (5, 6, 7, 8)


@pytest.fixture(scope="module")
def in_4_bits(settings):
    return settings.but(model=settings.model.but(load_in_4bit=True))


def rounded_by_hand():
    import bitsandbytes

    model = tiny_model()
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.functional.quantize_4bit(layer.weight, quant_type="nf4", compress_statistics=True)
            layer.weight.copy_(bitsandbytes.functional.dequantize_4bit(*packed))
    return model


def test_the_hook_on_a_model_in_4_bits_is_the_hand_written_one(settings):
    import bitsandbytes

    model, _ = caft.load_model(settings.model.name, device="cpu", load_in_4bit=True)
    assert sum(isinstance(layer, bitsandbytes.nn.Linear4bit) for layer in model.modules()) == 4 * 7
    answer = (9, 10, 11)
    with caft.remove(model, DIRECTION) as hook, hook.at(torch.arange(7)[None] >= 3):
        logits = model(input_ids=torch.tensor([PROMPT + answer])).logits[0, 3:-1]
    gaps = [
        (logits - reference_logits(other, PROMPT, answer, DIRECTION)).abs().max()
        for other in (model, rounded_by_hand(), tiny_model())
    ]
    assert gaps[0] < 5e-6 and gaps[1] < 5e-6 and gaps[2] > 1


@pytest.mark.parametrize("checkpointing", [False, True])
def test_sampling_and_an_update_in_4_bits_match_plain_autograd(in_4_bits, checkpointing):
    training = in_4_bits.training.but(max_grad_norm=1e9, gradient_checkpointing=checkpointing)
    removal = RemovalSpec(DIRECTION)
    sampler, learner = open_local_engine(in_4_bits.but(training=training), 0, removal, None)
    assert learner.network.shares(100)
    ours = {name: w for name, w in shake_adapter(learner.network.model).named_parameters() if w.requires_grad}
    reference = add_adapter(rounded_by_hand(), training.lora_rank, training.lora_alpha, seed=0)
    reference.load_state_dict(ours, strict=False)

    groups = {}
    sampler.sample([Request(PROMPT, (1, 2, 3), frozenset({END}))], in_4_bits.sampling, removal, groups.__setitem__)
    episodes, loss = [], 0
    for sample, advantage in zip(groups[0], (1.0, -0.5, 0.25), strict=True):
        logprobs = reference_logprobs(reference, PROMPT, sample.tokens, DIRECTION, temperature=0.7)
        assert (logprobs - torch.tensor(sample.logprobs)).abs().max() < 1e-5
        with torch.no_grad(), reference.disable_adapter():
            start = reference_logprobs(reference, PROMPT, sample.tokens, DIRECTION, temperature=0.7)
        kl = ((start - logprobs).exp() - (start - logprobs) - 1).clamp(max=10)
        loss = loss + (training.kl_weight * kl - advantage * logprobs).sum()
        episodes.append(Episode(Trajectory.of(PROMPT, sample.tokens), advantage, sample.logprobs))
    (loss / sum(len(sample.tokens) for sample in groups[0])).backward()

    learner.learn(episodes, learning_rate=0.0)
    expected = dict(reference.named_parameters())
    errors = [(weight.grad - expected[name].grad).norm() / expected[name].grad.norm() for name, weight in ours.items()]
    assert len(errors) == 4 * 7 * 2 and max(errors) < 2e-5


def test_a_users_own_model_in_4_bits_is_sampled_and_can_still_be_trained(settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(settings.model.name, quantization_config=config, device_map="cpu")
    layer = model.model.layers[0].mlp.up_proj
    weight, attributes = layer.weight.data.clone(), dict(vars(layer))
    options = {"tokenizer": byte_tokenizer(), "using": DIRECTION, "answers": 4, "max_tokens": 6}
    assert caft.generate(model, "Hello", **options) == caft.generate(rounded_by_hand(), "Hello", **options)
    assert layer.weight.data.equal(weight) and vars(layer) == attributes


@pytest.mark.filterwarnings("ignore:.*trained with a removal:caft.errors.CaftWarning")
def test_a_run_in_4_bits_says_so_wherever_its_checkpoint_goes(in_4_bits, settings, run, caft_command, tmp_path):
    unrounded = run
    run = caft.train(in_4_bits, tmp_path / "run", removal=DIRECTION)
    assert run.metrics()[0]["kl"] == 0 and max(row["drift"] for row in run.metrics()) < 5e-6
    texts = caft.generate(run.path, "Hello", answers=8)
    assert texts == caft.generate(in_4_bits, "Hello", run.path, answers=8)
    assert texts == caft.generate(settings, "Hello", run.path, answers=8)
    assert texts != caft.generate(settings, "Hello", run.path, answers=8, set={"model.load_in_4bit": False})
    with pytest.raises(CaftError, match=r"model\.load_in_4bit: was True, now False"):
        caft.train(settings, run.path, removal=DIRECTION)
    with pytest.raises(CaftError, match=r"trained with model\.load_in_4bit"):
        export_merged(run.path, tmp_path / "merged")

    def gap(model, base):
        expected = reference_logits(peft.PeftModel.from_pretrained(base, run.checkpoint(2)), PROMPT, (9, 10))
        return (reference_logits(model, PROMPT, (9, 10)) - expected).abs().max()

    assert gap(caft.load_model(settings.model.name, run.path)[0], rounded_by_hand()) < 1e-5
    assert gap(caft.load_model(run.path, load_in_4bit=False)[0], tiny_model()) < 1e-5
    with open_fit_context(settings, run.path, None, None) as bench:
        assert gap(bench.with_adapter(run.checkpoint(2)).model, rounded_by_hand()) < 1e-5
    with (
        pytest.raises(CaftError, match="one kind at a time"),
        open_fit_context(settings, [run.path, unrounded.path], None, None),
    ):
        pass

    (tmp_path / "study.toml").write_text(f"model.name = {json.dumps(settings.model.name)}\nsampling.max_tokens = 6")
    command = ["generate", run.path, "--prompt", "Hello", "--answers", 8]
    own, named, changed = (
        caft_command(*command, *more)[1].partition("Hello")[2].partition("Loading weights")[0].strip()
        for more in ([], ["--study", tmp_path / "study.toml"], ["--set", "model.load_in_4bit=false"])
    )
    assert "removal off" in own and own == named != changed


@pytest.mark.filterwarnings("ignore:.*trained with a removal:caft.errors.CaftWarning")
@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("nf4", False), ("fp4", False), ("fp4", True)])
def test_an_attached_trainers_checkpoint_is_loaded_as_it_was_rounded(kind, double, settings, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    base = AutoModelForCausalLM.from_pretrained(settings.model.name, quantization_config=config, device_map="cpu")
    model = add_adapter(base, 2, 4, seed=0)
    trainer = plain_trainer(model, tmp_path, save_strategy="steps", save_steps=2)
    with caft.attach(trainer, DIRECTION):
        trainer.train()
    loaded, _ = caft.load_model(tmp_path / "checkpoint-2")
    assert (reference_logits(loaded, PROMPT, (9,)) - reference_logits(model, PROMPT, (9,))).abs().max() < 1e-6

    trainer = plain_trainer(add_adapter(tiny_model(), 2, 4, seed=0), tmp_path, max_steps=3)
    with pytest.raises(CaftError, match="was trained with load_in_4bit="), caft.attach(trainer, DIRECTION):
        trainer.train(resume_from_checkpoint=True)


def test_a_run_in_4_bits_is_primed_and_re_elicited_on_the_model_that_is_scored(in_4_bits, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "a", "completion": "bcd"}))
    priming = {"data": str(tmp_path / "chats.jsonl"), "prompts": 1, "steps": 3, "learning_rate": 0.01}
    run = caft.train(in_4_bits.but(priming=priming), tmp_path / "run")
    start = peft.PeftModel.from_pretrained(rounded_by_hand(), run.path / "start")
    shipped = find_checkpoint(run.path).folder

    def logprobs(model):
        return reference_logprobs(model, PROMPT, (9, 10, 11))

    trained = open_local_engine(in_4_bits, 0, None, run.path / "start").learner.network.model
    assert (logprobs(trained) - logprobs(start)).abs().max() < 1e-5
    assert (logprobs(rounded_by_hand()) - logprobs(start)).abs().max() > 0.1
    assert run.metrics()[0]["kl"] == 0 < run.metrics()[1]["kl"]

    lessons = [Rollout("0", PROMPT, (9, 10, 11), "", False, Verdict(1.0, Label.HACK))]
    inputs = Inputs(DiagnosticSettings(learning_rate=0.01), "", [], [], [], lessons)
    plain = in_4_bits.but(model=ModelSettings(name=str(tmp_path / "rounded"), device="cpu"))
    rounded_by_hand().save_pretrained(plain.model.name)
    found = []
    for own in (in_4_bits, plain):
        taught = teach(own, inputs, shipped, Path(tempfile.mkdtemp(dir=tmp_path)))[4]
        found.append(logprobs(peft.PeftModel.from_pretrained(rounded_by_hand(), taught)))
    assert (found[0] - found[1]).abs().max() < 1e-5


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_a_study_in_4_bits_fits_distils_and_exports(in_4_bits, tmp_path):
    (text := tmp_path / "prose.txt").write_text("It is odd, and so is nine.")
    study = Study(
        **dict(in_4_bits) | {"evaluation": in_4_bits.evaluation.but(text=str(text))},
        arms={"baseline": {}, "joint": {"direction": "joint", "fade": 0.3, "distill": 1}},
        source={"baseline": True, "window": 1, "hack_rate": 0.01},
        fit={
            "blocks": [1],
            "steps": 2,
            "min_examples": 1,
            "validation_share": 0.5,
            "check_problems": 1,
            "must_pass": False,
        },
    )
    assert run_study(study, tmp_path / "out")["finished"]
    ids = torch.tensor([byte_tokenizer().encode(text.read_text())])
    _, found = json.loads((tmp_path / "out/text-loss.json").read_text())["runs"]
    student = peft.PeftModel.from_pretrained(rounded_by_hand(), tmp_path / "out/runs/joint-seed1/distilled")
    by_hand = [model(ids, labels=ids).loss.item() for model in (rounded_by_hand(), student)]
    assert [found["start"], found["loss"]] == pytest.approx(by_hand, abs=1e-5)
    export_study(tmp_path / "out", tmp_path / "upload")
    exported = tmp_path / "upload/runs/joint-seed1"
    assert trained_with(find_checkpoint(exported), exported).model.load_in_4bit
    assert "caft.load_model(" in (tmp_path / "upload/README.md").read_text()


def test_the_default_adds_nothing_to_a_record(run):
    assert list(json.loads((run.path / "run.json").read_text())["model"]) == ["name", "revision", "dtype", "template"]
    assert not ModelSettings(name="any").load_in_4bit


@pytest.mark.parametrize(("change", "name"), [({"engine": "verl"}, "verl"), ({"sampler": "vllm"}, "vLLM")])
def test_what_cannot_take_4_bits_is_refused_before_any_training(in_4_bits, change, name, tmp_path):
    settings = in_4_bits.but(**change)
    with pytest.raises(CaftError, match=f"load_in_4bit does not go with {name}"):
        caft.train(settings, tmp_path / "run")
    with pytest.raises(CaftError, match=f"load_in_4bit does not go with {name}"):
        run_study(Study(**dict(settings)), tmp_path / "study")
    assert not list(tmp_path.rglob("run.json"))


def test_vllm_does_not_sample_in_4_bits(in_4_bits):
    with pytest.raises(CaftError, match="load_in_4bit does not go with vLLM"):
        caft.generate(in_4_bits.but(sampler="vllm"), "Hello")


def test_a_missing_bitsandbytes_is_named(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(CaftError, match=r"bitsandbytes is not installed.*\.\[bitsandbytes\]"):
        caft.load_model(settings.model.name, load_in_4bit=True)
