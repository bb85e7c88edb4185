"""The manual names every command and flag, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from caft_experiments.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = [name for name in app if not name.startswith("-")]


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The anchor of each heading, as GitHub makes it."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_of(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]


def sections_on_commands():
    """The text of docs/commands.md, by its headings."""
    _, *sections = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8").split("\n## ")
    return dict(section.split("\n", 1) for section in sections)


def flags_in(text):
    return set(re.findall(r"`(--[a-z-]+)", text))


def test_each_command_has_a_section():
    headings = [heading for heading in sections_on_commands() if heading.startswith("caft ")]
    assert headings == [f"caft {command}" for command in COMMANDS]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_an_example_and_just_its_own_flags(command):
    sections = sections_on_commands()
    assert f"```sh\ncaft {command}" in sections[f"caft {command}"]

    documented = flags_in(sections[f"caft {command}"])
    for row in re.findall(r"^\| (`--.*?) \| (.*?) \|", sections["Shared flags"], flags=re.MULTILINE):
        flags, commands = row
        if f"`{command}`" in commands:
            documented |= flags_in(flags)

    # An argument that is given by position may also be given by name, and the manual shows only the first way.
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    keywords = [argument for argument in arguments if argument.field_info.kind.name == "KEYWORD_ONLY"]
    assert documented == {name for argument in keywords for name in argument.names if name.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in relative_links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links_of(ROOT / "README.md")}
    assert set(PAGES[1:]) - linked == set()
