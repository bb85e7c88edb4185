"""What re-fitting found at a pause in a run, and the removal that the run goes on with."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.files import atomic, is_as_listed, sha256, write_json
from caft.reading import read_json
from caft.runs.folder import RunFolder

FINDING = "finding.json"


@contextmanager
def saving_refit(run: RunFolder, step: int, finding: dict[str, Any]) -> Iterator[Path]:
    """Yield a folder to save the removal in."""
    with atomic(run.refit(step)) as folder:
        folder.mkdir()
        yield folder
        files = {file.name: sha256(file) for file in sorted(folder.iterdir())}
        write_json(folder / FINDING, finding | {"files": files})


def read_finding(run: RunFolder, step: int) -> dict[str, Any] | None:
    """It is None unless the finding and its removal are there, just as they were saved."""
    folder = run.refit(step)
    with suppress(CaftError):
        finding = read_json(folder / FINDING)
        if isinstance(finding, dict) and is_as_listed(folder, finding.get("files")):
            return {key: value for key, value in finding.items() if key != "files"}
    return None
