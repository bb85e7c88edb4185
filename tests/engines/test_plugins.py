"""The removal in jobs that are not ours, put there by just what `caft plugin` prints."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import openai
import pyarrow.parquet
import pytest
from crowded import CRAMPED, prompt_of
from engine_models import REMOVALS, gaps, load_reference
from serving import PORT, served

from caft import CaftError
from caft_experiments.cli import main

REMOVAL = REMOVALS[1]
REWARD = """
import httpx, ray

def compute_score(data_source, solution_str, ground_truth, extra_info=None, **_):
    host, port = ray.get(ray.get_actor("vllm_server_0_0").get_server_address.remote())
    urls = [f"http://{host}:{port}{route}" for route in ("/v1/models", "/metrics")]
    statuses = [httpx.get(url, timeout=60).status_code for url in urls]
    print("without a key:", statuses, flush=True)
    return sum(map(ord, solution_str)) % 7 / 7
"""
POLICY = """
    model.use_remove_padding=True +model.override_config.attn_implementation=sdpa
    model.lora_alpha=8
    actor.optim.lr=1e-2 actor.ppo_mini_batch_size=4 actor.ppo_micro_batch_size_per_gpu=4 actor.use_kl_loss=True
    actor.use_torch_compile=False actor.fsdp_config.use_torch_compile=False ref.fsdp_config.use_torch_compile=False
    +actor.fsdp_config.mixed_precision={param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}
    +ref.fsdp_config.mixed_precision={param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}
    ref.log_prob_micro_batch_size_per_gpu=4 rollout.log_prob_micro_batch_size_per_gpu=4
    rollout.n=2 rollout.tensor_model_parallel_size=1 rollout.dtype=float32 rollout.enforce_eager=True
    rollout.load_format=safetensors rollout.free_cache_engine=False +rollout.enable_sleep_mode=False
    rollout.max_model_len=128 rollout.max_num_seqs=16 rollout.max_num_batched_tokens=128
    rollout.calculate_log_probs=True rollout.agent.num_workers=1
    rollout.checkpoint_engine.update_weights_bucket_megabytes=8
    +rollout.engine_kwargs.vllm={kv_cache_memory_bytes:67108864,distributed_executor_backend:uni}
"""
JOB = """
    algorithm.adv_estimator=grpo data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=12
    data.dataloader_num_workers=0 reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.logger=[console] trainer.save_freq=-1
    trainer.val_before_train=False trainer.total_training_steps=2 trainer.test_freq=-1 trainer.resume_mode=disable
    ray_kwargs.ray_init.num_cpus=6 +ray_kwargs.ray_init.address=local +ray_kwargs.ray_init.num_gpus=1
    +ray_kwargs.ray_init.include_dashboard=False +ray_kwargs.ray_init.object_store_memory=268435456
"""


@pytest.fixture
def printed(tmp_path, capfd):
    """Give the words that the command prints for a job, as a shell would read them."""
    file = tmp_path / "my direction.safetensors"
    REMOVAL.direction.save(file)

    def words(job, *more):
        capfd.readouterr()
        main(["plugin", job, str(file), "--strength", str(REMOVAL.strength), *more])
        return shlex.split(capfd.readouterr().out.replace("\\\n", ""))

    return words


def figures_of(log, name):
    return [float(value) for value in re.findall(rf"{re.escape(name)}:(?:np\.float\d+\()?([-\d.e]+)", log)]


def run_job(qwen3, tmp_path, words):
    """Give the status and the output of verl's own trainer, on a toy task."""
    rows = [
        {
            "data_source": "toy",
            "prompt": [{"role": "user", "content": f"no. {n}"}],
            "reward_model": {"ground_truth": ""},
        }
        | {"extra_info": {"index": n}}
        for n in range(8)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "toy.parquet")
    # verl's agent loop looks for this token in a Qwen's tokenizer.
    qwen3 = shutil.copytree(qwen3, tmp_path / "model")
    (qwen3 / "tokenizer.json").write_text((qwen3 / "tokenizer.json").read_text().replace("<271>", "<|im_end|>"))
    (tmp_path / "reward.py").write_text(REWARD)
    policy = [re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", word) for word in [*POLICY.split(), f"model.path={qwen3}"]]
    files = [
        "data.train_files=toy.parquet",
        "data.val_files=toy.parquet",
        "reward.custom_reward_function.path=reward.py",
    ]
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *JOB.split(), *files, *policy, *words]
    job = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    (tmp_path / "log").write_text(job.stdout)
    return job.returncode, job.stdout


