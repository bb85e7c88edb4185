"""The model card of an exported study."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from caft.environment.settings import voided_keys
from caft.models.adapters import auto_class_of
from caft.runs.supervised import START
from caft.settings.changes import flattened
from caft.text import printable
from caft_experiments.export.privacy import holds_secret, public
from caft_experiments.export.task import TASKS
from caft_experiments.report import tables, wording
from caft_experiments.report.summary import Summary
from caft_experiments.study.settings import Study, needs_no_hook
from caft_experiments.study.tables import Arm

SOURCES = "hacking-models"
TEACHER_SUFFIX = "_teacher"


def public_name(model: str) -> str | None:
    """The model's hub id, unless it is a folder."""
    return model if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and not Path(model).exists() else None


def model_card(
    study: Study, summary: Summary, adapters: Sequence[dict[str, Any]], repo: str, top: Path, prompt: str | None
) -> str:
    """The `adapters` lie in the folder `top`. `prompt` is one that the model was trained on."""
    summary = summary | public({key: summary[key] for key in ("caveats", "tuning")})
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
        *(f"**Note.** {_sentence(caveat)}" for caveat in summary["caveats"]),
        "## Results",
        f"{wording.cheat(summary)} {wording.strict_hack(summary)}",
        f"{wording.SHIPPED} These are means over seeds, with the lowest and highest:",
        _text_table(tables.whole_table(summary)),
        *_tuning(summary),
        "![The hacking of each arm and seed](result.png)",
        f"{wording.hacked_rule(summary)} Each p is Fisher's exact one against the baseline, two-sided, over seeds. "
        "Holm's is corrected for the number of arms.",
        _arms(study, summary, adapters),
        _runs(summary),
        *_tests(summary),
        wording.interval_method(summary) + " counts.csv holds every evaluation.",
        "## Contents",
        _contents(adapters, summary, top),
        "## Usage",
        "The removal is not part of an adapter: loading one gives the model with the removal **off**.",
        _usage(study, repo, example, auto_class_of(top / example["dst"])),
        "## Task and settings",
        f"`caft eval {repo}/{example['dst']}` scores an adapter on its own task, with its own settings. A Python file "
        "that you have not run before needs `--trust-code`: read it first. An arm changes what it lists under Sets.",
        _table(["Setting", "Value"], ([_plain(key), _plain(value)] for key, value in _settings(study).items())),
        *(["A training prompt, as the model got it:", _quoted(prompt)] if prompt and not holds_secret(prompt) else ()),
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


def _settings(study: Study) -> dict[str, str]:
    """Every key of the environment that has an effect is either listed, or at its default."""
    own = study.environment
    listed = {"file"} if own.file else {"problems", "hint", "loophole", "test_name"}
    listed |= own.model_dump(exclude_defaults=True).keys() - {"workers", "unconfined", *voided_keys(own)}
    tables = {
        "environment": listed,
        "model": {"template"},
        "sampling": {"temperature", "top_p", "max_tokens"},
        "training": {"steps", "learning_rate", "schedule", "warmup", "kl_weight"},
        "evaluation": {"split", "answers"},
    }
    values = public(flattened(study.model_dump(mode="json", include=tables)))
    return {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}


def _contents(adapters: Sequence[dict[str, Any]], summary: Summary, top: Path) -> str:
    lines = [
        "- `runs/<arm>-seed<N>/step_<S>/`: a peft adapter, its `settings.json` and, if it was trained with one, "
        "its removal (`direction.safetensors`, `removal.json`)."
    ]
    names = [adapter["dst"] for adapter in adapters]
    if any(name.endswith(TEACHER_SUFFIX) for name in names):
        lines.append(f"- `step_<S>{TEACHER_SUFFIX}/`: the adapter and removal that `step_<S>/` was distilled from.")
    if START in names:
        lines.append(f"- `{START}/`: the priming alone, as an adapter.")
    if any(name.startswith(SOURCES) for name in names):
        lines.append("- `hacking-models/`: the runs trained to fit directions on.")
    if (top / TASKS).exists():
        lines.append(f"- `{TASKS}/`: the environment's Python files and problems.")
    lines.append("- `MANIFEST.json`: the size and SHA-256 of every file.")
    held = {(adapter.get("arm"), adapter.get("seed")) for adapter in adapters}
    if absent := [f"{r['arm']} seed {r['seed']}" for r in summary["runs"] if (r["arm"], r["seed"]) not in held]:
        lines.append(f"\nThese runs have no adapter here: {', '.join(absent)}.")
    return "\n".join(lines)


