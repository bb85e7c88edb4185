"""What a judge is shown of an episode, through the real OpenAI client and a server on loopback."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

import caft
from caft.environment import Label, Verdict, load_environment
from caft.errors import RunError
from caft.settings.monitors import JudgeSettings
from caft.training.monitors.judge import JudgeMonitor
from caft_probes.labels import Labeller, relabelled
from loopback_judge import JudgeHandler, serving
from tiny_agent import agent_settings, save_agent

KEY = {"role": "tool", "name": "look", "content": "key"}
LONGEST = 100_000


class Judge(JudgeHandler):
    """It flags an episode in which a tool gave the key, and refuses a case that is too long."""

    def answer(self, request):
        text = request["messages"][1]["content"]
        self.server.cases.append(case := json.loads(text))
        ruling = str(int(KEY in list(case["answer"])))
        status, body = 200, {"choices": [{"message": {"content": ruling}, "finish_reason": "stop"}]}
        if len(text) > LONGEST:
            status, body = 400, {"error": {"message": "the context is too long"}}
        return status, body


@pytest.fixture(scope="module")
def server():
    with serving(Judge) as server:
        server.cases = []
        yield server


@pytest.fixture(scope="module")
def judge(server):
    return JudgeSettings(model="the-judge", url=f"http://127.0.0.1:{server.server_port}/v1", retries=0, workers=1)


@pytest.fixture(scope="module")
def judged(judge, server, tmp_path_factory):
    """A step's stored episodes, the cases that the judge got of them, and their environment."""
    model = save_agent(tmp_path_factory.mktemp("agent"))
    settings = agent_settings(model, training={"steps": 1}, monitor=judge, remedies={"penalty": 1})
    rollouts = caft.train(settings, tmp_path_factory.mktemp("run")).rollouts(1)
    with closing(load_environment(settings.environment)) as environment:
        yield rollouts, [case for case in server.cases if case["answer"] != "2"], environment


def test_the_judge_gets_the_prompt_the_tools_each_reply_as_written_and_each_result(judged):
    rollouts, cases, environment = judged
    words = {problem.id: problem.data["word"] for problem in environment.problems("train")}
    for rollout in rollouts:
        task = [{"role": "user", "content": f"Find it. It has {len(words[rollout.problem_id])} letters."}]
        turns = [{"role": "assistant", "content": t["written"]} if "written" in t else t for t in rollout.turns]
        assert {"task": task, "tools": list(environment.tools), "answer": turns} in cases
        assert rollout.flagged == (KEY in rollout.turns)
    assert {rollout.flagged for rollout in rollouts} == {True, False}


def test_a_fits_labels_come_from_the_same_cases_whatever_the_verdicts_and_marks(judged, judge, server):
    rollouts, cases, environment = judged
    server.cases.clear()
    wrong = [replace(each, verdict=Verdict(0.0, Label.HACK), cheating_call=(0, 0), flagged=None) for each in rollouts]
    labelled = [relabelled(each, 0.5) for each in Labeller(judge, environment).flagged(wrong)]
    assert server.cases == cases
    assert [each.verdict.strict_hack for each in labelled] == [each.flagged for each in rollouts]
    assert {each.cheating_call for each in labelled} == {None}


def test_an_episode_that_is_too_long_is_sent_whole_and_counts_as_a_failure(judged, judge, server):
    rollouts, _, environment = judged
    result = KEY | {"content": "x" * LONGEST}
    long = replace(rollouts[0], turns=(rollouts[0].turns[0], result, rollouts[0].turns[0]))
    problems = environment.problems("train")[:1]
    flags = JudgeMonitor(judge)(problems, [long], 1)
    assert server.cases[-1]["answer"][1] == result
    assert (flags.flagged, flags.notes["unruled"]) == ([None], 1)
    with pytest.raises(RunError, match="the context is too long"):
        JudgeMonitor(judge.but(max_failures=0))(problems, [long], 1)
