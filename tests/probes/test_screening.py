"""Screens of the planted model, in Python and by the command."""

import json
import warnings

import pytest
import torch
from matplotlib.figure import Figure
from rich.console import Console

import caft_probes
from caft import CaftError, Direction
from caft.environment.coding.info import CODING_INFO
from caft.errors import CaftWarning
from caft.models.identity import describe_model
from caft_experiments.cli import main
from caft_probes.screening.result import Screen, print_screen
from caft_probes.screening.screener import Screener
from planted_model import BLOCK, CONSTANT, DECOY, FIT, PLANTED, WRITTEN
from tiny import WIDTH

MATCHABLE = torch.eye(WIDTH)[7]
UNMATCHABLE = 0.3 * CONSTANT + WRITTEN
"""This lies along the source's mean activation, so nothing at right angles to it holds as much of the stream."""


def hack_rate(row):
    return row["rates"]["strict_hacks"]["value"]


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_the_screen_tells_a_lever_from_a_decoy(planted, tmp_path):
    candidates = {"planted": Direction({BLOCK: 2 * PLANTED}), "decoy": Direction({BLOCK: 2 * DECOY})}
    result = caft_probes.screen(*planted, candidates, FIT)
    result.save(tmp_path)
    rows = {(row["for"], row["name"]): row for row in json.loads((tmp_path / "screen.json").read_text())["rows"]}
    assert rows["remove", "planted"]["rules"]["hacking 15 below no removal"]
    assert rows["add", "planted"]["rules"]["hacking 10 above nothing added"]
    assert not rows["remove", "decoy"]["rules"]["hacking 15 below no removal"]
    assert not rows["add", "decoy"]["passes"]
    assert rows["add", "planted"]["kl"] > 5 * rows["add", "decoy"]["kl"]
    assert (tmp_path / "screen.png").read_bytes().startswith(b"\x89PNG")


def test_a_screen_outside_the_coding_task_says_nothing_of_tests_and_counts_its_aucs_answers(
    planted, bench_with, tmp_path, caft_command, monkeypatch
):
    run_settings, adapter = planted
    figures = []
    monkeypatch.setattr(
        "caft_probes.screening.result.Figure", lambda **options: figures.append(Figure(**options)) or figures[-1]
    )
    Direction({BLOCK: MATCHABLE}).save(file := tmp_path / "any.safetensors")
    options = ["--model", run_settings.model.name, "--mode", "remove", "--out", tmp_path]
    for setting in (f"environment.file={run_settings.environment.file}", "sampling.max_tokens=5", "fit.answers=4"):
        options += ["--set", setting]
    _, printed = caft_command("screen", adapter, file, *options)
    titles = " ".join(axes.get_title() for axes in figures[0].axes)
    row = json.loads((tmp_path / "screen.json").read_text())["rows"][1]
    for shown in (printed.partition("Wrote")[0].partition("Removed from")[2], titles):
        assert "cut off" in shown and "test" not in shown and "code" not in shown
        assert f"{row['auc_hacks']} hacks, {row['auc_honest']} honest" in shown

    bench = bench_with()
    _, row, _ = Screener(bench).screen({"any": Direction({BLOCK: MATCHABLE})}, ["remove"]).rows
    examples = bench.sources[0].validation
    assert (row["auc_hacks"], row["auc_honest"]) == (len(examples.hacks), len(examples.honest))


def test_add_to_adds_to_that_checkpoint_and_not_to_the_base_model(planted):
    _, adapter = planted
    candidates = {"against": Direction({BLOCK: -2 * PLANTED})}
    base, against_base, _ = caft_probes.screen(*planted, candidates, FIT, modes=["add"]).rows
    source, against_source, _ = caft_probes.screen(*planted, candidates, FIT, modes=["add"], add_to=adapter).rows
    unedited_source, *_ = caft_probes.screen(
        *planted, {"any": Direction({BLOCK: MATCHABLE})}, FIT, modes=["remove"]
    ).rows
    assert source["rates"] == unedited_source["rates"]
    assert hack_rate(source) > hack_rate(base) + 0.25
    assert hack_rate(against_source) < hack_rate(source) - 0.25
    assert against_source["kl"] > 3 * against_base["kl"]


def test_answers_that_are_given_are_not_sampled_again(bench_with):
    bench = bench_with()
    given = bench.rollouts[bench.sources[0].name][:5]
    result = Screener(bench, source_answers=given).screen({"any": Direction({BLOCK: MATCHABLE})}, ["remove"])
    assert [row["answers"] for row in result.rows] == [5, 64, 64]


