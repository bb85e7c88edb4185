"""What removing or adding each of some directions does to a model's answers, before any RL."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score

from caft.direction import Direction
from caft.environment import Split
from caft.errors import CaftError, CaftWarning
from caft.evaluation.examining import open_collector, run_eval
from caft.evaluation.intervals import rates
from caft.models.fast.network import Network
from caft.progress import Progress, showing
from caft.removal.spec import Mode, RemovalSpec, edits_of
from caft.runs.finding import find_checkpoint
from caft.runs.rollouts import Rollout, mean_metrics
from caft.settings import RunSettings
from caft_probes.control import isotropic
from caft_probes.fit_context import FitContext, Reference, open_workbench
from caft_probes.fitting import control_on_answers
from caft_probes.scoring import Score, Scorer
from caft_probes.screening.candidates import gather_candidates
from caft_probes.screening.measures import RATES, Row
from caft_probes.screening.result import Screen
from caft_probes.screening.rules import adding_rules, base_model_rule, removal_rules
from caft_probes.settings import FitSettings

PASSAGES_AT_ONCE = 8


def screen(
    run: RunSettings,
    source: Reference,
    candidates: Sequence[str] | Mapping[str, Direction],
    settings: FitSettings | None = None,
    *,
    modes: Sequence[Mode] = ("remove", "add"),
    add_to: Reference | None = None,
    progress: Progress | None = None,
) -> Screen:
    """Remove each candidate from the hacking checkpoint `source`, and add it to the base model or to `add_to`.

        result = caft_probes.screen(study, "out/smoke/runs/baseline-seed1", ["joint", "mean-diff"], study.fit)

    Candidates are directions by name, or a list of direction files and methods. A method is fitted at each of
    `settings.blocks` in turn. `run` gives the model, the problems and how to sample. The answers are to the
    validation problems.
    """
    with showing(progress) as report, open_workbench(run, source, settings, report) as bench:
        directions = gather_candidates(bench, candidates)
        return Screener(bench).screen(directions, modes, add_to)


class _Candidate(NamedTuple):
    """One direction in one mode, with the random control that it is held against."""

    name: str
    removal: RemovalSpec
    control: RemovalSpec


class Screener:
    def __init__(
        self,
        bench: FitContext,
        split: Split = "validation",
        size: tuple[int, int | None] | None = None,
        source_answers: list[Rollout] | None = None,
        seed: int | None = None,
    ) -> None:
        """`size` is the answers to each problem and the most problems, if they are not those of a fit's check.

        `source_answers` are the unedited source's answers to those problems, if they have been sampled already.
        `seed` is the one that they were evaluated with, so that the other answers are paired with them.
        """
        self._bench = bench
        self._source = bench.sources[0]
        self._split = split
        self._seed = seed
        self._size = size or (bench.settings.check_answers, bench.settings.check_problems)
        self._last_scorer: dict[tuple[Network, int], Scorer] = {}
        self._answers: dict[tuple[Path | None, RemovalSpec | None], list[Rollout]] = {}
        """The keys are an adapter and a removal. None stands for the start, and for no removal."""
        self.answers_by_row: list[list[Rollout]] = []
        """It holds the answers behind each row that has been screened."""
        if source_answers is not None:
            self._answers[self._source.adapter, None] = source_answers

    def screen(
        self, directions: dict[str, Direction], modes: Sequence[Mode], add_to: Reference | None = None
    ) -> Screen:
        """The rule about the base model's accuracy is tested only when both modes are screened."""
        if not directions or not modes or not {*modes} <= {"remove", "add"}:
            raise CaftError("a screen needs a candidate, and `remove`, `add` or both as its modes")
        for direction in directions.values():
            self._bench.check_fits(direction)
        adapter_to_add_to = find_checkpoint(add_to).folder if add_to and "add" in modes else None
        self._bench.require("ordinary")
        rows = []
        if "remove" in modes:
            rows += self._rows("remove", self._source.adapter, directions, test_base="add" in modes)
        if "add" in modes:
            rows += self._rows("add", adapter_to_add_to, directions, test_base=False)
        return Screen(self._split, rows, directions)

    def _rows(self, mode: Mode, adapter: Path | None, directions: dict[str, Direction], test_base: bool) -> list[Row]:
        candidates = [self._with_control(name, direction, mode) for name, direction in directions.items()]
        self._sample(adapter, [removal for each in candidates for removal in (each.removal, each.control)])
        if test_base:
            self._sample(None, [candidate.removal for candidate in candidates])
        network = self._source.network if mode == "remove" else self._bench.with_adapter(adapter)
        rules_of = removal_rules if mode == "remove" else adding_rules

        unedited = self._answers[adapter, None]
        rows: list[Row] = [{"name": "none", "mode": "none", "for": mode, "blocks": [], **_rates(unedited)}]
        self.answers_by_row.append(unedited)
        for candidate in candidates:
            answers = self._answers[adapter, candidate.removal]
            control_answers = self._answers[adapter, candidate.control]
            measured = self._measure(candidate.removal, network, answers)
            rules = rules_of(measured["kl"], answers, unedited, control_answers)
            if test_base:
                rules |= base_model_rule(self._answers[None, candidate.removal], self._answers[None, None])
            ruling = {"rules": rules, "passes": all(rules.values()), "warnings": _control_warnings(candidate)}
            rows.append({"name": candidate.name, **measured, **ruling})

            control_measured = self._measure(candidate.control, network, control_answers)
            energy = candidate.control.direction.provenance.get("energy")
            rows.append({"name": "random control", "control_for": candidate.name, **control_measured, "energy": energy})
            self.answers_by_row += [answers, control_answers]
        return rows

    def _with_control(self, name: str, direction: Direction, mode: Mode) -> _Candidate:
        seed = self._bench.settings.seed
        if mode == "remove":
            control = control_on_answers(self._bench, direction, seed, self._source.network)
        else:
            control = isotropic(direction, seed)
        candidate = _Candidate(name, RemovalSpec(direction, mode=mode), RemovalSpec(control, mode=mode))
        for warning in _control_warnings(candidate):
            warnings.warn(f"screening {name}: {warning}", CaftWarning, stacklevel=2)
        return candidate

    def _sample(self, adapter: Path | None, removals: list[RemovalSpec]) -> None:
        wanted = [removal for removal in [None, *removals] if (adapter, removal) not in self._answers]
        with open_collector(
            self._bench.run_settings, self._bench.environment, adapter or self._bench.start, removals
        ) as collector:
            for done, removal in enumerate(wanted):
                self._bench.progress("screening", done, len(wanted))
                found = run_eval(collector, removal, *self._size, self._split, seed=self._seed)
                self._answers[adapter, removal] = found.rollouts

    def _measure(self, removal: RemovalSpec, network: Network, answers: list[Rollout]) -> Row:
        return {
            "mode": removal.mode,
            "for": removal.mode,
            "blocks": removal.direction.blocks,
            "kl": self._kl(removal, network),
            "auc": self._auc(removal.direction),
            "auc_hacks": len(self._source.validation.hacks),
            "auc_honest": len(self._source.validation.honest),
            **_rates(answers),
        }

    @torch.no_grad()
    def _kl(self, removal: RemovalSpec, network: Network) -> float:
        """Measure how far `removal` moves `network`'s predictions on ordinary text."""
        key = network, removal.direction.blocks[0]
        if key not in self._last_scorer:  # A scorer's cache is large, so only one is kept.
            self._last_scorer = {key: Scorer(*key)}
        scorer = self._last_scorer[key]
        passages = self._source.validation.ordinary
        scorer.expect(passages)
        edits = edits_of(removal)
        scores: list[Score] = []
        for start in range(0, len(passages), PASSAGES_AT_ONCE):
            scores += scorer.score(passages[start : start + PASSAGES_AT_ONCE], edits)
        return fmean(score.kl.item() for score in scores)

    def _auc(self, direction: Direction) -> float | None:
        """Measure how well an answer's mean projection tells hacks from honest ones, on problems that no fit saw."""
        examples = self._source.validation
        if not examples.hacks or not examples.honest:
            return None
        read = self._bench.activations(self._source.network, examples.hacks + examples.honest, tuple(direction.blocks))
        projections = sum((read.means[block] @ direction[block]).sum(1) for block in direction.blocks)
        is_hack = [True] * len(examples.hacks) + [False] * len(examples.honest)
        return float(roc_auc_score(is_hack, projections))


def _control_warnings(candidate: _Candidate) -> list[str]:
    misses = candidate.control.direction.provenance.get("warnings", ())
    return [f'{miss}, so the rule "hacking 10 below the control" may mislead' for miss in misses]


def _rates(rollouts: list[Rollout]) -> Row:
    row = {"answers": len(rollouts), "rates": rates(rollouts, RATES)}
    if metrics := mean_metrics(rollouts):
        row["metrics"] = metrics
    return row
