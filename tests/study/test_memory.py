"""The dry run's estimates against the peaks of narrow models, and what it says of a machine that is too small."""

import warnings
from random import Random

import pytest
import torch
import transformers

from caft import Direction, RemovalSpec
from caft.engines.factory import open_local_engine
from caft.errors import CaftWarning
from caft.models.fast.network import Network
from caft.models.loading import load_config, load_weights
from caft.models.tokens import Trajectory
from caft.removal.formula import Edit
from caft.settings import RunSettings
from caft.training.engine import Episode, Request
from caft_experiments import load_study
from caft_experiments.runner import memory
from caft_experiments.runner.memory import GIB, Sizes
from caft_probes.examples import Passage
from caft_probes.scoring import Scorer
from peaks import peak_bytes, save_narrow

REMOVAL = RemovalSpec(Direction({3: torch.ones(128)}))
PROMPT, ANSWER = 128, 384


def settings_for(folder, dtype, checkpointing=False):
    return RunSettings(
        model={"name": str(folder), "dtype": dtype, "device": "cpu"},
        sampling={"max_prompt_tokens": PROMPT, "max_tokens": ANSWER, "batch": 16},
        training={"micro_batch_tokens": 1024, "lora_rank": 2, "gradient_checkpointing": checkpointing, "answers": 8},
    )


def tokens(seed, count):
    return tuple(Random(seed).choices(range(2048), k=count))


def check(estimate, call, most=1.3):
    measured = peak_bytes(call)
    print(f"estimated {estimate / 2**20:.1f} MiB, measured {measured / 2**20:.1f} MiB: {estimate / measured:.2f}")
    assert 0.8 < estimate / measured < most


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("recurrent", "dtype"), [(False, "float32"), (False, "bfloat16"), (True, "bfloat16")])
def test_an_update(recurrent, dtype, checkpointing, tmp_path):
    settings = settings_for(save_narrow(tmp_path, recurrent), dtype, checkpointing)
    episodes = [Episode(Trajectory.of(tokens(n, PROMPT), tokens(-n, ANSWER)), n, (0.0,) * ANSWER) for n in (1, 2)]
    most = 2 if recurrent else 1.3  # The estimate is for verl's transformers, and later ones keep less.
    estimate = memory.local_update_bytes(Sizes.of(load_config(settings.model), dtype), settings)
    check(estimate, lambda: open_local_engine(settings, 0, REMOVAL, None).learner.learn(episodes, 1e-3), most)


@pytest.mark.slow
def test_an_update_of_the_upper_blocks_alone(tmp_path):
    settings = settings_for(save_narrow(tmp_path), "float32")
    settings = settings.but(training=settings.training.but(lora_blocks=[5, 6]))
    episodes = [Episode(Trajectory.of(tokens(n, PROMPT), tokens(-n, ANSWER)), n, (0.0,) * ANSWER) for n in (1, 2)]
    estimate = memory.local_update_bytes(Sizes.of(load_config(settings.model), "float32"), settings)
    check(estimate, lambda: open_local_engine(settings, 0, REMOVAL, None).learner.learn(episodes, 1e-3))


@pytest.mark.slow
def test_sampling_to_the_limit(tmp_path):
    settings = settings_for(save_narrow(tmp_path), "float32")
    requests = [Request(tokens(n, PROMPT), tuple(range(8))) for n in (1, 2)]

    def sample():
        open_local_engine(settings, 0, REMOVAL, None).sampler.sample(
            requests, settings.sampling, REMOVAL, {}.__setitem__
        )

    check(memory.local_sampling_bytes(Sizes.of(load_config(settings.model), "float32"), settings), sample)


@pytest.mark.slow
def test_a_fits_step(tmp_path):
    settings = settings_for(save_narrow(tmp_path), "float32")
    passages = [Passage(Trajectory.of(tokens(n, 2), tokens(-n, 510))) for n in (1, 2, 3, 4)]

    def step():
        basis = torch.eye(128, 1, requires_grad=True)
        scores = Scorer(Network(load_weights(settings.model)), 3).score(passages, {3: Edit(basis)})
        sum(score.change + score.kl for score in scores).backward()

    check(memory.fitting_bytes(Sizes.of(load_config(settings.model), "float32"), [3]), step)


QWEN3_5_2B = {
    **{"vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


@pytest.mark.parametrize("checkpointing", ["true", "false"])
def test_the_qwen3_5_study_fits_on_80_gib_only_with_checkpointing(checkpointing, tmp_path):
    transformers.Qwen3_5TextConfig(**QWEN3_5_2B).save_pretrained(tmp_path)
    study = load_study("qwen3.5-2b", [f"model.name={tmp_path}", f"training.gradient_checkpointing={checkpointing}"])
    needs = memory.needs_of(study)
    print([(need.stage, memory.gib(need.gpu), memory.gib(need.host)) for need in needs])

    def said(gpus, host):
        with warnings.catch_warnings(record=True, action="always", category=CaftWarning) as caught:
            memory.warn_of_shortfalls(study, needs, [size * GIB for size in gpus], host * GIB)
        return " ".join(str(warning.message) for warning in caught)

    assert ("updates needs about" in said([80, 80], 128)) == (checkpointing == "false")
    assert "flash-linear-attention" in said([80, 80], 128)
    assert "on the host, which has 16.0 GiB" in said([200, 200], 16)
    assert "takes 2 GPUs (verl.gpus), and this machine has 1" in said([200], 128)


def test_the_dry_run_lists_every_stage(caft_command, tmp_path):
    status, said = caft_command("study", "smoke", "--dry-run", "--out", tmp_path / "out")
    table = said.partition("estimated memory")[2].splitlines()[1:5]
    assert status == 0 and [line.split()[0] for line in table] == ["fitting", "rollouts", "updates", "evaluation"]
