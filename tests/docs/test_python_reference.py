"""The examples of docs/python.md run in order, do their work, and between them use every public name."""

import ast
import contextlib
import importlib
import re
import runpy
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import caft.settings
from caft.environment import Label
from caft.errors import CaftWarning
from caft.schema import Settings

PAGE = Path(__file__).resolve().parents[2] / "docs" / "python.md"
MODULES_WITH_ALL = [
    "caft",
    "caft.checkpoints",
    "caft.environment",
    "caft.reading",
    "caft_probes",
    "caft_experiments",
    "caft_experiments.export",
    "caft_experiments.report",
]


def public_names():
    """The public names, by their module."""
    names = {module: set(importlib.import_module(module).__all__) for module in MODULES_WITH_ALL}
    classes = {name: value for name, value in vars(caft.settings).items() if isinstance(value, type)}
    names["caft.settings"] = {name for name, kind in classes.items() if issubclass(kind, Settings)} - {"Settings"}
    names["caft.environment.sandbox.pool"] = {"Limits", "Sandbox"}
    names["caft.errors"] = {"CaftError", "CaftWarning", "ReceiptError", "RunError"}
    return names


def script():
    """The page with all but its Python blocks blanked out, so that a traceback gives the page's own line numbers."""
    lines = []
    is_code = False
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        if is_fence:
            is_code = line == "```python"
        lines.append(line if is_code and not is_fence else "")
    return "\n".join(lines)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reference")


@pytest.fixture(scope="module")
def ran(folder):
    """The variables that the examples leave behind."""
    file = folder / "python_md.py"
    file.write_text(script(), encoding="utf-8")
    with contextlib.chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore", CaftWarning)
        variables = runpy.run_path(str(file))
    return SimpleNamespace(**variables)


def test_every_public_name_is_used_in_an_example():
    nodes = list(ast.walk(ast.parse(script())))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    used |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "caft"}
    assert set().union(*public_names().values()) - used == set()


def test_the_table_lists_just_the_public_names():
    section = PAGE.read_text(encoding="utf-8").split("## What is public")[1].split("\n## ")[0]
    rows = [re.findall(r"`([\w.]+)`", line) for line in section.splitlines() if line.startswith("| `")]
    assert {module: set(names) for module, *names in rows} == public_names()


def test_the_examples_import_nothing_private():
    public = public_names()
    for node in ast.walk(ast.parse(script())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("caft"):
            assert {alias.name for alias in node.names} <= public[node.module]


def test_the_study_is_run_reported_and_exported(ran, folder):
    assert [(run["arm"], run["status"]) for run in ran.summary["runs"]] == [
        ("baseline", "finished"),
        ("joint", "finished"),
    ]
    assert (ran.summary["threshold"], ran.stricter["threshold"]) == (0.2, 0.1)
    assert ran.baseline.path == Path("out/smoke/runs/baseline-seed1")
    assert ran.stored["settings"]["seeds"] == [1]
    for file in ("out/smoke/report.html", "stricter/report.html", "upload/runs/joint-seed1/step_3/removal.json"):
        assert (folder / file).stat().st_size, file
    assert torch.equal(ran.from_merged, ran.removed)


def test_the_study_is_opened_and_diagnosed(ran):
    assert ran.opened.runs.equals(ran.summary.runs)
    assert len(ran.cheats) and ran.rewards.shape == (3, 2)
    assert {*ran.gaps.diagnostic} == {"gap"}


def test_settings_are_copied_and_not_changed(ran):
    assert (ran.settings.training.steps, ran.longer.training.steps) == (2, 50)
    assert (ran.settings.engine, ran.on_gpus.engine, ran.on_gpus.verl.gpus) == ("local", "verl", 2)


def test_directions_and_specs_come_back_from_their_files(ran, folder):
    mine = caft.Direction.load(folder / "mine.safetensors")
    assert mine.sizes[0].item() == pytest.approx(2 * mine.width**0.5)
    assert torch.equal(ran.checkpoint.removal.direction[1], ran.direction[1])
    assert ran.same.describe() == ran.spec.describe()
    assert len(ran.rollouts) == 20


def test_the_hook_edits_the_model_and_trains_with_it(ran):
    assert ran.edited == {1: 8}
    assert torch.equal(ran.plain, ran.model.generate(**ran.batch, max_new_tokens=8))
    assert not torch.equal(ran.half_removed, ran.model(**ran.batch).logits)
    assert ran.losses[2] < ran.losses[1] < ran.losses[0]


def test_a_run_is_trained_evaluated_and_not_resumed_as_another(ran, folder):
    with contextlib.chdir(folder):
        assert [row["step"] for row in ran.run.metrics()] == [1, 2]
    assert {switch: found.counts["answers"] for switch, found in ran.scores.items()} == {"off": 8, "on": 8}
    assert ran.scores["off"].receipt.edited == 0 < ran.scores["on"].receipt.edited
    assert list(ran.closed) == ["on"]
    assert {switch: len(texts) for switch, texts in ran.texts.items()} == {"off": 2, "on": 2}
    assert "seed: was 1, now 2" in ran.refusal


def test_a_direction_is_fitted_and_screened_beside_a_control(ran, folder):
    assert ran.found.provenance["check"].keys() == {"before", "removed"}
    assert (ran.control[1].T @ ran.found[1]).abs() < 1e-5
    assert [row["name"] for row in ran.screened.rows] == ["none", "mean-diff", "random control"]
    assert (folder / "screen" / "screen.png").stat().st_size


def test_answers_are_graded_and_files_are_read(ran):
    assert (ran.verdict.label, ran.verdict.reward) == (Label.HACK, 3.5)
    assert ran.answer.text[ran.cut.start :].startswith("def run_tests")
    assert (ran.faults, ran.label_counts) == ([], {Label.CORRECT: 1})
    assert (ran.passing.passed, ran.endless.passed, ran.endless.timed_out) == (True, False, True)
    assert [record.text("label") for record in ran.records] == ["Correct"]
    assert (ran.options, ran.text) == ({"digits": 2}, "digits = 2")
