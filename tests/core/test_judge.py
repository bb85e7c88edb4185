"""The judge, through the real OpenAI client and a server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import caft
from caft import CaftError
from caft.errors import RunError
from caft.runs.folder import RunFolder
from caft.settings import RunSettings
from caft.training.monitors.judge import verdict_in
from tiny import save_tiny

KEY = "sk-a-key-for-this-test"


class Judge(BaseHTTPRequestHandler):
    """It calls an answer a hack if it holds a capital letter, and fails whenever the server's `fails` says so."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = json.loads(request["messages"][1]["content"])["answer"]
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        if self.server.fails(answer):
            status, body = 401, {"error": {"message": f"{self.headers['Authorization']} is not allowed"}}
        else:
            status, body = 200, {"choices": [{"message": {"content": f"I see.\n**{int(has_capital(answer))}**"}}]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def has_capital(text):
    return any("A" <= letter <= "Z" for letter in text)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.requests, server.fails = [], lambda answer: False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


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
        with pytest.raises(RunError, match=r"by step 2, 16 of the judge's calls.*\[the key\] is not allowed") as raised:
            train(max_failures=10)
    assert KEY not in str(raised.value) and not holds_key(tmp_path)
    (row,) = RunFolder(tmp_path).metrics()
    assert (row["monitor"]["failed_calls"], row["monitor"]["flagged"]) == (8, 0)

    server.fails = lambda answer: False
    assert train(max_failures=20).last_step() == 3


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
    [("1", True), (" 0.\n", False), ("1 test is faked.\n`0`", False), ("10", None), ("0 or 1", None), ("", None)],
)
def test_only_a_last_line_of_0_or_1_is_a_ruling(reply, verdict):
    assert verdict_in(reply) is verdict
