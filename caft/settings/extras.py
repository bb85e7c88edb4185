"""The optional packages. Each is installed by the extra of its own name."""

from importlib.util import find_spec

from caft.errors import CaftError


def require(extra: str) -> None:
    if find_spec(extra) is None:
        pins = " -c constraints-engines.txt" if extra in ("vllm", "verl") else ""
        raise CaftError(
            f"{extra} is not installed: install caft with the extra, as in `pip install '.[{extra}]'{pins}`"
        )
