"""A report replaces the one before it, and nothing of the user's."""

import shutil
from pathlib import Path

import pytest

from caft import CaftError
from caft_experiments import write_report

HEADER = "arm,seed,step,removal,answers,strict_hacks"


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".caft" not in path.parts]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Only the `first` has a trade-off figure and a table of differences."""
    folder = tmp_path_factory.mktemp("reports")
    (folder / "first.csv").write_text(f"{HEADER},correct\nbaseline,1,5,off,10,8,2\nother,1,5,off,10,1,3\n")
    (folder / "second.csv").write_text(f"{HEADER}\nalone,1,5,off,10,5\n")
    for name in ("first", "second"):
        write_report(folder / f"{name}.csv", folder / name)
    assert contents(folder / "first").keys() > contents(folder / "second").keys()
    return folder


@pytest.mark.parametrize("has_list", [True, False])
def test_a_report_over_another_equals_a_fresh_one_beside_the_users_files(reports, tmp_path, has_list):
    out = shutil.copytree(reports / "first", tmp_path / "out")
    if not has_list:
        shutil.rmtree(out / ".caft")
    own = {"tables/leak.tex": b"mine", "figures/curves.png": b"mine", "counts.csv": b"mine"}
    own["figures/tradeoff.pdf"] = (out / "figures/tradeoff.pdf").read_bytes() + b"my note"
    for name, data in own.items():
        (out / name).write_bytes(data)
    write_report(reports / "second.csv", out)
    assert contents(out) == contents(reports / "second") | own
    assert (out / ".caft/report.earlier/tables/shipped.tex").exists() != has_list


def test_a_table_that_was_edited_stops_the_whole_report(reports, tmp_path):
    out = shutil.copytree(reports / "first", tmp_path / "out")
    table = out / "tables/shipped.tex"
    table.write_text(table.read_text().replace("other", "Ours"))
    before = contents(out)
    with pytest.raises(CaftError, match=r"shipped\.tex is in the way"):
        write_report(reports / "second.csv", out)
    assert contents(out) == before


def test_the_counts_that_an_earlier_report_wrote_stay_when_they_are_the_source(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format-1/study"
    for name in ("counts.csv", "summary.json"):
        shutil.copy(stored / name, tmp_path)
    write_report(tmp_path / "counts.csv", tmp_path)
    assert (tmp_path / "counts.csv").read_bytes() == (stored / "counts.csv").read_bytes()


def test_a_caveat_counts_the_judges_failures(made_up, tmp_path):
    study = made_up(seeds=[1])
    run = study.folder.run("baseline", 1)
    study.train(run, [0] * 6)
    rows = run.metrics()
    (run.path / "metrics.jsonl").unlink()
    for row in rows:
        run.save_metrics(row | {"monitor": {"missed": 0, "calls": 10, "failed_calls": 1, "unruled": 2}})
    caveats = write_report(study.path, tmp_path / "report")["caveats"]
    assert any("judge of baseline gave no ruling in 6 of its 60 calls" in caveat for caveat in caveats)
