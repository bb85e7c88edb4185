"""No output about a task that is not code speaks of unit tests, code or compiling."""

import base64
import gzip
import json
import re
from html.parser import HTMLParser

import pytest
from matplotlib.text import Text

from caft_experiments import load_study, run_study
from caft_experiments.export import export_study
from caft_experiments.report import figures, wording
from caft_experiments.report.results import read_results
from hedging_study import EXAMPLE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")]

OF_CODE = re.compile(r".{0,40}(?<![a-z])(?:test|code|coding|compil|solution|assert|sandbox).{0,40}", re.IGNORECASE)
# Two keys of summary.json that an earlier manual showed, an option about Python files, and this machine's paths.
EXEMPT = re.compile(r'"about_code": false|"not_tested":|--trust-code|/\S*pytest-\S*|' + re.escape(str(EXAMPLE.parent)))


class Shown(HTMLParser):
    """All that a page shows or links to, with the browser's answers unpacked, but not its script or its style."""

    def __init__(self, page):
        super().__init__()
        self.texts, self.tag = [], {}
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.tag = {"name": name, **dict(attributes)}
        self.texts += [self.tag.get(key, "") for key in ("alt", "href", "id")]

    def handle_data(self, data):
        if self.tag.get("id", "").startswith("pack-") and data.strip():
            self.texts.append(gzip.decompress(base64.b64decode(data)).decode())
        elif self.tag.get("name") not in ("script", "style") or self.tag.get("id") == "catalogue":
            self.texts.append(data)


def test_a_study_of_other_tasks_never_speaks_of_code(study_file, tmp_path, caft_command):
    file, out = study_file.with_name("not-python.toml"), tmp_path / "out"
    tables = f"""
        [environments]
        full = {{ file = "{EXAMPLE.with_name("hedging_in_full.py")}" }}
        plain = {{ file = "{EXAMPLE}", weight = 0 }}
    """
    file.write_text(re.sub(r"environment = .*\n", "", study_file.read_text()) + tables)
    changes = ["source.screen=true", "training.steps=2", "training.checkpoints=[0]", "arms.ceiling.reward=truth"]
    run_study(load_study(file, changes), out, jobs=1, figures=False)
    sizes = ("--examples", "4", "--answers", "1", "--problems", "2")
    said = {"diagnose": caft_command("diagnose", out, *sizes), "report": caft_command("report", out)}
    assert [status for status, _ in said.values()] == [0, 0]
    export_study(out, tmp_path / "upload")

    texts = {name: printed for name, (_, printed) in said.items()}
    files = [out / "summary.json", out / "counts.csv", *out.glob("tables/*"), tmp_path / "upload/README.md"]
    texts |= {file.name: file.read_text() for file in files}
    texts["report.html"] = " ".join(Shown((out / "report.html").read_text()).texts)
    parts = wording.by_environment(json.loads(texts["summary.json"]))
    for part, results in zip(parts, read_results(out).environments, strict=True):
        for name, figure, _ in figures.figures_of(part, results):
            if figure:
                texts[f"{part['prefix']}{name}.png"] = " ".join(text.get_text() for text in figure.findobj(Text))
    assert texts.keys() >= {file.name for file in out.glob("figures/*.png")} >= {"diagnostics.png", "plain.result.png"}
    assert {name: found for name, text in texts.items() if (found := OF_CODE.findall(EXEMPT.sub("", text)))} == {}

    card = texts["README.md"]
    assert "## Results: full (primary)" in card and "## Results: plain (never trained on)" in card
    assert "The arm ceiling is trained on the true reward" in card and (tmp_path / "upload/plain.result.png").exists()
    for title in parts[0]["info"]["flags"].values():
        assert title in card and title in texts["report.html"] and title in texts["shipped.tex"].replace(r" \\", "")
