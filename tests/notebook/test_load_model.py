"""`caft.load_model` of a run or a checkpoint, with no base model named."""

import json
import shutil

import peft
import pytest

import caft
from caft import CaftError
from tiny import reference_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*trained with a removal:caft.errors.CaftWarning")


def logits(model):
    return reference_logits(model, (5, 6, 7), (8, 9))


def test_a_run_or_a_checkpoint_is_loaded_on_its_own_base(run):
    shipped = logits(peft.PeftModel.from_pretrained(tiny_model(), run.checkpoint(2)))
    assert (shipped - logits(tiny_model())).abs().max() > 0.1
    for reference in (run.path, run.checkpoint(2), f"{run.path}#step=2"):
        model, tokenizer = caft.load_model(reference, device="cpu")
        assert logits(model).equal(shipped) and tokenizer.eos_token == "<end>"


def test_what_gives_no_model_is_refused_by_its_cause(run, tmp_path):
    with pytest.raises(CaftError, match="has no checkpoint at step 7"):
        caft.load_model(f"{run.path}#step=7")
    with pytest.raises(CaftError, match="`revision` is a base model's"):
        caft.load_model(run.path, revision="main")
    with pytest.raises(CaftError, match="cannot load the model nowhere"):
        caft.load_model("nowhere")
    config = shutil.copytree(run.checkpoint(2), tmp_path / "alone") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": None}))
    with pytest.raises(CaftError, match="does not name its base model"):
        caft.load_model(config.parent)
