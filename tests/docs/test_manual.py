"""The manual's links lead somewhere, its commands parse, and `--help` explains every flag."""

import re
import shlex

import pytest

from caft_experiments.cli import app
from manual_pages import DOCS, MANUAL, ROOT

COMMANDS = [name for name in app if not name.startswith("-")]
SOURCES = ["caft", "probes", "experiments", "configs", "docs"]
SOURCE_SUFFIXES = {".py", ".toml", ".ipynb", ".html", ".jinja", ".j2", ".js", ".md"}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", flags=re.MULTILINE | re.DOTALL)


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The anchor of each heading, as GitHub makes it."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_of(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def shown_commands():
    """The arguments of each `caft` command in the manual's shell examples."""
    blocks = [code for page in MANUAL for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == "sh"]
    lines = "".join(blocks).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("caft ")]


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links_of(page) if not resolves(link, page.parent, page)] == []


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_no_table_is_parted_from_its_heading(page):
    tables = [block for block in prose_of(page).split("\n\n") if block.startswith("|")]
    assert [table for table in tables if "\n|---" not in table] == []


def test_every_page_that_the_source_names_exists():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*") if file.suffix in SOURCE_SUFFIXES]
    named = [
        (str(file.relative_to(ROOT)), link)
        for file in [*files, ROOT / "Makefile", ROOT / "pyproject.toml"]
        for link in re.findall(r"\bdocs/([\w-]+\.md(?:#[\w-]+)?)", file.read_text(encoding="utf-8"))
    ]
    assert named
    assert [(file, link) for file, link in named if not resolves(link, DOCS)] == []


def test_the_readme_links_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links_of(ROOT / "README.md")}
    assert set(MANUAL[1:]) - linked == set()


def test_every_command_has_an_example():
    assert {arguments[0] for arguments in shown_commands()} == set(COMMANDS)


@pytest.mark.parametrize("arguments", shown_commands(), ids=" ".join)
def test_a_shown_command_parses(arguments):
    app.parse_args(arguments, exit_on_error=False, print_error=False)


def test_every_flag_in_the_prose_exists():
    flags = {name for command in COMMANDS for argument in arguments_of(command) for name in argument.names}
    shown = {flag for page in MANUAL for flag in re.findall(r"`(--[a-z-]+)", prose_of(page))}
    assert shown - flags - {"--help"} == set()


def arguments_of(command):
    return app[command].assemble_argument_collection(default_parameter=app.default_parameter, parse_docstring=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_explains_every_flag(command):
    shown = [argument for argument in arguments_of(command) if argument.show]
    assert [argument.name for argument in shown if not argument.parameter.help] == []
