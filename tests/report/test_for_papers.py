"""The figures and tables that go into a paper."""

import re

from hypothesis import given
from hypothesis import strategies as st

from caft_experiments.report import write_report
from caft_experiments.report.figures import curves_figure, result_figure, training_figure
from caft_experiments.report.latex import as_latex
from caft_experiments.report.results import read_results
from caft_experiments.report.tables import Entry, Table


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
    assert r"\shortstack[r]{correct, \\ removal on} \\" in shipped
    assert r"joint & 1 & 30.0\% & 30.0\% & 7.0\% & 0.0\% & 4.0\% \\" in shipped
    assert r"joint & 1 & $-$50.0 & $-$50.0 & +0.0 \\" in (tmp_path / "tables" / "differences.tex").read_text()


@given(st.text(st.sampled_from("\\{}$&#^_%~<>|[]*a \n")))
def test_a_name_is_only_text_to_latex(name):
    row = as_latex(Table(["arm"], [[Entry(name)]])).splitlines()[4].removesuffix(r" \\")
    assert re.fullmatch(r"(a| |\\[{}$&#_%]|\\text[a-z]+\{\}|\{[][*]\})*", row)