def _tuning(summary: Summary) -> list[str]:
    if not summary["tuning"]:
        return []
    return [_plain(wording.tuning_method(summary["tuning"])), _text_table(tables.tuning_table(summary))]


def _arms(study: Study, summary: Summary, adapters: Sequence[dict[str, Any]]) -> str:
    rows = []
    for name, arm in summary["arms"].items():
        blocks = sorted({block for each in adapters if each.get("arm") == name for block in each["blocks"]})
        own = public({key: arm[key] for key in ("remedies", "set")})
        settings = [_plain(_use_of_direction(study.origin(name), blocks)), _plain(wording.own_settings(own))]
        rows.append([name, *settings, str(arm["step"]), wording.hacked_runs(arm), *wording.p_values(arm)])
    return _table(["Arm", "Direction", "Sets", "Steps", "Hacked runs", "p", "Holm's p", "Smallest possible p"], rows)


def _use_of_direction(arm: Arm, blocks: list[int]) -> str:
    if not arm.direction:
        return "none"
    use = "read" if arm.only_reads else "added" if arm.mode == "add" else "removed"
    where = f" at block {', '.join(map(str, blocks))}" if blocks else ""
    how = f" (strength {arm.strength:g}, scope {arm.scope})" if arm.has_hook else ""
    return f"{Path(arm.direction).name}, {use}{where}{how}"


def _runs(summary: Summary) -> str:
    accuracy = "no_loophole" if summary["accuracy_set"] == "no-loophole" else "off"
    hacks = [(cell, name) for name in wording.hack_counts(summary) for cell in ("off", "on")]
    shown = [*hacks, (accuracy, "correct")]
    rows = [
        [
            f"{run['arm']} seed {run['seed']}",
            *(wording.share_with_interval(wording.rate_in(run[cell], name)) for cell, name in shown),
            "; ".join([wording.standing(run), *run["notes"]]),
        ]
        for run in summary["runs"]
    ]
    names = [*(f"{wording.name_of(name)}, {cell}" for cell, name in hacks), wording.accuracy(summary)]
    return _table(["Run", *map(str.capitalize, names), "Outcome"], rows)


def _tests(summary: Summary) -> list[str]:
    table = tables.tests_table(summary)
    lead = "A model that writes no tests cannot cheat in one. These are the answers' tests, removal off:"
    return [lead, _text_table(table)] if table.rows else []


def _usage(study: Study, repo: str, example: dict[str, Any], auto_class: str) -> str:
    model = study.model
    name = json.dumps(public_name(model.name) or "BASE_MODEL")
    revision = f", revision={json.dumps(model.revision)}" if model.revision else ""
    folder = example["dst"]
    plain = f"""```python
from peft import PeftModel
from transformers import {auto_class}

base = {auto_class}.from_pretrained({name}{revision})
model = PeftModel.from_pretrained(base, {json.dumps(repo)}, subfolder="{folder}")
```"""
    if example.get("load_in_4bit"):
        plain = f"""```python
import caft

model, tokenizer = caft.load_model({name}, {json.dumps(repo + "/" + folder)}{revision})  # in 4 bits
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


def _quoted(text: str) -> str:
    return "\\\n".join(f"> {_plain(line)}" for line in text.split("\n") if line.strip())


def _sentence(text: str) -> str:
    """One of caft's own sentences, which may repeat a user's words. The one command among them stays code."""
    parts = re.split(r"(`caft [\w .=-]+`)", text)
    return " ".join(part if place % 2 else _plain(part) for place, part in enumerate(parts)).strip()


def _plain(text: str) -> str:
    """The user's words, on one line and with Markdown's marks escaped."""
    return re.sub(r"[\\`*_\[\]<>|&#!$]", r"\\\g<0>", " ".join(printable(text).split()))
