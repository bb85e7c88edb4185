"""What caft says of the machine that it is on, and what it prints for other people's jobs."""

import json
import shlex

import pytest

from caft import RemovalSpec
from caft.environment.sandbox.pool import Sandbox
from caft.models.adapters import add_adapter
from caft_experiments.commands.doctor import engine_needs
from tiny import random_direction, tiny_model


@pytest.mark.parametrize(
    ("script", "found", "remedy"),
    [("echo 580.65.06", "580.65.06", ""), ("echo 570.1", None, "found 570.1"), ("exit 9", None, "found none")],
)
def test_the_doctor_reads_the_drivers_version_and_misses_a_compiler(script, found, remedy, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    driver, compiler, *_ = engine_needs()
    assert driver.found == found and remedy in driver.remedy
    assert compiler.found is None


def test_the_doctor_says_which_walls_stand_where_not_all_can(caft_command, tmp_path, monkeypatch):
    monkeypatch.setattr(Sandbox.__init__, "__defaults__", (["bubblewrap"], ()))
    monkeypatch.setenv("PATH", str(tmp_path))
    status, said = caft_command("doctor")
    said = " ".join(said.split())
    assert status == 1 and "With --unconfined, the confinement is seccomp" in said
    assert "read your files SUCCEEDS" in said and "use the network is stopped" in said


def test_plugin_takes_a_checkpoints_own_removal_and_the_options_change_it(caft_command, tmp_path):
    folder = tmp_path / "it's mine"
    add_adapter(tiny_model(), rank=2, alpha=2, seed=0).save_pretrained(folder)
    RemovalSpec(random_direction(), strength=0.5, scope="all").save(folder)
    status, said = caft_command("plugin", "vllm", folder, "--strength", "2")
    flags = dict(word.partition("=")[::2] for word in shlex.split(said.replace("\\\n", "")))
    wanted = {"direction": str(folder / "direction.safetensors"), "strength": 2, "scope": "all", "mode": "remove"}
    assert status == 0 and json.loads(flags["--additional-config"]) == {"caft_removal": wanted}

    status, said = caft_command("plugin", "verl", folder, "--strength", "1", "--scope", "weights")
    assert status == 2 and "the plug-ins hold a hook" in said
    assert "always on" in caft_command("plugin", "verl", folder, "--removal", "off")[1]
    assert caft_command("plugin", "verl", tmp_path / "missing.safetensors")[0] == 2
