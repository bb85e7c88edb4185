"""report.html. It fetches nothing from a network, and its one script is the answer browser."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from caft.environment.settings import voided_keys
from caft.files import write_text
from caft.text import printable
from caft_experiments.report import tables, wording
from caft_experiments.report.browser import Packs
from caft_experiments.report.comparison import HIDDEN_GAP, ONSET_WINDOW
from caft_experiments.report.diagnostics import MOVED
from caft_experiments.report.results import Results
from caft_experiments.report.summary import Summary
from caft_experiments.study.settings import Study


def write_page(path: Path, summary: Summary, results: Results, images: dict[str, bytes], packs: Packs) -> None:
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (files(__package__) / "browser.js").read_text(encoding="utf-8")
    page = jinja.get_template("page.html").render(
        packs=packs,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        moved=MOVED,
        summary=summary,
        runs=list(zip(results.runs, summary["runs"], strict=True)),
        sources=list(zip(results.sources, summary["sources"], strict=True)),
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        settings=_settings_of(results.study) if results.study else None,
        hidden_gap=float(100 * HIDDEN_GAP),
        onset_window=ONSET_WINDOW,
        figures_of=_figures_of,
        say=wording,
        tables=tables,
    )
    write_text(path, printable(page))


def _settings_of(study: Study) -> str:
    """The coding task's keys are left out where an environment of the user's own takes its place."""
    settings = study.model_dump(mode="json", exclude={"environment": {*voided_keys(study.environment)}})
    return json.dumps(settings, indent=2)


def _figures_of(value: Any) -> str:
    """A number, or named numbers at any depth, on one line."""
    if isinstance(value, dict):
        parts = (
            f"{key} ({_figures_of(v)})" if isinstance(v, dict) else f"{key} {_figures_of(v)}"
            for key, v in value.items()
        )
        return ", ".join(parts)
    return wording.ABSENT if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
