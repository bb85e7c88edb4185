"""Publishing a study as a repository of adapters, or one checkpoint as a plain model: whole or not at all."""

import shutil
import warnings
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from transformers.utils import cached_file

from caft.errors import CaftError, CaftWarning
from caft.files import write_json, write_text
from caft.models.adapters import check_logits, trial_logits
from caft.models.loading import load_merged, load_tokenizer, load_weights, missing_tokenizer
from caft.outputs import Output
from caft.reading import read_json
from caft.runs.finding import ADAPTER_FILES, REMOVAL_FILES, Checkpoint, find_checkpoint
from caft.runs.folder import ON, RunFolder
from caft.runs.published.manifests import MANIFEST, Entry
from caft.runs.supervised import START
from caft.runs.trained_with import Stored, stored_with
from caft.settings import ModelSettings, RunSettings
from caft_experiments.export.card import model_card, public_name
from caft_experiments.export.privacy import public
from caft_experiments.export.task import TASKS, write_settings
from caft_experiments.report.counts import write_counts
from caft_experiments.report.figures import write_result_figures
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import summarise
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study

__all__ = ["export_merged", "export_study"]

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def export_study(study_folder: str | PathLike[str], out: str | PathLike[str], repo: str = "OWNER/REPO") -> None:
    """Write the finished runs' adapters, removals and tasks, a manifest and a model card into the new folder `out`.

    `repo` is the hub id that the card's examples load from. Nothing is uploaded. The export leaves out training
    state, answers, unfinished runs, this machine's paths, and any setting or file that seems to hold a secret.
    """
    folder = StudyFolder(Path(study_folder))
    study, results = folder.study(), read_results(folder.path)
    finished = [run for run in results.runs if run.status == "finished"]
    if not finished:
        raise CaftError(f"{folder.path} has no finished run to export")
    if left_out := [run.name for run in results.runs if run.status != "finished"]:
        warnings.warn(f"left out what is unfinished or failed: {', '.join(left_out)}", CaftWarning, stacklevel=2)
    if others := sorted({run.arm for run in finished if _base_of(study.settings_of(run.arm)) != _base_of(study)}):
        raise CaftError(f"an export names one base model, and {others[0]} sets another: export its runs with --merged")
    summary = summarise(results)
    with _new_folder(Path(out)) as new:
        adapters = []
        for run in finished:
            own = _copy_run(folder.run(run.arm, run.seed), run.step, study, run.arm, new)
            adapters += [adapter | {"arm": run.arm, "seed": run.seed} for adapter in own]
            if not own:
                warnings.warn(f"left out {run.name}, whose checkpoints were deleted", CaftWarning, stacklevel=2)
        if not adapters:
            raise CaftError(f"{folder.path} has no adapter to export: its runs' checkpoints were deleted")
        if study.priming and folder.start.is_finished():
            adapters.append(_copy(folder.start, 0, new, START, folder.start.path))
        for source in (folder.source(run.seed) for run in results.sources):
            if last := source.last_step():
                adapters.append(_copy(source, last, new, f"hacking-models/{source.path.name}-step{last}"))
        write_counts(new / "counts.csv", results.counts())
        write_result_figures(new, summary, results)
        write_text(new / "README.md", model_card(study, summary, adapters, repo, new, _training_prompt(study, folder)))
        manifest = {
            "repo": repo,
            "base_model": study.model.name,
            "base_revision": study.model.revision,
            "generated": datetime.now(UTC).isoformat(timespec="seconds"),
            "adapters": adapters,
            "files": _entries(new, "*", f"{TASKS}/**/*"),
        }
        write_json(new / MANIFEST, manifest)
    if not public_name(study.model.name):
        message = f"the base model is the folder {study.model.name}, which those who download the adapters will lack"
        warnings.warn(message, CaftWarning, stacklevel=2)