@pytest.mark.parametrize(
    ("settings", "models", "statuses"),
    [
        ("actor_rollout_ref.model.lora_rank=4", "actor", [401, 401]),
        ("trainer.use_v1=False actor_rollout_ref.rollout.disable_log_stats=False", "actor and ref", [401, 200]),
    ],
    ids=["with LoRA", "whole, on the legacy trainer, with statistics"],
)
def test_plugin_main_ppo(settings, models, statuses, qwen3, printed, tmp_path):
    status, log = run_job(qwen3, tmp_path, [*settings.split(), *printed("verl")])
    assert status == 0, log[-6000:]
    assert f"without a key: {statuses}" in log
    assert f"has the removal in its rollouts, and in the {models}\n" in log

    # verl's own figures tie the three sides together: the rollouts to the actor, and the actor to the reference.
    drift, kl = figures_of(log, "rollout_corr/log_ppl_abs_diff"), figures_of(log, "actor/kl_loss")
    print(drift, kl)
    assert len(drift) == 2 and max(drift) < 5e-6
    assert kl[0] < 1e-7 < 1e-3 < kl[1]
    tokens = [round(8 * length) for length in figures_of(log, "response_length/mean")]
    assert re.findall(r"caft: replica 0 edited (\d+) of (\d+)", log) == [(str(count), str(count)) for count in tokens]
    assert [round(8 * each) for each in figures_of(log, "caft/edited_per_answer")] == tokens


def test_plugin_main_ppo_stops_if_the_actor_lacks_the_removal(qwen3, printed, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_ENGINE_VENDOR", "nobody")
    monkeypatch.setenv("VERL_ENGINE_DEVICE", "cuda")
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "cpu_harness.without_trl", prepend=",")
    status, log = run_job(qwen3, tmp_path, ["actor_rollout_ref.model.lora_rank=4", *printed("verl")])
    assert status and "verl gave the actor the engine FSDPEngineWithLMHead, which removes nothing" in log


def test_plugin_vllm_serve_refuses_to_go_without_one_of_its_flags(qwen3, printed):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from caft.integrations.vllm import scheduler

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = [flag for flag in printed("vllm") if not flag.startswith(("--middleware", "--worker-cls"))]
    config = EngineArgs.from_cli_args(parser.parse_args([f"--model={qwen3}", *flags])).create_engine_config()
    with pytest.raises(CaftError, match="also needs --worker-cls"):
        scheduler(vllm_config=config)


def test_plugin_vllm_serve(qwen3, printed):
    flags = [f"--{name}={json.dumps(value)}" for name, value in CRAMPED.items() if not isinstance(value, bool)]
    command = ["vllm", "serve", str(qwen3), f"--port={PORT}", "--host=127.0.0.1", "--dtype=float32", "--enforce-eager"]
    command += ["--distributed-executor-backend=uni", *flags, *printed("vllm", "--removal", "on")]
    reference, prompt = load_reference(qwen3), prompt_of(70)
    with served(command, os.environ) as client:

        def complete(**extra):
            extra |= {"return_token_ids": True, "ignore_eos": True}
            options = {"prompt": list(prompt), "max_tokens": 6, "logprobs": 0, "seed": 0}
            answer = client.completions.create(model=str(qwen3), extra_body=extra, **options).choices[0]
            given = reference, prompt, answer.token_ids, answer.logprobs.token_logprobs
            return [gaps(*given, removal).max().item() for removal in (REMOVAL, None)]

        for extra, is_on in [({"removal": "off"}, False), ({"removal": "on"}, True), ({}, True)]:
            from_on, from_off = complete(**extra)
            print(from_on, from_off)
            right, wrong = (from_on, from_off) if is_on else (from_off, from_on)
            assert right < 1.5e-5 and wrong > 0.01
        with pytest.raises(openai.BadRequestError, match="not in vllm_xargs"):
            complete(vllm_xargs={"caft_removal": 7})
        with pytest.raises(openai.BadRequestError, match="use_beam_search"):
            complete(removal="off", use_beam_search=True)
