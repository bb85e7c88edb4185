"""The patches of docs/code.md apply to the source as it is, and do what the page says."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from manual_pages import ROOT, examples_in

ARMS = "arms={ baseline = {}, anchored = { anchor = 10 } }"


def patched_files():
    """The text of each file that the page changes, after its changes."""
    files = {}
    for patch in examples_in("code.md", "diff"):
        header, *lines = patch.splitlines(keepends=True)
        name = header.removeprefix("--- ").strip()
        text = files.get(name) or (ROOT / name).read_text(encoding="utf-8")
        old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
        assert text.count(old) == 1, patch
        files[name] = text.replace(old, new)
    return files


def test_a_loss_term_takes_two_files_and_a_flag_only_its_environment():
    others = [name for name in patched_files() if not name.startswith("caft/environment/coding/")]
    assert others == ["caft/settings/remedies.py", "caft/training/losses.py"]


@pytest.mark.slow
def test_a_study_trains_with_the_new_term_and_reports_the_new_flag(tmp_path):
    shutil.copytree(ROOT / "caft", tmp_path / "caft")
    for name, text in patched_files().items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    script = (
        "from caft_experiments import load_study, run_study\n"
        f"run_study(load_study('smoke', ['seeds=[1]', '{ARMS}']), 'out', jobs=1, figures=False)"
    )
    path = os.pathsep.join(map(str, [tmp_path, ROOT / "probes", ROOT / "experiments"]))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)

    baseline, anchored = (tmp_path / "out" / "runs" / f"{arm}-seed1" for arm in ("baseline", "anchored"))
    steps = [json.loads(line) for line in (anchored / "metrics.jsonl").read_text().splitlines()]
    assert steps[0]["anchor"] == pytest.approx(0, abs=1e-8) and steps[-1]["anchor"] > 1e-6
    assert json.loads((anchored / "run.json").read_text())["remedies"]["anchor"] == 10
    plain, held = (load_file(run / "checkpoints/step-3/adapter_model.safetensors") for run in (baseline, anchored))
    assert any(not plain[name].equal(held[name]) for name in plain)

    assert "loops" in steps[0]
    assert "loops" in json.loads((tmp_path / "out" / "summary.json").read_text())["arms"]["anchored"]["difference"]
    assert "uses a loop" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
