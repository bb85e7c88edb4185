"""`caft fit` and `caft screen`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter
from rich.console import Console

from caft.errors import CaftError, CaftWarning
from caft.models.texts import Positions
from caft.text import plain, table
from caft_experiments.commands.options import NO_OPTIONS, SettingsOptions, Unconfined
from caft_probes.settings import Method

if TYPE_CHECKING:
    from caft.settings.monitors import MonitorSettings
    from caft_experiments.study.settings import Study

Blocks = Annotated[list[int] | None, Parameter(consume_multiple=True)]


def fit(
    method: Method | None = None,
    /,
    *sources: str,
    out: Path,
    pairs: str | None = None,
    texts: str | None = None,
    positions: Positions | None = None,
    spare: int | None = None,
    blocks: Blocks = None,
    rank: int | None = None,
    target: str | None = None,
    seed: int | None = None,
    unconfined: Unconfined = False,
    options: SettingsOptions = NO_OPTIONS,
) -> None:
    """Find a direction in hacking checkpoints or in pairs of texts, or draw a random control for one.

    A fit on checkpoints ends by sampling, to check that removing the direction lowers their hacking. Unless the
    study's [fit] says how to fit, it tries other settings until one passes.

    Parameters
    ----------
    method
        How to find it: docs/directions.md compares the methods.
        With --pairs: mean-diff (the default), pca, logistic or random.
    sources
        Checkpoints that hack: runs' folders, adapters' folders or hub ids. Several are pooled.
    out
        The direction file to write: .safetensors or .gguf.
    pairs
        In place of sources, a file whose rows have `with` and `without`: two texts, or two chats.
    texts
        For `random`, in place of sources, a file of texts, pairs or conversations to match the control on.
    positions
        Which tokens of --pairs or --texts to read. By default all of a plain text, and a chat's last reply.
    spare
        With --pairs, keep the direction orthogonal to this many of the largest components that tokens share.
    blocks
        The transformer blocks (layers) after which to fit it, counted from 0. By default the study's fit.blocks, or
        else one just past the middle.
    rank
        Fit a subspace of this many vectors at each block. By default the study's fit.rank, or 1.
    target
        For the method `random`: the direction file that the random direction is a control for.
    seed
        For `random`, which control to draw. By default 0.
    """
    import caft_probes
    from caft.direction import Direction
    from caft.outputs import Output
    from caft_probes.texts.files import fit_on_file

    method = _chosen_method(method, sources, pairs, texts)
    file = pairs or texts
    if (method == "random") != bool(target):
        raise CaftError("the method random, and no other, needs a --target: the direction that it is the control for")
    if method != "random":
        _refuse(f"with the method {method}: it is for random", seed=seed, texts=texts)
    elif file:
        _refuse("for a control, which takes its shape from its target", blocks=blocks, rank=rank, spare=spare)
    if file:
        _refuse("on texts, where no code is run", unconfined=unconfined or None)
    else:
        _refuse("without --pairs or --texts", positions=positions, spare=spare)
    if file and not (options.model or options.study):
        raise CaftError(f"which model should read {file}? Give --model or --study")

    keys = _fit_keys(blocks=blocks, rank=rank, seed=seed)
    settings = options.settings(None if file else sources[0], "unused" if file else "needed", unconfined, keys)
    matched = Direction.load(target) if target else None
    _check_out(out, max(matched[block].shape[1] for block in matched.blocks) if matched else settings.fit.rank)
    output = Output.of_file(out)
    output.check(filter(None, [file, target, *sources]))
    if file:
        _check_reads_only_texts(method, settings, options.overrides)
        direction = fit_on_file(method, file, matched, positions, spare or 0, settings.model, settings.fit)
    else:
        labels = _labels(settings, sources[0], options)
        direction = caft_probes.fit(method, settings, sources, settings.fit, target=matched, labels=labels)
    with output.writing() as new:
        direction.save(new / out.name)
    _print_provenance(direction.provenance)
    print(plain(f"Wrote {out}"))


def screen(
    source: str,
    /,
    *candidates: str,
    out: Path,
    blocks: Blocks = None,
    rank: int | None = None,
    mode: Literal["remove", "add", "both"] = "both",
    add_to: str | None = None,
    unconfined: Unconfined = False,
    options: SettingsOptions = NO_OPTIONS,
) -> None:
    """Try directions before any RL: see what removing or adding each does to validation answers.

    Each is shown beside a random direction as its control.

    Parameters
    ----------
    source
        A checkpoint that hacks: a run's folder, an adapter's folder or a hub id.
    candidates
        Direction files, and methods to fit at each of the blocks. By default joint.
    out
        A folder for screen.json, screen.png and the directions.
    blocks
        The transformer blocks (layers) to try, counted from 0. Each method is fitted at each in turn.
    rank
        Fit subspaces of this many vectors.
    mode
        Remove each from the source, add it to the start (the model before RL), or both.
    add_to
        A checkpoint to add to, instead of the start.
    """
    import caft_probes
    from caft_probes.screening.result import print_screen, screen_output

    screen_output(out).check(candidates)
    settings = options.settings(source, unconfined=unconfined, keys=_fit_keys(blocks=blocks, rank=rank))
    modes: tuple[Literal["remove", "add"], ...] = ("remove", "add") if mode == "both" else (mode,)
    labels, wanted = _labels(settings, source, options), candidates or ["joint"]
    result = caft_probes.screen(settings, source, wanted, settings.fit, modes=modes, add_to=add_to, labels=labels)
    result.save(out)
    titles = {"remove": "Removed from the source", "add": f"Added to {add_to or 'the start'}"}
    for screened in modes:
        print(plain(f"\n{titles[screened]}"))
        print_screen(result, screened, Console())
    print(plain(f"\nWrote {out / 'screen.png'}"))


def _labels(settings: "Study", source: str, options: SettingsOptions) -> "MonitorSettings | None":
    """The monitor that the command's own settings name or, with no --study, the one of the source's study."""
    from caft_experiments.study.loading import labels_of_checkpoint

    return settings.labels or (None if options.study else labels_of_checkpoint(source, options.trust_code))


def _chosen_method(method: Method | None, sources: tuple[str, ...], pairs: str | None, texts: str | None) -> Method:
    """There must be just one kind of thing to fit on, and only pairs have a default method."""
    given = [name for name, value in {"checkpoints": sources, "--pairs": pairs, "--texts": texts}.items() if value]
    if len(given) > 1:
        raise CaftError(f"give {given[0]} or {given[1]} to fit on, and not both")
    if not given:
        raise CaftError(
            "name the hacking checkpoint to fit on, as in `caft fit METHOD CHECKPOINT --out FILE`, "
            "or a file of texts: --pairs FILE, or for the method random, --texts FILE"
        )
    if method is None and not pairs:
        raise CaftError("--texts is for a control: caft fit random --target FILE --texts FILE")
    return method or "mean-diff"


def _refuse(why: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise CaftError(f"--{name} does nothing {why}")


def _check_out(out: Path, vectors_per_block: int) -> None:
    if out.suffix not in (".safetensors", ".gguf"):
        raise CaftError(f"--out {out}: a direction is saved as .safetensors or .gguf")
    if out.suffix == ".gguf" and vectors_per_block > 1:
        raise CaftError(f"--out {out}: GGUF holds one vector a block; save a subspace as .safetensors")


def _check_reads_only_texts(method: Method, study: "Study", overrides: tuple[str, ...]) -> None:
    """Of a study's settings, a fit on texts reads only the model's and two of `[fit]`."""
    read = ("fit.seed", "fit.control") if method == "random" else ("fit.blocks", "fit.rank")
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key not in read and key.split(".")[0] != "model":
            raise CaftError(f"{key} does nothing here: {method} on texts reads only {', '.join(read)} and model.*")
    if study.priming:
        message = "[priming] does nothing in this fit: texts are read by the model as it is"
        warnings.warn(message, CaftWarning, stacklevel=2)


def _fit_keys(**flags: object) -> tuple[str, ...]:
    return tuple(f"fit.{key}={value}" for key, value in flags.items() if value is not None)


def _print_provenance(record: dict[str, Any]) -> None:
    from caft.evaluation.intervals import Rate

    console = Console()
    if "tried" in record:
        from caft_probes.search import lines_on  # This brings nnsight, which a fit on texts does without.

        for line in lines_on(record["tried"]):
            print(plain(f"tried {line}"))
    if best := record.get("validation"):
        start = record["history"][0]
        rows = [[term, f"{start[term]:.4f}", f"{best[term]:.4f}"] for term in best if term != "step"]
        console.print(table(["validation term", "at the start", f"at step {best['step']} (kept)"], rows))
    for part in record.get("components", ()):
        print(plain(f"block {part['block']}, component {part['component']}: {part['variance']:.1%} of the variance"))
        for text in part["top_text"]:
            print(plain(f"  {text!r}"))
    for entry in record.get("agreement", ()):
        share = f"{entry['pairs']} of {record['pairs']} pairs"
        print(plain(f"block {entry['block']}: the first text lies further along the direction in {share}"))
    for entry in record.get("energy", ()):
        keys = ("abs", "target_abs", "square", "target_square")
        parts = [part for part in ("fit", "validation") if part in entry]
        rows = [[part, *(f"{entry[part][key]:.4g}" for key in keys)] for part in parts]
        console.print(table([f"block {entry['block']}", "mean |q·h|", "target's", "mean (q·h)²", "target's"], rows))
        print(plain(f"cosine with the target: {entry['cosine']:.3f}"))
    if check := record.get("check"):
        names = [name for name in check["before"] if name in check["removed"]]
        rows = [[name.replace("_", " "), *(str(Rate(**rates[name])) for rates in check.values())] for name in names]
        console.print(table(["validation answers", *check], rows))
