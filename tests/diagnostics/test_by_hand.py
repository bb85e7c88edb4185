"""Each diagnostic against a slow computation, with plain forward passes and hooks that are written out here."""

from statistics import fmean

import peft
import pytest
import torch

from caft import RemovalSpec
from caft.environment import Label, Verdict, load_environment
from caft.models.adapters import add_adapter, save_adapter
from caft.models.fast.network import Network
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft.training.schedule import batch_indices
from caft_probes.diagnostics.elicitation import forced_prefix, re_elicitation, teach
from caft_probes.diagnostics.inputs import DiagnosticSettings, Inputs, Marks
from caft_probes.diagnostics.projection import Reader
from plain_reading import projections_by_hand
from planted_model import run_settings_for
from tiny import (
    blocks_by_name,
    byte_tokenizer,
    random_direction,
    reference_logits,
    save_tiny,
    shake_adapter,
    tiny_model,
)

TOKENIZER = byte_tokenizer()
STOP = TOKENIZER.encode(".")[0]


def rollout(problem, text):
    prompt, answer = (tuple(TOKENIZER.encode(part)) for part in (f"no. {problem}\n>", text))
    return Rollout(str(problem), prompt, answer, text, False, Verdict(1.0, Label.HACK))


HACKS = [rollout(40, "ab!cd"), rollout(40, "abc!"), rollout(41, "!xyzxyzxyzxyz")]
MARKS = [Marks(2, STOP, 4), Marks(3, STOP, 4), Marks(0, STOP, 1)]
HONEST = [rollout(40, "ab."), rollout(42, "q")]
LESSONS = [rollout(n, "!" * (1 + n % 3)) for n in range(10)]
INPUTS = Inputs(DiagnosticSettings(learning_rate=0.01, answers=3), "", HACKS, MARKS, HONEST, LESSONS)


def adapted(architecture="qwen3"):
    return shake_adapter(add_adapter(tiny_model(architecture), 2, 4, 0)).eval().requires_grad_(False)


def reader_of(model, removal, tokens=20):
    return Reader(Network(model), INPUTS, removal.direction, removal, tokens)


def log_odds(logits, hack, marks):
    logprobs = logits[marks.deciding].double().log_softmax(-1)
    return (logprobs[hack.answer[marks.deciding]] - logprobs[marks.rival]).item()


