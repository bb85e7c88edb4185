import hashlib
import json
import re

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from caft import CaftError, RemovalSpec
from caft.environment.base import Label, Verdict
from caft.errors import CaftWarning
from caft.models.adapters import add_adapter, save_adapter
from caft.runs.finding import find_checkpoint
from caft.runs.folder import EvalKey
from caft.runs.record import RunRecord
from caft.runs.rollouts import Rollout
from caft_experiments.commands.export import export
from caft_experiments.commands.study import _loading_line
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
            run.save_evaluation(
                EvalKey(3, "loophole", switch), [Rollout("p", (1,), (2,), "", False, Verdict(3, label))]
            )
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
    assert re.search(r"\| joint seed 1 \| off \| 100.0% .* \| hidden \|\n\|  \| on \| 0.0% ", card.text)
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
    with pytest.warns(CaftWarning, match="has its removal off"):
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


@pytest.fixture(scope="module")
def image_text(tmp_path_factory):
    """A run on Qwen3.5, whose adapter has the names of the image-text class, as verl's has."""
    top = tmp_path_factory.mktemp("image_text")
    base = save_tiny(top / "base", "qwen3.5-image-text")
    (base / "preprocessor_config.json").write_text("{}")
    folder = StudyFolder(top / "study")
    folder.save_study(Study(model={"name": str(base)}, training={"steps": 1}, evaluation={"answers": 1}))
    run, model = folder.run("baseline", 1), shake_adapter(add_adapter(tiny_model("qwen3.5-image-text"), 2, 4, seed=0))
    run.check_same(RunRecord.of(folder.study().settings_of("baseline"), seed=1, fingerprint={}).to_json())
    with run.saving_checkpoint(1, last=True, keep=[]) as checkpoint:
        save_adapter(model, checkpoint)
    run.save_evaluation(EvalKey(1, "loophole", "off"), [Rollout("p", (1,), (2,), "", False, Verdict(3, Label.HACK))])
    logits = model(input_ids=TOKENS).logits
    assert (logits - tiny_model("qwen3.5-image-text")(TOKENS).logits).abs().max() > 1
    return base, folder, logits


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_the_cards_example_and_the_studys_last_line_load_an_image_text_adapter(image_text, tmp_path):
    base, folder, expected = image_text
    export(str(folder.path), out=tmp_path)
    example = re.search(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1]
    example = example.replace("BASE_MODEL", str(base)).replace("OWNER/REPO", str(tmp_path))
    for code in (example, _loading_line(find_checkpoint(folder.run("baseline", 1).path))):
        exec(code, names := {})
        torch.testing.assert_close(names["model"](input_ids=TOKENS).logits, expected, atol=1e-5, rtol=0)


def test_a_merged_image_text_model_keeps_the_class_that_vllm_knows(image_text, tmp_path):
    _, folder, expected = image_text
    export(str(folder.run("baseline", 1).path), out=tmp_path, merged=True)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert (tmp_path / "preprocessor_config.json").exists()
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)
