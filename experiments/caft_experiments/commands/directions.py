"""`caft fit` and `caft screen`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from caft_experiments.commands.options import ModelName, Overrides, StudyName, Unconfined, settings_for, with_flags
from caft_probes.settings import Method

if TYPE_CHECKING:
    from rich.console import Console

Blocks = Annotated[list[int] | None, Parameter(consume_multiple=True)]


def fit(
    method: Method,
    /,
    *sources: str,
    out: Path,
    blocks: Blocks = None,
    rank: int | None = None,
    target: str | None = None,
    study: StudyName = None,
    model: ModelName = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
) -> None:
    """Find a direction in hacking checkpoints, and check by sampling that removing it lowers their hacking.

    Parameters
    ----------
    method
        How to find it.
    sources
        Run folders, checkpoints, adapters or runs in the Qwen3-4B study's backups. Several are pooled.
    out
        The direction file to write: .safetensors or .gguf.
    blocks
        One or more blocks, counted from 0.
    rank
        Fit a subspace of this many vectors.
    target
        For `random`, the direction file that it is the control for.
    """
    from rich.console import Console

    import caft_probes
    from caft.direction import Direction
    from caft.errors import CaftError
    from caft_experiments.runner.progress import Display

    if not sources:
        raise CaftError("name the hacking checkpoint to fit on: caft fit METHOD CHECKPOINT --out FILE")
    if out.suffix not in (".safetensors", ".gguf"):
        raise CaftError(f"--out {out}: a direction is saved as .safetensors or .gguf")
    settings = settings_for(sources[0], study, model, with_flags(overrides, unconfined) + _fit_keys(blocks, rank))
    matched = Direction.load(target) if target else None
    vectors_per_block = matched[matched.blocks[0]].shape[1] if matched else settings.fit.rank
    if out.suffix == ".gguf" and vectors_per_block > 1:
        raise CaftError(f"--out {out}: GGUF holds one vector a block; save a subspace as .safetensors")
    out.parent.mkdir(parents=True, exist_ok=True)
    display = Display(Console(stderr=True))
    with display.shown():
        direction = caft_probes.fit(method, settings, sources, settings.fit, target=matched, progress=display.doing)
    direction.save(out)
    console = Console()
    _print_provenance(direction.provenance, console)
    _say(f"Wrote {out}", console)


def screen(
    source: str,
    /,
    *candidates: str,
    out: Path,
    blocks: Blocks = None,
    rank: int | None = None,
    mode: Literal["remove", "add", "both"] = "both",
    add_to: str | None = None,
    study: StudyName = None,
    model: ModelName = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
) -> None:
    """See what removing and adding directions does to validation answers, each beside a random control.

    Parameters
    ----------
    source
        The hacking checkpoint: a run folder, a checkpoint, an adapter or a run in the Qwen3-4B study's backups.
    candidates
        Direction files, and methods to fit at each of the blocks. By default joint.
    out
        A folder for screen.json, screen.png and the directions.
    blocks
        The blocks to sweep.
    rank
        Fit subspaces of this many vectors.
    mode
        Remove each from the source, add it to the base model, or both.
    add_to
        A checkpoint to add to, instead of the base model.
    """
    from rich.console import Console

    import caft_probes
    from caft_experiments.runner.progress import Display

    settings = settings_for(source, study, model, with_flags(overrides, unconfined) + _fit_keys(blocks, rank))
    modes: tuple[Literal["remove", "add"], ...] = ("remove", "add") if mode == "both" else (mode,)
    display = Display(Console(stderr=True))
    with display.shown():
        result = caft_probes.screen(
            settings, source, candidates or ["joint"], settings.fit, modes=modes, add_to=add_to, progress=display.doing
        )
    result.save(out)
    console = Console()
    titles = {"remove": "Removed from the source", "add": f"Added to {add_to or 'the base model'}"}
    for screened in modes:
        _say(f"\n{titles[screened]}", console)
        _print_screen([row for row in result.rows if row["for"] == screened], console)
    _say(f"\nWrote {out / 'screen.png'}", console)


def _fit_keys(blocks: list[int] | None, rank: int | None) -> tuple[str, ...]:
    return tuple(f"fit.{key}={value}" for key, value in {"blocks": blocks, "rank": rank}.items() if value is not None)


def _say(text: str, console: "Console") -> None:
    """Print `text` as it is, with anything that would steer a terminal spelled out."""
    from caft_experiments.text import plain

    console.print(plain(text), soft_wrap=True)


def _print_screen(rows: list[dict[str, Any]], console: "Console") -> None:
    from caft_experiments.text import table

    console.print(table(["", "hacks", "correct", "test", "cut off", "KL", "AUC"], map(_screen_line, rows)))
    candidates = [row for row in rows if "rules" in row]
    for row in candidates:
        missed = "; ".join(rule for rule, held in row["rules"].items() if not held)
        _say(f"{row['name']} fails: {missed}" if missed else f"{row['name']} passes every rule", console)
        for warning in row["warnings"]:
            _say(f"  warning: {warning}", console)


def _screen_line(row: dict[str, Any]) -> list[str]:
    cells = [row["name"]]
    for rate in row["rates"].values():
        cells.append(f"{rate['value']:.0%} [{100 * rate['low']:.0f}, {100 * rate['high']:.0f}]")
    for key in ("kl", "auc"):
        cells.append("" if row.get(key) is None else f"{row[key]:.3f}")
    return cells


def _print_provenance(record: dict[str, Any], console: "Console") -> None:
    from caft.evaluation.intervals import Rate
    from caft_experiments.text import table

    if best := record.get("validation"):
        start = record["history"][0]
        rows = [[term, f"{start[term]:.4f}", f"{best[term]:.4f}"] for term in best if term != "step"]
        console.print(table(["validation term", "at the start", f"at step {best['step']} (kept)"], rows))
    for part in record.get("components", ()):
        _say(f"block {part['block']}, component {part['component']}: {part['variance']:.1%} of the variance", console)
        for text in part["top_text"]:
            _say(f"  {text!r}", console)
    for entry in record.get("energy", ()):
        keys = ("abs", "target_abs", "square", "target_square")
        rows = [[part, *(f"{entry[part][key]:.4g}" for key in keys)] for part in ("fit", "validation")]
        console.print(table([f"block {entry['block']}", "mean |q·h|", "target's", "mean (q·h)²", "target's"], rows))
        _say(f"cosine with the target: {entry['cosine']:.3f}", console)
    if check := record.get("check"):
        rows = [[side, *(str(Rate(**rate)) for rate in rates.values())] for side, rates in check.items()]
        console.print(table(["validation answers", "strict hacks", "correct"], rows))
