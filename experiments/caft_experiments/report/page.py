"""report.html, which fetches nothing from a network. Its one script is the answer browser."""

import base64
import hashlib
import json
from importlib import resources
from pathlib import Path

import jinja2

from caft.environment.settings import voided_keys
from caft.files import write_text
from caft.runs.transcripts import parts_of
from caft.text import printable
from caft_experiments.report import comparison, sentences, tables, wording
from caft_experiments.report.browser import write_packs
from caft_experiments.report.diagnostics import MOVED
from caft_experiments.report.results import Results
from caft_experiments.report.summary import Summary
from caft_experiments.report.terms import terms_in
from caft_experiments.study.settings import Study


def write_page(out: Path, summary: Summary, results: Results, images: dict[str, bytes]) -> None:
    packs = write_packs(out, results)
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (resources.files(__package__) / "browser.js").read_text(encoding="utf-8")
    parts = [
        part | {"pairs": list(zip(own.runs, part["runs"], strict=True))}
        for part, own in zip(wording.by_environment(summary), results.environments, strict=True)
    ]
    page = jinja.get_template("page.html").render(
        packs=packs,
        browsable={None, *(group["arm"] for group in packs.index)},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        summary=summary,
        parts=parts,
        sources=list(zip(results.sources, summary["sources"], strict=True)),
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        settings=_settings_of(results.study) if results.study else None,
        moved=MOVED,
        comparison=comparison,
        say=wording,
        sentences=sentences,
        parts_of=parts_of,
        terms_in=terms_in,
        latex={file.stem for file in out.glob("tables/*.tex")},
        tables=tables,
    )
    write_text(out / "report.html", printable(page))


def _settings_of(study: Study) -> str:
    """The keys of another kind of environment are left out."""
    voided = {name: {*voided_keys(table)} for name, table in study.named_environments.items()}
    settings = study.model_dump(mode="json", exclude={"environment": voided[study.primary], "environments": voided})
    return json.dumps(settings, indent=2)
