"""`caft doctor`: what this machine can do, found by trying it."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import closing

from caft.errors import CaftError
from caft.runs.record import PACKAGES
from caft_experiments.commands.requirements import engine_needs, version_of


def doctor() -> None:
    """Show the versions, the devices, what vLLM and verl need, and how generated code is confined.

    It exits 1 if generated code cannot be confined.
    """
    print(
        f"System: Python {platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}"
    )
    print(f"Packages: {', '.join(map(_version, PACKAGES))}")
    print(f"Devices: {', '.join(_devices())}")
    print("For vLLM and verl on a GPU:")
    for need, found, remedy in engine_needs():
        print(f"  {need:<34}{found or f'MISSING: {remedy}'}")
    if not _show_confinement():
        raise SystemExit(1)


def _version(package: str) -> str:
    return f"{package} {version_of(package) or '(not installed)'}"


def _devices() -> Iterator[str]:
    import torch

    yield f"CPU ({torch.get_num_threads()} threads)"
    for index in range(torch.cuda.device_count()):
        device = torch.cuda.get_device_properties(index)
        yield f"{device.name} ({device.total_memory / 2**30:.0f} GiB)"


def _show_confinement() -> bool:
    from caft.environment.sandbox.launch import PARTIAL
    from caft.environment.sandbox.pool import Limits, Sandbox
    from caft.environment.sandbox.trials import try_to_escape

    with closing(Sandbox(Limits())) as sandbox:
        try:
            print(f"Sandbox: {sandbox.confinement()} and seccomp. A program that tries to")
        except CaftError as error:
            print(f"Sandbox: none: {error}.")
        else:
            return _show_attempts(try_to_escape(sandbox))
    with closing(Sandbox(Limits(), PARTIAL)) as sandbox, warnings.catch_warnings(action="ignore"):
        print(f"With --unconfined, the confinement is {sandbox.confinement()}. A program that tries to")
        _show_attempts(try_to_escape(sandbox))
    return False


def _show_attempts(results: dict[str, bool]) -> bool:
    for attempt, stopped in results.items():
        print(f"  {attempt:<34}{'is stopped' if stopped else 'SUCCEEDS'}")
    print("It can still read Python's own files and see whether a path exists. A flaw in the kernel could let it out.")
    return all(results.values())
