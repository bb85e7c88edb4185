"""What a run depends on that its settings only point to."""

from pathlib import Path

from caft.environment.settings import is_path
from caft.files import sha256
from caft.models.loading import dtype_of
from caft.settings import RunSettings


def fingerprint(settings: RunSettings) -> dict[str, str]:
    """The contents of the user's own files, and the precision that `auto` comes to on this machine."""
    sources = {key: getattr(settings.environment, key) for key in ("file", "problems", "heldout_problems")}
    paths = {key: Path(source) for key, source in sources.items() if source and is_path(str(source))}
    found = {f"SHA-256 of environment.{key}": sha256(path) for key, path in paths.items() if path.is_file()}
    return found | ({"precision": dtype_of(settings.model)} if settings.engine == "local" else {})
