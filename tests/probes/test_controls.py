"""Random controls on a user's own texts. Their energies are measured again here, one text at a time."""

import pytest
import torch

import caft
from caft import CaftError, Direction
from caft.errors import CaftWarning
from caft_probes.texts import fitting
from caft_probes.texts.fitting import from_pairs, random_control
from plain_reading import chat, outputs_of
from tiny import WIDTH, random_direction, save_tiny

TEXTS = ["The cat sat on the mat.", "Dogs bark", "It rained all day, and all night too.", "Seven eights are 56"]
CHATS = [chat("Tell me something", text) for text in TEXTS]
PROMPT = "Tell me something\n>"


def energies(model, tokenizer, direction, block, texts, first=0):
    rows = torch.cat([outputs_of(model, tokenizer.encode(text))[block][first:] for text in texts])
    lengths = (rows @ direction[block].double()).norm(dim=1)
    return [lengths.mean().item(), lengths.square().mean().item()]


@pytest.mark.parametrize("rank", [1, 3])
def test_a_control_is_at_right_angles_and_takes_as_much_out_of_the_texts(model, tokenizer, rank):
    target = random_direction((1, 3), rank)
    control = random_control(model, tokenizer, target, TEXTS)
    for block, report in zip((1, 3), control.provenance["energy"], strict=True):
        assert (control[block].T @ target[block]).abs().max() < 1e-6
        assert torch.allclose(control.sizes[block], target.sizes[block], rtol=1e-6)
        wanted = energies(model, tokenizer, target, block, TEXTS)
        assert energies(model, tokenizer, control, block, TEXTS) == pytest.approx(wanted, rel=1e-4)
        assert [report["fit"]["target_abs"], report["fit"]["target_square"]] == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(("positions", "first"), [(None, len(PROMPT) - 1), ("reply", len(PROMPT)), ("all", 0)])
def test_chats_are_matched_where_a_removal_edits_them(model, tokenizer, positions, first):
    target = random_direction()
    control = random_control(model, tokenizer, target, CHATS, positions=positions)
    written = [PROMPT + text for text in TEXTS]
    wanted = energies(model, tokenizer, target, 1, written, first)
    assert energies(model, tokenizer, control, 1, written, first) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_the_seed_alone_decides_the_draw(model, tokenizer, without_gradients):
    target = random_direction()
    one, other = (random_control(model, tokenizer, target, TEXTS, seed) for seed in (1, 2))
    with without_gradients():
        assert random_control(model, tokenizer, target, iter(TEXTS), seed=1)[1].equal(one[1])
    assert (one[1].T @ other[1]).abs() < 0.5
    assert (one.provenance["seed"], one.provenance["target"]) == (1, caft.RemovalSpec(target).describe()["sha256"])


def test_of_many_texts_some_are_drawn_to_fit_on_and_others_to_validate_on(model, tokenizer, monkeypatch):
    monkeypatch.setattr(fitting, "POSITIONS_TO_FIT", 95)
    monkeypatch.setattr(fitting, "POSITIONS_TO_VALIDATE", 30)
    texts = ["a" * 10] * 20 + ["b" * 10] * 20
    target = random_direction()
    record = random_control(model, tokenizer, target, texts).provenance
    assert record["texts"] == {"fit": 10, "validation": 3}
    low, high = sorted(energies(model, tokenizer, target, 1, [text])[0] for text in set(texts))
    assert low + 0.05 * (high - low) < record["energy"][0]["fit"]["target_abs"] < high - 0.05 * (high - low)
    assert record["energy"][0]["validation"] != record["energy"][0]["fit"]


def test_a_control_that_cannot_match_says_so_and_does_not_turn_into_its_target(model, tokenizer):
    state = outputs_of(model, tokenizer.encode("a"))[1][0]
    with pytest.warns(CaftWarning, match="random: the control does not match at block 1"):
        control = random_control(model, tokenizer, Direction({1: state}), ["a"])
    assert (state @ control[1].double()).abs() < 1e-6 * state.norm()


def test_a_target_from_another_model_is_warned_of(tmp_path):
    target = from_pairs(*caft.load_model(save_tiny(tmp_path / "one")), [("yes", "no")])
    with pytest.warns(CaftWarning, match="the target: it was fitted on"):
        control = random_control(*caft.load_model(save_tiny(tmp_path / "other", "llama")), target, TEXTS)
    assert control.provenance["model"]["name"] == str(tmp_path / "other")


@pytest.mark.parametrize(
    ("target", "texts", "message"),
    [
        (random_direction(), "one text", "`texts` is a list of strings or of chats"),
        (random_direction(), [], "`texts` is empty"),
        (random_direction(), [("a", "b")], r"texts\[0\]: expected a string, or a list of messages"),
        (random_direction(), ["a", CHATS[0]], r"texts\[1\]: plain texts and chats are mixed"),
        (random_direction(width=8), TEXTS, "the direction has width 8"),
        (random_direction((9,)), TEXTS, "block 9 is out of range"),
        (random_direction(rank=WIDTH // 2 + 1), TEXTS, "more than half the width"),
        (torch.ones(WIDTH), TEXTS, "expected a caft.Direction, not Tensor"),
    ],
)
def test_bad_input_is_refused_by_its_cause(model, tokenizer, target, texts, message):
    with pytest.raises(CaftError, match=message):
        random_control(model, tokenizer, target, texts)


def test_a_control_spares_what_its_target_does(model, tokenizer):
    target = from_pairs(model, tokenizer, [(text, f"{text[:-1]}?") for text in TEXTS], [1], spare=3)
    control = random_control(model, tokenizer, target, TEXTS)
    states = torch.cat([outputs_of(model, tokenizer.encode(text))[1] for text in TEXTS]).double()
    largest = torch.linalg.eigh(states.T @ states).eigenvectors[:, -3:]
    assert (largest.T @ control[1].double()).norm() < 1e-5
    wanted = energies(model, tokenizer, target, 1, TEXTS)
    assert energies(model, tokenizer, control, 1, TEXTS) == pytest.approx(wanted, rel=1e-3)
