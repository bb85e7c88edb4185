"""The examples of docs/directions.md that need no source run, on a tiny model and files that lie where it says."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from caft import Direction
from caft.models.adapters import add_adapter
from caft.models.loading import load_model
from caft_experiments.cli import main
from manual_pages import examples_in
from sae_files import parts, sparsify
from tiny import save_tiny, shake_adapter

CHECKS = """
import sys
assert not {"nnsight", "sae_lens"} & set(sys.modules)
assert "".join(projection.tokens) == "How was it?\\n>I love this film."
assert control.blocks == [2, 3] and not control.provenance["warnings"]
assert len(chosen.provenance["latents"]) == 3
"""


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    save_tiny(tmp_path / "model")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_python_examples_run_without_importing_nnsight_or_sae_lens():
    model, _ = load_model("model", device="cpu")
    rows = torch.randn(model.config.num_hidden_layers + 1, model.config.hidden_size, generator=torch.manual_seed(0))
    torch.save(rows, "evil_response_avg_diff.pt")
    np.save("means.npy", rows[1:].numpy())
    shake_adapter(add_adapter(model, 2, 4, seed=0), size=0.3).save_pretrained("my-adapter")
    sparsify(Path("saes"), parts(latents=96), "layers.2")

    subprocess.run([sys.executable, "-c", "".join(examples_in("directions.md", "python")) + CHECKS], check=True)


def test_the_commands_on_pairs_run():
    Path("pairs.jsonl").write_text(*examples_in("directions.md", "json"), encoding="utf-8")
    for line in "".join(examples_in("directions.md", "sh")).splitlines():
        if "pairs.jsonl" in line:
            main(shlex.split(line)[1:])
    methods = {file.stem: Direction.load(file).provenance["method"] for file in Path().glob("*.safetensors")}
    assert methods == {"mood": "mean-diff", "control": "random"}
