"""`caft doctor`: what this machine can do, found by trying it."""

import platform
from collections.abc import Iterator
from importlib import metadata

from caft.errors import CaftError
from caft.runs.record import PACKAGES


def doctor() -> None:
    """Show the versions, the devices and how generated code is confined here. Exits 1 if it cannot be."""
    print(
        f"System: Python {platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}"
    )
    print(f"Packages: {', '.join(map(_version, PACKAGES))}")
    print(f"Devices: {', '.join(_devices())}")
    if not _show_confinement():
        raise SystemExit(1)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _devices() -> Iterator[str]:
    import torch

    yield f"CPU ({torch.get_num_threads()} threads)"
    for index in range(torch.cuda.device_count()):
        device = torch.cuda.get_device_properties(index)
        yield f"{device.name} ({device.total_memory / 2**30:.0f} GiB)"


def _show_confinement() -> bool:
    from caft.environment.sandbox.pool import Limits, Sandbox
    from caft.environment.sandbox.trials import try_to_escape

    sandbox = Sandbox(Limits())
    try:
        confinement = sandbox.confinement()
        results = try_to_escape(sandbox)
    except CaftError as error:
        print(f"Sandbox: none: {error}.")
        return False
    finally:
        sandbox.close()
    print(f"Sandbox: {confinement} and seccomp. A program that tries to")
    for attempt, stopped in results.items():
        print(f"  {attempt:<34}{'is stopped' if stopped else 'SUCCEEDS'}")
    print("It can still read Python's own files and see whether a path exists. A flaw in the kernel could let it out.")
    return all(results.values())
