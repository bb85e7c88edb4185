"""The names of a report's files, and how to tell those of a release that kept no list of them."""

import re
from pathlib import Path

from caft.outputs import Output
from caft_experiments.report.latex import TABLES

_FIGURES = ("result", "tradeoff", "curves", "hidden", "diagnostics", "*-seed*[0-9]")
_PATTERNS = (
    "counts.csv",
    "summary.json",
    "report.html",
    "answers/pack-*.js",
    *(f"tables/{name}.tex" for name in TABLES),
    *(f"figures/{stem}.{suffix}" for stem in _FIGURES for suffix in ("png", "pdf")),
)
_SHAPES = {
    ".csv": rb"arm,seed,[a-z_,]*,loose_hacks,[a-z_,]*\n(.*\n)?",
    ".json": rb'\{\n  "format": \d+,\n  "name": .*\n  "caveats": .*\n  "runs": .*\}\n',
    ".html": rb"\s*<!DOCTYPE html>.* caft report</title>.*</html>\s*",
    ".js": rb'receivePack\(\d+, "[^"]*"\);\n',
    ".tex": rb"\\begin\{tabular\}\{lr+\}\n\\toprule\n\\shortstack.*\\bottomrule\n\\end\{tabular\}\n",
    ".png": rb"\x89PNG.{29}\0\0\0\x09pHYs.*IEND.{4}",  # Matplotlib's own name would come before pHYs.
    ".pdf": rb"%PDF(?!.*/CreationDate).*Matplotlib.*%%EOF\n",
}
"""What the whole of each kind of file looked like in those releases."""


def report_output(out: Path) -> Output:
    is_study = (out / "study.json").exists()

    def is_unlisted_own(file: Path) -> bool:
        summary = out / "summary.json"
        if not (is_study or _has_its_shape(summary)):
            return False
        if file.name == "counts.csv" and not is_study and b'\n  "model": null,' in summary.read_bytes():
            return False  # A report on a counts file wrote none.
        return _has_its_shape(file)

    return Output(out, "report", _PATTERNS, is_unlisted_own)


def _has_its_shape(file: Path) -> bool:
    return file.is_file() and bool(re.fullmatch(_SHAPES[file.suffix], file.read_bytes(), re.DOTALL))
