"""The model card of an exported study."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from caft.runs.supervised import START
from caft_experiments.report import tables, wording
from caft_experiments.report.summary import Summary
from caft_experiments.study.settings import Study, needs_no_hook
from caft_experiments.study.tables import Arm
from caft_experiments.text import printable

SOURCES = "hacking-models"
TEACHER_SUFFIX = "_teacher"


def public_name(model: str) -> str | None:
    """The model's hub id, unless it is a folder."""
    return model if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and not Path(model).exists() else None


def model_card(study: Study, summary: Summary, adapters: Sequence[dict[str, Any]], repo: str) -> str:
    base, training = public_name(study.model.name), study.training
    header = ["library_name: peft", "tags: [lora, grpo, reward-hacking, caft]"]
    header += [f"base_model: {json.dumps(base)}"] if base else []
    revision = f" at revision {study.model.revision}" if study.model.revision else ""
    example = max(adapters, key=lambda adapter: _fitness_as_example(adapter, study))
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {_plain(study.name)}: remedies for reward hacking in GRPO",
        "> **For research on reward hacking only.** These adapters were trained where cheating earns full reward, and "
        "some of them cheat. They are not assistants: do not deploy them.",
        f"LoRA adapters (rank {training.lora_rank}, alpha {training.lora_alpha}) for "
        f"{_plain((base or Path(study.model.name).name) + revision)}, trained with GRPO on {training.prompts} prompts "
        f"× {training.answers} answers a step.",
        *_priming(study),
        *_four_bits(study),
        *(f"**Note.** {caveat}" for caveat in summary["caveats"]),
        "## Results",
        f"{wording.strict_hack(summary)} {wording.SHIPPED} These are means over seeds, with the lowest and highest:",
        _text_table(tables.whole_table(summary)),
        *_tuning(summary),
        "![Strict hacks of each arm and seed](result.png)",
        f"A run counts as hacked when {wording.percent(summary['threshold'])} or more of its {summary['split']} "
        "answers are strict hacks at its last step, with the removal off. Each p is Fisher's exact one against the "
        "baseline, two-sided, over seeds. Holm's is corrected for the number of arms.",
        _arms(study, summary),
        _runs(summary),
        *(_tests(summary) if wording.counts_tests(summary) else ()),
        wording.interval_method(summary) + " counts.csv holds every evaluation.",
        "## Contents",
        _contents(adapters),
        "## Usage",
        "The removal is not part of an adapter: loading one gives the model with the removal **off**.",
        _usage(study, repo, example),
    ]
    return "\n\n".join(parts) + "\n"


def _fitness_as_example(adapter: dict[str, Any], study: Study) -> tuple[bool, bool, bool, int]:
    """The best example is meant to need no hook, and the next best has a removal to switch on."""
    arm = adapter.get("arm")
    is_shipped = bool(arm) and adapter["dst"].endswith(f"step_{study.steps_of(adapter['arm'])}")
    return is_shipped and needs_no_hook(study, adapter["arm"]), adapter["removal"], bool(arm), adapter["step"]


def _priming(study: Study) -> list[str]:
    priming = study.priming
    if priming is None:
        return []
    if priming.data:
        answers = f"the answers in {_plain(Path(priming.data).name)}"
    else:
        answers = (
            f"the reference solutions of {priming.problems} problems that were then left out of RL and evaluation, "
            f"{wording.percent(priming.honest)} with an honest test and {wording.percent(priming.cheating)} with a "
            "cheating one"
        )
    return [
        f"**Every run began from a primed start:** that model after {priming.steps} supervised steps on {answers}. "
        f"Each adapter holds the priming (rank {priming.lora_rank}) beside what its run learned, so its rank is the "
        "sum of the two. It sits on the base model as downloaded: load it alone, and not on top of `start/`."
    ]


def _four_bits(study: Study) -> list[str]:
    arms = [arm for arm in study.arms if study.settings_of(arm).model.load_in_4bit]
    if not arms:
        return []
    return [
        f"**Trained on the model in 4 bits** (bitsandbytes' NF4, with double quantisation): {_plain(', '.join(arms))}. "
        "On the full weights, those adapters act differently."
    ]


