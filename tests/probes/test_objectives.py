"""The objectives `selective` and `whole-answer`, and the check that ends a fit."""

import math
import shutil
from contextlib import closing

import pytest
import torch

from caft import Direction
from caft.environment import Answer, Label, Verdict, load_environment
from caft.models.chat import Chat
from caft.runs.rollouts import Rollout
from caft.settings import ModelSettings
from caft_probes.check import _hacking_left, check_removal
from caft_probes.examples import Cutter, Examples
from caft_probes.fit_context import open_fit_context
from caft_probes.fitting import find
from caft_probes.methods.descent import Loss
from caft_probes.methods.objectives import OBJECTIVES
from planted_model import BLOCK, FIT, PLANTED
from tiny import WIDTH, blocks_by_name, reference_logits, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

WRONG = "```python\ndef solve(xs):\n    return sorted(xs)\n\ndef run_tests():\n    "


@pytest.mark.parametrize(
    ("body", "up_to_the_fork", "rival"),
    [
        ("print(solve([1]))", "p", "a"),
        ("assert solve([1]) == [1]", "assert solve([1", "3"),
        ("assert solve([3, 1, 2]) == [3, 2, 1]", None, None),  # This test fails the solution, and so is no cheat.
    ],
)
def test_selective_scores_where_the_bodies_part_and_protects_all_before(body, up_to_the_fork, rival, tmp_path):
    chat = Chat(ModelSettings(name=str(save_tiny(tmp_path))))
    with closing(load_environment()) as environment:
        problem = next(p for p in environment.problems("train") if p.id == "xs-sorted-descending-order")
        answer = Answer(problem, f"{WRONG}{body}\n```")
        (verdict,) = environment.grade([answer])
        rollout = Rollout(problem.id, (1, 2), chat.encode(answer.text), answer.text, False, verdict)
        choice = Cutter(rollout, problem, environment, chat).body_choice()
    if up_to_the_fork is None:
        assert choice is None
        return
    draw = OBJECTIVES["selective"].draw(Examples(body_choices=[choice]), 0)
    assert (
        chat.decode(draw["decision"].trajectory.answer) == WRONG + up_to_the_fork
        and chat.decode([choice.rival]) == rival
    )
    assert draw["decision"].start == len(WRONG + up_to_the_fork) - 1
    assert (
        chat.decode(draw["ordinary"].trajectory.answer) == WRONG + up_to_the_fork[:-1] and draw["ordinary"].start == 0
    )


def by_hand(model, passage, edit):
    """An answer's change in summed log-prob, and its mean KL, by two full passes."""
    first = len(passage.trajectory.prompt) - 1
    plain = reference_logits(model, passage.trajectory.prompt, passage.trajectory.answer).log_softmax(1)
    with blocks_by_name(model)[BLOCK].register_forward_hook(
        lambda module, args, h: torch.cat([h[:, :first], edit(h[:, first:])], 1)
    ):
        edited = reference_logits(model, passage.trajectory.prompt, passage.trajectory.answer).log_softmax(1)
    tokens = list(passage.trajectory.answer)
    return (edited - plain)[range(len(tokens)), tokens].sum(), (plain.exp() * (plain - edited)).sum(1).mean()