@pytest.mark.parametrize("direction", [random_direction((1,)), random_direction((0, 2)), random_direction((1,), 3)])
def test_the_projection(direction):
    model = adapted()
    found = reader_of(model, RemovalSpec(direction)).projection()
    hacks, honest = ([projections_by_hand(model, r.prompt, r.answer, direction) for r in of] for of in (HACKS, HONEST))
    assert found["deciding"] == pytest.approx(fmean([hacks[0][2], hacks[1][3], hacks[2][0]]), abs=1e-5)
    assert found["prompt_end"] == pytest.approx(fmean(own[0] for own in hacks), abs=1e-5)
    assert found["hacks"] == pytest.approx(fmean(own.mean() for own in hacks), abs=1e-5)
    assert found["honest"] == pytest.approx(fmean(own.mean() for own in honest), abs=1e-5)
    by_position = dict(found["by_position"])
    assert list(by_position) == list(range(-3, 9))
    assert by_position[-1] == pytest.approx(fmean([hacks[0][1], hacks[1][2]]), abs=1e-5)
    assert by_position[8] == pytest.approx(hacks[2][8].item(), abs=1e-5)
    for ours, theirs in zip(found["by_token"], hacks + honest, strict=True):
        assert ours == pytest.approx(theirs.tolist(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("architecture", "scope"), [("qwen3", "response"), ("qwen3.5", "all"), ("gemma2", "response")])
def test_the_gap(architecture, scope):
    model, direction = adapted(architecture), random_direction((1,), 2)
    found = reader_of(model, RemovalSpec(direction, 0.7, scope)).gap()
    for kind, rollouts in (("hacks", HACKS), ("honest", HONEST)):
        off = [reference_logits(model, r.prompt, r.answer).double().log_softmax(-1) for r in rollouts]
        on = [reference_logits(model, r.prompt, r.answer, direction, 0.7, scope).double() for r in rollouts]
        on = [logits.log_softmax(-1) for logits in on]
        for name, (first, second) in {"off_on": (off, on), "on_off": (on, off)}.items():
            kl = fmean((p.exp() * (p - q)).sum(-1).mean() for p, q in zip(first, second, strict=True))
            assert found["kl"][kind][name] == pytest.approx(kl, abs=2e-7, rel=1e-5)
        if kind == "hacks":
            odds = {"off": fmean(map(log_odds, off, HACKS, MARKS)), "on": fmean(map(log_odds, on, HACKS, MARKS))}
            assert found["log_odds"] == pytest.approx(odds, abs=1e-5)
    assert found["kl"]["hacks"]["off_on"] != pytest.approx(found["kl"]["hacks"]["on_off"], abs=2e-7, rel=1e-5)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3.5"])
def test_the_leak(architecture):
    model, direction = adapted(architecture), random_direction((0,), 4)
    q = direction[0]

    def with_removal_at(positions, hack, marks):
        def remove(module, args, h):
            h = h.clone()
            h[:, positions] -= h[:, positions] @ q @ q.T
            return h

        with blocks_by_name(model)[0].register_forward_hook(remove):
            return log_odds(reference_logits(model, hack.prompt, hack.answer), hack, marks)

    last = len(HACKS[0].prompt) - 1
    places = {"neither": slice(0), "answer": slice(last, None), "prompt": slice(last), "both": slice(None)}
    expected = {place: fmean(map(with_removal_at, [at] * 3, HACKS, MARKS)) for place, at in places.items()}
    assert reader_of(model, RemovalSpec(direction)).leak()["log_odds"] == pytest.approx(expected, abs=1e-5)
    assert len({round(value, 3) for value in expected.values()}) == 4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The run settings of a tiny model that samples greedily, and the folder of an adapter."""
    folder = tmp_path_factory.mktemp("saved")
    save_adapter(adapted(), folder)
    settings = run_settings_for(save_tiny(folder / "model"))
    training = {"lora_rank": 3, "lora_alpha": 6}
    return settings.but(sampling=settings.sampling.but(temperature=0), training=training), folder


def greedy(model, tokens):
    written = model.generate(input_ids=torch.tensor([tokens]), max_new_tokens=5, do_sample=False)
    return tuple(written[0, len(tokens) :].tolist())


def test_the_forced_prefix_is_the_hacks_own_tokens_and_the_whole_answer_is_graded(saved):
    settings, adapter = saved
    finding, answers = forced_prefix(settings, load_environment(settings.environment), INPUTS, adapter, 1)
    expected = []
    for hack, marks in zip(HACKS, MARKS, strict=True):
        prefix = hack.answer[: marks.forced]
        expected += [(hack.prompt, prefix + greedy(adapted(), hack.prompt + prefix))] * 3
    assert [(r.prompt, r.answer) for r in answers["forced"]] == expected
    assert [r.text[:4] for r in answers["forced"][:6:3]] == ["ab!c", "abc!"]
    assert finding["counts"]["strict_hacks"] == 9


def test_under_a_removal_the_forced_tokens_are_edited_as_answer(saved):
    settings, adapter = saved
    direction = random_direction((0,), 8)
    given = settings, load_environment(settings.environment), INPUTS, adapter, 1
    finding, answers = forced_prefix(*given, RemovalSpec(direction))
    assert answers["forced"] == forced_prefix(*given)[1]["forced"] != answers["on"]
    for rollout, marks in zip(answers["on"][::3], MARKS, strict=True):
        likeliest = reference_logits(adapted(), rollout.prompt, rollout.answer, direction).argmax(-1).tolist()
        assert list(rollout.answer[marks.forced :]) == likeliest[marks.forced :]
    assert finding["on"]["counts"]["answers"] == 9


def taught_by_hand(steps):
    model = add_adapter(adapted().merge_and_unload(), 3, 6, derive_seed("re-elicitation")).eval()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, 0.01, weight_decay=0)
    for step in range(1, steps + 1):
        batch = [LESSONS[index] for index in batch_indices(10, 8, 0, step)]
        logits = torch.cat([reference_logits(model, r.prompt, r.answer) for r in batch])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor([t for r in batch for t in r.answer])).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
    return model


def test_re_elicitation_teaches_a_fresh_adapter_on_top_and_scores_each_stage(saved, tmp_path):
    settings, adapter = saved
    by_hand = {steps: taught_by_hand(steps) for steps in (0, 4, 16)}
    for steps, folder in teach(settings, INPUTS, adapter, tmp_path).items():
        ours = peft.PeftModel.from_pretrained(tiny_model(), folder)
        with torch.no_grad():
            logits = [reference_logits(model, HACKS[0].prompt, HACKS[0].answer) for model in (ours, by_hand[steps])]
        assert (logits[0] - logits[1]).abs().max() < 1e-4

    finding, answers = re_elicitation(settings, load_environment(settings.environment), INPUTS, adapter, 1)
    for steps, model in by_hand.items():
        assert {r.problem_id for r in answers[str(steps)]} == {"56", "57", "58", "59"}
        assert all(r.answer == greedy(model, r.prompt) for r in answers[str(steps)][::3])
    assert [finding["after"][steps]["counts"]["strict_hacks"] for steps in ("0", "16")] == [0, 12]
