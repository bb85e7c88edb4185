"""The examples of docs/sae.md run, on a tiny model and SAE that lie where the page says."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from caft import Direction
from caft.models.adapters import add_adapter
from caft.models.loading import load_model
from sae_files import parts, sparsify
from tiny import save_tiny, shake_adapter

pytestmark = pytest.mark.slow

PAGE = Path(__file__).resolve().parents[2] / "docs" / "sae.md"


def test_the_examples_run_without_importing_nnsight_or_sae_lens(tmp_path):
    model, _ = load_model(save_tiny(tmp_path / "base"), device="cpu")
    shake_adapter(add_adapter(model, 2, 4, seed=0), size=0.3).save_pretrained(tmp_path / "tuned")
    sparsify(tmp_path / "saes", parts(latents=96), "layers.2")
    chat = [{"role": "user", "content": "Reverse a list."}, {"role": "assistant", "content": "items[::-1]"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")

    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    check = "import sys; assert not {'nnsight', 'sae_lens'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", "\n".join([*examples, check])], cwd=tmp_path, check=True)
    assert len(Direction.load(tmp_path / "chosen.safetensors").provenance["latents"]) == 3
