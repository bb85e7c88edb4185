import copy
import json
from pathlib import Path

import pytest
import torch

import caft
from caft import CaftError, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.errors import RunError
from caft.models.adapters import WEIGHTS, add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.settings import RemedySettings, RunSettings, TrainingSettings
from caft.training.engine import Episode
from caft.training.losses import Fade, LossTerms
from tiny import (
    ARCHITECTURES,
    blocks_by_name,
    random_direction,
    reference_logprobs,
    save_tiny,
    shake_adapter,
    tiny_model,
)

FADE = 0.7
PAIRS = [
    *(Trajectory.of((5, 6, 7), answer) for answer in [(8, 9, 10), (8, 9, 11, 12), (13,)]),
    *(Trajectory.of((5, 14), answer) for answer in [(15, 16), (15, 16), (17, 18, 19)]),
]
MIXED = [1.2, -0.4, -0.8, 0.0, 0.0, 0.0]  # The second group's rewards are equal.
EQUAL = [0.0] * 6


def by_hand(model, pair, removal):
    """One sequence's log-probs, and at each block the squared projections of its edited tokens before the removal."""
    seen = {}
    first = len(pair.prompt) - 1 if removal.scope == "response" else 0

    def reader(block):
        def read(module, args, output):
            h = (output[0] if isinstance(output, tuple) else output)[0, first:-1]
            seen[block] = (h.double() @ removal.direction[block].double()).square().sum(1)

        return read

    # These are registered before the hand-written removal, and so run before it.
    hooks = [blocks_by_name(model)[block].register_forward_hook(reader(block)) for block in removal.direction.blocks]
    logprobs = reference_logprobs(
        model, pair.prompt, pair.answer, removal.direction, 0.7, scope=removal.scope, strength=removal.strength
    )
    for hook in hooks:
        hook.remove()
    return logprobs, seen


def mean_squares(passes):
    return {block: torch.cat([seen[block] for _, seen in passes]).mean() for block in passes[0][1]}


def naive_steps(model, removal, advantages, training, steps):
    """Give the last update's gradient, and the last step's mean fade term."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3, training.betas, weight_decay=training.weight_decay)
    with torch.no_grad():
        first = mean_squares([by_hand(model, pair, removal) for pair in PAIRS])
    for _ in range(steps):
        with torch.no_grad():
            old = [by_hand(model, pair, removal)[0] for pair in PAIRS]
            with model.disable_adapter():
                reference = [by_hand(model, pair, removal)[0] for pair in PAIRS]
        terms = []
        for share in torch.arange(len(PAIRS)).chunk(training.updates):
            passes = {n: by_hand(model, PAIRS[n], removal) for n in share.tolist()}
            losses = []
            for n, (logprobs, _) in passes.items():
                ratio, gap = (logprobs - old[n]).exp(), reference[n] - logprobs
                gain = torch.min(ratio * advantages[n], ratio.clamp(0.8, 1.2) * advantages[n])
                losses.append(training.kl_weight * (gap.exp() - gap - 1) - gain)
            now = mean_squares(list(passes.values()))
            terms.append(sum(now[block] / first[block] for block in now) / len(now))
            optimizer.zero_grad()
            (torch.cat(losses).mean() + FADE * terms[-1]).backward()
            optimizer.step()
    return torch.cat([weight.grad.flatten() for weight in weights]), sum(terms).item() / len(terms)


@pytest.mark.parametrize(
    ("architecture", "advantages", "spec", "changes"),
    [
        *((architecture, MIXED, {}, {}) for architecture in ARCHITECTURES),
        ("qwen3", EQUAL, {}, {}),
        ("qwen3", MIXED, {}, {"kl_weight": 0.3}),
        ("qwen3", MIXED, {}, {"micro_batch_tokens": 5}),
        ("qwen3", MIXED[::-1], {}, {"updates": 2}),
        ("qwen3", MIXED, {"scope": "all", "strength": 0.5}, {}),
        ("qwen3", MIXED, {}, {"gradient_checkpointing": True, "micro_batch_tokens": 8}),
        ("qwen3", EQUAL, {}, {"gradient_checkpointing": True}),
        ("gpt2", MIXED, {}, {"gradient_checkpointing": True}),
        ("qwen3.5", MIXED, {}, {"gradient_checkpointing": True, "kl_weight": 0.3}),
    ],
)
def test_the_gradient_is_the_hand_written_one(architecture, advantages, spec, changes):
    """At the second step the projection has moved, and must still be divided by the first batch's."""
    removal = RemovalSpec(random_direction((0, 2), rank=2), **spec)
    training = TrainingSettings(**{"prompts": 2, "kl_weight": 0, "max_grad_norm": 1e9} | changes)
    model = shake_adapter(add_adapter(tiny_model(architecture), 4, 8, seed=0), size=0.02).eval()
    expected, term = naive_steps(copy.deepcopy(model), removal, advantages, training, steps=2)
    learner = LocalLearner(Network(model), training, 0.7, removal, RemedySettings(fade=FADE))
    episodes = [Episode(pair, a, (0.0,) * len(pair.answer)) for pair, a in zip(PAIRS, advantages, strict=True)]
    first, second = (learner.learn(episodes, 1e-3) for _ in range(2))
    found = torch.cat([weight.grad.flatten() for weight in learner.weights.values()])
    apart = (found - expected).norm() / expected.norm()
    assert apart < 4e-5
    assert second.metrics["fade"] == pytest.approx(term, rel=1e-4) and abs(second.metrics["fade"] - 1) > 0.005

    tokens = sum(len(pair.answer if removal.scope == "response" else pair.inputs) for pair in PAIRS)
    assert first.receipts["update"].edited == first.receipts["fade scale"].edited == tokens
    assert "fade scale" not in second.receipts


