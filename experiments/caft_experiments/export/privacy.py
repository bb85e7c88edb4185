"""Keeping secrets, and the paths of the exporter's machine, out of an export."""

import os
import re
from typing import Any

from caft.schema import SECRET_NAME

WITHHELD = "[withheld]"

_NAMES_A_SECRET = re.compile(rf"{SECRET_NAME}$|env_vars\.", re.IGNORECASE)
_LOOKS_SECRET = re.compile(
    r"\b(sk-|hf_|gh[pos]_|AKIA)[\w-]{16,}"  # The keys of well-known services.
    r"|://[^\s/]*:[^\s/]*@"  # A password in an address.
    r"|://\S*[?&][\w-]*(token|key|sig|signature)=[\w%]"  # A key in an address.
    rf"""|{SECRET_NAME}["']?\s*[=:]\s*["'](?=[\w./+=-]*\d)[\w./+=-]{{12,}}["']""",  # A key that code assigns.
    re.IGNORECASE,
)
_FOLDERS = re.compile(r"""(?<![^\s"'=(\[,])(~|/[^\s/"']+)(/[^\s/"']+)*/(?=[^\s/"'])""")
_SHORTEST_SECRET = 8


def holds_secret(text: str) -> bool:
    """Whether `text` holds what looks like a key, or the value of a variable whose name says that it is one."""
    known = [value for name, value in os.environ.items() if _NAMES_A_SECRET.search(name)]
    return bool(_LOOKS_SECRET.search(text)) or any(len(value) >= _SHORTEST_SECRET and value in text for value in known)


def public(value: Any, key: str = "") -> Any:
    """A copy of plain values in which secrets are withheld, and each path is cut down to its last part."""
    if isinstance(value, dict):
        return {name: public(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [public(inner, key) for inner in value]
    if not isinstance(value, str) or not value:
        return value
    if key.endswith("verl.overrides") and "=" in value:
        name, _, given = value.partition("=")
        return f"{name}={public(given, name)}"
    if _NAMES_A_SECRET.search(key) or holds_secret(value):
        return WITHHELD
    if value.startswith("/") and os.path.exists(value):  # noqa: PTH110 (this never raises)
        return value.rstrip("/").rpartition("/")[2]  # Such a path may hold spaces.
    return _FOLDERS.sub("", value)
