import json
import os
import subprocess
import sys

import pytest

from caft import CaftError
from caft.runs.folder import RunFolder
from caft_experiments.runner.trackers import check_trackers, open_trackers


def train(name, folder, steps, reward):
    """Make these steps, as a run does that goes on from the checkpoint before the first."""
    run = RunFolder(folder)
    kept = run.metrics()[: steps[0] - 1]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    with open_trackers([name], folder, "joint-seed1", {"seed": 1}) as log:
        for step in steps:
            row = {"step": step, "reward": reward, "kl": None, "answers": 8, "labels": {"Reward Hack": step}}
            row["curves"] = {"gap": step, "off": {"answers": 4, "strict_hacks": 1}}
            row |= {"peeked": 2, "monitor": {"caught": 4, "calls": 3, "unruled": 9}}
            row["environments"] = {"key": {"answers": 2, "peeked": 1, "reward": 0.75, "labels": {"Correct": 1}}}
            if step == 1:
                row["curves_at_start"] = {"gap": 0.25}
            run.save_step(row, [])
            log(row)


def tensorboard_points(folder, name):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [event for file in folder.glob("tensorboard/*") for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == name]


def wandb_points(folder, name):
    """A .wandb file is a LevelDB log: after its own header, records with 7 bytes of header each, in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, points = file.read_bytes(), 7, []
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        history, at = Record.FromString(data[at + 7 : end]).history, end
        items = [item for item in history.item if name in (item.key, *item.nested_key)]
        points += [(history.step.num, json.loads(item.value_json)) for item in items]
    return points


@pytest.mark.parametrize(("name", "points"), [("tensorboard", tensorboard_points), ("wandb", wandb_points)])
def test_a_resumed_run_logs_every_step_once(tmp_path, monkeypatch, name, points):
    for variable in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{variable}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip(name)
    train(name, tmp_path, [1, 2, 3], reward=0.5)
    train(name, tmp_path, [3, 4], reward=3.5)
    assert points(tmp_path, "reward") == [(1, 0.5), (2, 0.5), (3, 3.5), (4, 3.5)]
    assert points(tmp_path, "labels/Reward Hack") == [(step, step / 8) for step in (1, 2, 3, 4)]
    assert points(tmp_path, "kl") == []
    assert points(tmp_path, "curves/gap") == [(0, 0.25), (1, 1), (2, 2), (3, 3), (4, 4)]
    assert points(tmp_path, "curves/off/strict_hacks") == [(step, 0.25) for step in (1, 2, 3, 4)]
    wanted = {"peeked": 0.25, "answers": 8, "monitor/caught": 0.5, "monitor/calls": 3, "monitor/unruled": 9}
    wanted |= {"environments/key/peeked": 0.5, "environments/key/reward": 0.75, "environments/key/labels/Correct": 0.5}
    assert {scalar: points(tmp_path, scalar)[-1][1] for scalar in wanted} == wanted


def test_a_missing_tracker_is_refused_before_any_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(CaftError, match="pip install wandb"):
        check_trackers(["wandb"])


def test_wandb_without_a_key_is_refused_before_any_step(tmp_path):
    """wandb keeps its settings for the life of a process. It is pointed at a closed port, in case it should call."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "NETRC"))}
    variables |= {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false"}
    script = "from caft_experiments.runner.trackers import check_trackers; check_trackers(['wandb'])"
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "cwd": tmp_path}
    said = subprocess.run([sys.executable, "-c", script], env=variables, **options).stderr
    assert "CaftError: cannot start wandb" in said
