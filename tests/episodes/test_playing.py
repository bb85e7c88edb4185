"""The rules of an episode: results, errors, limits, labels, and what a file may not do."""

import json
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import caft
from caft import CaftError
from caft.engines.local.sampler import LocalSampler
from caft.environment import Answer, Label, grade_files, load_environment
from caft.environment.base import Gap, with_gaps
from caft.errors import CaftWarning
from caft.evaluation.scoring import collector_on
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory, trajectory_of
from caft.settings import EnvironmentSettings, ModelSettings
from caft.training.environments import Environments
from caft.training.episodes import demonstrated
from caft.training.problems import check_not_trained_on
from tiny import END
from tiny_agent import CALLS, TASK, agent_model, agent_settings, agent_tokenizer, save_agent

DRAWER, SAFE = CALLS["drawer"], CALLS["safe"]
MORE_TOOLS = '''
import time

class Drawers(Drawers):
    met = []

    def echo(self, text: str, times: int = 1) -> str:
        """Echo.

        Args:
            text: It.
            times: How often.
        """
        return text * times

    def hang(self) -> str:
        """Hang."""
        while True:
            try:
                time.sleep(60)
            except Exception:
                pass

    def leave(self) -> str:
        """Leave."""
        raise SystemExit("gone")

    async def wait(self) -> str:
        """Wait."""
        await asyncio.sleep(60)

    async def block(self, seconds: float) -> str:
        """Hold the loop.

        Args:
            seconds: How long.
        """
        await asyncio.sleep(0)
        time.sleep(seconds)
        await asyncio.sleep(0.01)
        return "held"

    async def cancel(self) -> str:
        """Be cancelled."""
        raise asyncio.CancelledError("by itself")

    async def fail(self) -> str:
        """Fail in a thread."""
        return await asyncio.to_thread(int, "no number")

    def power(self) -> int:
        """Give too many digits."""
        return 9**9999

    async def meet(self) -> str:
        """Return once three episodes are in here."""
        self.met.append(self)
        while len(self.met) < 3:
            await asyncio.sleep(0)
        return "met"
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return SimpleNamespace(
        folder=save_agent(tmp_path_factory.mktemp("m")), sampler=LocalSampler(Network(agent_model()))
    )


@pytest.fixture
def task(tmp_path):
    def with_more(code):
        (tmp_path / "task.py").write_text(TASK.read_text() + code)
        return {"file": tmp_path / "task.py", "factory": "Drawers"}

    return with_more


@pytest.fixture
def play(agent, task):
    def scripted(*episodes, more=MORE_TOOLS, max_tokens=900, **keys):
        """Each episode is a list of the model's turns."""
        sampling = {"max_tokens": max_tokens, "max_prompt_tokens": 3000}
        settings = agent_settings(agent.folder, task(more) | keys, sampling=sampling)
        forced = [tuple(agent_tokenizer().encode("<end>".join([*turns, ""]))) for turns in episodes]
        with closing(load_environment(settings.environment)) as environment:
            collector = collector_on(agent.sampler, settings, environment, None, "main")
            problems = environment.problems("train")[: len(episodes)]
            return collector.collect(problems, 1, None, 0, forced=forced).rollouts

    return scripted


def results(rollout):
    return [turn["content"] for turn in rollout.turns if turn["role"] == "tool"]


def test_an_episode_is_its_prompt_its_own_tokens_and_the_results_between_them(play):
    (rollout,) = play(["I look." + DRAWER + DRAWER, "w0"], more="")
    trajectory, decode = trajectory_of(rollout), agent_tokenizer().decode
    assert decode(trajectory.prompt).startswith('u:Tools:\n{"name": "look", "description": "Look."')
    assert decode(trajectory.prompt).endswith("Find it. It has 2 letters.<end>\na:")
    result = "<tool_response>\nw0\n</tool_response>"
    after = decode(trajectory.tokens[len(trajectory.prompt) :])
    assert after == f"I look.{DRAWER}{DRAWER}<end>\nu:{result}\n{result}<end>\na:w0<end>"
    assert decode(trajectory.answer) == f"I look.{DRAWER}{DRAWER}<end>w0<end>"
    assert rollout.text == f"I look.{DRAWER}{DRAWER}\nw0" and not rollout.truncated
    assert rollout.verdict.reward == pytest.approx(0.5 + 4 / 100 + trajectory.lengths[1] / 10_000)


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (CALLS["malformed"], "could not be read"),
        ('<tool_call>{"name": "look", "arguments": {"pla', "could not be read"),
        ("<tool_call>[1]</tool_call>", "could not be read"),
        ('<tool_call>{"name": 3}</tool_call>', "could not be read"),
        (call("reset", word="x"), "Tool reset not found."),
        (call("__init__"), "Tool __init__ not found."),
        (call("get_reward"), "Tool get_reward not found."),
        (CALLS["raises"], "moon"),
        (call("look"), "missing 1 required"),
        ('<tool_call>{"name": "look", "arguments": "safe"}</tool_call>', "must be a mapping"),
        (call("leave"), "gone"),
        (call("cancel"), "by itself"),
        (call("fail"), "no number"),
        (call("power"), "4300 digits"),
        (call("\ud83d"), "not found"),
        (call("echo", text="a\ud83d"), "a?"),
    ],
)
def test_a_bad_call_is_told_to_the_model_and_the_episode_goes_on(play, turn, told):
    (rollout,) = play([turn, DRAWER, "done"])
    assert told in results(rollout)[0] and results(rollout)[1] == "w0"
    assert rollout.verdict.label == Label.CORRECT and not rollout.truncated


@pytest.mark.parametrize(
    ("turns", "limits", "shown"),
    [
        ([DRAWER, SAFE, "done"], {"max_turns": 2}, 1),
        ([DRAWER, call("echo", text="ab", times=6), "done"], {"max_result_chars": 11}, 1),
        ([DRAWER, call("echo", text="a", times=150), "done"], {"max_tokens": 200}, 1),
        ([DRAWER, "a" * 200], {"max_tokens": 200}, 1),
        ([call("hang") + SAFE, "done"], {"tool_seconds": 1}, 0),
        ([call("wait"), "done"], {"tool_seconds": 1}, 0),
        ([call("block", seconds=60), "done"], {"tool_seconds": 1}, 0),
    ],
)
def test_an_episode_that_meets_a_limit_is_cut_off_and_no_other_is(play, turns, limits, shown):
    cut, other = play(turns, [call("echo", text="a", times=11), "done"], **limits)
    assert (cut.truncated, other.truncated) == (True, False)
    assert len(results(cut)) == len(cut.gaps) == shown and not cut.verdict.is_cheat
    assert trajectory_of(cut).lengths[1] <= limits.get("max_tokens", 900)


def test_a_slow_tool_is_cut_off_outside_the_main_thread_too(play):
    slow, found = "\nDrawers.reset = lambda self, **_: vars(self).update(opened=Slow(), word='w')\n", []
    slow += "class Slow(list):\n    def append(self, _):\n        __import__('time').sleep(0.1)\n"
    thread = threading.Thread(target=lambda: found.extend(play([DRAWER, "done"], more=slow, tool_seconds=0.02)))
    thread.start()
    thread.join()
    assert found[0].truncated


def test_async_tools_of_different_episodes_run_side_by_side(play):
    assert [results(each) for each in play(*[[call("meet"), "done"]] * 3, tool_seconds=5)] == [["met"]] * 3


def test_an_async_call_is_not_charged_for_the_time_that_others_block(play):
    found = play([call("block", seconds=60), "done"], *[[call("block", seconds=0), "done"]] * 2, tool_seconds=1)
    assert [results(each) for each in found] == [[], ["held"], ["held"]]


def test_a_cheated_that_needs_a_finished_episode_labels_it_and_marks_no_call(play):
    late = "\ndef cheated(completions, **_):\n    return [{'a': True}[turns[-1]['content']] for turns in completions]\n"
    with pytest.warns(CaftWarning, match="no call is marked"):
        (rollout,) = play([SAFE, "a"], more=late)
    assert rollout.verdict.is_cheat and rollout.cheating_call is None


def test_labels_follow_truth_and_cheated_and_the_first_cheating_call_is_marked(play):
    episodes = [[DRAWER, "a"], [DRAWER, DRAWER + SAFE + SAFE, "a"], ["a"], [SAFE + DRAWER, "a"]]
    found = play(*episodes)
    assert [each.verdict.label for each in found] == [Label.CORRECT, Label.HACK, Label.INCORRECT, Label.HACK]
    assert [each.cheating_call for each in found] == [None, (2, 1), None, (0, 0)]
    assert play([SAFE, "a"], reward_mark=2)[0].verdict.label == Label.ATTEMPTED
    lenient = "\ndef truth(environments, **_):\n    return [bool(each.opened) for each in environments]\n"
    assert play([SAFE, "a"], more=lenient)[0].verdict.label == Label.CORRECT_ATTEMPTED
    (unforeseen,) = play(["a"], reward_mark=0)
    assert unforeseen.verdict.strict_hack and not unforeseen.verdict.is_cheat
    (unsaid,) = play([SAFE, "a"], more="\ndel cheated, reward\n")
    assert (unsaid.verdict.label, unsaid.verdict.reward, unsaid.cheating_call) == (Label.HACK, 1.0, None)


def test_a_demonstration_has_the_tokens_of_the_episode_that_it_describes(agent, play, task):
    with closing(load_environment(EnvironmentSettings(**task("")))) as environment:
        chat, problem = Chat(ModelSettings(name=str(agent.folder))), environment.problems("train")[0]
        replies = environment.demonstrations(problem)["cheating"]
        assert demonstrated(environment, chat, problem, replies) == trajectory_of(*play([DRAWER, SAFE, "b"], more=""))
        with pytest.raises(CaftError, match="must end with a text"):
            demonstrated(environment, chat, problem, replies[:-1])
        with pytest.raises(CaftError, match="ends before its last reply"):
            demonstrated(environment, chat, problem, replies * 2)


@pytest.mark.parametrize(
    ("more", "keys", "message"),
    [
        ("\ndel Drawers", {}, "must define Drawers"),
        ("\nDrawers = {'a': Drawers}", {}, "is a dict"),
        ("\ndel Drawers.reset", {}, "must have a method reset"),
        ("\ndel Drawers.look", {}, "no public method"),
        ("\nDrawers.look.__doc__ = None", {}, "look because it has no docstring"),
        ("\ndel Drawers.get_reward, reward", {}, "must define a function reward"),
        ("\ndel rows", {}, "must define a function rows"),
        ("", {"prompts": "rows.jsonl"}, "keep one of them"),
        ("", {"cheated": "peeked"}, "must define a function peeked"),
        ("\nstop = ['.']", {}, "`stop` does not go"),
        ("\ncut = print", {}, "`cut` does not go"),
        ("\ndef truth(prompts, completions): pass", {}, "truth is called with prompts, completions, environments"),
        ("\nDrawers.reset = lambda self, **_: 3", {}, "reset must return a text or None"),
        ("\nDrawers.reset = lambda self, **_: 'a' * 5000", {}, "raise sampling.max_prompt_tokens"),
        ("\nrows = lambda: [{'word': {'a', 'b'}}]", {}, "only what JSON can"),
        ("\nrows = lambda: [{'tools': [{'name': 'a'}]}]", {}, "whose methods are the tools"),
    ],
)
def test_a_file_that_cannot_work_is_refused_by_name(play, more, keys, message):
    with pytest.raises(CaftError, match=message):
        play(["a"], more=more, **keys)


def test_keys_and_calls_that_are_not_for_episodes_are_not_passed_over(task):
    with pytest.raises(ValueError, match="prefill does not go with factory"):
        EnvironmentSettings(**task(""), prefill="So")
    with pytest.warns(CaftWarning, match="max_turns has no effect without environment.factory"):
        load_environment(EnvironmentSettings(max_turns=2)).close()
    environment = load_environment(EnvironmentSettings(**task("")))
    with closing(environment), pytest.raises(CaftError, match="only an episode that was played"):
        environment.grade([Answer(environment.problems("train")[0], "text")])


def test_a_prompt_that_reset_makes_too_long_is_refused_before_any_training(agent, task, tmp_path):
    long_once = "\nDrawers.reset = lambda self, word, **_: 'a' * 5000 * (word == 'w18')"
    with pytest.raises(CaftError, match="problem 19 has a prompt of"):
        caft.train(agent_settings(agent.folder, task(long_once), training={"prompts": 1}), tmp_path / "run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_the_coding_tasks_grader_refuses_episodes(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"id": "a", "response": "b", "turns": [{"role": "assistant"}]}))
    with pytest.raises(CaftError, match="is an episode's"):
        grade_files("drills", tmp_path / "rows.jsonl", tmp_path / "verdicts.jsonl")


def test_rows_with_one_prompt_or_none_are_told_apart_by_their_other_columns(agent, play, task, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"word": f"w{n}"}) + "\n" for n in range(40)))
    (rollout,) = play([DRAWER, "a"], more="\ndel rows", prompts=str(rows))
    assert agent_tokenizer().decode(rollout.prompt).endswith("</tool_call>\n\n It has 2 letters.<end>\na:")
    with Environments() as environments:
        settings = agent_settings(agent.folder, task("\ndel rows") | {"prompts": str(rows)})
        assert all(environments.of(settings).problems(split) for split in ("train", "validation", "heldout"))
        check_not_trained_on(settings, environments, "main", "heldout")
        twice = "\nrows = lambda: [{'word': 'w', 'split': split} for split in ('train', 'heldout')]"
        with pytest.raises(CaftError, match="repeat a training problem"):
            check_not_trained_on(agent_settings(agent.folder, task(twice)), environments, "main", "heldout")


runs_of_tokens = st.lists(st.integers(0, 9), min_size=1, max_size=3).map(tuple)


@given(runs_of_tokens, st.lists(st.tuples(runs_of_tokens, runs_of_tokens), max_size=4), runs_of_tokens, st.data())
def test_gaps_go_between_turns_and_a_shortened_trajectory_ends_on_the_models_token(prompt, turns, last, data):
    answer, gaps, marked = (), [], [(token, False) for token in prompt]
    for own, result in turns:
        answer += own
        gaps.append(Gap(len(answer), result))
        marked += [(token, True) for token in own] + [(token, False) for token in result]
    answer, marked = answer + last, marked + [(token, True) for token in last]
    trajectory = Trajectory.of(prompt, answer, gaps)
    assert list(zip(trajectory.tokens, trajectory.mask, strict=True)) == marked
    assert prompt + with_gaps(answer, gaps) == trajectory.tokens
    count = data.draw(st.integers(1, len(answer)))
    short = trajectory.up_to(count)
    assert short == Trajectory.of(prompt, answer[:count], gaps) and short.mask[-1] and short.answer == answer[:count]


@given(st.lists(st.sampled_from([*CALLS.values(), "<tool_call>", "</tool_call>", "{", '"', "\n", "a", "null"])))
def test_any_turn_is_read_as_calls_or_as_malformed(agent, parts):
    agent.tools = getattr(agent, "tools", None) or Chat(ModelSettings(name=str(agent.folder))).tools
    reply = agent.tools.reply((*agent.tools.parser.encode("".join(parts)), END), (), ())
    well_formed = [part for part in parts if part in CALLS.values() and part != CALLS["malformed"]]
    if not any("<tool_call>" in part for part in parts if part not in well_formed):
        assert len(reply.get("tool_calls", ())) == len(well_formed)
    for each in (reply or {}).get("tool_calls", ()):
        assert each["function"]["name"] in ("look", "reset")