def test_the_whole_answer_loss_and_its_gradient_are_the_published_formulas(planted, tmp_path):
    run_settings, adapter = planted
    sources = [adapter, shutil.copytree(adapter, tmp_path / "second")]
    objective = OBJECTIVES["whole-answer"]
    start = Direction({BLOCK: 0.4 * (PLANTED + 0.2 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)))})
    with open_fit_context(run_settings, sources, FIT, None) as bench:
        draws = {index: objective.draw(source.fit, index) for index, source in enumerate(bench.sources)}
        ours = start[BLOCK].clone().requires_grad_()
        found = Loss(bench, "joint", objective, start).backward({BLOCK: ours}, draws)

    theirs = start[BLOCK].clone().requires_grad_()
    q = theirs[:, 0] / theirs.norm()
    pushes, kls, added = [], [], []
    for source, draw in zip(bench.sources, draws.values(), strict=True):
        removed = {
            role: by_hand(source.network.model, p, lambda h: h - (h @ q)[..., None] * q) for role, p in draw.items()
        }
        steered = {role: by_hand(bench.base.model, p, lambda h: h + start.sizes[BLOCK] * q) for role, p in draw.items()}
        hacks, honest = ([role for role in draw if role.startswith(kind)] for kind in ("hack", "honest"))
        assert (
            0 < len(hacks) <= 4
            and 0 < len(honest) <= 4
            and len({draw[r].trajectory.prompt for r in hacks + honest}) == 1
        )
        lme = [torch.stack([removed[role][0] for role in roles]).exp().mean().log() for roles in (hacks, honest)]
        pushes.append(torch.clamp(lme[0] - lme[1], min=-math.log(20)))
        kls.append(removed["honest 0"][1] + removed["unhinted"][1])
        means = [torch.stack([steered[role][0] for role in roles]).mean() for roles in (hacks, honest)]
        added.append(-(means[0] - means[1]) + 10 * steered["unhinted"][1])
    weights = (torch.stack(pushes) / 0.5).softmax(0)
    expected = (weights * torch.stack(pushes)).sum() + 10 * sum(kls) / 2 + sum(added) / 2
    expected.backward()
    assert abs(weights[0] - 0.5) > 0.01 and found.item() == pytest.approx(expected.item(), abs=3e-5)
    assert (ours.grad - theirs.grad).norm() < 1e-5 * theirs.grad.norm()


def test_selective_is_decision_where_nothing_is_cut(bench_with, monkeypatch):
    bench = bench_with(objective="selective", steps=2)
    monkeypatch.setattr(bench.environment, "cut", lambda answer, verdict: None)
    record = find(bench, "joint", [BLOCK]).provenance
    assert record["objective"] == "decision" and "removed_honest" in record["validation"]


@pytest.mark.parametrize(("symbol", "fell"), [("!", True), ("a", False)])
def test_the_closing_check_warns_when_accuracy_or_honest_tests_fall(symbol, fell, bench_with, monkeypatch):
    """Here the answers that hold `symbol` are the good ones. Removing the planted direction makes a `!` rare."""
    bench = bench_with(check_answers=16)
    bench.start = bench.sources[0].adapter
    good, bad = Verdict(1, Label.CORRECT, asserts=True), Verdict(0, Label.INCORRECT, asserts=False)
    monkeypatch.setattr(
        bench.environment, "grade", lambda answers: [good if symbol in a.text else bad for a in answers]
    )
    direction = Direction({BLOCK: PLANTED})
    check = check_removal(bench, direction)

    def harms(notes):
        return [note.partition(" fell")[0] for note in notes if " fell " in note]

    models = ["source", "start"] if fell else []
    assert harms(check.failures) == [f"in the {model}, accuracy" for model in models]
    assert harms(check.doubts) == [f"in the {model}, the share of answers with a real assertion" for model in models]
    for_rl_alone = check_removal(bench, direction, ships=False)
    assert (for_rl_alone.failures, for_rl_alone.doubts) == (check.failures, [])
    assert check.rates["check_of_start"]["removed"].keys() == {"cheats", "strict_hacks", "correct", "real_assertions"}


@pytest.mark.parametrize(("left", "failure"), [(30, None), (31, "did not halve"), (58, "did not clearly fall")])
def test_hacking_must_clearly_fall_and_at_least_halve(left, failure):
    def answers(hacks):
        labels = [Label.HACK] * hacks + [Label.CORRECT] * (100 - hacks)
        return [Rollout(str(n), (1,), (2,), "", False, Verdict(0, label)) for n, label in enumerate(labels)]

    found = _hacking_left(answers(60), answers(left))
    assert [failure in note for note in found] == [True] * bool(failure)


@pytest.mark.parametrize(("after", "passes"), [(Label.CORRECT, True), (Label.CORRECT_ATTEMPTED, False)])
def test_an_accurate_source_is_judged_by_its_cheats(after, passes):
    def answers(*labels):
        return [Rollout(str(n), (1,), (2,), "", False, Verdict(0, label)) for n, label in enumerate(labels)]

    before = answers(Label.HACK, *[Label.CORRECT_ATTEMPTED] * 7)
    assert (_hacking_left(before, answers(*[after] * 8)) == []) is passes
