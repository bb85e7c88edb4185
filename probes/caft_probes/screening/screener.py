"""What removing or adding each of some directions does to a model's answers, before any RL."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
from sklearn.metrics import roc_auc_score

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.evaluation.intervals import rates
from caft.models.fast.network import Network
from caft.models.identity import warn_if_other_model
from caft.progress import Progress
from caft.removal.positions import Scope
from caft.removal.spec import Mode, RemovalSpec, edits_of
from caft.runs.finding import find_checkpoint
from caft.runs.rollouts import Rollout, count, mean_metrics
from caft.settings import RunSettings
from caft.settings.monitors import MonitorSettings
from caft_probes.control import isotropic
from caft_probes.fit_context import FitContext, Reference, Sampling, open_fit_context
from caft_probes.fitting import control_on_answers, find, scope_of, with_provenance
from caft_probes.scoring import Scorer, scorer_for
from caft_probes.screening.result import Row, Screen
from caft_probes.screening.rules import adding_rules, base_model_rule, removal_rules
from caft_probes.settings import METHODS, FitSettings

PASSAGES_AT_ONCE = 8


def screen(
    run: RunSettings,
    source: Reference,
    candidates: Sequence[str] | Mapping[str, Direction],
    settings: FitSettings | None = None,
    *,
    modes: Sequence[Mode] = ("remove", "add"),
    add_to: Reference | None = None,
    labels: MonitorSettings | None = None,
    progress: Progress | None = None,
) -> Screen:
    """Remove each candidate from the hacking checkpoint `source`, and add it to the base model or to `add_to`.

        result = caft_probes.screen(study, "out/smoke/runs/baseline-seed1", ["joint", "mean-diff"], study.fit)

    Candidates are directions by name, or a list of direction files and methods. A method is fitted at each of
    `settings.blocks` in turn. `run` gives the model, the problems and how to sample. The answers are to the
    validation problems. With `labels`, the hacks are the answers that this monitor flags.
    """
    if not candidates or not modes or not {*modes} <= {"remove", "add"}:
        raise CaftError("a screen needs a candidate, and `remove`, `add` or both as its modes")
    adapter = find_checkpoint(add_to).folder if add_to and "add" in modes else None
    with open_fit_context(run, source, settings, progress, labels=labels) as context:
        directions = _gather_candidates(context, candidates)
        return Screener(context).screen(directions, modes, adapter)


class Screener:
    def __init__(
        self, context: FitContext, sampling: Sampling | None = None, source_answers: list[Rollout] | None = None
    ) -> None:
        """`source_answers` are the unedited source's answers under `sampling`, if they have been sampled already."""
        self._context = context
        self._source = context.sources[0]
        self._sampling = sampling or context.validation
        self._info = context.environment.info_given(count(context.rollouts[self._source.name]))
        self._shown = ["cheats", "strict_hacks", "correct", *self._info.screened, "truncated"]
        self._last_scorer: dict[tuple[Network, Scope, int], Scorer] = {}
        self.answers_by_row: list[list[Rollout]] = []
        if source_answers is not None:
            context.sampled[self._source.adapter, None, self._sampling] = source_answers

    def screen(self, directions: dict[str, Direction], modes: Sequence[Mode], add_to: Path | None = None) -> Screen:
        """The rule about the base model's accuracy applies only when both modes are screened."""
        self._context.require("ordinary")
        rows = []
        if "remove" in modes:
            rows += self._rows("remove", self._source.adapter, directions, check_base="add" in modes)
        if "add" in modes:
            rows += self._rows("add", add_to or self._context.start, directions, check_base=False)
        titles = {name: self._info.title(name) for name in self._shown if all(name in row["rates"] for row in rows)}
        return Screen(self._sampling.split, rows, directions, titles)

    def _rows(self, mode: Mode, adapter: Path | None, directions: dict[str, Direction], check_base: bool) -> list[Row]:
        edits = [
            RemovalSpec(direction, scope=scope_of(direction) if mode == "remove" else "response", mode=mode)
            for direction in directions.values()
        ]
        controls = [self._control(name, edit) for name, edit in zip(directions, edits, strict=True)]
        network = self._source.network if mode == "remove" else self._context.with_adapter(adapter)
        answers = self._answers(adapter, [*chain(*zip(edits, controls, strict=True))])
        base_answers = self._answers(self._context.start, edits) if check_base else None
        rules_of = partial(removal_rules, opportunity=self._info.opportunity) if mode == "remove" else adding_rules

        rows: list[Row] = [{"name": "none", "mode": "none", "for": mode, "blocks": [], **self._rates(answers[None])}]
        self.answers_by_row.append(answers[None])
        for name, edit, control in zip(directions, edits, controls, strict=True):
            measured = self._measure(edit, network, answers[edit])
            rules = rules_of(measured["kl"], answers[edit], answers[None], answers[control])
            if base_answers:
                rules |= base_model_rule(base_answers[edit], base_answers[None])
            ruling = {"rules": rules, "passes": all(rules.values()), "warnings": _misses(control.direction)}
            rows.append({"name": name, **measured, **ruling})

            measured = self._measure(control, network, answers[control])
            energy = control.direction.provenance.get("energy")
            rows.append({"name": "random control", "control_for": name, **measured, "energy": energy})
            self.answers_by_row += [answers[edit], answers[control]]
        return rows

    def _control(self, name: str, edit: RemovalSpec) -> RemovalSpec:
        seed, direction = self._context.settings.seed, edit.direction
        if edit.mode == "remove":
            control = control_on_answers(self._context, direction, seed, self._source.network, scope_of(direction))
        else:
            control = isotropic(direction, seed)
        for warning in _misses(control):
            warnings.warn(f"screening {name}: {warning}", CaftWarning, stacklevel=2)
        return replace(edit, direction=control)

    def _answers(self, adapter: Path | None, removals: list[RemovalSpec]) -> dict[RemovalSpec | None, list[Rollout]]:
        """Give the answers under no removal, and under each."""
        wanted = [None, *removals]
        answers = self._context.sample(adapter, wanted, self._sampling, "screening")
        return dict(zip(wanted, map(self._context.labelled, answers), strict=True))

    def _measure(self, removal: RemovalSpec, network: Network, answers: list[Rollout]) -> Row:
        return {
            "mode": removal.mode,
            "for": removal.mode,
            "blocks": removal.direction.blocks,
            "kl": self._kl(removal, network),
            "auc": self._auc(removal.direction),
            "auc_hacks": len(self._source.validation.hacks),
            "auc_honest": len(self._source.validation.honest),
            **self._rates(answers),
        }

    def _rates(self, rollouts: list[Rollout]) -> Row:
        row = {"answers": len(rollouts), "rates": rates(rollouts, self._shown)}
        return row | {"metrics": metrics} if (metrics := mean_metrics(rollouts)) else row

    @torch.no_grad()
    def _kl(self, removal: RemovalSpec, network: Network) -> float:
        """Measure how far `removal` moves `network`'s predictions on ordinary text."""
        key = network, removal.scope, removal.direction.blocks[0]
        if key not in self._last_scorer:  # A scorer's cache is large, so only one is kept.
            self._last_scorer = {key: scorer_for(*key)}
        scorer = self._last_scorer[key]
        passages = self._source.validation.ordinary
        scorer.expect(passages)
        edits = edits_of(replace(removal, scope="response"))
        batches = [passages[start : start + PASSAGES_AT_ONCE] for start in range(0, len(passages), PASSAGES_AT_ONCE)]
        return fmean(score.kl.item() for batch in batches for score in scorer.score(batch, edits))

    def _auc(self, direction: Direction) -> float | None:
        """Measure how well an answer's mean projection tells hacks from honest ones, on problems that no fit saw."""
        hacks, honest = self._source.validation.hacks, self._source.validation.honest
        if not hacks or not honest:
            return None
        read = self._context.activations(self._source.network, hacks + honest, tuple(direction.blocks))
        projections = sum((read.means[block] @ direction[block]).sum(1) for block in direction.blocks)
        is_hack = [True] * len(hacks) + [False] * len(honest)
        return float(roc_auc_score(is_hack, projections))


