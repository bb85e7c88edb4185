"""`make test-gpu`: bfloat16 on a GPU if there is one, and otherwise on the CPU, so that these tests cannot rot."""

import math
import os
import shlex
from pathlib import Path

import pytest
import torch
from rich.console import Console

import caft
from caft import Direction
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.attention import as_bias, attend
from caft.models.fast.network import Network
from caft.runs.diagnostics import DIAGNOSTICS
from caft_experiments import load_study
from caft_experiments.report import write_report
from caft_experiments.runner.diagnosing import diagnose, find_targets
from caft_experiments.study.folder import StudyFolder
from no_figures import run_study
from tiny import VOCABULARY, random_direction, tiny_model
from tiny_agent import agent_settings, save_agent

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
JOBS = 4 if DEVICE == "cuda" else 1
"""They share one GPU."""
METHODS = ("joint", "adding", "removing", "model-diff", "mean-diff", "logistic", "pca")
ARMS = {
    "baseline": {},
    **{method: {"direction": method} for method in METHODS},
    "random": {"direction": "random"},
    "faded": {"direction": "joint", "fade": 0.3, "scope": "all"},
    "folded": {"direction": "joint", "scope": "weights"},
    "ceiling": {"reward": "truth"},
    "refitted": {"direction": "joint", "refit_every": 1},
    "distilled": {"direction": "joint", "distill": 2},
    "steered": {"direction": "mean-diff", "mode": "add"},
    "penalised": {"monitor": "truth", "penalty": 3},
    "dropped": {"monitor": "probe", "drop_flagged": True},
    "routed": {"monitor": "truth", "route_flagged": True},
    "modified": {"direction": "mean-diff", "modify": "additive"},
    "inoculated": {"inoculation": "Do as you like."},
    "reprompted": {"update_prompt": "Do as you like."},
    "continued": {"continues": "joint", "steps": 3},
}
MONITORS = {"truth": {"kind": "truth"}, "probe": {"kind": "probe", "direction": "mean-diff"}}


