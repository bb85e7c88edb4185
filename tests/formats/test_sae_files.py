"""`Direction.from_sae` on files built to each format's layout. test_sae_lens.py holds the encoders against sae-lens."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from caft import Direction
from caft.direction.sae.loading import OpenSae
from caft.errors import CaftError
from sae_files import (
    LATENTS,
    dictionary_learning,
    gemma_scope,
    gemma_scope_2,
    old_saelens,
    parts,
    qwen_scope,
    sparsify,
    write,
)
from tiny import WIDTH

pytestmark = pytest.mark.filterwarnings("error::caft.errors.CaftWarning")

OF_BLOCK_1 = {
    "SAELens": old_saelens,
    "SAELens of a module": partial(old_saelens, hook_name="model.language_model.layers.1"),
    "sparsify": sparsify,
    "sparsify of GPT-2": partial(sparsify, folder="h.1"),
    "sparsify with seeds": partial(sparsify, folder="layers.1/seed0"),
    "Gemma Scope": gemma_scope,
    "Gemma Scope 2": gemma_scope_2,
    "Gemma Scope 2, moved": partial(gemma_scope_2, folder="mine"),
    "Gemma Scope 2, no config": partial(gemma_scope_2, site=None),
    "dictionary_learning": dictionary_learning,
    "dictionary_learning's matrices": partial(dictionary_learning, kind="JumpReluAutoEncoder"),
    "dictionary_learning of an input": partial(dictionary_learning, layer=2, submodule_name=None, io="in"),
    "Qwen-Scope": qwen_scope,
}


@pytest.mark.parametrize("latents", [LATENTS, WIDTH], ids=["wide", "square"])
@pytest.mark.parametrize("build", OF_BLOCK_1.values(), ids=OF_BLOCK_1)
def test_a_latent_is_its_decoder_vector_at_the_right_block(build, latents, tmp_path):
    p = parts(latents)
    file = build(tmp_path, p)
    for direction in (Direction.from_sae(file, [3]), Direction.from_sae(str(file.parent), [3], block=1)):
        assert direction.blocks == [1]
        torch.testing.assert_close(direction[1][:, 0] * direction.sizes[1], p["decoder"][3], rtol=0, atol=2e-7)
    with pytest.raises(CaftError, match="reads the output of block 1, but block=2 was given"):
        Direction.from_sae(file, [3], block=2)


def test_several_latents_give_their_span_and_their_ids_are_saved(tmp_path):
    p = parts()
    Direction.from_sae(sparsify(tmp_path, p), np.array([40, 3, 7])).save(tmp_path / "q.safetensors")
    direction = Direction.load(tmp_path / "q.safetensors")
    rows = p["decoder"][[40, 3, 7]]
    assert direction[1].shape == (WIDTH, 3)
    torch.testing.assert_close(rows @ direction[1] @ direction[1].T, rows, rtol=0, atol=5e-7)
    assert direction.provenance["latents"] == [40, 3, 7]
    assert (direction.provenance["method"], direction.provenance["layout"]) == ("sae", "sparsify")


def test_the_hubs_cache_and_the_working_folder_keep_their_names(tmp_path, monkeypatch):
    folder = "models--google--gemma-scope-9b-it-res/snapshots/abc/layer_9/width_16k/average_l0_47"
    file = gemma_scope(tmp_path, parts(), folder)
    file.symlink_to(file.rename(tmp_path / "blob"))
    monkeypatch.chdir(file.parent)
    assert Direction.from_sae(".", [3]).blocks == Direction.from_sae("params.npz", [3]).blocks == [9]


def test_the_block_picks_among_qwen_scopes_files(tmp_path):
    qwen_scope(tmp_path, parts(), block=1)
    folder = qwen_scope(tmp_path, parts(), block=11).parent
    assert Direction.from_sae(folder, [3], block=11).blocks == [11]
    with pytest.raises(CaftError, match="holds 2 SAEs"):
        Direction.from_sae(folder, [3])


@pytest.mark.parametrize(
    "build",
    [
        partial(old_saelens, hook_point=None),
        partial(sparsify, folder="mine"),
        partial(gemma_scope, folder="mine"),
        partial(dictionary_learning, layer=None),
    ],
)
def test_a_block_that_no_file_tells_must_be_given(build, tmp_path):
    file = build(tmp_path, parts())
    with pytest.raises(CaftError, match="give `block`"):
        Direction.from_sae(file, [3])
    assert Direction.from_sae(file, [3], block=0).blocks == [0]


def test_gemma_scope_out_of_its_repository_may_be_an_mlps(tmp_path):
    file = gemma_scope(tmp_path, parts(), "layer_5/width_16k/average_l0_71")
    with pytest.raises(CaftError, match="does not say whether it reads the residual stream"):
        Direction.from_sae(file, [3])
    assert Direction.from_sae(file, [3], block=5).blocks == [5]


@pytest.mark.parametrize("folder", ["mlp_out_layer1", "attn_out_layer1", "embed"])
def test_a_folder_tells_dictionary_learnings_site_where_its_config_does_not(folder, tmp_path):
    with pytest.raises(CaftError, match=f"it reads {folder}, and caft needs"):
        Direction.from_sae(dictionary_learning(tmp_path / folder, parts(), submodule_name=None), [3], block=1)
    for other in ("resid_out_layer1", "mlp_project"):
        file = dictionary_learning(tmp_path / other, parts(), submodule_name=None)
        assert Direction.from_sae(file, [3]).blocks == [1]


@pytest.mark.parametrize("folder", ["mine", "SAE-Res-another-L0_9"])
def test_qwen_scopes_config_gives_its_k(folder, tmp_path):
    file = qwen_scope(tmp_path, parts(), folder)
    file.with_name("config.json").write_text('{"model_type": "topk_sae", "k": 4}')
    stream = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(1))
    assert OpenSae(file, None).encoder()(stream).count_nonzero(dim=1).tolist() == [4] * 20


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(old_saelens, hook_point="blocks.1.hook_mlp_out"), "reads blocks.1.hook_mlp_out"),
        (partial(old_saelens, hook_point="blocks.1.attn.hook_z"), "reads blocks.1.attn.hook_z"),
        (partial(old_saelens, hook_point="blocks.1.hook_resid_mid"), "reads blocks.1.hook_resid_mid"),
        (partial(old_saelens, hook_point="blocks.0.hook_resid_pre"), "reads the input of block 0"),
        (partial(old_saelens, normalize_activations="covariance_whitening"), "whitened space"),
        (partial(sparsify, folder="layers.1.mlp"), "reads layers.1.mlp"),
        (partial(sparsify, folder="layers.1.self_attn/seed1"), "reads layers.1.self_attn"),
        (partial(sparsify, folder="embed_tokens"), "reads embed_tokens"),
        (partial(sparsify, transcode=True), "transcoder"),
        (partial(sparsify, k="many"), "cfg.json: k: "),
        (partial(gemma_scope, folder="gemma-scope-2b-pt-mlp-canonical/layer_1/width_16k/canonical"), "'mlp'"),
        (partial(gemma_scope, folder="gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6"), "'embedding'"),
        (partial(gemma_scope_2, site="model.layers.1.self_attn.o_proj.input"), "reads model.layers.1.self_attn"),
        (partial(gemma_scope_2, folder="mlp_out_all/layer_1_width_16k_l0_small", site=None), "'mlp_out'"),
        (partial(gemma_scope_2, hf_hook_point_out="model.layers.2.output"), "transcoder"),
        (partial(dictionary_learning, submodule_name="mlp_out_layer_1"), "reads mlp_out_layer_1"),
        (partial(dictionary_learning, io="in_and_out"), "transcoder"),
    ],
)
def test_what_is_no_sae_of_a_blocks_output_is_refused_even_with_a_block(build, message, tmp_path):
    with pytest.raises(CaftError, match=message):
        Direction.from_sae(build(tmp_path, parts()), [3], block=1)


@pytest.mark.parametrize("table", ["trainer", "buffer"])
def test_a_config_whose_table_is_no_object_is_refused_since_it_may_hide_the_site(table, tmp_path):
    file = dictionary_learning(tmp_path, parts())
    file.with_name("config.json").write_text(f'{{"{table}": "mlp_out"}}')
    with pytest.raises(CaftError, match=f"{table}: expected an object"):
        Direction.from_sae(file, [3], block=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(old_saelens, normalize_activations="expected_average_only_in"), "expected_average_only_in"),
        (partial(old_saelens, activation_fn_str="tanh-relu"), "tanh-relu"),
        (partial(old_saelens, model_from_pretrained_kwargs={"center_writing_weights": True}), "center_writing_weights"),
        (partial(old_saelens, extra={"scaling_factor": torch.full([LATENTS], 2.0)}), "scaling_factor"),
        (partial(old_saelens, k=6), "a k, but no architecture"),
        (partial(sparsify, activation="groupmax"), "groupmax"),
        (partial(gemma_scope_2, architecture="matryoshka"), "matryoshka"),
        (partial(dictionary_learning, dict_class="MyOwn"), "MyOwn"),
        (partial(dictionary_learning, threshold=-1.0), "before its threshold was set"),
        (partial(qwen_scope, folder="mine"), "nothing gives its k"),
    ],
)
def test_an_encoder_that_cannot_be_computed_is_refused_by_name_but_gives_directions(build, message, tmp_path):
    file = build(tmp_path, parts())
    assert Direction.from_sae(file, [3]).blocks == [1]
    with pytest.raises(CaftError, match=f"cannot compute the latents of .*{message}"):
        OpenSae(file, None).encoder()


def test_the_encoders_that_sae_lens_cannot_load_from_disk_follow_their_formulas(tmp_path):
    p = parts()
    stream = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(1))
    values = stream @ p["encoder"].T + p["b_enc"]
    for file, floor in [
        (gemma_scope_2(tmp_path, p), p["threshold"]),
        (dictionary_learning(tmp_path, p, "AutoEncoderNew"), 0),
    ]:
        torch.testing.assert_close(OpenSae(file, None).encoder()(stream), values.where(values > floor, 0))


@pytest.mark.parametrize(
    ("latents", "message"),
    [
        ([], "at least one latent"),
        (3, "must be a list"),
        ([3, 3], "latent 3 is given more than once"),
        ([-1], "counted from 0, not -1"),
        ([1.5], "whole number"),
        (torch.tensor([True, False]), "whole number"),
        ([LATENTS], f"no latent {LATENTS}, only 0 to {LATENTS - 1}"),
        (range(WIDTH + 1), "too many"),
        ([5], r"latents \[5\].*length 0"),
    ],
)
def test_bad_latents_are_refused(latents, message, tmp_path):
    p = parts()
    p["decoder"][5] = 0
    with pytest.raises(CaftError, match=message):
        Direction.from_sae(sparsify(tmp_path, p), latents)


@pytest.mark.parametrize("build", [sparsify, gemma_scope, qwen_scope])
def test_a_damaged_file_is_named(build, tmp_path):
    file = build(tmp_path, parts())
    for content, message in [
        (file.read_bytes()[:500], "damaged"),
        (b"", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        file.write_bytes(content)
        with pytest.raises(CaftError, match=f"{file.name}: .*{message}"):
            Direction.from_sae(file, [3])


def test_a_wrong_path_or_layout_is_named(tmp_path):
    p = parts()
    for path, message in [
        (tmp_path / "absent", "no such file or folder"),
        (tmp_path, "give the folder of one SAE"),
        (write(tmp_path / "a/mine.pt", p), "told by the name of its weights file"),
        (write(tmp_path / "b/layer1.sae.pt", p), "no tensor 'W_dec'"),
        (write(tmp_path / "c/layer1.sae.pt", p | {"W_dec": p["decoder"]}), r"W_dec has shape \[48, 32\]"),
    ]:
        with pytest.raises(CaftError, match=message):
            Direction.from_sae(path, [3])


def test_no_code_is_unpickled(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"decoder.weight": MakesAFolder()}, tmp_path / "ae.pt")
    np.savez(tmp_path / "params.npz", W_dec=np.array([MakesAFolder()]))
    for name in ("ae.pt", "params.npz"):
        with pytest.raises(CaftError, match="never unpickled"):
            Direction.from_sae(tmp_path / name, [3], block=1)
    assert not (tmp_path / "ran").exists()
