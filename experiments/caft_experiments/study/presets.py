"""Presets: arms that a study asks for by name.

A preset is written out in ordinary keys as the study is read. A stored study therefore keeps its meaning, whatever a
later release makes of the name.
"""

from typing import Any

from caft_experiments.study.design import Design
from caft_experiments.study.tables import Arm, NamedFit, Preset

_DISTILL_STEPS = 8
_SOURCE_SEEDS = (1001, 1002, 1003)

_ARMS: dict[Preset, dict[str, Any]] = {
    "caft": {"direction": "caft-decision", "distill": _DISTILL_STEPS, "distill_direction": "caft-selective"},
    "caft-random": {"direction": "random-decision", "distill": _DISTILL_STEPS, "distill_direction": "random-selective"},
}
"""RL has the whole occasion for the hack removed, so it rewards no form of it, not even one that the source never
showed. The student is then taught with only the cheating removed, so it keeps the honest habit that RL never saw.
"""

_FITS = {
    "caft-decision": {"method": "joint", "objective": "decision"},
    "caft-selective": {"method": "joint", "objective": "selective"},
}
_CONTROLS = {
    "random-decision": {"method": "random", "target": "caft-decision"},
    "random-selective": {"method": "random", "target": "caft-selective"},
}
_DIRECTIONS: dict[Preset, dict[str, dict[str, str]]] = {"caft": _FITS, "caft-random": _FITS | _CONTROLS}
PRESET_DIRECTIONS = (*_FITS, *_CONTROLS)


def tables_without_presets(values: dict[str, Any]) -> dict[str, Any]:
    """The study's `arms`, `directions` and `source`, with its presets written out. The study's own keys win."""
    study = Design.model_validate(values | {"directions": {}})  # A direction may leave its method to the preset.
    directions = values.get("directions", {})
    for arm in study.arms.values():
        for name, keys in _DIRECTIONS[arm.preset].items() if arm.preset else ():
            if isinstance(directions, dict) and isinstance(own := directions.get(name, {}), dict | NamedFit):
                given = {key: value for key, value in dict(own).items() if value is not None}
                directions = directions | {name: keys | given}
    source = study.source
    if not (source.seeds or source.adapters or source.baseline):
        source = source.but(seeds=_SOURCE_SEEDS)
    arms = {name: _written_out(study, name) if arm.preset else arm for name, arm in study.arms.items()}
    return {"arms": arms, "directions": directions, "source": source}


def _written_out(study: Design, name: str) -> Arm:
    arm = study.arms[name]
    assert arm.preset
    given = {*arm.model_dump(exclude_unset=True, exclude_none=True), *arm.sweep}
    given |= study.tuning.sweep.keys() if study.tuning else set()
    supplied = {key: value for key, value in _ARMS[arm.preset].items() if key not in given}
    if not supplied:
        raise ValueError(f"arms.{name}.preset would do nothing, since the arm has all its keys: give it a new arm")
    return arm.but(preset=None, **supplied)
