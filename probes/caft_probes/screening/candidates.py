"""Turning what the user asks to have screened into directions by name."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.identity import warn_if_other_model
from caft_probes.fit_context import FitContext
from caft_probes.fitting import find, with_provenance
from caft_probes.settings import METHODS


def gather_candidates(bench: FitContext, candidates: Sequence[str] | Mapping[str, Direction]) -> dict[str, Direction]:
    """Take directions as they are, load files, and fit each method at each block. What is given is checked first."""
    if isinstance(candidates, Mapping):
        _check_given(bench, candidates)
        return dict(candidates)
    if "random" in candidates:
        raise CaftError("random is no candidate: each candidate is screened beside its own random control")
    directions = _load([candidate for candidate in candidates if candidate not in METHODS])
    _check_given(bench, directions)

    methods = [candidate for candidate in candidates if candidate in METHODS]
    blocks = bench.check_blocks(bench.settings.blocks)
    fits = {f"{method}-block{block}": (method, block) for method in methods for block in blocks}
    if clashes := sorted(fits.keys() & directions.keys()):
        raise CaftError(f"{clashes[0]} names both a direction file and a fit of this screen: rename the file")
    for name, (method, block) in fits.items():
        directions[name] = with_provenance(bench, method, find(bench, method, [block]))
    return directions


def _load(files: Sequence[str]) -> dict[str, Direction]:
    directions = {}
    for file in files:
        name = re.sub(r"[^\w.-]+", "-", Path(file).name.replace(".safetensors", ""))
        if name in directions:
            raise CaftError(
                "two of the direction files have the same name: rename one, so that their rows can be told apart"
            )
        directions[name] = Direction.load(file)
    return directions


def _check_given(bench: FitContext, directions: Mapping[str, Direction]) -> None:
    for name, direction in directions.items():
        bench.check_fits(direction)
        warn_if_other_model(direction, bench.run_settings.model, name)
