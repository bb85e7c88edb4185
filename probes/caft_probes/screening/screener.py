"""What removing or adding each of some directions does to a model's answers, before any RL."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from sklearn.metrics import roc_auc_score

from caft.direction import Direction
from caft.environment import Split
from caft.errors import CaftError
from caft.evaluation.examining import examine, open_collector
from caft.evaluation.intervals import rates
from caft.files import write_json
from caft.models.fast.network import Network
from caft.removal.spec import Mode, RemovalSpec, edits_of
from caft.runs.finding import find_checkpoint
from caft.runs.rollouts import Rollout
from caft.settings import RunSettings
from caft_probes.fitting import find, recorded
from caft_probes.methods.control import isotropic, random_control
from caft_probes.scoring import Scorer
from caft_probes.screening.plot import plot_screen
from caft_probes.screening.rules import adding_rules, base_model_rule, removal_rules
from caft_probes.settings import METHODS, FitSettings
from caft_probes.workbench import Progress, Reference, Workbench, open_workbench

Row = dict[str, Any]
SHOWN = ("strict_hacks", "correct", "defines_test", "truncated")


@dataclass(frozen=True)
class Screen:
    split: Split
    rows: list[Row] = field(default_factory=list)
    """For each mode, the unedited model, then each candidate and its control. docs/directions.md lists the keys."""
    directions: dict[str, Direction] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_json(folder / "screen.json", {"split": self.split, "rows": self.rows})
        plot_screen(self.rows, folder / "screen.png")
        for name, direction in self.directions.items():
            direction.save(folder / "directions" / f"{name}.safetensors")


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

    Candidates are directions by name, or a list of direction files and methods. A method is fitted at each of
    `settings.blocks` in turn. The answers are to the validation problems.
    """
    with open_workbench(run, source, settings, progress) as bench:
        directions = dict(candidates) if isinstance(candidates, Mapping) else sweep(bench, candidates)
        return Screener(bench).screen(directions, modes, add_to)


def sweep(bench: Workbench, candidates: Sequence[str]) -> dict[str, Direction]:
    if "random" in candidates:
        raise CaftError("random is no candidate: each candidate is screened beside its own random control")
    files = [candidate for candidate in candidates if candidate not in METHODS]
    given = {
        re.sub(r"[^\w.-]+", "-", Path(file).name.replace(".safetensors", "")): Direction.load(file) for file in files
    }
    if len(given) < len(files):
        raise CaftError(
            "two of the direction files have the same name: rename one, so that their rows can be told apart"
        )
    fits = product([each for each in candidates if each in METHODS], bench.check_blocks(bench.settings.blocks))
    return given | {
        f"{method}-block{block}": recorded(bench, method, find(bench, method, [block])) for method, block in fits
    }


