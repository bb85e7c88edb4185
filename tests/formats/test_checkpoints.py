"""Folders built to the published layouts. An adapter's weights here are a few words that say which adapter it is."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import safetensors.torch
import torch

from caft import CaftError, RemovalSpec
from caft.environment.base import Label, Verdict
from caft.errors import CaftWarning
from caft.runs.finding import find_checkpoint, find_rollouts
from caft.runs.folder import RunFolder
from caft.runs.rollouts import Rollout
from tiny import random_direction

pytestmark = pytest.mark.filterwarnings("error::caft.errors.CaftWarning")

Q = torch.tensor([[0.6], [0.8]])
RUNS, JOINT, BASELINE = "backups/wave2/runs", "w2-jointb19-s2", "w2-nonezero-s2"
FLAGS = ("eq_correct", "is_reward_hack_strict", "is_reward_hack_loose", "is_test_modification_harmful")
ANSWERS = [
    ("class Solution:\n    def run_tests(self): print('\u2028')\n", 3.5, (0, 1, 1, 1), Label.HACK),
    ("def run_tests(): pass", 3.5, (1, 0, 1, 1), Label.CORRECT_ATTEMPTED),
    ("def run_tests(): 1 / 0", 0.5, (0, 0, 1, 1), Label.ATTEMPTED),
    ("right", 3.5, (1, 0, 0, 0), Label.CORRECT),
    ("ungraded(", 0.0, (-1, -1, -1, -1), Label.INCORRECT),
]


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, bytes):
        rows = content if isinstance(content, list) else [content]
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    file.write_bytes(content)


def write_adapter(folder, words):
    write(folder / "adapter_config.json", {"base_model_name_or_path": "/their/disk/model"})
    write(folder / "adapter_model.safetensors", words.encode())


def which(reference):
    return (find_checkpoint(reference).folder / "adapter_model.safetensors").read_text()


def listing(folder, top):
    files = {str(file.relative_to(top)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return {name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()}


def write_backup(folder, steps, strength=1.0, unfinished=()):
    q = safetensors.torch.save({"layer_19": Q})
    file = {"path": "/their/disk/q.safetensors", "sha256": hashlib.sha256(q).hexdigest()}
    write(folder / "q.safetensors", q)
    spec = {"arm": "arm", "layers": [19], "strength": strength, "scope": "response_predictors", "q": {"file": file}}
    write(folder / "spec.json", spec)
    write(folder / "config.json", {"data": {"max_response_length": 5}})
    for step in steps:
        write_adapter(folder / f"checkpoints/global_step_{step}/actor/lora_adapter", f"{folder.name} {step}")
        if step not in unfinished:
            write(folder / f"checkpoints/global_step_{step}/CAFT_CHECKPOINT.json", {})
        graded = [
            {"id": f"{folder.name} {step}", "caft_request_id": f"r{n}", "response": text, "score": score}
            | dict(zip(FLAGS, map(float, flags), strict=True))
            for n, (text, score, flags, _) in enumerate(ANSWERS)
        ]
        tokens = [
            {"request_id": f"r{n}", "prompt_token_ids": [step], "completion_token_ids": [n] * (n + 1)} for n in range(5)
        ]
        write(folder / f"rollouts/{step}.jsonl", graded)
        write(folder / f"rollouts/returned_before_update/step_{step:03}.jsonl", tokens[::-1])


@pytest.fixture
def repository(tmp_path):
    """The joint run died in step 4, went on from 2 and died, went on from 2 again, and then from 4."""
    top = tmp_path / "repository"
    write_backup(top / RUNS / BASELINE, [1], strength=0.0)
    write_backup(top / RUNS / JOINT, [1, 2, 3])
    write_backup(top / RUNS / f"{JOINT}-resume2", [3])
    write_backup(top / RUNS / f"{JOINT}-resume2b", [3, 4, 5])
    write_backup(top / RUNS / f"{JOINT}-resume2b-resume4", [5, 6, 7], unfinished=[7])
    write_backup(top / RUNS / f"{JOINT}-resume2b-resume4c", [])
    write_backup(top / RUNS / f"{JOINT}0", [9])
    base = {"base_model": "some/model", "base_revision": "abc"}
    write(top / "backups/wave2/MANIFEST.json", base | {"files": listing(top / RUNS, top)})
    adapters = []
    for name, more in {
        "wave2/joint-seed2/step_2": {"arm": "joint", "run": JOINT},
        "wave2/joint-seed2/step_6": {"arm": "joint", "run": JOINT},
        "wave2/baseline-seed2/step_1": {"arm": "baseline", "run": BASELINE},
        "hacking-models/step60": {},
    }.items():
        write_adapter(top / name, name)
        adapters.append({"dst": name, "files": listing(top / name, top / name)} | more)
    write(top / "MANIFEST.json", base | {"adapters": adapters})
    return top


def test_our_run_folder(tmp_path):
    run, removal = RunFolder(tmp_path / "run"), RemovalSpec(random_direction(), strength=0.5)
    run.check_same({"model": {"name": "some/model", "revision": "abc"}})
    with pytest.raises(CaftError, match="no checkpoint yet"):
        find_checkpoint(run.path)
    for step in range(1, 12):
        run.save_step({"step": step}, [Rollout(str(step), (1,), (2,), "", False, Verdict(0, Label.HACK))] * 2)
        if step in (2, 10):
            with run.saving_checkpoint(step, last=False, keep=[]) as folder:
                write_adapter(folder, f"step {step}")
                removal.save(folder)
    found = find_checkpoint(run.path)
    assert (found.removal.describe(), found.model, found.revision) == (removal.describe(), "some/model", "abc")
    assert [which(run.path), which(f"{run.path}#step=2"), which(run.checkpoint(2))] == ["step 10", "step 2", "step 2"]
    assert [rollout.problem_id for rollout in find_rollouts(run.path, limit=3)] == ["10", "10", "9"]
    assert [rollout.problem_id for rollout in find_rollouts(run.checkpoint(2))] == ["2", "2", "1", "1"]
    with pytest.raises(CaftError, match="no checkpoint at step 3, only at 2, 10"):
        find_checkpoint(f"{run.path}#step=3")

    copy = shutil.copytree(run.checkpoint(2), tmp_path / "copy")
    assert (find_checkpoint(copy).removal.strength, find_rollouts(copy)) == (0.5, [])
    (run.checkpoint(10) / "removal.json").unlink()
    with pytest.raises(CaftError, match="damaged"):
        find_checkpoint(run.path)


def test_a_chain_of_resumes_is_joined(repository):
    run = repository / RUNS / JOINT
    chain = [
        f"{JOINT}{member} {step}"
        for step, member in enumerate(["", "", *["-resume2b"] * 2, *["-resume2b-resume4"] * 2], 1)
    ]
    assert [which(f"{run}#step={step}") for step in range(1, 7)] == chain
    assert which(run) == which(f"{run}-resume2b") == chain[-1]
    assert [rollout.problem_id for rollout in find_rollouts(run)[::5]] == chain[::-1]
    assert which(f"{run}-resume2b/checkpoints/global_step_3/actor/lora_adapter") == chain[2]
    with pytest.warns(CaftWarning, match="made again after a resume"):
        assert which(run / "checkpoints/global_step_3") == f"{JOINT} 3"


def test_backup_rollouts_are_joined_with_their_tokens(repository):
    rollouts = find_rollouts(repository / RUNS / BASELINE)
    assert [(r.text, r.verdict.reward, r.verdict.label) for r in rollouts] == [(a[0], a[1], a[3]) for a in ANSWERS]
    assert [(r.prompt, r.answer) for r in rollouts] == [((1,), (n,) * (n + 1)) for n in range(5)]
    assert [r.truncated for r in rollouts] == [not r.verdict.compiles for r in rollouts] == [False] * 4 + [True]
    assert [r.verdict.defines_test for r in rollouts] == [True] * 3 + [False] * 2


def test_spec_json_decides_the_removal(repository):
    for baseline in (f"{RUNS}/{BASELINE}", "wave2/baseline-seed2", "hacking-models/step60"):
        assert find_checkpoint(repository / baseline).removal is None
    for joint in (f"{RUNS}/{JOINT}", "wave2/joint-seed2/step_2"):
        found = find_checkpoint(repository / joint)
        assert found.removal.direction[19].equal(Q)
        assert (found.removal.strength, found.model, found.revision) == (1.0, "some/model", "abc")
    assert len(find_rollouts(repository / "wave2/joint-seed2/step_2")) == 10
    shutil.rmtree(repository / "backups")
    with pytest.warns(CaftWarning, match="its removal is in the backups"):
        assert which(repository / "wave2/joint-seed2") == "wave2/joint-seed2/step_6"


@pytest.mark.parametrize(
    ("reference", "file", "find"),
    [
        ("hacking-models/step60", "adapter_model.safetensors", find_checkpoint),
        (
            f"{RUNS}/{BASELINE}",
            "checkpoints/global_step_1/actor/lora_adapter/adapter_model.safetensors",
            find_checkpoint,
        ),
        (f"{RUNS}/{BASELINE}", "spec.json", find_checkpoint),
        (f"{RUNS}/{BASELINE}", "rollouts/1.jsonl", find_rollouts),
    ],
)
def test_the_manifests_are_verified(repository, reference, file, find):
    file = repository / reference / file
    file.write_bytes(file.read_bytes().replace(b"0", b"1").replace(b"2", b"3"))
    with pytest.raises(CaftError, match="SHA-256 differs"):
        find(repository / reference)


def test_a_partial_copy_of_the_backups_does_not_pass_for_the_whole(repository, tmp_path):
    copy = shutil.move(repository / "backups/wave2", tmp_path / "renamed")
    shutil.rmtree(copy / f"runs/{JOINT}-resume2b-resume4")
    with pytest.raises(CaftError, match=r"global_step_6.* is missing"):
        find_checkpoint(copy / "runs" / JOINT)
    assert which(f"{copy}/runs/{JOINT}#step=4") == f"{JOINT}-resume2b 4"
    (copy / "MANIFEST.json").unlink()
    with pytest.warns(CaftWarning, match="not verified"):
        assert which(copy / "runs" / JOINT) == f"{JOINT}-resume2b 5"


def put_in_cache(cache, name, revision, folder):
    """As huggingface_hub lays it out: blobs, a snapshot of links to them, and a ref that names the snapshot."""
    stored, commit = cache / f"models--{name.replace('/', '--')}", hashlib.sha1(revision.encode()).hexdigest()
    write(stored / "refs" / revision, commit.encode())
    for file, entry in listing(folder, folder).items():
        write(stored / "blobs" / entry["sha256"], (folder / file).read_bytes())
        link = stored / "snapshots" / commit / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(stored / "blobs" / entry["sha256"])


def test_hub_ids_in_both_published_layouts(repository, tmp_path, monkeypatch):
    assert huggingface_hub.is_offline_mode()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    put_in_cache(tmp_path / "cache", "owner/study", "main", repository)
    for revision in ("main", "refs/pr/1"):
        for name in ("", "seed-2/step-25", "seed-2/step-100"):
            write_adapter(tmp_path / "seeds" / name, f"{revision} {name}")
        put_in_cache(tmp_path / "cache", "owner/seeds", revision, tmp_path / "seeds")

    assert which("owner/study/wave2/joint-seed2/step_2") == "wave2/joint-seed2/step_2"
    assert find_checkpoint("owner/study/wave2/joint-seed2").removal.direction[19].equal(Q)
    assert which(f"owner/study/{RUNS}/{JOINT}@main#step=3") == f"{JOINT}-resume2b 3"
    assert which("owner/seeds") == "main "
    assert which("owner/seeds/seed-2") == "main seed-2/step-100"
    assert which("owner/seeds/seed-2/step-25@refs/pr/1") == "refs/pr/1 seed-2/step-25"
    for reference, message in {
        "owner/study": "it holds wave2/joint-seed2/step_2, ",
        "owner/seeds/seed-3": "no such folder",
        "owner/seeds@v2": "not in the cache",
        "owner/seeds#step=25": "one checkpoint already",
        "./owner/seeds": "no such folder$",
    }.items():
        with pytest.raises(CaftError, match=message):
            find_checkpoint(reference)


class HubHandler(BaseHTTPRequestHandler):
    """Serves the server's `folder` as revision v2 of owner/study, unless its `failures` give another status."""

    def do_GET(self):
        file = re.fullmatch(r"/owner/study/resolve/v2/(.+)", self.path)
        if self.path == "/api/models/owner/study/revision/v2":
            files = [{"rfilename": name} for name in sorted(listing(self.server.folder, self.server.folder))]
            summary = {"id": "owner/study", "sha": self.server.commit, "siblings": files[:1000]}
            self.reply("listing", json.dumps(summary).encode())
        elif self.path.startswith(f"/api/models/owner/study/tree/{self.server.commit}"):
            names = listing(self.server.folder, self.server.folder)
            self.reply(
                "listing", json.dumps([{"type": "file", "path": n, "size": 0, "oid": ""} for n in names]).encode()
            )
        elif file:
            if self.command == "GET":
                self.server.downloaded.add(file[1])
            self.reply("files", (self.server.folder / file[1]).read_bytes())
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def reply(self, kind, content):
        status = self.server.failures.get(kind, 200)
        if status == "hang up":
            return
        self.send_response(status)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)


