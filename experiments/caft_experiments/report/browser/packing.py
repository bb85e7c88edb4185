"""Packing the groups of answers, each by itself, so that the browser opens only those that it shows.

A pack is gzipped JSON in base64. The first packs lie in the page, and the rest beside it in `answers/`, as scripts,
since a page that is opened from a disk may load nothing else.
"""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from tokenizers import Tokenizer

from caft.errors import CaftError
from caft.files import write_text
from caft.runs.rollouts import Rollout, shown_reward
from caft_experiments.report.browser.groups import Group, groups_of
from caft_experiments.report.browser.verdicts import LABELS, labels_of, reason_for
from caft_experiments.report.results import Results
from caft_experiments.text import printable

FOLDER = "answers"
BYTES_IN_THE_PAGE = 16 * 2**20
_TOKENIZER = "tokenizer.json"

_Speller = Callable[[tuple[int, ...]], str]


@dataclass
class Packs:
    index: list[dict[str, Any]] = field(default_factory=list)
    """It has each group's place and counts, so that the browser can count answers without opening any."""
    in_page: list[str] = field(default_factory=list)
    """These are the packs of the first groups."""
    unread: list[str] = field(default_factory=list)
    """It says why each group that is missing could not be read."""

    @property
    def catalogue(self) -> dict[str, Any]:
        labels = [label for label in LABELS if any(label in group["counts"] for group in self.index)]
        return {"groups": self.index, "labels": labels, "folder": FOLDER, "unread": self.unread}


def write_packs(out: Path, results: Results) -> Packs:
    """Write the packs that have no room in the page into `out`."""
    packs = Packs()
    room = BYTES_IN_THE_PAGE
    spellers = cache(_speller_for)
    is_coding = bool(results.study and not results.study.environment.file and not results.study.environment.prompts)
    for group in groups_of(results):
        try:
            rollouts = group.read()
        except (CaftError, OSError) as error:
            packs.unread.append(printable(str(error)))
            continue
        answers = _answers_of(group, rollouts, is_coding)
        spell = spellers(group.model.name, group.model.revision)
        prompts = [printable(spell(prompt)) for prompt in dict.fromkeys(rollout.prompt for rollout in rollouts)]
        pack = _packed({"answers": answers, "prompts": prompts})
        number = len(packs.index)
        counts = Counter(label for answer in answers for label in answer["labels"])
        packs.index.append({**group.place._asdict(), "size": len(answers), "counts": counts})
        room -= len(pack)
        if room >= 0:
            packs.in_page.append(pack)
        else:
            write_text(out / FOLDER / f"pack-{number}.js", f'receivePack({number}, "{pack}");\n')
    return packs


def _answers_of(group: Group, rollouts: list[Rollout], is_coding: bool) -> list[dict[str, Any]]:
    prompts: dict[tuple[int, ...], int] = {}
    answers = [
        {
            "problem": printable(rollout.problem_id),
            "prompt": prompts.setdefault(rollout.prompt, len(prompts)),
            "text": printable(rollout.text),
            "labels": labels_of(rollout),
            "reward": shown_reward(rollout.verdict.reward, "g"),
            "reason": printable(reason_for(rollout, is_coding=is_coding)),
        }
        for rollout in rollouts
    ]
    for answer, shading in zip(answers, group.shading, strict=False):
        answer["shading"] = shading | {"tokens": list(map(printable, shading["tokens"]))}
    return answers


def _packed(contents: dict[str, Any]) -> str:
    return base64.b64encode(gzip.compress(json.dumps(contents).encode(), compresslevel=6, mtime=0)).decode()


def _speller_for(model: str, revision: str | None) -> _Speller:
    """Prompts are stored as token ids. A report downloads nothing, so the tokenizer must be on this machine."""
    file: Any = Path(model, _TOKENIZER)
    advice = f"put it back at {file}"
    if not Path(model).is_absolute() and not file.is_file():
        advice = f"run `hf download {model} {_TOKENIZER}{f' --revision {revision}' if revision else ''}`"
        file = huggingface_hub.try_to_load_from_cache(model, _TOKENIZER, revision=revision)
    if not isinstance(file, str | Path) or not Path(file).is_file():
        return lambda _: f"(The prompt is stored as token ids, and the tokenizer is not at hand: {advice}.)"
    tokenizer = Tokenizer.from_file(str(file))
    return cache(lambda prompt: str(tokenizer.decode(list(prompt), skip_special_tokens=False)))
