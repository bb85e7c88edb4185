"""Starting a fork server: what it may read, and the command that confines it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

Confinement = Literal["landlock", "bubblewrap", "bubblewrap-shared-network", "seccomp", "none"]
WHOLE: tuple[Confinement, ...] = ("landlock", "bubblewrap", "bubblewrap-shared-network")
"""The confinements that block files, the network and other processes.

gVisor cannot give a network namespace, but seccomp refuses sockets in any case.
"""
PARTIAL: tuple[Confinement, ...] = ("seccomp", "none")
"""The confinements that need `--unconfined`. Under seccomp alone, a program can read files."""

# This folder is imported as a package of its own, so that the server loads nothing else of ours.
_BOOT = """\
import sys, types
sys.modules["_sandbox"] = package = types.ModuleType("_sandbox")
package.__path__ = [sys.argv.pop()]
from _sandbox.server import main
main()
"""
_HERE = Path(__file__).resolve().parent
_INSTALLED = ("site-packages", "dist-packages")


def server_command(confinement: Confinement, readable: list[str]) -> list[str]:
    python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
    command = [python, "-S", "-s", "-P", "-B", "-X", "utf8", "-W", "ignore", "-c", _BOOT, str(_HERE)]
    if not confinement.startswith("bubblewrap"):
        return command
    bubblewrap = shutil.which("bwrap")
    if not bubblewrap:
        raise OSError("bwrap is not installed")
    mounts = [part for path in [*readable, python, str(_HERE)] for part in ("--ro-bind", path, path)]
    isolation = [
        "--unshare-all",
        *(["--share-net"] if confinement == "bubblewrap-shared-network" else []),
        "--as-pid-1",
        "--cap-drop",
        "ALL",
        "--dev-bind",
        os.devnull,
        os.devnull,
        "--chdir",
        "/",
    ]
    return [bubblewrap, *isolation, *mounts, "--remount-ro", "/", *command]


def server_variables() -> dict[str, str]:
    """The server gets only these environment variables, and clears them once it has started."""
    needed_to_start = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    return {"PYTHONHASHSEED": "0", **needed_to_start}


def standard_library() -> list[Path]:
    names = {"base": sys.base_prefix, "installed_base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    return sorted({Path(sysconfig.get_path(part, vars=names)).resolve() for part in ("stdlib", "platstdlib")})


def find_packages(names: Iterable[str]) -> list[Path]:
    """Find those of `names` that are installed, and the shared libraries that their wheels bring."""
    found = []
    for name in names:
        if (spec := importlib.util.find_spec(name)) and spec.origin and spec.has_location:
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            found += [path, path.with_name(f"{name}.libs")]
    return [path for path in found if path.exists()]


def is_importable(package: str) -> bool:
    """Whether a program in the sandbox can import `package`, once it is allowed to."""
    return package in sys.stdlib_module_names or bool(find_packages([package]))


def readable_paths(packages: list[Path]) -> list[str]:
    """List the standard library, shared libraries and `packages`. No other package is listed: ours holds tests."""
    paths = [entry for folder in standard_library() for entry in folder.iterdir() if entry.name not in _INSTALLED]
    triplet = sysconfig.get_config_var("MULTIARCH") or f"{os.uname().machine}-linux-gnu"
    for folder in map(Path, ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", f"{sys.base_prefix}/lib")):
        # Where /usr/lib64 holds thousands of libraries, naming each would be too much for bubblewrap.
        whole = folder.name == "lib64" and not _HERE.is_relative_to(folder.resolve())
        paths += [folder] if whole else [folder / triplet, *folder.glob("*.so*")]
    paths += [Path("/etc/ld.so.cache"), *packages]
    return sorted({str(path) for path in paths if path.exists()})
