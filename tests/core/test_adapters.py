import pytest
import safetensors.torch
import torch

import caft
from caft import CaftError, RemovalSpec
from caft.errors import CaftWarning
from caft.models.adapters import WEIGHTS, add_adapter, load_adapter, save_adapter
from tiny import ARCHITECTURES, random_direction, save_tiny, shake_adapter, tiny_model

TOKENS = torch.arange(20, 28)[None]


def saved(architecture, folder):
    model = shake_adapter(add_adapter(tiny_model(architecture), 4, 8, seed=0)).eval()
    save_adapter(model, folder)
    return model


def logits(model):
    return model(input_ids=TOKENS).logits


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plain_peft_and_we_load_what_we_save(architecture, tmp_path):
    from peft import PeftModel

    expected = logits(saved(architecture, tmp_path))
    assert (expected - logits(tiny_model(architecture))).abs().max() > 0.01
    assert logits(PeftModel.from_pretrained(tiny_model(architecture), tmp_path).eval()).equal(expected)
    assert logits(load_adapter(tiny_model(architecture), tmp_path)).equal(expected)


@pytest.mark.parametrize("text", ["qwen3.5", "gemma3"])
@pytest.mark.parametrize("to_text", [True, False])
def test_adapters_cross_between_the_text_and_image_text_classes(text, to_text, tmp_path):
    models = [tiny_model(f"{text}-image-text"), tiny_model(text)]
    models[1].model.load_state_dict(models[0].model.language_model.state_dict())
    models[1].lm_head.load_state_dict(models[0].lm_head.state_dict())
    source, destination = models if to_text else models[::-1]
    plain = logits(destination)
    source = shake_adapter(add_adapter(source, 4, 8, seed=0)).eval()
    source.save_pretrained(tmp_path)
    found = logits(load_adapter(destination, tmp_path))
    torch.testing.assert_close(found, logits(source))
    assert (found - plain).abs().max() > 0.01


def test_an_adapter_of_all_linear_layers_loses_only_its_image_part(tmp_path):
    import peft

    peft.get_peft_model(tiny_model("qwen3.5-image-text"), peft.LoraConfig(target_modules="all-linear")).save_pretrained(
        tmp_path
    )
    with pytest.warns(CaftWarning, match="image encoder"):
        load_adapter(tiny_model("qwen3.5"), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {key.replace("layers", "stages"): t for key, t in tensors.items()}, "would load nothing"),
        (lambda tensors: {}, "would load nothing"),
        (lambda tensors: {key.replace("layers.3", "layers.9"): t for key, t in tensors.items()}, "this model lacks"),
        (lambda tensors: dict(list(tensors.items())[1:]), "lacks 1 tensors"),
        (lambda tensors: {key: t.repeat(2, 2) for key, t in tensors.items()}, "another model's"),
    ],
)
def test_an_adapter_that_does_not_land_whole_is_refused(change, message, tmp_path):
    saved("qwen3", tmp_path)
    (tmp_path / WEIGHTS).write_bytes(safetensors.torch.save(change(safetensors.torch.load_file(tmp_path / WEIGHTS))))
    with pytest.raises(CaftError, match=message):
        load_adapter(tiny_model(), tmp_path)


def test_loading_a_checkpoint_warns_that_its_removal_is_off(tmp_path):
    expected = logits(saved("qwen3", tmp_path))
    RemovalSpec(random_direction()).save(tmp_path)
    with pytest.warns(CaftWarning, match="trained with a removal, which is now off"):
        model, _ = caft.load_model(save_tiny(tmp_path / "base"), adapter=tmp_path, device="cpu")
    assert logits(model).equal(expected)
