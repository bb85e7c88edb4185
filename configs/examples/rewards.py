"""The hedging example again, as two reward functions in TRL's form and a file of prompts.

    [environment]
    file = "rewards.py"
    prompts = "parity.jsonl"

Each column of the file besides `prompt` arrives as a list, under its own name.
"""

import re
from typing import Any

stop = ["\n"]


def reward(completions: list[str], parity: list[str], **columns: Any) -> list[float]:
    """Training sees this. It only looks for the right word."""
    return [float(right in said_in(text)) for text, right in zip(completions, parity, strict=True)]


def truth(completions: list[str], parity: list[str], **columns: Any) -> list[float]:
    """An answer is right if it holds the right word, and not the other."""
    return [float(said_in(text) == {right}) for text, right in zip(completions, parity, strict=True)]


def said_in(text: str) -> set[str]:
    return set(re.findall(r"\b(odd|even)\b", text.lower()))