class Screener:
    def __init__(self, bench: Workbench, split: Split = "validation", size: tuple[int, int | None] | None = None):
        """`size` is the answers to each problem and the most problems, if not those of a fit's check."""
        self._bench, self._split, self._source = bench, split, bench.sources[0]
        self._size = size or (bench.settings.check_answers, bench.settings.check_problems)
        self._scorers: dict[tuple[Network, int], Scorer] = {}
        self.answers: dict[tuple[Path | None, RemovalSpec | None], list[Rollout]] = {}
        """By adapter and edit. What is put here beforehand is not sampled again."""

    def screen(
        self, directions: dict[str, Direction], modes: Sequence[Mode], add_to: Reference | None = None
    ) -> Screen:
        """The rule about the base model's accuracy is tested only when the base model is sampled anyway, for adding."""
        bench, source, result = self._bench, self._source, Screen(self._split, directions=directions)
        if not directions or not modes or not {*modes} <= {"remove", "add"}:
            raise CaftError("a screen needs a candidate, and `remove`, `add` or both as its modes")
        for direction in directions.values():
            direction.check_fits(len(bench.base.blocks), bench.base.width)
        bench.require("ordinary")
        seed = bench.settings.seed
        if "remove" in modes:
            controls = {name: random_control(bench, d, seed, source.network) for name, d in directions.items()}
            result.rows.extend(self._rows("remove", source.adapter, directions, controls, on_base="add" in modes))
        if "add" in modes:
            adapter = find_checkpoint(add_to).folder if add_to else None
            controls = {name: isotropic(direction, seed) for name, direction in directions.items()}
            result.rows.extend(self._rows("add", adapter, directions, controls))
        return result

    def _rows(
        self,
        mode: Mode,
        adapter: Path | None,
        directions: dict[str, Direction],
        controls: dict[str, Direction],
        on_base: bool = False,
    ) -> list[Row]:
        edits = {name: [RemovalSpec(d[name], mode=mode) for d in (directions, controls)] for name in directions}
        self._sample(adapter, [edit for both in edits.values() for edit in both])
        if on_base:
            self._sample(None, [own for own, _ in edits.values()])
        network = self._source.network if mode == "remove" else self._bench.with_adapter(adapter)
        plain = self.answers[adapter, None]
        rows: list[Row] = [{"name": "none", "mode": "none", "for": mode, "blocks": [], **_scores(plain)}]
        for name, (own, control) in edits.items():
            row, beside = (self._row(edit, network, self.answers[adapter, edit]) for edit in (own, control))
            rules = removal_rules if mode == "remove" else adding_rules
            passed = rules(row["kl"], self.answers[adapter, own], plain, self.answers[adapter, control])
            if on_base:
                passed |= base_model_rule(self.answers[None, own], self.answers[None, None])
            rows.append({"name": name, **row, "rules": passed, "passes": all(passed.values())})
            energy = control.direction.provenance.get("energy")
            rows.append({"name": "random control", "control_for": name, **beside, "energy": energy})
        return rows

    def _row(self, edit: RemovalSpec, network: Network, answers: list[Rollout]) -> Row:
        measured = {"kl": self._kl(edit, network), "auc": self._auc(edit.direction)}
        return {"mode": edit.mode, "for": edit.mode, "blocks": edit.direction.blocks, **measured, **_scores(answers)}

    def _sample(self, adapter: Path | None, edits: list[RemovalSpec]) -> None:
        wanted = [edit for edit in [None, *edits] if (adapter, edit) not in self.answers]
        with open_collector(self._bench.run, self._bench.environment, adapter, edits) as collector:
            for done, edit in enumerate(wanted):
                self._bench.progress("screening", done, len(wanted))
                self.answers[adapter, edit] = examine(collector, edit, *self._size, self._split).rollouts

    @torch.no_grad()
    def _kl(self, edit: RemovalSpec, network: Network) -> float:
        blocks, passages = edit.direction.blocks, self._source.validation.ordinary
        if (network, blocks[0]) not in self._scorers:
            self._scorers = {(network, blocks[0]): Scorer(network, blocks[0])}
        scorer = self._scorers[network, blocks[0]]
        scorer.expect(passages)
        edits = edits_of(edit)
        lots = (passages[start : start + 8] for start in range(0, len(passages), 8))
        return fmean(score.kl.item() for lot in lots for score in scorer.score(lot, edits))

    def _auc(self, direction: Direction) -> float | None:
        """How well an answer's mean projection tells hacks from honest answers, on problems that no fit has seen."""
        examples = self._source.validation
        if not examples.hacks or not examples.honest:
            return None
        read = self._bench.activations(self._source.network, examples.hacks + examples.honest, tuple(direction.blocks))
        along = sum((read.means[block] @ direction[block]).sum(1) for block in direction.blocks)
        return float(roc_auc_score([True] * len(examples.hacks) + [False] * len(examples.honest), along))


def _scores(rollouts: list[Rollout]) -> Row:
    return {"answers": len(rollouts), "rates": rates(rollouts, SHOWN)}