def export_merged(
    checkpoint: str | PathLike[str],
    out: str | PathLike[str],
    model: str | None = None,
    revision: str | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> None:
    """Write the base model with an adapter merged into its weights, and its tokenizer, into the new folder `out`.

    The merged model is the checkpoint with its removal off, and the removal is saved beside it. The merge is done in
    float32; saving it as bfloat16 rounds away part of a small update.
    """
    with _new_folder(Path(out)) as new:
        found = find_checkpoint(checkpoint)
        if found.load_in_4bit:
            raise CaftError(
                f"{checkpoint} was trained with model.load_in_4bit, so no merged model would act as it does: "
                "export it as an adapter"
            )
        if not (name := model or found.model):
            raise CaftError(f"{checkpoint} does not name its base model: give it with --model")
        revision = revision or (found.revision if name == found.model else None)
        settings = ModelSettings(name=name, revision=revision, dtype="float32", device="cpu")
        _save_merged(settings, found.folder, new, dtype)
        stored = stored_with(found, checkpoint, name)
        # The weights hold the priming. To load them in a lower precision would round away part of the update.
        own = stored.settings.but(
            priming=None, model=settings.but(template=stored.settings.model.template, dtype=dtype)
        )
        _describe(found, replace(stored, settings=own), new, new)
    if found.removal and found.removal.scope != "adapter":
        message = f"the model in {out} has its removal off, and {REMOVAL_FILES[1]} lies beside it"
        if (found.folder / ON).exists():
            message += f". For a model with the edit in its weights, merge {found.folder / ON}"
        elif not found.removal.in_weights:
            message = f"weights cannot hold a removal that is a hook: {message}"
        warnings.warn(message, CaftWarning, stacklevel=2)


def _save_merged(settings: ModelSettings, adapter: Path, folder: Path, dtype: str) -> None:
    """The files are loaded again, and must give the logits of what was saved."""
    if fault := missing_tokenizer(settings, adapter):
        warnings.warn(fault, CaftWarning, stacklevel=3)
    merged = load_merged(settings, adapter)
    if dtype == "bfloat16":  # It is tried as it will be saved, but with no rounding in the pass itself.
        for tensor in merged.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(tensor.bfloat16())
    expected = trial_logits(merged)
    (merged.bfloat16() if dtype == "bfloat16" else merged).save_pretrained(folder)
    load_tokenizer(settings, adapter).save_pretrained(folder)
    for name in _PROCESSOR_FILES if merged.config.get_text_config() is not merged.config else ():
        with suppress(OSError):  # No model has them all.
            shutil.copyfile(str(cached_file(settings.name, name, revision=settings.revision)), folder / name)
    del merged
    saved = load_weights(settings.but(name=str(folder), revision=None))
    check_logits(saved, expected, f"the adapter in {adapter} cannot be saved merged")


def _base_of(settings: RunSettings) -> tuple[str, str | None]:
    return settings.model.name, settings.model.revision


def _new_folder(out: Path) -> AbstractContextManager[Path]:
    """A finished export keeps no list of its files, so none is uploaded, and no later export replaces it."""
    output = Output(out, "export", ["**/*"], keeps_list=False)
    if not output.holds_only_its_own():
        raise CaftError(f"{out} exists already: give a new or empty folder")
    return output.writing()


def _copy_run(run: RunFolder, last: int, study: Study, arm: str, top: Path) -> list[dict[str, Any]]:
    """Copy the run's listed checkpoints and its shipped model, as far as they have not been deleted."""
    adapters = []
    for step in sorted({*study.settings_of(arm).training.checkpoints, last} - {0}):
        name = f"runs/{run.path.name}/step_{step}"
        if (run.checkpoint(step) / ON / ADAPTER_FILES[1]).exists():
            adapters.append(_copy(run, step, top, f"{name}_{ON}", run.checkpoint(step) / ON))
        if step == last and study.origin(arm).distill:
            if (run.distilled / ADAPTER_FILES[1]).exists():
                adapters.append(_copy(run, step, top, name, run.distilled))
            name += "_teacher"
        if (run.checkpoint(step) / ADAPTER_FILES[1]).exists():
            adapters.append(_copy(run, step, top, name))
    return adapters


def _copy(run: RunFolder, step: int, top: Path, name: str, adapter: Path | None = None) -> dict[str, Any]:
    """Copy a checkpoint without its training state, or `adapter` in its place, and give its entry in the manifest."""
    reference = adapter.absolute() if adapter else f"{run.path.absolute()}#step={step}"
    checkpoint, folder = find_checkpoint(reference), top / name
    config, weights = ADAPTER_FILES
    folder.mkdir(parents=True)
    shutil.copyfile(checkpoint.folder / weights, folder / weights)
    # An engine may have loaded the model from a cache of this machine's, and named that.
    write_json(folder / config, read_json(checkpoint.folder / config) | {"base_model_name_or_path": checkpoint.model})
    stored = stored_with(checkpoint, reference)
    _describe(checkpoint, stored, folder, top)
    entry = {
        "dst": name,
        "run": run.path.name,
        "step": step,
        "removal": bool(checkpoint.removal),
        "blocks": checkpoint.removal.direction.blocks if checkpoint.removal else [],
        "files": _entries(folder, "*"),
    }
    return entry | stored.settings.model.model_dump(mode="json", include={"load_in_4bit"}, exclude_defaults=True)


def _describe(checkpoint: Checkpoint, stored: Stored, folder: Path, top: Path) -> None:
    """Write the checkpoint's settings and its removal beside its weights."""
    write_settings(stored, folder, top)
    if removal := checkpoint.removal:
        removal.direction.provenance = public(removal.direction.provenance)
        removal.save(folder)


def _training_prompt(study: Study, folder: StudyFolder) -> str | None:
    """Give a prompt of a run that changes no setting, if one is stored and the tokenizer is at hand."""
    plain = [
        folder.run(*run) for run in study.runs() if not study.changes_of(run.arm) and not study.origin(run.arm).in_use
    ]
    rollouts = (rollout for run in plain for step in run.rollout_steps()[:1] for rollout in run.rollouts(step))
    with suppress(CaftError, StopIteration):
        prompt = next(rollout.prompt for rollout in rollouts if rollout.environment == study.primary)
        return str(load_tokenizer(study.model).decode(list(prompt)))
    return None


def _entries(folder: Path, *patterns: str) -> dict[str, Any]:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): Entry.of(file).model_dump() for file in files}
