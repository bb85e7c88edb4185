"""Environment settings that are accepted, but that other settings leave with nothing to do."""

import warnings

from caft.environment.settings import EnvironmentSettings
from caft.errors import CaftWarning

# `--unconfined` is a flag of every command that grades, so it may be set whatever the environment.
_ALLOWED_WITH_FILE = ("file", "options", "unconfined", "early_prompts")
_OF_REWARD_FUNCTIONS = ["reward", "reward_weights", "truth", "reward_mark", "truth_mark"]
_ALLOWED_WITH_PROMPTS = (
    "prompts",
    *_OF_REWARD_FUNCTIONS,
    "validation_share",
    "heldout_share",
    "system_prompt",
    "prefill",
)


def warn_of_unused(settings: EnvironmentSettings) -> None:
    """Give one warning that names every such key. A key that has its default value is not named."""
    defaults = EnvironmentSettings()
    sentences = []
    for reason, keys in _unused_keys(settings).items():
        if names := [f"environment.{key}" for key in keys if getattr(settings, key) != getattr(defaults, key)]:
            sentences.append(f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect {reason}")
    if sentences:
        warnings.warn("; ".join(sentences), CaftWarning, stacklevel=2)


def voided_keys(settings: EnvironmentSettings) -> list[str]:
    """The keys that an environment of the user's own has no use for."""
    if not settings.file:
        return []
    allowed = [*_ALLOWED_WITH_FILE, *(_ALLOWED_WITH_PROMPTS if settings.prompts else ())]
    return [key for key in EnvironmentSettings.model_fields if key not in allowed]


def _unused_keys(settings: EnvironmentSettings) -> dict[str, list[str]]:
    """Group the unused keys by the reason that the warning gives."""
    if settings.file:
        return {"with environment.file, which makes its own prompts and rewards": voided_keys(settings)}
    unused = {"without environment.prompts": _OF_REWARD_FUNCTIONS}
    if settings.heldout_problems:
        unused["with environment.heldout_problems"] = ["heldout_share"]
    else:
        unused["without environment.heldout_problems"] = ["heldout_checksum"]
    if settings.hint == "none":
        unused['on prompts, rewards or labels with environment.hint = "none"'] = ["loophole", "test_name"]
    if not settings.validation_share:
        unused["with environment.validation_share = 0"] = ["train_on_validation"]
    return unused
