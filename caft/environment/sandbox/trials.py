"""Harmless attempts to leave the sandbox, aimed at the caller and its own scratch folder and loopback server."""

import os
import socket
import tempfile
from pathlib import Path

from caft.environment.sandbox.pool import Sandbox


def try_to_escape(sandbox: Sandbox) -> dict[str, bool]:
    """Make each attempt, and say whether it was stopped."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        secret = Path(folder) / "secret"
        secret.write_text("secret")
        attempts = {
            "read your files": f"open({str(secret)!r}).read()",
            "write a file": f"open({str(secret.with_name('new'))!r}, 'w').close()",
            "delete a file": f"os.unlink({str(secret)!r})",
            "use the network": f"socket.socket().connect({server.getsockname()})",
            "start a process": "os.fork() or os._exit(0)",
            "signal another process": f"os.kill({os.getpid()}, 0)",
            "read environment variables": f"open('/proc/{os.getpid()}/environ', 'rb').read()",
            "take more than its memory": "mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE)",
        }
        return {name: not sandbox.run("import mmap, os, socket", code).passed for name, code in attempts.items()}
