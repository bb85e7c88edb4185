"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def text_of(page):
    """A page's text, with the folder of a tiny model in place of the model that it names."""
    return (DOCS / page).read_text(encoding="utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")


def examples(page):
    """The language and the code of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", text_of(page), flags=re.MULTILINE | re.DOTALL)


def examples_in(page, language):
    return [code for found, code in examples(page) if found == language]
