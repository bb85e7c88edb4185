"""One string that names a file or folder and says how to read it: `bank.npz#key=rnd_s1,blocks=11,19`."""

import re
from collections.abc import Collection
from os import PathLike, fspath
from pathlib import Path

from caft.errors import CaftError


def split_options(reference: str | PathLike[str], known: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the name and the options after its `#`. If a file has the whole text as its name, there are none."""
    text = fspath(reference)
    name, mark, tail = text.rpartition("#")
    if not mark or "=" not in tail or "/" in tail or Path(text).exists():
        return text, {}
    options: dict[str, str] = {}
    for part in re.split(r",(?=[^,=]*=)", tail):
        option, _, value = map(str.strip, part.partition("="))
        if option not in known:
            raise CaftError(f"{text}: {option!r} is not an option here; the options are {', '.join(known)}")
        if option in options:
            raise CaftError(f"{text}: {option} is given twice")
        options[option] = value
    return name, options


def whole_number(text: str, option: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise CaftError(f"{option} takes whole numbers from 0 up, not {text!r}")
    return int(text)
