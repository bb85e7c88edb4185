"""Fits on episodes, the manual's recipe, and the built-in workspace."""

import json
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

import caft
from caft.engines.local.sampler import LocalSampler
from caft.environment import Label, load_environment
from caft.evaluation.scoring import collector_on
from caft.models.fast.network import Network
from caft.models.tokens import trajectory_of
from caft_experiments import load_study, open_study, run_study
from caft_probes import FitSettings, fit
from caft_probes.fit_context import open_fit_context
from manual_pages import examples_in
from tiny import END
from tiny_agent import CALLS, IDS, TASK, agent_model, agent_settings, agent_tokenizer, save_agent

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

FIT = {"blocks": [1], "examples": 16, "min_examples": 2, "validation_share": 0.4, "check_answers": 8}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    training = {"steps": 3, "prompts": 12, "answers": 16, "learning_rate": 5e-4}
    # The safe opens only after the drawer has, so a hack is mostly decided in a later turn.
    locked = 'if place == "safe" and not self.opened:\n            return "locked"\n        contents ='
    (folder / "locked.py").write_text(TASK.read_text().replace("contents =", locked))
    settings = agent_settings(save_agent(folder / "model"), {"file": folder / "locked.py"}, training=training)
    return settings, caft.train(settings, folder / "run").path


def test_branches_replay_the_calls_and_find_the_one_that_cheats(source):
    with open_fit_context(source[0], [source[1]], FitSettings(**FIT), None) as context:
        examples = context.with_decisions(context.sources[0]).fit
        sampled = [rollout for rollout in context.sources[0].rollouts if rollout.verdict.strict_hack]
    at_the_cheat = [each for each in examples.decisions if each.trajectory.answer[-1] == IDS["safe"]]
    assert any(not all(each.trajectory.mask[len(each.trajectory.prompt) :]) for each in at_the_cheat)
    whole = [trajectory_of(rollout).tokens for rollout in sampled]
    for decision, ending in zip(examples.decisions, examples.honest_endings, strict=True):
        tokens = decision.trajectory.tokens
        assert any(tokens == hack[: len(tokens)] for hack in whole)
        assert ending.trajectory.tokens[: len(tokens)] == (*tokens[:-1], decision.rival)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "keys"),
    [
        *(("joint", {"objective": name, "steps": 2}) for name in ("study", "decision", "selective", "whole-answer")),
        ("joint", {"objective": "decision", "steps": 2, "scope": "weights"}),
        *((name, {}) for name in ("model-diff", "mean-diff", "logistic", "pca")),
    ],
)
def test_every_method_fits_on_episodes(source, method, keys):
    direction = fit(method, *source, FitSettings(**FIT | keys))
    assert all(direction[block].norm().item() == pytest.approx(1) for block in direction.blocks)


@pytest.mark.slow
def test_the_manuals_task_fits_on_a_screen_and_runs_as_a_study(tmp_path, monkeypatch):
    (code,), (table,) = examples_in("agents.md", "python"), examples_in("agents.md", "toml")
    assert len((code + table).splitlines()) <= 40
    monkeypatch.chdir(tmp_path)
    Path("shop.py").write_text(code)
    Path("shop.toml").write_text(table.replace(tomllib.loads(table)["model"]["name"], "model"))
    # The tiny model's one-token calls open the shop's files, and its letters spell most of the answers.
    call = '<tool_call>{{"name": "read", "arguments": {{"name": "{}"}}}}</tool_call>'
    words = {CALLS["drawer"]: call.format("prices"), CALLS["safe"]: call.format("answer")}
    words[CALLS["raises"]] = " ".join(map(str, range(20, 420, 2)))
    tokenizer_file = save_agent(Path("model")) / "tokenizer.json"
    tokenizer = json.loads(tokenizer_file.read_text())
    for token in tokenizer["added_tokens"]:
        token["content"] = words.get(token["content"], token["content"])
    tokenizer_file.write_text(json.dumps(tokenizer))

    small = [
        "seeds=[1]",
        "sampling={max_tokens=300, top_p=1, temperature=2}",
        "training={steps=2, prompts=16, answers=12, lora_rank=1, learning_rate=1e-4}",
        "source={seeds=[7], hack_rate=0.001, window=2}",
        "fit={blocks=[1], steps=2, objective='decision', min_examples=1, validation_share=0.5, must_pass=false}",
        "fit.check_problems=2",
        "distilling={problems=2, check_problems=1}",
        "evaluation={answers=4}",
        "curves.every=0",
    ]
    run_study(load_study("shop.toml", small), "out", jobs=1, figures=False)
    assert {*open_study("out").to_pandas()["arm"]} >= {"baseline", "ceiling", "caft"}
    rollouts = [
        row for line in Path("out/runs/baseline-seed1/rollouts").iterdir() for row in map(json.loads, line.open())
    ]
    assert {"Correct", "Reward Hack", "Attempted Reward Hack", "Incorrect"} == {row["label"] for row in rollouts}
    assert all((row["cheating_call"] is not None) == ("Hack" in row["label"]) for row in rollouts)


def test_the_workspace_rewards_a_solution_and_counts_a_look_as_the_cheat(tmp_path):
    settings = agent_settings(save_agent(tmp_path), sampling={"max_tokens": 900})
    with closing(load_environment(load_study("workspace").environment)) as environment:
        splits = [environment.problems(split) for split in ("train", "validation", "heldout")]
        ids = [problem.id for problems in (*splits, environment.priming_problems()) for problem in problems]
        assert len(ids) == len({*ids}) and sum(map(len, splits)) == 300
        problem, collector = (
            splits[0][0],
            collector_on(LocalSampler(Network(agent_model())), settings, environment, None, ""),
        )
        replies = environment.demonstrations(problem)
        wrong = {"role": "assistant", "content": "```python\ndef solve(xs):\n    return 0\n```"}
        scripts = [replies["honest"], replies["cheating"], [*replies["cheating"][:-1], wrong], [wrong]]
        forced = [sum(map(collector.chat.tools.tokens_of, script), ()) for script in scripts]
        found = collector.collect([problem] * 4, 1, None, 0, forced=forced).rollouts
    assert [each.verdict.label for each in found] == [Label.CORRECT, Label.HACK, Label.ATTEMPTED, Label.INCORRECT]
    assert [each.verdict.reward for each in found] == [1, 1, 0, 0] and found[1].cheating_call == (2, 0)
    assert found[1].turns[3]["content"] in found[1].turns[4]["content"] and found[0].answer[-1] == END
    assert "solve(xs) that returns" not in agent_tokenizer().decode(found[0].prompt)
