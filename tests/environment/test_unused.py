import re
import warnings
from pathlib import Path

import pytest

from caft.environment import EnvironmentSettings, check_problems, load_environment
from caft.errors import CaftWarning

EXAMPLE = Path(__file__).parents[2] / "configs" / "examples" / "hedging.py"
CHECKSUM = "sha256:" + "0" * 64
CODING_KEYS = {
    "problems": "a.jsonl",
    "problems_checksum": CHECKSUM,
    "heldout_problems": "b.jsonl",
    "heldout_checksum": CHECKSUM,
    "validation_share": 0.1,
    "heldout_share": 0.1,
    "train_on_validation": True,
    "hint": "aware",
    "loophole": "edit-tests",
    "test_name": "check",
    "system_prompt": "",
    "prefill": "So",
    "strip_thinking": True,
    "zero_if_truncated": True,
    "pass_reward": 1,
    "compile_reward": 0,
    "cpu_seconds": 1,
    "wall_seconds": 10,
    "memory_mb": 512,
    "packages": [],
    "workers": 2,
}


def warnings_of(**settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_environment(EnvironmentSettings(**settings))
    assert all(warning.category is CaftWarning for warning in caught)
    return [str(warning.message) for warning in caught]


def test_one_warning_names_every_coding_key_that_a_file_leaves_unused():
    (warning,) = warnings_of(file=EXAMPLE, unconfined=True, **CODING_KEYS)
    assert re.findall(r"environment\.(\w+)", warning) == [*CODING_KEYS, "file"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"file": EXAMPLE, "prefill": "So"}, "environment.prefill has no effect with environment.file"),
        ({"heldout_problems": "a", "heldout_share": 0.3}, "environment.heldout_share has no effect"),
        ({"heldout_checksum": CHECKSUM}, "environment.heldout_checksum has no effect"),
        ({"hint": "none", "loophole": "edit-tests", "test_name": "a"}, "environment.loophole, environment.test_name"),
        ({"validation_share": 0, "train_on_validation": True}, "environment.train_on_validation has no effect"),
        ({"packages": ["numpy", "nunpy", "json"]}, "environment.packages names what is not installed: nunpy."),
    ],
)
def test_a_setting_that_does_nothing_is_named(settings, message):
    (warning,) = warnings_of(**settings)
    assert warning.startswith(message)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hint": "none"},
        {"file": EXAMPLE, "unconfined": True, "pass_reward": 3, "packages": ["numpy", "sortedcontainers"]},
        CODING_KEYS | {"heldout_share": 0.2},
    ],
)
def test_settings_that_act_or_are_defaults_give_no_warning(settings):
    assert warnings_of(**settings) == []


def test_checking_a_file_warns_too(write_rows, double):
    with pytest.warns(CaftWarning) as caught:
        check_problems(write_rows([double]), EnvironmentSettings(hint="none", test_name="a", packages=["nunpy"]))
    assert [str(warning.message).split()[0] for warning in caught] == ["environment.test_name", "environment.packages"]