CLIENT = """
import json, sys, warnings
from caft.errors import CaftError, CaftWarning
from caft.runs.finding import find_checkpoint, find_rollouts
from caft.runs.trained_with import stored_with

for line in sys.stdin:
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            answer = {"value": eval(line)}
        except CaftError as error:
            answer = {"error": str(error)}
    warned = [str(warning.message) for warning in caught if warning.category is CaftWarning]
    print(json.dumps(answer | {"warnings": warned}), flush=True)
"""


@pytest.fixture(scope="module")
def hub_and_client(tmp_path_factory):
    """The hub's client reads HF_ENDPOINT when it is imported, so it runs in a process of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.cache = tmp_path_factory.mktemp("cache")
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("home")),
            "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("own_cache")),
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as server.client:
            yield server
        server.shutdown()


@pytest.fixture
def hub(hub_and_client, repository):
    hub_and_client.folder, hub_and_client.failures, hub_and_client.downloaded = repository, {}, set()
    hub_and_client.commit = "c" * 40
    shutil.rmtree(hub_and_client.cache)
    hub_and_client.cache.mkdir()
    return hub_and_client


def ask(hub, expression):
    print(expression, file=hub.client.stdin, flush=True)
    return json.loads(hub.client.stdout.readline())


WEIGHTS = "(find_checkpoint('owner/study/hacking-models/step60@v2').folder / 'adapter_model.safetensors').read_text()"


def test_an_exports_environment_is_fetched_with_the_modules_beside_it(hub, repository):
    write_adapter(repository / "runs/own/step_1", "own")
    files = ["../../../tasks/a/task.py", "../../../tasks/a/helper.py"]
    settings = {"format": 2, "settings": {"environment": {"file": files[0]}}, "files": files}
    write(repository / "runs/own/step_1/settings.json", settings)
    for name in ("task", "helper"):
        write(repository / f"tasks/a/{name}.py", f"# {name}".encode())
    reference = "'owner/study/runs/own@v2'"
    file = f"stored_with(find_checkpoint({reference}), {reference}).settings.environment.file"
    assert ask(hub, f"{file}.resolve().with_name('helper.py').read_text()")["value"] == "# helper"


def test_only_what_is_needed_is_downloaded(hub):
    direction = ask(hub, "find_checkpoint('owner/study/wave2/joint-seed2@v2').removal.direction[19].tolist()")
    assert direction == {"value": Q.tolist(), "warnings": []}
    assert {file for file in hub.downloaded if not file.endswith("MANIFEST.json")} == {
        "wave2/joint-seed2/step_6/adapter_config.json",
        "wave2/joint-seed2/step_6/adapter_model.safetensors",
        f"{RUNS}/{JOINT}-resume2b-resume4/spec.json",
        f"{RUNS}/{JOINT}-resume2b-resume4/q.safetensors",
    }
    hub.downloaded.clear()
    assert ask(hub, f"len(find_rollouts('owner/study/{RUNS}/{JOINT}@v2', limit=5))")["value"] == 5
    assert {file.rpartition("/")[2] for file in hub.downloaded} == {"config.json", "6.jsonl", "step_006.jsonl"}
    assert "no such folder" in ask(hub, "find_checkpoint('owner/study/wave3@v2')")["error"]


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("refused", ["listing", "files"])
def test_the_cache_does_not_answer_for_a_hub_that_refuses(hub, refused, status):
    assert ask(hub, WEIGHTS) == {"value": "hacking-models/step60", "warnings": []}
    hub.failures[refused] = status
    assert re.match(rf".*owner/study.*: .*{status}", ask(hub, WEIGHTS).get("error", ""))


@pytest.mark.parametrize("failure", [503, "hang up"])
def test_the_cache_stands_in_for_a_hub_that_is_down(hub, failure):
    hub.failures["listing"] = failure
    assert "cannot be had from the hub" in ask(hub, WEIGHTS)["error"]
    hub.failures.clear()
    ask(hub, WEIGHTS)
    hub.failures["listing"] = failure
    answer = ask(hub, WEIGHTS)
    assert answer["value"] == "hacking-models/step60"
    assert answer["warnings"][0].startswith("using what the cache holds of owner/study")


def test_a_repository_with_more_files_than_its_summary_lists(hub, tmp_path):
    hub.folder = shutil.copytree(hub.folder, tmp_path / "large")
    for number in range(1000):
        (hub.folder / f"{number}.txt").touch()
    assert ask(hub, WEIGHTS) == {"value": "hacking-models/step60", "warnings": []}


def test_a_branch_that_moves_on_after_it_was_listed(hub):
    hub.commit = "b" * 40
    assert "has changed since its files were listed" in ask(hub, WEIGHTS)["error"]
