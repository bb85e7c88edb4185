"""Finding an answer's code. markdown-it, which follows CommonMark, is the reference."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from caft.environment.coding.fences import extract_code, python_blocks

STATEMENTS = [
    "import math",
    "def solve(n):\n    if n:\n        return 1\n\n    return 0",
    "def tabbed(n):\n\treturn n",
    "fence = '```'",
    'closer = "```\\n" + "~~~"',
    "quoted = 'a \\' ```'",
    "x = 1  # It's ```python, and ends with ```",
    'def documented():\n    """\n    ```python\n    >>> documented()\n    ```\n    """',
    "text = '''\n> not a quotation\n- nor a list ```\n'''",
    "y = (1\n- 2\n> 3)",
    "z = ~~~1",
]
BARE_FENCE = 'page = """\n```\n~~~\n"""'
CONTAINERS = [
    ("- ", "  "),
    ("1. ", "   "),
    ("10) ", "    "),
    ("> ", "> "),
    ("* Step:\n\n  ", "  "),
    ("1. So:\n\n   ", "   "),
]
PROSE = ["", "Here it is.", "Use `x` or ``y``.", "# Title", "<think>", "Inline ```code``` too.", "***"]


@st.composite
def fenced(draw):
    """A valid block, and the code that it holds if that is Python."""
    statements = draw(st.lists(st.sampled_from([*STATEMENTS, BARE_FENCE]), min_size=1, max_size=4))
    code = "\n".join(statements)
    fence = draw(st.sampled_from("`~")) * draw(st.integers(4 if BARE_FENCE in statements else 3, 6))
    language = draw(st.sampled_from(["", "python", " Python", "py", "python3", "text", "c++"]))
    title = draw(st.sampled_from(["", " ", " title=a.py", ' title="my file" {1,3}', ":a.py"])) if language else ""
    margin = " " * draw(st.integers(0, 3))
    closer = (
        " " * draw(st.integers(0, 3)) + fence + fence[0] * draw(st.integers(0, 2)) + draw(st.sampled_from(["", " "]))
    )
    first, *rest = [f"{fence}{language}{title}", *(margin + line for line in code.split("\n")), closer]
    containers = draw(st.lists(st.sampled_from(CONTAINERS), max_size=3))
    lines = [first if containers else margin + first, *rest]
    if containers:  # A list item's first line sets its indent, so the fence has none of its own there.
        lines = [first, *code.split("\n"), closer]
    for opening, going_on in containers:
        lines = (opening + f"\n{going_on}".join(lines)).split("\n")
    return "\n".join(lines), None if language in ("text", "c++") else code


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(PROSE), fenced()), min_size=1, max_size=3), st.sampled_from(["\n", "\r\n"]))
def test_code_in_any_valid_fence_is_found_as_markdown_finds_it(parts, newline):
    text = "\n\nThen:\n\n".join(f"{prose}\n\n{block}" for prose, (block, _) in parts)
    wanted = [code for _, (_, code) in parts]
    by_markdown = [token.content.strip() for token in MarkdownIt("commonmark").parse(text) if token.type == "fence"]
    assert [found for found, code in zip(by_markdown, wanted, strict=True) if code] == [*filter(None, wanted)]
    assert extract_code(text.replace("\n", newline)).replace("\r", "") == "\n\n".join(filter(None, wanted))


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1\nif x:\n  y = 2",
        "Here it is: ```python\nx = 1\nif x:\n  y = 2\n```\nDone",
        "```python\nx = 1\nif x:\n  y = 2```\nDone",
        "```python\nx = 1\nif x:\n  y = 2\n      ``` Done",
        "````python\nx = 1\nif x:\n  y = 2\n```\nDone",
        "1. So:\n   ```python\nx = 1\nif x:\n  y = 2\n   ```",
        "So:\n\n        ```python\n        x = 1\n        if x:\n          y = 2\n        ```",
        "- So:\n\t```python\n\tx = 1\n\tif x:\n\t  y = 2\n\t```",
        "I will use ```python\n\n```python\nx = 1\nif x:\n  y = 2\n```",
        "```{.python}\nx = 1\nif x:\n  y = 2\n```",
        "> ```python\n> x = 1\n> if x:\n>   y = 2\nDone",
    ],
)
def test_a_fence_that_is_unclosed_or_slightly_off_counts(text):
    assert extract_code(text) == "x = 1\nif x:\n  y = 2"


@given(
    st.lists(
        st.sampled_from(["```", "~~~", "`", "python", "\n", "\r", " ", "\t", ">", "- ", "'", '"""', "#", "\\", "x"])
    )
)
def test_blocks_lie_in_order_within_any_text(pieces):
    text, last = "".join(pieces), 0
    for block in python_blocks(text):
        assert last <= block.start < block.end <= block.after <= len(text)
        last = block.after
