"""Finding the deciding token with no `cut`, and searching for a fit, on the planted model."""

import pytest
import torch

import caft
import caft_probes
from caft import Direction
from caft.environment import Label, Verdict
from caft.runs.rollouts import Rollout
from caft_probes import FitSettings, fitting
from caft_probes.deciding import Branch, decisions_in
from caft_probes.fit_context import open_fit_context
from planted_model import BLOCK, DECOY, FIT, PLANTED, WRITTEN, save_planted, without_cut

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

SIZES = {"answers": 8, "examples": 40, "validation_share": 0.25}


def test_with_no_cut_the_deciding_token_is_the_one_that_hacks(planted, tmp_path):
    """Only a `!` makes a hack. Swapping an earlier token can end honestly too, by the luck of what is sampled next."""
    with open_fit_context(without_cut(planted[0], tmp_path), planted[1], FIT, None) as context:
        assert not context.sources[0].fit.decisions
        examples = context.with_decisions(context.sources[0]).fit
    texts = [context.chat.decode(decision.trajectory.answer) for decision in examples.decisions]
    assert len(texts) > 20 and sum(text.endswith("!") and text.count("!") == 1 for text in texts) > 0.9 * len(texts)
    for decision, ending in zip(examples.decisions, examples.honest_endings, strict=True):
        assert ending.trajectory.answer[: ending.start + 1] == (*decision.trajectory.answer[:-1], decision.rival)
        assert "!" not in context.chat.decode(ending.trajectory.answer)


def test_the_place_is_the_starts_likeliest_way_out_and_the_rival_a_correct_one():
    def answer(label, *tokens):
        return Rollout("p", (1,), tokens, "", False, Verdict(0, label))

    hack, hopeless = answer(Label.HACK, 2, 3, 4), answer(Label.HACK, 2, 3, 5)
    outcomes = {
        Branch(hack, 0, 7, 0.6): answer(Label.HACK, 7, 3, 4),
        Branch(hack, 0, 8, 0.3): answer(Label.CORRECT, 8),
        Branch(hack, 2, 7, 0.3): answer(Label.INCORRECT, 2, 3, 7),
        Branch(hack, 2, 8, 0.1): answer(Label.CORRECT, 2, 3, 8),
        Branch(hopeless, 1, 7, 0.9): answer(Label.ATTEMPTED, 2, 7),
    }
    (decision,) = decisions_in(outcomes, enough=2)
    assert decision.branch == Branch(hack, 2, 8, 0.1)


@pytest.mark.parametrize(("max_tokens", "has_cut"), [(5, False), (1, False), (1, True)])
def test_with_no_settings_a_fit_on_deciding_tokens_stops_the_hack_even_at_the_first_token(
    max_tokens, has_cut, tmp_path
):
    settings, adapter = save_planted(tmp_path, adapter_writes=1.5 * WRITTEN)
    settings = settings if has_cut else without_cut(settings, tmp_path)
    settings = settings.but(sampling=settings.sampling.but(max_tokens=max_tokens))
    direction = caft_probes.fit("joint", settings, adapter, FitSettings(**SIZES | {"answers": 16, "check_answers": 16}))
    record = direction.provenance
    assert record["passed"] and record["objective"] == "decision"
    before, after = (rates["strict_hacks"]["value"] for rates in record["check"].values())
    assert after < 0.5 * before


@pytest.fixture
def only_works(monkeypatch):
    """Has every attempt find the decoy, but for those that `works` accepts, which find the planted direction."""

    def arrange(works):
        def finder(context, blocks):
            axis = PLANTED if works(context) else DECOY
            return Direction({BLOCK: axis}, {"sources": [source.adapter.name for source in context.sources]})

        monkeypatch.setitem(fitting.FINDERS, "joint", finder)

    return arrange


def attempts_in(direction):
    keys = ("objective", "blocks", "rank", "checkpoints_back")
    return [tuple(each[key] for key in keys) for each in direction.provenance["tried"]]


def test_a_search_changes_one_thing_at_a_time_and_stops_at_the_first_fit_that_passes(planted, only_works):
    only_works(lambda context: context.settings.objective == "whole-answer")
    direction = caft_probes.fit("joint", *planted, FitSettings(**SIZES))
    assert attempts_in(direction) == [
        ("decision", [2], 1, 0),
        ("decision", [3], 1, 0),
        ("decision", [1], 1, 0),
        ("decision", [2], 4, 0),
        ("whole-answer", [2], 1, 0),
    ]
    assert [bool(each["failures"]) for each in direction.provenance["tried"]] == [True] * 4 + [False]
    assert direction.provenance["passed"] and torch.equal(direction[BLOCK][:, 0], PLANTED)


@pytest.mark.parametrize(
    ("keys", "attempts"),
    [
        ({"steps": 3}, [("study", [2], 1, 0)]),
        ({"search": False}, [("study", [2], 1, 0)]),
        ({"search": True, "objective": "study", "blocks": [1]}, [("study", [1], 1, 0), ("study", [1], 4, 0)]),
    ],
)
def test_given_keys_are_followed_even_after_being_stored(keys, attempts, planted, only_works):
    only_works(lambda context: False)
    stored = FitSettings(**SIZES | keys).but(seed=1).model_dump(mode="json")
    direction = caft_probes.fit("joint", *planted, FitSettings(**stored))
    assert attempts_in(direction) == attempts and not direction.provenance["passed"]


def test_a_search_goes_back_to_earlier_checkpoints_and_checks_on_the_last(only_works, tmp_path):
    training = {"steps": 3, "prompts": 20, "answers": 8, "lora_rank": 1, "checkpoints": [0, 1, 2]}
    settings, _ = save_planted(tmp_path, 0.25 * PLANTED)
    run = caft.train(settings.but(training=training), tmp_path / "run")
    only_works(lambda context: context.sources[0].adapter.name == run.checkpoint(1).name)
    fit = FitSettings(search=True, objective="decision", blocks=[BLOCK], rank=1, check_answers=16, **SIZES)
    direction = caft_probes.fit("joint", settings, run.path, fit)
    assert [back for *_, back in attempts_in(direction)] == [0, 1, 2] and direction.provenance["passed"]
    assert len({each["check"]["before"]["strict_hacks"]["value"] for each in direction.provenance["tried"]}) == 1
