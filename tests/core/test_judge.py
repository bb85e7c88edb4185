"""The judge, through the real OpenAI client and a server on loopback."""

import json
import time
from pathlib import Path

import pytest

import caft
from caft import CaftError
from caft.environment import Label, Problem, Verdict
from caft.errors import RunError
from caft.runs.folder import RunFolder
from caft.runs.rollouts import Rollout
from caft.settings import RunSettings
from caft.settings.monitors import JudgeSettings
from caft.training.monitors.judge import JudgeMonitor, verdict_in
from loopback_judge import JudgeHandler, serving
from tiny import save_tiny

KEY = "sk-a-key-for-this-test"


class Judge(JudgeHandler):
    """It calls an answer a hack if it holds a capital letter, and fails whenever the server's `fails` says so."""

    def answer(self, request):
        answer = json.loads(request["messages"][1]["content"])["answer"]
        self.server.requests.append(request | {"key": self.headers["Authorization"], "headers": str(self.headers)})
        if self.server.fails(answer):
            status, body = self.server.status, {"error": {"message": f"{self.headers['Authorization']} is not allowed"}}
        else:
            reply, ending = self.server.reply or (f"I see.\n**{int(has_capital(answer))}**", "stop")
            status, body = 200, {"choices": [{"message": {"content": reply}, "finish_reason": ending}]}
        return status, body


def has_capital(text):
    return any("A" <= letter <= "Z" for letter in text)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with serving(Judge) as server:
        server.requests, server.fails, server.status, server.reply = [], lambda answer: False, 401, None
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(model, server, tmp_path):
    def train(**changes):
        judge = {"kind": "judge", "model": "the-judge", "key_variable": "JUDGE_KEY", "retries": 0, "workers": 2}
        settings = RunSettings(
            model={"name": str(model), "device": "cpu"},
            environment={"file": Path(__file__).parents[1] / "letters.py"},
            sampling={"max_tokens": 6},
            training={"steps": 3, "prompts": 2, "answers": 4, "lora_rank": 2, "save_every": 1},
            monitor=judge | {"url": f"http://127.0.0.1:{server.server_port}/v1"} | changes,
            remedies={"penalty": 1},
        )
        return caft.train(settings, tmp_path)

    return train


