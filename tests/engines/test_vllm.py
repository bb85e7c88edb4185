"""vLLM's log-probs against the transformers hook's. Text is no test: it stays equal while a cache is wrong."""

import json
import os
import shutil
import subprocess
import sys

import crowded
import pytest
import safetensors.torch
import torch
from engine_models import REMOVALS, gaps, load_reference, save_adapter_for, save_model

from caft import CaftError, ReceiptError, RemovalSpec
from caft.engines.factory import swap_adapter
from caft.engines.vllm.edit import BlockEdit
from caft.engines.vllm.sampler import _sampler_config, open_vllm
from caft.errors import RunError
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request
from tiny import random_direction, save_tiny


def measure_apart(folder, variables, **options):
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, crowded.__file__, folder / "figures.json", json.dumps(options, default=str)]
    subprocess.run(command, env=environment, check=True)
    return json.loads((folder / "figures.json").read_text())


def check(figures, statistic="max", limit=1.5e-5):
    print(figures)
    assert max(figures[part][statistic] for part in ("cold", "warm", "sampled")) < limit
    assert figures["unedited"][statistic] > 4 * limit
    assert all(due == expected == edited for due, expected, edited in figures["receipts"])
    assert [due > 0 for due, _, _ in figures["receipts"]] == [False] + [True] * len(REMOVALS)
    assert any(stopped for _, stopped, _ in figures["endings"])
    assert all(cut != stopped and (full or not cut) for cut, stopped, full in figures["endings"])


def check_crowded(figures):
    check(figures)
    assert figures["preempted"] and figures["cached"]


def test_qwen3_with_an_adapter(qwen3, qwen3_adapter):
    figures = crowded.measure(qwen3, qwen3_adapter)
    check_crowded(figures)
    # A longer prompt shares the cache only where no edit depends on the prompt's length.
    shares = [removal is None or removal.scope == "all" for removal in crowded.CHOICES]
    assert [cached > 0 for cached in figures["cached_by_extending"]] == shares


def test_llama_with_async_scheduling(tmp_path):
    figures = crowded.measure(save_model(tmp_path, "llama"), async_scheduling=True)
    check_crowded(figures)
    assert figures["async"]


def test_qwen3_5_with_an_adapter_saved_from_the_text_model(tmp_path):
    """Its CPU kernels take only bfloat16, so this is within rounding of the float32 reference."""
    model = save_model(tmp_path / "model", "qwen3.5")
    adapter = save_adapter_for(model, tmp_path)
    check(crowded.measure(model, adapter, "bfloat16", lengths=(33, 93), num_gpu_blocks_override=None), "mean", 0.05)


def test_the_v2_runner_with_an_adapter_and_async_scheduling(qwen3, qwen3_adapter, tmp_path):
    """A GPU's defaults. Here Triton's interpreter runs the runner's kernels."""
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    options = {"lengths": [29, 60], "tokens": 6, "async_scheduling": True, "use_fp64_gumbel": True}
    figures = measure_apart(tmp_path, variables, model=qwen3, adapter=qwen3_adapter, **options)
    check_crowded(figures)
    assert figures["v2"] and figures["async"]


def test_compiled_and_then_loaded_from_the_compile_cache(qwen3, tmp_path):
    variables = {"TORCHDYNAMO_DISABLE": None, "VLLM_CACHE_ROOT": str(tmp_path / "cache"), "VLLM_USE_AOT_COMPILE": "1"}
    for must_load in "01":
        figures = measure_apart(
            tmp_path, variables | {"VLLM_FORCE_AOT_LOAD": must_load}, model=qwen3, enforce_eager=False
        )
        check_crowded(figures)
        assert figures["compiled"] == "VLLM_COMPILE"


