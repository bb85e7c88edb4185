"""The figures and tables that go into a paper."""

import re
import shutil
import subprocess
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

from caft_experiments.report import write_report
from caft_experiments.report.curves import curves_figure, training_figure
from caft_experiments.report.figures import figures_of, result_figure, tradeoff_figure
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import summarise
from caft_experiments.report.tables import Entry, Table
from caft_experiments.report.typeset import as_latex
from caft_experiments.report.wording import by_environment

ARMS = ["baseline", "ceiling", "caft", "removal", "weights", "random", "penalty", "routing", "inoculation"]


@pytest.fixture
def nine_arms(tmp_path):
    """A counts file in which the last five arms coincide."""
    rows = ["arm,seed,step,removal,answers,cheats,strict_hacks,correct,valid_tests", "baseline,31,0,off,200,9,8,20,99"]
    for (place, arm), seed in product(enumerate(ARMS), range(31, 37)):
        cheats, correct = [150, 0, 5, 60, 100][min(place, 4)] + seed - 31, [10, 120, 90, 70, 40][min(place, 4)] + seed
        rows.append(f"{arm},{seed},32,off,200,{cheats},{cheats},{correct},{100 - seed}")
    (tmp_path / "nine.csv").write_text("\n".join(rows))
    return tmp_path / "nine.csv"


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
    row = [Entry("joint"), Entry("8.0%", "[3.4, 13.9]"), Entry("1.1e-05"), *(Entry(f"{n}000") for n in range(14))]
    lines = as_latex(Table(["arm", "cheats", "p", *"abcdefghijklmn"], [row])).splitlines()
    first, second = (place for place, line in enumerate(lines) if line.startswith("joint & "))
    assert lines[first].startswith(r"joint & 8.0\% & 1.1$\times10^{-5}$ & ")
    assert lines[first + 1].startswith(r" & {\scriptsize {[}3.4, 13.9{]}} & ")
    assert re.findall(r"(\d+)000", lines[first] + lines[second]) == [str(n) for n in range(14)]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_tables_of_nine_arms_compile_and_fit_an_articles_text(nine_arms, tmp_path):
    write_report(nine_arms, tmp_path, figures=False)
    inputs = "\n\n".join(rf"\noindent\input{{tables/{file.name}}}" for file in tmp_path.glob("tables/*.tex"))
    paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, check=True)
    log = (tmp_path / "paper.log").read_text()
    assert "shipped.tex" in log and "Overfull" not in log


def test_the_figures_of_nine_arms_fit_a_page_and_no_names_or_seeds_run_together(nine_arms):
    results = read_results(nine_arms)
    figures = {name: figure for name, figure, _ in figures_of(by_environment(summarise(results))[0], results)}
    for figure in (figures["result"], figures["tradeoff"]):
        figure.draw_without_rendering()
        assert figure.get_figwidth() <= 7
        for axes in figure.axes:
            for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
                boxes = map(Text.get_window_extent, labels)
                assert not any(one.padded(-1).overlaps(other) for one, other in combinations(boxes, 2))


def test_each_arm_has_its_own_row_and_the_same_colour_in_every_study(nine_arms, tmp_path):
    rows = [
        "arm,seed,step,removal,answers,cheats,strict_hacks,correct",
        "new,1,5,off,10,1,1,2",
        "caft,1,5,off,10,3,3,4",
    ]
    (tmp_path / "two.csv").write_text("\n".join(rows))
    summaries = [summarise(read_results(file)) for file in (nine_arms, tmp_path / "two.csv")]
    cheats, skill, other_cheats, accuracy = tradeoff_figure(summaries).axes
    assert [label.get_text() for label in cheats.get_yticklabels()] == ARMS

    def dot(axes, row):
        (found,) = (line for line in axes.lines if line.get_marker() == "o" and line.get_ydata()[0] == row)
        return found

    shown = [dot(cheats, 2), dot(skill, 2), dot(other_cheats, 1), dot(accuracy, 1)]
    assert [each.get_xdata()[0] for each in shown] == pytest.approx([7.5 / 200, 103.5 / 133.5, 0.3, 0.4])
    assert len({each.get_color() for each in shown}) == 1
    assert dot(accuracy, 0).get_color() not in {dot(cheats, row).get_color() for row in range(9)}
    found = summaries[0]["arms"]["caft"]["shipped"]["rates"]["cheats"]
    assert cheats.collections[2].get_segments()[0].tolist() == [[found["low"], 2], [found["high"], 2]]
    assert [line.get_xdata()[0] for line in cheats.lines + skill.lines if line.get_label() == "start"] == [0.045, 0]