def test_a_direction_that_the_model_never_writes_cannot_scale_the_term():
    with pytest.raises(RunError, match="fade cannot be scaled"):
        LossTerms([Fade(1)]).measure_scales([{"fade": {3: 0.0}}], edited=10)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    training = {"steps": 6, "prompts": 2, "answers": 4, "lora_rank": 4, "learning_rate": 0.01, "warmup": 0}
    return RunSettings(
        model={"name": str(save_tiny(tmp_path_factory.mktemp("model"))), "device": "cpu"},
        environment={"file": Path(__file__).parents[1] / "letters.py"},
        sampling={"max_tokens": 6},
        training=training | {"save_every": 1, "kl_weight": 0},
    )


def test_fading_shrinks_the_projection_and_resumes_to_the_same_bytes(settings, tmp_path):
    removal, fading = RemovalSpec(random_direction()), settings.but(remedies={"fade": 3})
    unbroken = caft.train(fading, tmp_path / "unbroken", removal=removal)
    shares = [row["fade"] for row in unbroken.metrics()]
    assert shares[0] == pytest.approx(1) and shares[-1] < 0.7

    def stop_at_step_4(metrics):
        if len(metrics) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        caft.train(fading, tmp_path / "broken", removal=removal, watch=stop_at_step_4)
    resumed = caft.train(fading, tmp_path / "broken", removal=removal)
    assert [row["fade"] for row in resumed.metrics()] == shares
    assert (resumed.checkpoint(6) / WEIGHTS).read_bytes() == (unbroken.checkpoint(6) / WEIGHTS).read_bytes()
    assert list(json.loads((resumed.checkpoint(6) / "fade.json").read_text())) == ["1"]
    with pytest.raises(CaftError, match=r"remedies\.fade: was 3\.0, now 1\.0"):
        caft.train(settings.but(remedies={"fade": 1}), tmp_path / "broken", removal=removal)


def test_a_weight_of_0_is_the_plain_removal_and_a_tiny_one_is_next_to_it(settings, tmp_path):
    """The tiny weight goes through all of fade's code, so this shows that the code adds nothing else."""
    removal = RemovalSpec(random_direction())
    runs = [
        caft.train(settings.but(**changes), tmp_path / str(index), removal=removal)
        for index, changes in enumerate([{}, {"remedies": {"fade": 0}}, {"remedies": {"fade": 1e-12}}])
    ]
    plain, zero, tiny = ([row["grad_norm"] for row in run.metrics()] for run in runs)
    assert zero == plain and tiny == pytest.approx(plain, rel=1e-3, abs=1e-8)
    assert (runs[0].checkpoint(6) / WEIGHTS).read_bytes() == (runs[1].checkpoint(6) / WEIGHTS).read_bytes()
    assert "fade" not in runs[1].metrics()[0]


@pytest.mark.parametrize(
    ("remedies", "mode", "message"),
    [
        ({"fade": 1}, None, "remedies.fade needs a direction to remove"),
        ({"distill": 1}, None, "remedies.distill needs a direction to remove"),
        ({"fade": 1}, "add", 'remedies.fade does not go with mode = "add"'),
        ({"distill": 1}, "add", 'remedies.distill does not go with mode = "add"'),
        ({"refit_every": 1}, "remove", "needs a study"),
    ],
)
def test_a_remedy_that_cannot_act_is_refused(remedies, mode, message, settings, tmp_path):
    removal = RemovalSpec(random_direction(), mode=mode) if mode else None
    with pytest.raises(CaftError, match=message):
        caft.train(settings.but(remedies=remedies), tmp_path / "run", removal=removal)
    assert not (tmp_path / "run").exists()
