"""`caft export`."""

from pathlib import Path
from typing import Literal

from caft.errors import CaftError


def export(
    source: str,
    /,
    *,
    out: Path,
    repo: str | None = None,
    merged: bool = False,
    model: str | None = None,
    revision: str | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
) -> None:
    """Write a study's adapters with a model card, or one checkpoint merged into its model. Nothing is uploaded.

    Parameters
    ----------
    source
        A study folder. With --merged, a checkpoint or a run: a folder or a hub id.
    out
        A new or empty folder.
    repo
        The hub id that you will upload to, for the examples in the model card.
    merged
        Merge the adapter into the base model. The merged model has no direction removed, and the direction
        is saved beside it.
    model
        With --merged: the base model, if not the one that the checkpoint names.
    revision
        With --merged: the base model's revision.
    dtype
        With --merged: float32 by default. bfloat16 is half the size, and rounds away part of a small update.
    """
    if merged and repo:
        raise CaftError("--repo is for a study's model card, and does not go with --merged")
    if not merged and (model or revision or dtype):
        raise CaftError("--model, --revision and --dtype go with --merged")

    from caft_experiments.export import export_merged, export_study

    if merged:
        export_merged(source, out, model, revision, dtype or "float32")
        print(f"Wrote {out}")
    else:
        repo = repo or "OWNER/REPO"
        export_study(source, out, repo)
        print(f"Wrote {out}. Read its README.md and any tasks/, then upload it with: hf upload {repo} {out}")
