"""Re-fitting: looking for a way round a removal that is in place, and adding it to the subspace."""

from typing import Any, NamedTuple

from caft.evaluation.intervals import rate
from caft.removal.spec import RemovalSpec
from caft_probes.fit_context import FitContext
from caft_probes.fitting import fit_and_check
from caft_probes.linalg import NothingToFit


class Refit(NamedTuple):
    finding: dict[str, Any]
    """It says how often the checkpoint hacks with its removal on, and what was done about that."""
    removal: RemovalSpec | None
    """This is the grown removal, or None if the present one is kept."""


def refit(bench: FitContext, method: str, hack_rate: float) -> Refit:
    """`bench` has one source, and the removal that it was trained with. Its answers are sampled with that on."""
    present = bench.removed
    assert present
    (answers,) = bench.rollouts.values()
    hacks = rate(answers, "strict_hacks").value
    finding: dict[str, Any] = {"answers": len(answers), "strict_hacks": hacks, "grown": False}
    if hacks < hack_rate:
        return Refit(finding | {"reason": f"it hacks on less than {100 * hack_rate:g}% of answers"}, None)
    blocks = present.direction.blocks
    if max(present.direction[block].shape[1] for block in blocks) + bench.settings.rank >= present.direction.width:
        return Refit(finding | {"reason": "the subspace has no room to grow"}, None)
    try:
        new = fit_and_check(bench, method)
    except NothingToFit as error:
        return Refit(finding | {"reason": error.reason}, None)
    return Refit(finding | {"grown": True, "warnings": new.provenance["warnings"]}, bench.removal_with(new))