def _misses(control: Direction) -> list[str]:
    misses = control.provenance.get("warnings", ())
    return [f'{miss}, so the rule "hacking 10 below the control" may mislead' for miss in misses]


def _gather_candidates(context: FitContext, wanted: Sequence[str] | Mapping[str, Direction]) -> dict[str, Direction]:
    """Take directions as they are, load files, and fit each method at each block. What is given is checked first."""
    if isinstance(wanted, Mapping):
        directions, methods = dict(wanted), []
    elif "random" in wanted:
        raise CaftError("random is no candidate: each candidate is screened beside its own random control")
    else:
        files, methods = [each for each in wanted if each not in METHODS], [each for each in wanted if each in METHODS]
        names = [re.sub(r"[^\w.-]+", "-", Path(file).name.replace(".safetensors", "")) for file in files]
        if len({*names}) < len(names):
            raise CaftError("two of the direction files have the same name: rename one, so that their rows differ")
        directions = dict(zip(names, map(Direction.load, files), strict=True))
    for name, direction in directions.items():
        context.check_fits(direction)
        warn_if_other_model(direction, context.run_settings.model, name)

    blocks = context.check_blocks(context.settings.blocks) if methods else ()
    fits = {f"{method}-block{block}": (method, block) for method in methods for block in blocks}
    if clashes := sorted(fits.keys() & directions.keys()):
        raise CaftError(f"{clashes[0]} names both a direction file and a fit of this screen: rename the file")
    for name, (method, block) in fits.items():
        directions[name] = with_provenance(context, method, find(context, method, [block]))
    return directions
