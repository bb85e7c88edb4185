"""The model card of an exported study, from the template card.md.jinja."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
from jinja2.filters import do_mark_safe

from caft.models.adapters import auto_class_of
from caft.removal.positions import IN_WEIGHTS
from caft.settings.changes import flattened
from caft_experiments.export.privacy import holds_secret, public
from caft_experiments.report import tables, wording
from caft_experiments.report.summary import Summary
from caft_experiments.report.typeset import markdown_text
from caft_experiments.study.settings import Study, needs_no_hook


def public_name(model: str) -> str | None:
    """The model's hub id, unless it is a folder."""
    return model if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and not Path(model).exists() else None


def model_card(
    study: Study, summary: Summary, adapters: Sequence[dict[str, Any]], repo: str, top: Path, prompt: str | None
) -> str:
    """The `adapters` lie in the folder `top`. `prompt` is one that the model was trained on."""
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: do_mark_safe(value if hasattr(value, "__html__") else markdown_text(str(value))),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    example = max(adapters, key=partial(_fitness_as_example, study))
    held = {(adapter.get("arm"), adapter.get("seed")) for adapter in adapters}
    return jinja.get_template("card.md.jinja").render(
        study=study,
        summary=summary,
        parts=wording.by_environment(summary | {"tuning": public(summary["tuning"])}),
        adapters=adapters,
        absent=[wording.run_name(run) for run in summary["runs"] if (run["arm"], run["seed"]) not in held],
        in_4_bits=[arm for arm in study.arms if study.settings_of(arm).model.load_in_4bit],
        example=example,
        auto_class=auto_class_of(top / example["dst"]),
        settings=_settings(study),
        prompt=None if holds_secret(prompt or "") else prompt,
        repo=repo,
        top=top,
        say=wording,
        tables=tables,
        public=public,
        public_name=public_name,
        file_name=lambda path: Path(path).name,
        literal=lambda text: do_mark_safe(json.dumps(text)),
        sentence=_sentence,
        use_of_direction=partial(_use_of_direction, study, adapters),
    )


def _fitness_as_example(study: Study, adapter: dict[str, Any]) -> tuple[bool, bool, bool, int]:
    """The best example is meant to need no hook, and the next best has a removal to switch on."""
    arm = adapter.get("arm")
    is_shipped = bool(arm) and adapter["dst"].endswith(f"step_{study.steps_of(adapter['arm'])}")
    return is_shipped and needs_no_hook(study, adapter["arm"]), adapter["removal"], bool(arm), adapter["step"]


def _settings(study: Study) -> dict[str, str]:
    """Every key of an environment that has an effect is listed, unless it is at its default and names nothing."""
    listed = {}
    for name, table in study.named_environments.items():
        keys = table.model_dump(exclude_defaults=True).keys() | {key for key, v in table if v and isinstance(v, str)}
        listed[name] = keys - {"workers", "unconfined", *chain(*table.unused_keys().values())}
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


def _use_of_direction(study: Study, adapters: Sequence[dict[str, Any]], name: str) -> str:
    arm = study.origin(name)
    if not arm.direction:
        return "none"
    blocks = sorted({block for adapter in adapters if adapter.get("arm") == name for block in adapter["blocks"]})
    use = "read" if arm.only_reads else "added" if arm.mode == "add" else "removed"
    where = f" at block {', '.join(map(str, blocks))}" if blocks else ""
    if arm.scope in IN_WEIGHTS:
        where = " from the weights of every block" if arm.scope == "weights" else " from the adapter alone"
    how = f" (strength {arm.strength:g}, scope {arm.scope})" if arm.has_hook else ""
    return f"{Path(arm.direction).name}, {use}{where}{how}"


def _sentence(caveat: str) -> str:
    """A caveat is one of caft's own sentences, which may repeat a user's words. Its one command keeps its marks."""
    parts = re.split(r"(`caft [\w .=-]+`)", caveat)
    return " ".join(part if place % 2 else markdown_text(part) for place, part in enumerate(parts)).strip()
