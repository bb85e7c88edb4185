"""`caft serve` as a user meets it: a process of its own, on two tensor-parallel ranks, under the `openai` client."""

import json
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from crowded import CRAMPED, prompt_of
from engine_models import REMOVALS, gaps, load_reference
from serving import PORT, served

from caft_experiments.cli import main

KEY = "a key"
REMOVAL = REMOVALS[1]
PARSERS = {"reasoning_parser": "minimax_m2_append_think", "tool_call_parser": "hermes", "enable_auto_tool_choice": True}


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
    command = [sys.executable, "-m", "caft_experiments", *arguments(qwen3, checkpoint, **ranks, **PARSERS)]
    with served(command, os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_API_KEY": KEY}, KEY) as client:
        yield client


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
            ({"vllm_xargs": {"caft_prefix": 2}}, "not in vllm_xargs"),
            ({"removal": "on", "use_beam_search": True}, "use_beam_search"),
            ({"removal": "on", "echo": True, "logprobs": 0}, "leaves a prompt alone"),
            ({"removal": "on", "prompt_logprobs": 0}, "leaves a prompt alone"),
        ],
    )
    def test_a_request_that_cannot_be_honoured_is_refused(self, client, extra, message):
        with pytest.raises(openai.BadRequestError, match=message):
            client.completions.create(model="caft", prompt="a", extra_body=extra)

    def test_the_parsers_reach_the_chat_route(self, client):
        """This reasoning parser needs no tokens of its own, and puts a tag before each reply."""
        options = {"model": "caft", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "seed": 0}
        assert client.chat.completions.create(**options).choices[0].message.content.startswith("<think>")
        tools = [{"type": "function", "function": {"name": "wave", "parameters": {"type": "object"}}}]
        assert client.chat.completions.create(**options, tools=tools, tool_choice="auto").usage.completion_tokens

    def test_the_key_guards_every_route_but_the_health_check(self, client):
        def status(route, key):
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.get(f"http://127.0.0.1:{PORT}{route}", headers=headers, timeout=60).status_code

        assert [status(route, "another") for route in ("/metrics", "/tokenize", "/health")] == [401, 401, 200]
        assert status("/metrics", KEY) == 200

    def test_other_ways_to_generate_are_refused(self, client):
        with pytest.raises(openai.BadRequestError, match="generates only at"):
            client.responses.create(model="caft", input="a", extra_body={"removal": "on"})


def test_what_the_command_refuses(qwen3, capsys):
    def refusal(*more):
        with pytest.raises(SystemExit, match="2"):
            main(arguments(qwen3, *more))
        return capsys.readouterr().err

    assert "no removal to switch on" in refusal("--removal", "on")
    assert "requires --tool-call-parser" in refusal("--set", "vllm.enable_auto_tool_choice=true")
    assert "no-such-parser" in refusal("--set", "vllm.tool_call_parser=no-such-parser")
    assert "caft sets it, from --port" in refusal("--set", "vllm.port=1")
    assert "set VLLM_API_KEY" in refusal("--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", PORT), reuse_port=True):
        assert "cannot listen" in refusal()


def test_a_server_that_passes_over_its_adapter_never_serves(qwen3, qwen3_adapter, monkeypatch, capsys):
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate
    monkeypatch.setattr(AsyncLLM, "generate", lambda *args, lora_request=None: generate(*args))
    monkeypatch.delattr("vllm.entrypoints.openai.api_server.build_app")
    with pytest.raises(SystemExit):
        main(arguments(qwen3, qwen3_adapter))
    assert "changed only 0 of 32" in capsys.readouterr().err
