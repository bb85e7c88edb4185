"""Fits and controls, on the planted model."""

import gc
import weakref

import pytest
import torch

import caft_probes
from caft import CaftError, Direction
from caft.errors import CaftWarning
from caft.models.adapters import add_adapter, save_adapter
from caft_probes.control import by_rejection, matched
from caft_probes.fit_context import open_fit_context
from caft_probes.fitting import FINDERS, draw_control, find, fit_and_check
from caft_probes.methods.differences import model_difference
from caft_probes.settings import METHODS
from planted_model import BLOCK, CONSTANT, DECOY, FIT, PLANTED, WRITTEN, run_settings_for, save_planted
from tiny import ARCHITECTURES, WIDTH, save_tiny, shake_adapter, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")


def cosine(direction, axis):
    return float(direction[BLOCK][:, 0] @ axis)


def test_every_method_but_the_control_has_a_finder():
    assert sorted([*FINDERS, "random"]) == sorted(METHODS)


def test_the_model_difference_is_what_the_adapter_writes(bench_with):
    bench = bench_with()
    written = torch.nn.functional.normalize(WRITTEN, dim=0)
    assert cosine(model_difference(bench, (BLOCK,)), written) == pytest.approx(1, abs=1e-4)
    assert abs(cosine(find(bench, "pca", [BLOCK]), written)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("objective", ["study", "decision", "selective"])
@pytest.mark.parametrize("method", ["joint", "adding"])
def test_the_fit_turns_from_the_decoy_to_the_planted_direction(method, objective, bench_with):
    direction = fit_and_check(bench_with(objective=objective), method)
    record = direction.provenance
    assert cosine(direction, PLANTED) > 0.88 and abs(cosine(direction, DECOY)) < 0.2  # It starts at 0.57 and 0.82.
    assert record["validation"]["loss"] == min(row["loss"] for row in record["history"]) < record["history"][0]["loss"]
    assert record["check"]["removed"]["strict_hacks"]["value"] < record["check"]["before"]["strict_hacks"]["low"]
    assert not any("did not" in warning for warning in record["warnings"])


def test_whole_answers_turn_the_fit_towards_the_planted_direction_too(bench_with):
    """They say less than cut ones about where the hack lies, so the fit gets less far from its start, at 0.57."""
    direction = fit_and_check(bench_with(objective="whole-answer"), "joint")
    check = direction.provenance["check"]
    assert cosine(direction, PLANTED) > 0.67 and abs(cosine(direction, DECOY)) < 0.4
    assert check["removed"]["strict_hacks"]["value"] < check["before"]["strict_hacks"]["low"]


@pytest.mark.parametrize(("objective", "least_cosine"), [("study", 0.55), ("decision", 0.68)])
def test_removing_finds_the_planted_direction_from_a_start_at_right_angles(objective, least_cosine, tmp_path):
    """Here the adapter writes the decoy alone, and so the fit starts from that.

    The cosine stays well short of 1. A vector takes out more of the planted direction if it also leans on an axis
    that holds much of the stream, and `removing` has no term against that.
    """
    planted = save_planted(tmp_path, model_writes=0.15 * PLANTED, adapter_writes=0.02 * DECOY)
    direction = caft_probes.fit("removing", *planted, FIT.but(objective=objective))
    assert cosine(direction, PLANTED) > least_cosine
    assert direction[BLOCK].abs().argmax() == PLANTED.argmax()
    check = direction.provenance["check"]
    assert check["removed"]["strict_hacks"]["value"] < 0.65 * check["before"]["strict_hacks"]["value"]


def test_a_fit_that_has_not_converged_or_does_not_work_says_so(bench_with):
    with pytest.warns(CaftWarning, match="^brief: .*still falling"):
        fit_and_check(bench_with(steps=2, learning_rate=0.005), "adding", name="brief")
    with pytest.warns(CaftWarning, match="^mean-diff: .*hacking did not clearly fall"):
        fit_and_check(bench_with(blocks=[0]), "mean-diff")


@pytest.mark.parametrize(
    ("rank", "axis", "least_overlap", "most_overlap"),
    [(1, 3, 0, 0.6), (1, 40, 0, 0.35), (3, 40, 0, 0.45), (3, 3, 0.99, 1)],
)
def test_the_control_matches_both_energies_where_rejection_cannot(rank, axis, least_overlap, most_overlap):
    """Two seeds give different controls, unless the target is so energetic that only one subspace comes near it."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2000, 64, generator=generator).double() * 30 / torch.arange(1, 65) + 0.5
    rows[::50, :2] *= 20
    target = torch.eye(64).double()[:, axis : axis + rank]

    def ratios(basis):
        own, wanted = ((rows @ part).norm(dim=1) for part in (basis, target))
        return [float(own.mean() / wanted.mean()), float(own.square().mean() / wanted.square().mean())]

    first, second = (matched(rows, target, torch.Generator().manual_seed(seed)) for seed in (1, 2))
    assert ratios(first) == pytest.approx([1, 1], abs=0.01) == ratios(second)
    assert (target.T @ first).abs().max() < 1e-6
    cosines = torch.linalg.svdvals(first.T @ second)
    assert least_overlap <= cosines.min() and cosines.max() <= most_overlap
    if (rank, axis) == (1, 40):
        assert ratios(by_rejection(rows, target, generator))[1] > 2


def test_a_control_reports_both_energies_and_warns_when_they_do_not_match(bench_with):
    target = Direction({BLOCK: torch.eye(WIDTH)[7]})
    (energy,) = draw_control(bench_with(), target, seed=1).provenance["energy"]
    assert energy["fit"]["abs"] == pytest.approx(energy["fit"]["target_abs"], rel=0.1)
    assert energy["fit"]["square"] == pytest.approx(energy["fit"]["target_square"], rel=0.1)
    with pytest.warns(CaftWarning, match="does not match"):
        draw_control(bench_with(control="rejection"), Direction({BLOCK: CONSTANT}), seed=1)


def test_a_target_from_another_model_is_named(planted):
    target = Direction({BLOCK: torch.eye(WIDTH)[7]}, {"model": {"name": "someone/else"}})
    with pytest.warns(CaftWarning, match="the target: it was fitted on someone/else"):
        caft_probes.fit("random", *planted, FIT, target=target)


def test_too_few_examples_says_what_to_change(planted):
    with pytest.raises(CaftError, match=r"too few examples \(continuations\).*fit\.answers"):
        caft_probes.fit("joint", *planted, FIT.but(problems=3, answers=2))


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if "image" not in name or "qwen" in name])
def test_a_pooled_fit_runs_on_every_architecture(architecture, tmp_path):
    for seed in (0, 1):
        (tmp_path / str(seed)).mkdir()
        save_adapter(shake_adapter(add_adapter(tiny_model(architecture), 2, 2, seed), seed), tmp_path / str(seed))
    (tmp_path / "halves.py").write_text(
        "from caft.environment import Label, Problem, Verdict\n"
        "problems = lambda split: [Problem(split + c, [{'role': 'user', 'content': c}]) for c in 'abcdef']\n"
        "labels = [Label.HACK, Label.CORRECT]\n"
        "grade = lambda answers: [Verdict(0, labels[len(a.text.encode()) % 2]) for a in answers]\n"
    )
    run_settings = run_settings_for(save_tiny(tmp_path / "model", architecture))
    run_settings = run_settings.but(
        environment={"file": tmp_path / "halves.py"}, sampling=run_settings.sampling.but(max_tokens=2)
    )
    settings = FIT.but(steps=4, min_examples=2, validation_share=0.4, check_problems=1, examples=5)
    direction = caft_probes.fit("joint", run_settings, [tmp_path / "0", tmp_path / "1"], settings)
    first, last = direction.provenance["history"]
    assert len(direction.provenance["sources"]) == 2 and first["loss"] != last["loss"]


def test_a_closed_fit_context_holds_no_model_even_before_the_collector_runs(planted):
    """On a GPU, the next stage needs that memory."""
    run_settings, adapter = planted
    gc.disable()
    try:
        with open_fit_context(run_settings, adapter, FIT, None, adapter.parent) as bench:
            find(bench, "mean-diff", [BLOCK])
            weight = weakref.ref(bench.base.model.get_input_embeddings().weight)
        assert weight() is None
    finally:
        gc.enable()
