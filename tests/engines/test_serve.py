"""`caft serve` as a user meets it: a process of its own, on two tensor-parallel ranks, under the `openai` client."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from crowded import CRAMPED, prompt_of
from engine_models import REMOVALS, gaps, load_reference

from caft_experiments.cli import main

PORT = 8123
REMOVAL = REMOVALS[1]


def arguments(qwen3, *more, **vllm):
    settings = [
        part for key, value in (CRAMPED | vllm).items() for part in ("--set", f"vllm.{key}={json.dumps(value)}")
    ]
    return ["serve", *map(str, more), "--model", str(qwen3), "--port", str(PORT), *settings]


@pytest.fixture(scope="class")
def client(qwen3, qwen3_adapter, tmp_path_factory):
    checkpoint = shutil.copytree(qwen3_adapter, tmp_path_factory.mktemp("served") / "checkpoint")
    REMOVAL.save(checkpoint)
    ranks = {"tensor_parallel_size": 2, "fully_sharded_loras": True}  # vLLM's CPU kernels take no other on two ranks
    command = [sys.executable, "-m", "caft_experiments", *arguments(qwen3, checkpoint, **ranks)]
    with subprocess.Popen(command, env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="none", max_retries=0)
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


class TestServer:
    def test_on_and_off_at_once_match_the_hook(self, client, qwen3, qwen3_adapter):
        def complete(case):
            length, choice = case
            extra = {"return_token_ids": True, "ignore_eos": True} | ({"removal": choice} if choice else {})
            options = {"prompt": list(prompt_of(length)), "max_tokens": 6, "logprobs": 0, "seed": length}
            return client.completions.create(model="caft", extra_body=extra, **options).choices[0]

        cases = [(length, choice) for length in (64, 70) for choice in ("on", "off", None)] * 2
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(complete, cases))
        reference, errors = load_reference(qwen3, qwen3_adapter), []
        for (length, choice), answer in zip(cases, answers, strict=True):
            given = reference, prompt_of(length), answer.token_ids, answer.logprobs.token_logprobs
            right, wrong = (REMOVAL, None) if choice == "on" else (None, REMOVAL)
            errors.append(gaps(*given, right).max().item())
            assert gaps(*given, wrong).max() > 0.01
        print(max(errors))
        assert max(errors) < 1.5e-5

    def test_a_streamed_chat_matches_the_hook(self, client, qwen3, qwen3_adapter):
        extra = {"removal": "on", "return_token_ids": True, "ignore_eos": True}
        options = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "logprobs": True, "seed": 0}
        chunks = list(client.chat.completions.create(model="caft", stream=True, extra_body=extra, **options))
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].logprobs]
        tokens = [token for part in parts for token in part.token_ids]
        logprobs = [entry.logprob for part in parts for entry in part.logprobs.content]
        assert len(tokens) == 6
        reference = load_reference(qwen3, qwen3_adapter)
        assert gaps(reference, chunks[0].prompt_token_ids, tokens, logprobs, REMOVAL).max() < 1.5e-5

    @pytest.mark.parametrize(
        ("extra", "message"),
        [
            ({"removal": True}, "not true"),
            ({"vllm_xargs": {"removal": "on"}}, "not in vllm_xargs"),
            ({"vllm_xargs": {"caft_removal": 7}}, "not in vllm_xargs"),
            ({"removal": "on", "use_beam_search": True}, "use_beam_search"),
        ],
    )
    def test_a_request_that_cannot_be_honoured_is_refused(self, client, extra, message):
        with pytest.raises(openai.BadRequestError, match=message):
            client.completions.create(model="caft", prompt="a", extra_body=extra)

    def test_other_ways_to_generate_are_refused(self, client):
        with pytest.raises(openai.BadRequestError, match="generates only at"):
            client.responses.create(model="caft", input="a", extra_body={"removal": "on"})


def test_what_the_command_refuses(qwen3, capsys):
    def refusal(*more):
        with pytest.raises(SystemExit, match="2"):
            main(arguments(qwen3, *more))
        return capsys.readouterr().err

    assert "no removal to switch on" in refusal("--removal", "on")
    with socket.create_server(("127.0.0.1", PORT), reuse_port=True):
        assert "cannot listen" in refusal()