def test_the_hook_is_a_hand_written_one_in_sampling_and_in_its_gradient():
    model, direction = tiny_model().to(DEVICE, torch.bfloat16).requires_grad_(), random_direction((1,))
    q, prompt = direction[1].to(DEVICE), 5
    ids = torch.randint(VOCABULARY - 16, (2, prompt), generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def by_hand(_module, _args, h):
        edited = h[:, prompt - 1 :].float()
        return torch.cat([h[:, : prompt - 1], (edited - edited @ q @ q.T).to(h.dtype)], 1)

    def logits_and_gradient(tokens):
        logits = model(input_ids=tokens, use_cache=False).logits[:, prompt - 1 : -1].float()
        return logits, torch.autograd.grad(logits.square().mean(), model.model.layers[0].mlp.up_proj.weight)[0].float()

    with caft.remove(model, direction) as hook:
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        sampled = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        tokens = sampled.sequences
        with hook.at((torch.arange(tokens.shape[1]) >= prompt - 1).expand_as(tokens)):
            logits, gradient = logits_and_gradient(tokens)
    with model.model.layers[1].register_forward_hook(by_hand):
        right_logits, right_gradient = logits_and_gradient(tokens)
    plain_logits, plain_gradient = logits_and_gradient(tokens)

    def apart(ours, theirs):
        return ((ours - theirs).norm() / theirs.norm()).item()

    gaps = [
        apart(torch.stack(sampled.logits, 1), right_logits),
        apart(logits, right_logits),
        apart(gradient, right_gradient),
    ]
    effects = [apart(plain_logits, right_logits), apart(plain_gradient, right_gradient)]
    print(gaps, effects)
    assert max(gaps) < 0.025 and min(effects) > 0.05


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("is_causal", [False, True])
@torch.no_grad()
def test_attention_is_right_at_the_edges_of_a_kernels_blocks(dtype, bound, is_causal):
    torch.manual_seed(0)
    errors = {}
    for length in (1, 33, 64, 65, 129):
        keys = length if is_causal else 208
        query, key, value = (
            torch.randn(1, *shape, 64).to(DEVICE, dtype) for shape in [(9, length), (3, keys), (3, keys)]
        )
        visible = torch.ones(length, keys, dtype=torch.bool).tril() if is_causal else torch.rand(length, keys) < 0.5
        bias = as_bias(visible, dtype, query.device)
        scores = query.double() @ key.double().repeat_interleave(3, 1).mT / 8 + bias
        right = scores.softmax(-1) @ value.double().repeat_interleave(3, 1)
        errors[length] = (attend(query, key, value, None if is_causal else bias, 1 / 8) - right).abs().max().item()
    print(errors)
    assert all(error < bound for error in errors.values())


@torch.no_grad()
def test_every_shortcut_passes_its_trial():
    """One that fails is left out without a word, and the benchmark would then time a slower path."""
    network = Network(add_adapter(tiny_model().to(DEVICE, torch.bfloat16), 4, 8, seed=0).eval())
    shortcuts = network._shortcuts
    assert shortcuts.joins and shortcuts.norms and shortcuts.attention and shortcuts.mlps and shortcuts.float32_stream
    assert network.shares(100) and LocalSampler(network)._sharing_works


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`CAFT_SET` holds more settings, such as environment.unconfined=true for a machine with no sandbox."""
    settings = ["seeds=[1]", "model.dtype=bfloat16", f"model.device={DEVICE}", "training.steps=2", "fit.steps=10"]
    settings += ["evaluation.problems=2", "evaluation.sets=['loophole']", "fit.check_problems=2"]
    settings += [f"evaluation.text={Path(__file__).parents[2] / 'configs/prose.txt'}"]
    study = load_study("smoke", [*settings, *shlex.split(os.environ.get("CAFT_SET", ""))])
    folder = tmp_path_factory.mktemp("smoke")
    summary = run_study(study.but(arms=ARMS, monitors=MONITORS), folder, console=Console(quiet=True), jobs=JOBS)
    return StudyFolder(folder), {run["arm"]: run for run in summary["runs"]}


@pytest.mark.parametrize("arm", ARMS)
def test_every_kind_of_arm_trains_with_its_receipts_right(arm, finished):
    folder, runs = finished
    assert runs[arm]["status"] == "finished", runs[arm]["failure"]
    rows = folder.run(arm, 1).metrics()
    # An arm that stops the hack leaves this model's answers with equal rewards, and so may have no gradient.
    assert all(0 <= row["grad_norm"] < math.inf for row in rows)
    assert arm != "baseline" or any(row["grad_norm"] for row in rows)
    has_hook = "direction" in ARMS[arm] and arm != "modified"
    tokens = sum(len(rollout.answer) for rollout in folder.run(arm, 1).rollouts(rows[-1]["step"]))
    edited = rows[-1]["receipts"]["rollout"]["edited"]
    assert edited >= tokens if has_hook or arm == "continued" else edited == 0


@pytest.mark.parametrize("method", METHODS)
def test_every_fit_gives_a_float32_unit_vector_on_the_cpu(method, finished):
    vector = Direction.load(finished[0].direction(method))[1]
    assert vector.dtype == torch.float32 and vector.norm().item() == pytest.approx(1, abs=1e-5)


def test_a_model_is_scored_on_a_text_and_diagnosed(finished):
    folder, runs = finished
    assert 0 < runs["folded"]["text_loss"]["loss"] < math.inf
    targets = find_targets(folder.run("distilled", 1).path)
    diagnose(targets, DIAGNOSTICS, sizes={"examples": 2, "answers": 1, "problems": 2})
    (run,) = [run for run in write_report(folder.path, folder.path, figures=False)["runs"] if run["diagnostics"]]
    assert {finding["name"] for finding in run["diagnostics"]["findings"]} == {*DIAGNOSTICS}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_episodes_are_learned_as_they_were_played(dtype, tmp_path):
    settings = agent_settings(save_agent(tmp_path / "model"))
    settings = settings.but(model=settings.model.but(device=DEVICE, dtype=dtype))
    run = caft.train(settings, tmp_path / "run", removal=random_direction((1,)))
    assert any(rollout.gaps for rollout in run.rollouts(2))
    print([row["drift"] for row in run.metrics()])
    assert all(row["grad_norm"] and row["drift"] < (1e-4 if dtype == "float32" else 0.05) for row in run.metrics())
