"""The recipes and the notebook run, with a tiny model in place of the one that they name."""

import json
import re
import shlex
from pathlib import Path

import pytest

from caft import RemovalSpec
from caft.models.adapters import add_adapter
from caft.models.loading import load_model
from caft_experiments.cli import main
from manual_pages import examples, text_of
from sae_files import parts, sparsify
from tiny import save_tiny, shake_adapter


@pytest.fixture
def beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tiny(Path("model"))


def test_no_recipe_has_over_five_lines():
    assert 0 < max(len(code.splitlines()) for _, code in examples("recipes.md")) <= 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_the_recipes_run(beside_a_model):
    model, _ = load_model(beside_a_model)
    shake_adapter(add_adapter(model, 2, 4, seed=0), size=0.3).save_pretrained("my-adapter")
    sparsify(Path("saes"), parts(latents=96), "layers.2")
    chats = [[{"role": "user", "content": "How?"}, {"role": "assistant", "content": f"Like {n}."}] for n in range(8)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    left = {}
    for language, code in examples("recipes.md"):
        if language == "sh":
            main(shlex.split(code)[1:])
        elif language == "python":
            exec(code, left)

    for folder in ("tuned", "sft/checkpoint-2", "grpo/checkpoint-2", "plain/checkpoint-2"):
        assert RemovalSpec.load(folder).direction.cosine(left["direction"]) == {2: pytest.approx(1)}
    assert all(weight.any() for name, weight in left["small"].named_parameters() if "lora_B" in name)
    assert left["steered"]["off"] != left["steered"]["on"]
    assert len(left["latents"].provenance["latents"]) == 2 and len(left["scores"].to_pandas()) == 8


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel(beside_a_model):
    import nbclient
    import nbformat

    notebook = nbformat.reads(text_of("tour.ipynb"), as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, timeout=600)

    results = [o.data for cell in notebook.cells for o in cell.get("outputs", ()) if o.output_type == "execute_result"]
    _, heat_map, steered, receipt, tuned = results
    assert "<span" in heat_map["text/html"]
    assert re.search(r"'update': Receipt\(expected=([1-9]\d+), edited=\1\)", receipt["text/plain"])
    assert all({"off", "on"} <= {*re.findall(r"\w+", texts["text/plain"])} for texts in (steered, tuned))
