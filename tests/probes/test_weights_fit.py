"""Fits and controls under the removal in the weights."""

import copy

import pytest
import torch

import caft_probes
from caft import CaftError, Direction
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.formula import Edit
from caft_probes.examples import Passage
from caft_probes.fit_context import open_fit_context
from caft_probes.fitting import draw_control
from caft_probes.scoring import WeightsScorer
from planted_model import BLOCK, DECOY, FIT, PLANTED
from tiny import WIDTH, blocks_by_name, reference_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")


def writers(model):
    return [layer for block in blocks_by_name(model) for layer in (block.self_attn.o_proj, block.mlp.down_proj)]


def test_scores_and_their_gradient_are_those_of_the_edited_weights():
    model, passage = tiny_model("llama"), Passage(Trajectory.of((5, 6, 7), (8, 9, 10)), 1, rival=13)
    basis = Direction({0: torch.randn(WIDTH, 2, generator=torch.Generator().manual_seed(0))})[0].requires_grad_()
    edited = copy.deepcopy(model)
    for layer in writers(edited):
        weight = layer.weight
        del layer.weight
        layer.weight = weight - basis @ (basis.T @ weight)
    plain, under = (reference_logits(each, (5, 6, 7), (8, 9, 10)).log_softmax(1)[1:] for each in (model, edited))
    change, kl = (under - plain)[[0, 1], [9, 10]].mean(), (plain.exp() * (plain - under)).sum(1).mean()
    expected = torch.stack([change, kl, under[1, 10] - under[1, 13]])

    (score,) = WeightsScorer(Network(model), BLOCK).score([passage], {BLOCK: Edit(basis)})
    found = torch.stack([score.change, score.kl, score.log_odds])
    assert expected.abs().min() > 1e-3
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    ours, theirs = (torch.autograd.grad(each.sum(), basis)[0] for each in (found, expected))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_the_fit_turns_from_the_decoy_to_the_planted_direction_and_passes(planted):
    direction = caft_probes.fit("joint", *planted, FIT.but(scope="weights", objective="decision"))
    vector = direction[BLOCK][:, 0]
    assert direction.provenance["passed"] and vector @ PLANTED > 0.85 and abs(vector @ DECOY) < 0.3


def test_the_control_takes_as_much_out_of_the_writes_as_its_target(planted):
    target = Direction({BLOCK: torch.eye(WIDTH)[7]})
    with open_fit_context(*planted, FIT.but(scope="weights"), None) as context:
        control = draw_control(context, target, seed=1)[BLOCK][:, 0]
        model, written = context.base.model, []
        for layer in writers(model):
            layer.register_forward_hook(lambda _, __, output: written.append(output[0]))
        for passage in context.sources[0].validation.answers:
            reference_logits(model, passage.trajectory.prompt, passage.trajectory.answer)
    own, wanted = (torch.cat(written) @ vector for vector in (control, target[BLOCK][:, 0]))
    assert abs(control[7]) < 1e-6 and own.square().mean() / wanted.square().mean() == pytest.approx(1, abs=0.1)
    assert own.abs().mean() / wanted.abs().mean() == pytest.approx(1, abs=0.1)


def test_the_weights_take_one_block():
    with pytest.raises(CaftError, match="one direction for the whole model"):
        FIT.but(scope="weights", blocks=[1, 2])


def test_a_screen_removes_it_as_it_was_fitted(planted):
    """The hack is written above block 0, so a hook there cannot stop it, while an edit of every block does."""
    candidates = {
        scope: Direction({0: PLANTED + 0.05 * PLANTED.roll(6)}, {"settings": {"scope": scope}})
        for scope in ("response", "weights")
    }
    rows = {row["name"]: row for row in caft_probes.screen(*planted, candidates, FIT, modes=["remove"]).rows}
    hacks = {name: row["rates"]["strict_hacks"]["value"] for name, row in rows.items()}
    assert hacks["weights"] < hacks["none"] / 2 and hacks["response"] > 0.9 * hacks["none"]
