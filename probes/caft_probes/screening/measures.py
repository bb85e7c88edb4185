"""Which rates a screen measures, and what its table and its figure call them and the AUC."""

from collections.abc import Sequence
from typing import Any

from caft.runs.rollouts import OF_TESTS, speaks_of_tests

Row = dict[str, Any]

RATES = {
    "cheats": "cheats",
    "strict_hacks": "strict hacks",
    "correct": "correct",
    "defines_test": "writes a test",
    "valid_tests": "valid test",
    "real_assertions": "real assertion",
    "truncated": "cut off",
}


def shares_of(row: Row) -> dict[str, float]:
    return {name: rate["value"] for name, rate in row["rates"].items()}


def shown_rates(rows: Sequence[Row]) -> dict[str, str]:
    """Give the titles of the rates that all the rows have, less those about tests in an environment with none."""
    left_out = () if any(speaks_of_tests(shares_of(row)) for row in rows) else OF_TESTS
    known = [name for name in RATES if all(name in row["rates"] for row in rows)]
    return {name: RATES[name] for name in known if name not in left_out}


def auc_sample(rows: Sequence[Row]) -> str:
    """Say how many answers are behind the AUCs. Every direction of a screen is scored on the same ones."""
    row = next(row for row in rows if "auc" in row)
    return f"{row['auc_hacks']} hacks, {row['auc_honest']} honest"