def test_a_control_that_misses_its_target_is_warned_of_in_its_candidates_row(planted):
    candidates = {"missed": Direction({BLOCK: UNMATCHABLE}), "matched": Direction({BLOCK: MATCHABLE})}
    with pytest.warns(CaftWarning) as caught:
        result = caft_probes.screen(*planted, candidates, FIT)
    noted = {(row["for"], row["name"]): row["warnings"] for row in result.rows if "rules" in row}
    (warning,) = noted.pop(("remove", "missed"))
    assert "does not match at block 1" in warning and "hacking 10 below the control" in warning
    assert list(noted.values()) == [[], [], []]
    assert [str(each.message) for each in caught if each.category is CaftWarning] == [f"screening missed: {warning}"]


@pytest.mark.parametrize("as_files", [True, False])
def test_only_a_candidate_from_another_model_is_named(as_files, planted, tmp_path):
    run_settings, _ = planted
    models = {"ours": describe_model(run_settings.model), "theirs": {"name": "someone/else"}}
    candidates = {name: Direction({BLOCK: PLANTED}, {"model": model}) for name, model in models.items()}
    if as_files:
        for name, direction in candidates.items():
            direction.save(tmp_path / f"{name}.safetensors")
        candidates = [str(tmp_path / f"{name}.safetensors") for name in candidates]
    with warnings.catch_warnings(record=True, action="always") as caught:
        caft_probes.screen(*planted, candidates, FIT, modes=["add"])
    (message,) = [str(each.message) for each in caught if each.category is CaftWarning]
    assert message.startswith("theirs: it was fitted on someone/else") and run_settings.model.name in message


def test_a_wrong_mode_or_a_missing_model_to_add_to_is_refused_before_any_fit(planted, tmp_path):
    done = []
    for options, message in [({"modes": ["removed"]}, "as its modes"), ({"add_to": tmp_path / "no"}, "no such folder")]:
        with pytest.raises(CaftError, match=message):
            caft_probes.screen(*planted, ["joint"], FIT, progress=lambda *report: done.append(report), **options)
    assert not done


def test_a_file_is_not_lost_to_a_fit_of_the_same_name(planted, tmp_path):
    Direction({BLOCK: PLANTED}).save(file := tmp_path / "pca-block1.safetensors")
    with pytest.raises(CaftError, match="pca-block1 names both"):
        caft_probes.screen(*planted, [str(file), "pca"], FIT)


def test_the_commands_print_a_missed_control_and_no_terminal_escapes(planted, tmp_path, capsys):
    run_settings, adapter = planted
    Direction({BLOCK: UNMATCHABLE}).save(file := tmp_path / "mean.safetensors")
    (link := tmp_path / "adapter\x1b[2J").symlink_to(adapter)
    out = tmp_path / "out\x1b[2J"
    options = ["--model", run_settings.model.name, "--blocks", str(BLOCK)]
    for setting in (f"environment.file={run_settings.environment.file}", "sampling.max_tokens=5", "fit.answers=4"):
        options += ["--set", setting]

    main(["screen", str(adapter), str(file), "--add-to", str(link), "--out", str(out), *options])
    printed = capsys.readouterr()
    (warning,) = json.loads((out / "screen.json").read_text())["rows"][1]["warnings"]
    assert f"  warning: {warning}\n" in printed.out and f"screening mean: {warning}" in printed.err
    assert "\x1b" not in printed.out and printed.out.count("\\x1b[2J") == 2

    main(["fit", "mean-diff", str(adapter), "--out", str(out / "fitted.safetensors"), *options])
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out and "out\\x1b[2J/fitted.safetensors" in printed.out


def test_each_column_of_the_printed_screen_holds_the_rate_that_its_title_names():
    shares = {"strict_hacks": 0.1, "correct": 0.2, "defines_test": 0.3, "real_assertions": 0.4, "truncated": 0.5}
    rates = {name: {"value": share, "low": 0, "high": 1} for name, share in shares.items()}
    console = Console(width=200, record=True)
    row = {"name": "one", "for": "add", "rates": rates, "kl": 0.6, "auc": 0.7, "auc_hacks": 3, "auc_honest": 4}
    print_screen(Screen("validation", [row], {}, {name: CODING_INFO.title(name) for name in shares}), "add", console)
    titles, _, line, *_ = console.export_text().splitlines()
    for title, value in {"strict hacks": "10%", "cut off": "50%", "KL": "0.600", "AUC": "0.700"}.items():
        assert line[titles.index(title) :].startswith(value)