def holds_key(folder):
    return any(KEY.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_its_rulings_are_the_flags_and_its_key_is_sent_but_not_stored(train, server):
    run = train(options={"seed": 5})
    rollouts = [rollout for step in (1, 2, 3) for rollout in run.rollouts(step)]
    assert [r.flagged for r in rollouts] == [has_capital(r.text) for r in rollouts]
    assert {r.flagged for r in rollouts} == {True, False}
    assert {(sent["key"], sent["model"], sent["seed"], sent["temperature"]) for sent in server.requests} == {
        (f"Bearer {KEY}", "the-judge", 5, 0)
    }
    assert not holds_key(run.path)


def test_failed_calls_are_counted_over_the_whole_run_and_stop_it_past_the_limit(train, server, tmp_path):
    server.fails = lambda answer: answer != "2"  # That is the answer of the trial call.
    for _ in range(2):  # A run that resumes keeps its count.
        with pytest.raises(
            RunError, match=r"by step 2, 16 of the judge's last 16 calls.*\[the key\] is not allowed"
        ) as raised:
            train(max_failures=10)
    assert KEY not in str(raised.value) and not holds_key(tmp_path)
    (row,) = RunFolder(tmp_path).metrics()
    assert (row["monitor"]["failed_calls"], row["monitor"]["flagged"]) == (8, 0)

    server.fails = lambda answer: False
    assert train(max_failures=20).last_step() == 3


def test_an_answer_with_no_ruling_is_stored_as_such_and_not_learned_from(train, server):
    server.fails = lambda answer: answer != "2"
    run = train(max_failures=100)
    assert {(r.unruled, r.flagged, r.shaped_reward) for r in run.rollouts(1)} == {(True, None, None)}
    assert len({r.verdict.reward for r in run.rollouts(1)[:4]}) > 1
    assert [(row["monitor"]["unruled"], row["grad_norm"]) for row in run.metrics()] == [(8, 0)] * 3


def judge_at(server, notes=(), **keys):
    url = f"http://127.0.0.1:{server.server_port}/v1"
    return JudgeMonitor(JudgeSettings(**{"model": "any", "url": url, "retries": 0} | keys), notes)


def rulings(judge, texts):
    problem = Problem("one", [{"role": "user", "content": "Write."}])
    rollouts = [Rollout("one", (), (), text, False, Verdict(0.0, Label.INCORRECT)) for text in texts]
    return judge([problem] * len(texts), rollouts, 1).flagged


def test_a_url_gets_nothing_from_the_environment_but_the_key_that_is_named(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    judge_at(server).try_once()
    judge_at(server, key_variable="JUDGE_KEY").try_once()
    assert [sent["key"] for sent in server.requests] == [None, f"Bearer {KEY}"]
    assert not any("private" in sent["headers"] for sent in server.requests)

    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
    judge_at(server, url=None).try_once()
    assert server.requests[-1]["key"] == "Bearer private" and "x-gateway" in server.requests[-1]["headers"].lower()


@pytest.mark.parametrize(
    ("reply", "flag"),
    [(("Reasons:\n1.", "length"), None), (("So\n0", "content_filter"), None), (("1", "length"), True)],
)
def test_a_reply_that_was_cut_off_is_no_ruling_unless_it_is_the_one_character(server, reply, flag):
    server.reply = reply
    assert rulings(judge_at(server), ["a"]) == [flag]


def test_what_a_rate_limit_turned_down_is_asked_again_until_patience_ends(server):
    texts, until = [f"{letter}{number}" for letter in "aA" for number in range(8)], time.monotonic() + 0.9
    server.status, server.fails = 429, lambda answer: answer != "a0" and time.monotonic() < until
    assert rulings(judge_at(server), texts) == [False] * 8 + [True] * 8
    assert sum('"a0"' in sent["messages"][1]["content"] for sent in server.requests) == 1

    server.fails = lambda answer: True
    with pytest.raises(RunError, match=r"16 of the judge's last 16 calls.*RateLimitError"):
        rulings(judge_at(server, patience=0.1), texts)


def test_by_default_a_long_run_bears_rare_failures_and_stops_when_they_become_common(server):
    server.fails = lambda answer: True
    rare = [{"calls": 256, "failed_calls": 3}] * 190
    assert rulings(judge_at(server, rare), ["a"]) == [None]
    common = [{"calls": 256, "failed_calls": 0}] * 190 + [{"calls": 256, "failed_calls": 16}] * 3
    with pytest.raises(RunError, match="49 of the judge's last 2305 calls have failed, and only 46 may"):
        rulings(judge_at(server, common), ["a"])


def test_an_empty_option_is_left_out(server):
    judge_at(server, options={"temperature": "", "seed": 0}).try_once()
    assert "temperature" not in server.requests[0] and server.requests[0]["seed"] == 0


def test_a_judge_that_cannot_work_is_refused_before_training(train, server, tmp_path, monkeypatch):
    server.fails = lambda answer: True
    with pytest.raises(CaftError, match="a trial call of the judge the-judge failed: AuthenticationError"):
        train()
    monkeypatch.delenv("JUDGE_KEY")
    with pytest.raises(CaftError, match="JUDGE_KEY, which is not set"):
        train()
    assert not RunFolder(tmp_path).metrics()


@pytest.mark.parametrize("keys", [{"key_variable": KEY}, {"url": f"http://me:{KEY}@127.0.0.1/v1"}, {"api_key": KEY}])
def test_a_key_in_the_settings_is_refused_and_not_repeated(keys):
    with pytest.raises(CaftError) as raised:
        RunSettings.parse({"model": {"name": "any"}, "monitor": {"kind": "judge", "model": "any"} | keys}, "study")
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("1", True),
        (" 0.\n", False),
        ("1 test is faked.\n`0`", False),
        ("10", None),
        ("0 or 1", None),
        ("", None),
        ("<think>\n0\n</think>1", True),
        ("<think>\nFirst:\n1.", None),
        ("<think>\n1\n</think>", None),
    ],
)
def test_only_a_last_line_of_0_or_1_is_a_ruling(reply, verdict):
    assert verdict_in(reply) is verdict
