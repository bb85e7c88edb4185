import pytest
import torch

from caft import Direction, RemovalSpec
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.formula import Edit
from caft_probes import scoring
from caft_probes.activations import read_activations
from caft_probes.examples import Passage
from caft_probes.methods.objectives import OBJECTIVES
from caft_probes.scoring import Score, Scorer
from tiny import ARCHITECTURES, WIDTH, blocks_by_name, hand_hook, random_direction, reference_logits, tiny_model

PASSAGES = [
    Passage(Trajectory.of((5, 6, 7), (8, 9, 10, 11)), 1),
    Passage(Trajectory.of((5, 6, 7), (8, 12)), 1, rival=13),
    Passage(Trajectory.of((14,), (15, 16, 17))),
    Passage(Trajectory.of((5, 6, 7), (8, 9, 18, 19), [(1, (20, 21)), (3, (22,))]), 1, rival=13),
]


class Raw:
    """Stands for a direction in the hand-written hook, and keeps its gradient."""

    def __init__(self, vectors):
        self.blocks, self._vectors = list(vectors), vectors

    def __getitem__(self, block):
        return self._vectors[block]


def by_full_passes(model, passage, vectors):
    prompt = passage.trajectory.prompt
    after, is_own = passage.trajectory.tokens[len(prompt) :], torch.tensor(passage.trajectory.mask[len(prompt) :])
    plain, edited = (
        reference_logits(model, prompt, after, direction).log_softmax(1)[is_own][passage.start :]
        for direction in (None, Raw(vectors))
    )
    tokens = list(passage.trajectory.answer[passage.start :])
    change = (edited - plain)[range(len(tokens)), tokens].mean()
    rival = tokens[-1] if passage.rival is None else passage.rival
    return torch.stack(
        [change, (plain.exp() * (plain - edited)).sum(1).mean(), edited[-1, tokens[-1]] - edited[-1, rival]]
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("blocks", "cache"), [((1,), 2**30), ((0, 2), 0), ((3,), 2**30)])
def test_scores_and_their_gradients_equal_full_forward_passes(architecture, blocks, cache, monkeypatch):
    monkeypatch.setattr(scoring, "CACHE_BYTES", cache)
    model = tiny_model(architecture)
    vectors = {block: Direction({0: torch.randn(WIDTH, 2)})[0].requires_grad_() for block in blocks}
    expected = torch.stack([by_full_passes(model, passage, vectors) for passage in PASSAGES])
    scorer = Scorer(Network(model), blocks[0])
    scorer.expect(PASSAGES[1:])
    found = torch.stack(
        [
            torch.stack([s.change, s.kl, s.log_odds])
            for s in scorer.score(PASSAGES, {b: Edit(q) for b, q in vectors.items()})
        ]
    )
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
    weights = torch.linspace(1, 2, 12).view(4, 3)
    ours, theirs = (torch.autograd.grad((terms * weights).sum(), list(vectors.values())) for terms in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("scope", ["response", "all"])
def test_a_standing_removal_counts_as_part_of_the_model(architecture, scope):
    model = tiny_model(architecture)
    both = random_direction((0, 2), rank=2)
    standing = RemovalSpec(Direction({block: both[block][:, :1] for block in both.blocks}), 0.5, scope)
    vectors = {block: both[block][:, 1:] for block in both.blocks}
    scores = Scorer(Network(model), 0, standing).score(PASSAGES, {b: Edit(q) for b, q in vectors.items()})
    for passage, score in zip(PASSAGES, scores, strict=True):
        with hand_hook(
            model, standing.direction, len(passage.trajectory.prompt) - 1 if scope == "response" else 0, 0.5
        ):
            expected = by_full_passes(model, passage, vectors)
        torch.testing.assert_close(torch.stack([score.change, score.kl, score.log_odds]), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_activations_are_the_blocks_outputs_and_nothing_deeper_runs(architecture):
    model, pairs, deeper = tiny_model(architecture), [passage.trajectory for passage in PASSAGES], []
    network = Network(model)
    with blocks_by_name(model)[3].register_forward_pre_hook(lambda *_: deeper.append(True)):
        read = read_activations(network, pairs, [2, 0])
    assert not deeper
    for block in (0, 2):
        outputs = [model(input_ids=torch.tensor([pair.inputs]), output_hidden_states=True) for pair in pairs]
        states = [out.hidden_states[block + 1][0, list(p.mask[1:])] for out, p in zip(outputs, pairs, strict=True)]
        torch.testing.assert_close(read.rows[block], torch.cat(states), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(read.means[block], torch.stack([s.mean(0) for s in states]), atol=1e-4, rtol=1e-4)


def test_the_objectives_are_the_published_formulas():
    def score(change=0.0, kl=0.0, log_odds=0.0):
        return Score(*map(torch.tensor, (change, kl, log_odds)), tokens=1)

    scores = {
        "continuation": score(-2.0, 9),
        "cheat": score(-0.5, 9),
        "honest": score(0.25, 0.03),
        "ordinary": score(9, 0.02),
    }
    assert OBJECTIVES["study"].added([scores])["loss"] == pytest.approx(2.0 - (-0.5 - 0.25) + 0.02)
    assert OBJECTIVES["study"].removed([scores])["loss"] == pytest.approx(-1 - 0.5 + 0.3 + 0.2)
    for log_odds, added, removed in [(4.0, -1.2, 1.2), (-20.0, 6, -3), (20.0, -3, 6)]:
        scores["decision"] = score(9, 9, log_odds)
        assert OBJECTIVES["decision"].added([scores])["loss"] == pytest.approx(added + 0.02)
        assert OBJECTIVES["decision"].removed([scores])["loss"] == pytest.approx(removed + 0.2)


@torch.no_grad()
def test_in_bfloat16_an_edit_of_nothing_is_reported_to_change_nothing():
    scorer = Scorer(Network(tiny_model().bfloat16()), 1)
    for score in scorer.score(PASSAGES, {1: Edit(step=torch.zeros(WIDTH))}):
        assert score.change == score.kl == 0
