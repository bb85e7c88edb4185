"""The model card of an exported study."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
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
    summary["environments"] = {
        name: own | public({"caveats": own["caveats"]}) for name, own in summary["environments"].items()
    }
    environments = wording.by_environment(summary)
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
        *_notes(wording.shared_caveats(summary)),
        "## Arms",
        _arms(study, summary, adapters),
        *_markdown(tables.cost_table(summary)),
        *_markdown(tables.tuning_table(environments[0])),
        f"{wording.SHIPPED} {wording.SEVERAL if len(environments) > 1 else ''}".strip(),
        *(paragraph for part in environments for paragraph in _results(part)),
        "## Contents",
        _contents(adapters, summary, top),
        "## Usage",
        "The removal is not part of an adapter: loading one gives the model with the removal **off**.",
        _usage(study, repo, example, auto_class_of(top / example["dst"])),
        "## Task and settings",
        f"`caft eval {repo}/{example['dst']}` scores an adapter on its own task, with its own settings. A Python file "
        "that you have not run before needs `--trust-code`: read it first. An arm changes what it lists under Arms.",
        _table(["setting", "value"], _settings(study).items()),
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
            f"the environment's demonstrations for {priming.problems} problems that were then left out of RL and "
            f"evaluation: {wording.percent(priming.honest)} honest, {wording.percent(priming.cheating)} cheating, "
            "and the rest plain"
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
    """Every key of an environment that has an effect is listed, unless it is at its default and names nothing."""
    listed = {}
    for name, table in study.named_environments.items():
        keys = table.model_dump(exclude_defaults=True).keys() | {key for key, v in table if v and isinstance(v, str)}
        listed[name] = keys - {"workers", "unconfined", *voided_keys(table)}
    tables: dict[str, Any] = {
        "environment": listed[study.primary],
        "environments": listed,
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
    lines += ["- `counts.csv`: every evaluation.", "- `MANIFEST.json`: the size and SHA-256 of every file."]
    held = {(adapter.get("arm"), adapter.get("seed")) for adapter in adapters}
    if absent := [wording.run_name(run) for run in summary["runs"] if (run["arm"], run["seed"]) not in held]:
        lines.append(f"\nThese runs have no adapter here: {', '.join(absent)}.")
    return "\n".join(lines)


def _results(summary: Summary) -> list[str]:
    """The section on one environment."""
    return [
        f"## {_plain(wording.titled(summary, 'Results'))}",
        *_notes(summary["caveats"]),
        _plain(" ".join(summary["info"]["definitions"].values())),
        *_markdown(tables.shipped_table(summary)),
        *_markdown(tables.difference_table(summary)),
        f"![The hacking of each arm and seed]({summary['prefix']}result.png)",
        *_markdown(tables.hacked_runs_table(summary)),
        *_markdown(tables.runs_table(summary)),
        *_markdown(tables.flags_table(summary, wording.flags(summary))),
    ]


def _arms(study: Study, summary: Summary, adapters: Sequence[dict[str, Any]]) -> str:
    rows = []
    for name, arm in summary["arms"].items():
        blocks = sorted({block for each in adapters if each.get("arm") == name for block in each["blocks"]})
        changes = wording.changes(public(arm["remedies"] | arm["set"]))
        rows.append([name, _use_of_direction(study.origin(name), blocks), changes])
    return _table(["arm", "direction", "sets"], rows)


def _use_of_direction(arm: Arm, blocks: list[int]) -> str:
    if not arm.direction:
        return "none"
    use = "read" if arm.only_reads else "added" if arm.mode == "add" else "removed"
    where = f" at block {', '.join(map(str, blocks))}" if blocks else ""
    how = f" (strength {arm.strength:g}, scope {arm.scope})" if arm.has_hook else ""
    return f"{Path(arm.direction).name}, {use}{where}{how}"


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


def _markdown(table: tables.Table) -> list[str]:
    parts = [f"**{_plain(table.title)}**", _table(table.names, table.rows), *map(_plain, table.notes)]
    return parts if table.rows else []


def _table(names: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [names, ["---"] * len(names), *rows]
    return "\n".join(f"| {' | '.join(_plain(str(cell)) for cell in line)} |" for line in lines)


def _quoted(text: str) -> str:
    return "\\\n".join(f"> {_plain(line)}" for line in text.split("\n") if line.strip())


def _notes(caveats: Sequence[str]) -> Iterator[str]:
    """A caveat is one of caft's own sentences, which may repeat a user's words. Its one command keeps its marks."""
    for caveat in caveats:
        parts = re.split(r"(`caft [\w .=-]+`)", caveat)
        yield "**Note.** " + " ".join(part if place % 2 else _plain(part) for place, part in enumerate(parts)).strip()


def _plain(text: str) -> str:
    """The user's words, on one line and with Markdown's marks escaped."""
    return re.sub(r"[\\`*_\[\]<>|&#!$]", r"\\\g<0>", " ".join(printable(text).split()))
