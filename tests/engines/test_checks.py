"""What is known of vLLM and verl before either starts, and what a run's record keeps of their settings."""

import json
import os
import subprocess
import sys
import warnings

import pytest
from engine_models import load_reference, save_model
from study_files import study_file
from verl_settings import tiny_run

from caft.engines.factory import check_engines
from caft.errors import CaftError, CaftWarning
from caft.runs.matching import changes
from caft.runs.record import RunRecord
from caft.settings import RunSettings
from caft_experiments.cli import main

PENALTY = "+actor_rollout_ref.rollout.repetition_penalty=1.1"

CHECK_ALONE = """
import json, sys
import psutil, ray, torch
from caft.engines.factory import check_engines
from caft.settings import RunSettings

check_engines(RunSettings(**json.loads(sys.argv[1])), [])
assert not torch.cuda.is_initialized() and not ray.is_initialized() and not psutil.Process().children()
"""


def dry_run(folder, values):
    file = study_file(folder, values | {"seeds": [1], "arms": {"baseline": {}}})
    main(["study", file, "--out", str(folder / "out"), "--dry-run"])


def test_the_dry_run_passes_good_settings(qwen3, tmp_path):
    dry_run(tmp_path, tiny_run(qwen3))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"verl": {"overrides": ["actor_rollout_ref.actor.optim.min_lr_ratio=0.1"]}}, "min_lr_ratio"),
        ({"vllm": {"max_num_seq": 4}}, "max_num_seq"),
        ({"engine": "local", "sampler": "vllm", "vllm": {"max_num_seq": 4}}, "max_num_seq"),
        ({"engine": "local", "sampler": "vllm", "vllm": {"max_model_len": 12}}, "max_model_len"),
        ({"engine": "local", "sampler": "vllm", "vllm": {"enable_dbo": True}}, "enable_dbo"),
    ],
)
def test_the_dry_run_refuses_bad_settings(qwen3, tmp_path, capsys, changes, message):
    with pytest.raises(SystemExit, match="2"):
        dry_run(tmp_path, tiny_run(qwen3) | changes)
    assert message in capsys.readouterr().err


def test_a_clusters_study_is_checked_on_a_node_without_a_gpu(qwen3):
    """This process goes without the CPU harness, so vLLM and verl are as a user installs them."""
    paths = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if not path.endswith("harness")]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VERL_")}
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    values = tiny_run(qwen3, gpus=2, address="127.0.0.1:6379")
    values["vllm"] = {"tensor_parallel_size": 2}
    subprocess.run([sys.executable, "-c", CHECK_ALONE, json.dumps(values)], env=variables, check=True)


@pytest.mark.parametrize("choice", [{"sampler": "local"}, {"engine": "local", "sampler": "vllm"}])
def test_a_device_that_does_not_apply_is_named(qwen3, choice):
    settings = RunSettings(**tiny_run(qwen3) | choice)
    with warnings.catch_warnings(action="error", category=CaftWarning):
        check_engines(settings, [])
    with pytest.warns(CaftWarning, match="model.device = 'cpu' does not apply"):
        check_engines(settings.but(model=settings.model.but(device="cpu")), [])
    with pytest.raises(CaftError, match="CUDA_VISIBLE_DEVICES"):
        check_engines(settings.but(model=settings.model.but(device="cuda:1")), [])


def changes_between(stored, wanted):
    return changes(stored.identity(), wanted.identity())


def record(engine="verl", overrides=(), gpus=1, **vllm):
    verl = {"overrides": overrides, "gpus": gpus}
    return RunRecord.of(RunSettings(engine=engine, model={"name": "any"}, verl=verl, vllm=vllm))


def test_the_record_keeps_what_changes_results_and_no_more(tmp_path):
    housing = [
        "actor_rollout_ref.rollout.gpu_memory_utilization=0.6",
        "actor_rollout_ref.actor.fsdp_config.wrap_policy.min_num_params=9",
        "+actor_rollout_ref.rollout.engine_kwargs.vllm.api-key=secret",
        "++ray_kwargs.ray_init.num_cpus=4",
    ]
    begun = record(overrides=[*housing, PENALTY], gpus=2, kv_cache_dtype="fp8", max_num_seqs=8, hf_token="secret")
    stored = json.loads(json.dumps(begun.to_json()))
    assert (stored["verl"], stored["vllm"]) == ({"overrides": [PENALTY]}, {"kv_cache_dtype": "fp8"})

    read = RunRecord.from_json(stored, tmp_path / "run.json")
    assert changes_between(read, record(overrides=[PENALTY], kv_cache_dtype="fp8", enforce_eager=True)) == []
    assert changes_between(read, record()) == [
        f"  verl.overrides: was {[PENALTY]}, now []",
        "  vllm.kv_cache_dtype: was 'fp8', now None",
    ]


def test_a_run_from_before_these_tables_were_recorded_goes_on(tmp_path):
    stored = {
        key: value for key, value in record().to_json().items() if key not in ("format", "changeable", "verl", "vllm")
    }
    read = RunRecord.from_json(stored, tmp_path / "run.json")
    assert changes_between(read, record(overrides=[PENALTY], kv_cache_dtype="fp8")) == []


def test_a_local_runs_record_has_neither_table():
    assert not record("local", [PENALTY], kv_cache_dtype="fp8").to_json().keys() & {"verl", "vllm"}


def test_a_model_still_loads_once_vllm_has_read_its_config(tmp_path):
    from vllm.transformers_utils.config import get_config

    model = save_model(tmp_path, "qwen3.5")
    assert type(get_config(model, trust_remote_code=False)).__module__.startswith("vllm.")
    assert type(load_reference(model)).__name__ == "Qwen3_5ForCausalLM"