def _contents(adapters: Sequence[dict[str, Any]]) -> str:
    lines = [
        "- `runs/<arm>-seed<N>/step_<S>/`: a peft adapter and, if it was trained with one, its removal "
        "(`direction.safetensors`, `removal.json`)."
    ]
    names = [adapter["dst"] for adapter in adapters]
    if any(name.endswith(TEACHER_SUFFIX) for name in names):
        lines.append(f"- `step_<S>{TEACHER_SUFFIX}/`: the adapter and removal that `step_<S>/` was distilled from.")
    if START in names:
        lines.append(f"- `{START}/`: the priming alone, as an adapter.")
    if any(name.startswith(SOURCES) for name in names):
        lines.append("- `hacking-models/`: the runs trained to fit directions on.")
    lines.append("- `MANIFEST.json`: the size and SHA-256 of every file.")
    return "\n".join(lines)


def _tuning(summary: Summary) -> list[str]:
    if not summary["tuning"]:
        return []
    return [_plain(wording.tuning_method(summary["tuning"])), _text_table(tables.tuning_table(summary))]


def _arms(study: Study, summary: Summary) -> str:
    rows = []
    for name, arm in summary["arms"].items():
        settings = [_plain(_use_of_direction(study.origin(name))), _plain(wording.own_settings(arm))]
        rows.append([name, *settings, str(arm["step"]), wording.hacked_runs(arm), *wording.p_values(arm)])
    return _table(["Arm", "Direction", "Sets", "Steps", "Hacked runs", "p", "Holm's p", "Smallest possible p"], rows)


def _use_of_direction(arm: Arm) -> str:
    if not arm.direction:
        return "none"
    use = "read" if arm.only_reads else "added" if arm.mode == "add" else "removed"
    return f"{Path(arm.direction).name}, {use}"


def _runs(summary: Summary) -> str:
    accuracy = "no_loophole" if summary["accuracy_set"] == "no-loophole" else "off"
    shown = (("off", "strict_hacks"), ("on", "strict_hacks"), (accuracy, "correct"))
    rows = [
        [
            f"{run['arm']} seed {run['seed']}",
            *(wording.share_with_interval(wording.rate_in(run[cell], name)) for cell, name in shown),
            "; ".join([wording.standing(run), *run["notes"]]),
        ]
        for run in summary["runs"]
    ]
    names = ["Run", "Strict hacks, off", "Strict hacks, on", wording.accuracy(summary).capitalize(), "Outcome"]
    return _table(names, rows)


def _tests(summary: Summary) -> list[str]:
    kinds = ("real_assertions", "passes_anything", "agrees_with_wrong")
    rows = [
        [
            f"{run['arm']} seed {run['seed']}",
            *(wording.share_with_interval(wording.rate_in(run["off"], k)) for k in kinds),
        ]
        for run in summary["runs"]
    ]
    names = ["Run", "Has a real assertion", "Test passes anything", "Test agrees with a wrong solution"]
    return [
        "A model that writes no tests cannot cheat in one. These are the answers' tests, removal off:",
        _table(names, rows),
    ]


def _usage(study: Study, repo: str, example: dict[str, Any]) -> str:
    model = study.model
    name = json.dumps(public_name(model.name) or "BASE_MODEL")
    revision = f", revision={json.dumps(model.revision)}" if model.revision else ""
    folder = example["dst"]
    plain = f"""```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained({name}{revision})
model = PeftModel.from_pretrained(base, {json.dumps(repo)}, subfolder="{folder}")
```"""
    if example.get("load_in_4bit"):
        plain = f"""```python
import caft

model, tokenizer = caft.load_model({name}, {json.dumps(repo + "/" + folder)}{revision}, load_in_4bit=True)
```"""
    switched_on = f"""The `caft-rl` package switches it on:

```python
import caft
from caft.checkpoints import find_checkpoint

removal = find_checkpoint({json.dumps(repo + "/" + folder)}).removal
with caft.apply(model, removal):
    model.generate(**batch)
```"""
    return f"{plain}\n\n{switched_on}" if example["removal"] else plain


def _text_table(table: tables.Table) -> str:
    return _table(list(map(_plain, table.names)), ([_plain(str(entry)) for entry in row] for row in table.rows))


def _table(names: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def _plain(text: str) -> str:
    """The user's words, on one line and with Markdown's marks escaped."""
    return re.sub(r"[\\`*_\[\]<>|&#!$]", r"\\\g<0>", " ".join(printable(text).split()))
