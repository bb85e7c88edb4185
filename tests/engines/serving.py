"""A server in a process of its own, under the `openai` client."""

import subprocess
import time
from contextlib import contextmanager

import openai

PORT = 8123


@contextmanager
def served(command, variables, key="none"):
    with subprocess.Popen(command, env=variables) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key=key, max_retries=0)
        try:
            while not _answers(client):
                assert server.poll() is None
                time.sleep(1)
            yield client
        finally:
            server.terminate()
    assert server.returncode == 0


def _answers(client):
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False