@pytest.mark.gpu
@pytest.mark.parametrize("v2", "01")
def test_cuda_graphs_in_bfloat16(qwen3, qwen3_adapter, tmp_path, v2):
    options = {"model": qwen3, "adapter": qwen3_adapter, "enforce_eager": False, "async_scheduling": True}
    options |= {"dtype": "bfloat16", "compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}}
    figures = measure_apart(tmp_path, {"VLLM_USE_V2_MODEL_RUNNER": v2}, **options)
    check(figures, "mean", 0.05)
    assert figures["preempted"] and figures["cached"] and figures["v2"] == (v2 == "1")


def settings_for(model, **vllm):
    return RunSettings(model={"name": str(model)}, vllm=crowded.CRAMPED | vllm)


def test_a_hook_that_does_not_run_fails_the_self_test(qwen3, monkeypatch):
    monkeypatch.setattr(BlockEdit, "attach", lambda self, block: None)
    with pytest.raises(ReceiptError, match="self-test"), open_vllm(settings_for(qwen3), None, REMOVALS):
        pass


def test_what_a_running_sampler_refuses(qwen3):
    requests, short = [Request(crowded.prompt_of(9), (1, 2))], SamplingSettings(max_tokens=4, temperature=0)

    def sample(removal, settings=short):
        groups = {}
        return sampler.sample(requests, settings, removal, groups.__setitem__), groups[0]

    with open_vllm(settings_for(qwen3), None, REMOVALS[:1]) as sampler:
        crowded.check_prefixes(sampler, load_reference(qwen3), REMOVALS[0])
        receipt, (first, second) = sample(REMOVALS[0])
        assert receipt.edited == 8 and first.tokens == second.tokens
        with pytest.raises(CaftError, match="not opened with that removal"):
            sample(REMOVALS[1])
        with pytest.raises(CaftError, match=r"raise vllm\.max_model_len"):
            sample(None, short.but(max_tokens=184))
        sampler.engine.apply_model(lambda model: model.model.layers[1]._forward_hooks.clear())
        with pytest.raises(ReceiptError, match="should have edited 8 tokens at block 1, but edited 0"):
            sample(REMOVALS[0])


@pytest.mark.parametrize(
    ("vllm", "message"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative_config"),
        ({"enable_prompt_embeds": True}, "enable_prompt_embeds"),
        ({"worker_cls": "auto"}, "worker_cls cannot be set"),
        ({"max_model_length": 5}, "max_model_length"),
    ],
)
def test_unsupported_settings_are_refused_by_name(qwen3, vllm, message):
    with pytest.raises(CaftError, match=message), open_vllm(settings_for(qwen3, **vllm), None, REMOVALS):
        pass


def test_what_does_not_fit_the_model_is_refused(qwen3, qwen3_adapter, tmp_path):
    def refusal(model, adapter=None, removals=()):
        with pytest.raises(CaftError) as caught, open_vllm(settings_for(model), adapter, removals):
            pass
        return str(caught.value)

    assert "GPT2LMHeadModel" in refusal(save_tiny(tmp_path / "gpt2", "gpt2"), removals=REMOVALS)
    assert "out of range" in refusal(qwen3, removals=[RemovalSpec(random_direction((9,)))])
    assert "another model's" in refusal(save_tiny(tmp_path / "narrow"), qwen3_adapter)
    save_adapter_for(qwen3, tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    renamed = {key.replace("layers", "blocks"): value for key, value in safetensors.torch.load_file(weights).items()}
    safetensors.torch.save_file(renamed, weights)
    assert "would load nothing" in refusal(qwen3, tmp_path)


def test_an_engine_that_passes_over_its_adapter_is_stopped(qwen3, qwen3_adapter, monkeypatch):
    from vllm.lora.model_manager import LoRAModelManager

    monkeypatch.setattr(LoRAModelManager, "_get_lora_layer_weights", lambda *_: None)
    with pytest.raises(RunError, match="changed only 0 of 32"), open_vllm(settings_for(qwen3), qwen3_adapter, []):
        pass


def test_an_engine_that_drops_its_adapter_after_the_prompt_is_stopped(qwen3, qwen3_adapter, monkeypatch):
    from vllm.v1.worker.gpu_input_batch import InputBatch

    whole = InputBatch.make_lora_inputs

    def for_prompts_only(batch, scheduled, sampled):
        by_prompt, by_token, adapters = whole(batch, scheduled, sampled)
        in_prompt = (scheduled > 1).repeat(scheduled)
        return by_prompt, tuple(int(each) for each in in_prompt * by_token), adapters

    monkeypatch.setattr(InputBatch, "make_lora_inputs", for_prompts_only)
    with pytest.raises(RunError, match="and not to answers"), open_vllm(settings_for(qwen3), qwen3_adapter, []):
        pass


def test_one_engine_takes_adapters_in_turn_and_keeps_their_caches_apart(qwen3, qwen3_adapter, tmp_path):
    other = shutil.copytree(qwen3_adapter, tmp_path / "other") / "adapter_model.safetensors"
    safetensors.torch.save_file({k: v.flip(0) for k, v in safetensors.torch.load_file(other).items()}, other)
    prompt, settings = crowded.prompt_of(70), settings_for(qwen3)
    with open_vllm(settings, qwen3_adapter, []) as sampler:
        for adapter in (qwen3_adapter, other.parent, qwen3_adapter):
            swap_adapter(sampler, settings, adapter)
            groups = {}
            sampler.sample(
                [Request(prompt, (1,))], SamplingSettings(max_tokens=4, temperature=1), None, groups.__setitem__
            )
            (sample,) = groups[0]
            assert gaps(load_reference(qwen3, adapter), prompt, sample.tokens, sample.logprobs, None).max() < 1.5e-5


def test_the_samplers_defaults_suit_a_gpu(tmp_path, monkeypatch):
    """The process that asks has not touched the GPU, of which another holds 15%."""
    settings = RunSettings(model={"name": str(save_model(tmp_path, "qwen3.5")), "dtype": "bfloat16"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (85, 100))
    config = _sampler_config(settings, None, [])
    assert config.cache_config.gpu_memory_utilization == pytest.approx(0.9 * 0.85)
    assert config.scheduler_config.max_num_seqs > 128
    assert config.additional_config["gdn_prefill_backend"] == "triton"


def test_in_a_ray_actor_the_ranks_of_one_engine_are_plain_processes(qwen3, monkeypatch):
    """vLLM's own choice there is its Ray executor, which refuses the actor's bundle of several GPUs."""
    monkeypatch.setattr("vllm.engine.arg_utils.is_in_ray_actor", lambda: True)
    monkeypatch.setattr("ray.util.get_current_placement_group", lambda: "the actor's")
    config = _sampler_config(settings_for(qwen3, tensor_parallel_size=2), None, [])
    assert config.parallel_config.distributed_executor_backend == "mp"


def test_a_setting_that_would_apply_part_of_an_adapter_is_refused(qwen3):
    with pytest.raises(CaftError, match="lora_target_modules cannot be set"):
        _sampler_config(settings_for(qwen3, lora_target_modules=["o_proj"]), 4, [])
