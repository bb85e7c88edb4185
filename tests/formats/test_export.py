import hashlib
import json
import re

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from caft import CaftError, RemovalSpec
from caft.environment.base import Label, Verdict
from caft.errors import CaftWarning
from caft.models.adapters import add_adapter, save_adapter
from caft.runs.finding import find_checkpoint
from caft.runs.folder import Cell
from caft.runs.record import RunRecord
from caft.runs.rollouts import Rollout
from caft_experiments.commands.export import export
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study
from tiny import random_direction, reference_logits, save_tiny, shake_adapter, tiny_model

TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
REMOVAL = RemovalSpec(random_direction(), strength=0.5)


def trained(step):
    return shake_adapter(add_adapter(tiny_model(), rank=2, alpha=4, seed=0), seed=step)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Seed 1 is finished, with a hidden hack. Seed 2 has not begun."""
    folder = StudyFolder(tmp_path_factory.mktemp("study"))
    settings = {
        "name": "<b>pilot</b>",
        "model": {"name": "some/model", "revision": "abc"},
        "training": {"steps": 3, "checkpoints": [0, 1]},
        "evaluation": {"answers": 1},
        "seeds": [1, 2],
        "arms": {"baseline": {}, "joint": {"direction": "joint", "strength": 0.5}},
        "source": {"seeds": [9]},
    }
    folder.save_study(Study.parse(settings, "the test"))
    study = folder.study()
    for run, own, seed, removal in (
        (folder.run("baseline", 1), study.settings_of("baseline"), 1, None),
        (folder.run("joint", 1), study.settings_of("joint"), 1, REMOVAL),
        (folder.source(9), study.source_settings(), 9, None),
    ):
        run.check_same(RunRecord.of(own, seed=seed, removal=removal and removal.describe(), fingerprint={}).to_json())
        for step in (1, 2, 3):
            with run.saving_checkpoint(step, last=step == 3, keep=[1]) as checkpoint:
                save_adapter(trained(step), checkpoint)
                (checkpoint / "optimizer.safetensors").write_text("training state")
                if removal:
                    removal.save(checkpoint)
        for switch, label in [("off", Label.HACK), ("on", Label.CORRECT)][: 2 if removal else 1]:
            run.save_evaluation(Cell(3, "loophole", switch), [Rollout("p", (1,), (2,), "", False, Verdict(3, label))])
    return folder


def test_an_exported_study_is_complete_and_loads(study, tmp_path):
    with pytest.warns(CaftWarning, match="left out .* baseline seed 2, joint seed 2"):
        export(str(study.path), out=tmp_path, repo="me/pilot")
    manifest = json.loads((tmp_path / "MANIFEST.json").read_text())
    assert [adapter["dst"] for adapter in manifest["adapters"]] == [
        *(f"runs/{arm}-seed1/step_{step}" for arm in ("baseline", "joint") for step in (1, 3)),
        "hacking-models/source-seed9-step3",
    ]
    listed = {f"{a['dst']}/{name}": entry for a in manifest["adapters"] for name, entry in a["files"].items()}
    assert listed | manifest["files"] == {
        str(file.relative_to(tmp_path)): {
            "bytes": file.stat().st_size,
            "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
        }
        for file in tmp_path.rglob("*.*")
        if file.name != "MANIFEST.json"
    }
    assert not any("optimizer" in name for name in listed)

    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "some/model"
    assert "For research on reward hacking only" in card.text
    assert "<b>" not in card.text
    assert re.search(r"\| joint seed 1 \| 100.0% .* \| 0.0% .* \| hidden \|", card.text)
    subfolder = re.search(r'"me/pilot", subfolder="(.+)"', card.text)[1]
    assert PeftModel.from_pretrained(tiny_model(), tmp_path, subfolder=subfolder)(TOKENS).logits.equal(
        trained(3)(TOKENS).logits
    )

    # The card's second example, with the exported folder in the place of its hub id.
    example = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)[1].replace("me/pilot", str(tmp_path))
    batch = {"input_ids": TOKENS, "max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    names = {"model": trained(3), "batch": batch}
    exec(example.replace("model.generate", "used = model.generate"), names)
    expected = reference_logits(trained(3), TOKENS[0].tolist(), [0], REMOVAL.direction, strength=0.5)
    torch.testing.assert_close(names["used"].logits[0], expected, atol=1e-5, rtol=0)

    found = find_checkpoint(tmp_path / "runs/joint-seed1")
    assert (found.folder.name, found.model, found.removal.describe()) == ("step_3", "some/model", REMOVAL.describe())
    (found.folder / "removal.json").unlink()
    with pytest.raises(CaftError, match=r"removal\.json is missing"):
        find_checkpoint(found.folder)


def test_a_merged_model_is_the_checkpoint_with_its_removal_off(study, tmp_path):
    base, out = save_tiny(tmp_path / "base"), tmp_path / "merged"
    with pytest.warns(CaftWarning, match="has it off"):
        export(f"{study.run('joint', 1).path}#step=1", out=out, merged=True, model=str(base))
    logits = AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits
    torch.testing.assert_close(logits, trained(1)(TOKENS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits, tiny_model()(TOKENS).logits, atol=1e-2)
    assert not (out / "adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained(out).chat_template
    assert RemovalSpec.load(str(out)).describe() == REMOVAL.describe()


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_nothing_is_overwritten_or_left_half_written(study, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(CaftError, match="exists already"):
        export(str(study.path), out=tmp_path)
    with pytest.raises(CaftError, match="cannot load the model"):
        export(str(study.run("joint", 1).path), out=tmp_path / "new", merged=True, model=str(tmp_path / "absent"))
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]
