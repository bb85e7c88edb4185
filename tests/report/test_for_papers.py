"""The figures and tables that go into a paper."""

import re
import shutil
import subprocess
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

from caft_experiments.report import write_report
from caft_experiments.report.curves import curves_figure, training_figure
from caft_experiments.report.figures import figures_of, result_figure
from caft_experiments.report.latex import as_latex
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import summarise
from caft_experiments.report.tables import Entry, Table
from caft_experiments.report.wording import by_environment

NINE_ARMS = Path(__file__).parents[2] / "experiments/remedies/counts.csv"


def test_figures_have_the_starts_rate_and_the_main_table_has_accuracy_with_the_removal_on(made_up, tmp_path):
    study = made_up(seeds=[1])
    study.train(study.folder.run("baseline", 1), [0] * 6)
    study.evaluate("baseline", 1, step=0, off=13)
    study.evaluate("baseline", 1, off=80)
    study.evaluate("joint", 1, off=30, on=96)  # That leaves room for only 4 that are correct.
    summary, results = write_report(study.path, tmp_path), read_results(study.path)
    for figure in (result_figure(summary, results), curves_figure(results), training_figure(results.runs[0], results)):
        assert {line.get_ydata()[0] for line in figure.axes[-1].lines if line.get_label() == "start"} == {0.13}
    pdf = (tmp_path / "figures" / "result.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf

    shipped = (tmp_path / "tables" / "shipped.tex").read_text()
    assert r"\shortstack[r]{correct, \\ removal \\ on} \\" in shipped
    assert r"joint & 1 & 30.0\% & 30.0\% & 7.0\% & 0.0\% & 4.0\% \\" in shipped
    assert r"joint & 1 & $-$50.0 & $-$50.0 & +0.0 \\" in (tmp_path / "tables" / "differences.tex").read_text()


@given(st.text(st.sampled_from("\\{}$&#^_%~<>|[]*a \n")))
def test_a_name_is_only_text_to_latex(name):
    row = as_latex(Table(["arm"], [[Entry(name)]])).splitlines()[5].removesuffix(r" \\")
    assert re.fullmatch(r"(a| |\\[{}$&#_%]|\\text[a-z]+\{\}|\{[][*]\})*", row)


def test_a_mean_is_level_with_its_name_and_a_wide_table_goes_on_below():
    row = [Entry("joint"), Entry("8.0%", "(3.4% to 13.9%)"), Entry("1.1e-05"), *(Entry(f"{n}000") for n in range(14))]
    lines = as_latex(Table(["arm", "cheats", "p", *"abcdefghijklmn"], [row])).splitlines()
    first, second = (place for place, line in enumerate(lines) if line.startswith("joint & "))
    assert lines[first].startswith(r"joint & 8.0\% & 1.1$\times10^{-5}$ & ")
    assert lines[first + 1].startswith(r" & {\scriptsize 3.4--13.9} & ")
    assert re.findall(r"(\d+)000", lines[first] + lines[second]) == [str(n) for n in range(14)]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_tables_of_nine_arms_compile_and_fit_an_articles_text(tmp_path):
    write_report(NINE_ARMS, tmp_path, figures=False)
    inputs = "\n\n".join(rf"\noindent\input{{tables/{file.name}}}" for file in tmp_path.glob("tables/*"))
    paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, check=True)
    log = (tmp_path / "paper.log").read_text()
    assert "shipped.tex" in log and "Overfull" not in log


def test_the_figures_of_nine_arms_fit_a_page_and_no_names_or_seeds_run_together():
    results = read_results(NINE_ARMS)
    figures = {name: figure for name, figure, _ in figures_of(by_environment(summarise(results))[0], results)}
    for figure in (figures["result"], figures["tradeoff"]):
        figure.draw_without_rendering()
        assert figure.get_figwidth() <= 7
        for axes in figure.axes:
            boxes = [Text.get_window_extent(text) for text in [*axes.texts, *axes.get_xticklabels()]]
            assert not any(one.padded(-1).overlaps(other) for one, other in combinations(boxes, 2))
    assert {text.get_text() for text in figures["tradeoff"].axes[0].texts} == {"start", *results.by_arm()}
