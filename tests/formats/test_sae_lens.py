"""Reading SAEs as the real sae-lens does: those that it writes, and those of other tools that it loads."""

from functools import partial

import huggingface_hub
import pytest
import torch

from caft import Direction
from caft.direction.sae.loading import OpenSae
from caft.errors import CaftError
from sae_files import LATENTS, K, dictionary_learning, gemma_scope, old_saelens, parts, qwen_scope, sparsify
from tiny import WIDTH

pytestmark = pytest.mark.slow

STREAM = 2 * torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(1)) + 0.5


@pytest.fixture(scope="module")
def sae_lens():
    import sae_lens

    return sae_lens


def random_sae(sae_lens, kind, hook_name="blocks.1.hook_resid_post", **options):
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=hook_name)
    config = getattr(sae_lens, f"{kind}Config")(**{"d_in": WIDTH, "d_sae": LATENTS, "metadata": metadata} | options)
    sae = getattr(sae_lens, kind)(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in sae.parameters():
        weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return sae


@torch.no_grad()
def assert_same(path, theirs):
    """The latents agree, and so does what each of them adds to the stream."""
    ours = OpenSae(path, None)
    encode = ours.encoder()
    latents = theirs.encode(STREAM)
    assert ours.block == 1 and 0 < latents.count_nonzero() < latents.numel()
    torch.testing.assert_close(encode(STREAM), latents, rtol=0, atol=1e-5)

    decoded = theirs.decode(latents)
    bias = theirs.decode(0 * theirs.encode(STREAM))
    torch.testing.assert_close(latents @ ours.decoder * encode.scale(STREAM), decoded - bias, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"d_sae": WIDTH},
        {"apply_b_dec_to_input": False},
        {"normalize_activations": "layer_norm"},
        {"normalize_activations": "constant_norm_rescale"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("StandardSAE", {}),
        ("GatedSAE", {}),
        ("JumpReLUSAE", {}),
        ("TopKSAE", {"k": K}),
        ("TopKSAE", {"k": 30}),
        ("TopKSAE", {"k": K, "rescale_acts_by_decoder_norm": True}),
        ("AbsTopKSAE", {"k": K}),
    ],
    ids=str,
)
def test_what_sae_lens_writes(sae_lens, kind, own, options, tmp_path):
    sae = random_sae(sae_lens, kind, **own, **options)
    sae.save_model(tmp_path)
    assert_same(tmp_path, sae)
    assert Direction.from_sae(tmp_path, [3]).cosine(Direction({1: sae.W_dec[3]})) == {1: pytest.approx(1, abs=2e-7)}


@pytest.mark.parametrize("kind", ["StandardTrainingSAE", "GatedTrainingSAE", "JumpReLUTrainingSAE"])
def test_a_checkpoint_of_its_training(sae_lens, kind, tmp_path):
    sae = random_sae(sae_lens, kind)
    if hasattr(sae, "threshold"):
        sae.threshold.abs_()  # Below 0, sae-lens's training and inference classes disagree.
    sae.save_model(tmp_path)
    assert_same(tmp_path, sae_lens.TrainingSAE.load_from_disk(tmp_path))


def test_batch_top_k_is_encoded_once_it_is_saved_for_inference(sae_lens, tmp_path):
    sae = random_sae(sae_lens, "BatchTopKTrainingSAE", k=5.5)
    sae.topk_threshold.fill_(0.5)
    sae.save_model(tmp_path / "training")
    with pytest.raises(CaftError, match=r"batchtopk.*save_inference_model"):
        OpenSae(tmp_path / "training", None).encoder()
    sae.save_inference_model(tmp_path / "inference")
    assert_same(tmp_path / "inference", sae_lens.SAE.load_from_disk(tmp_path / "inference"))


@pytest.mark.parametrize("hook_name", ["blocks.2.hook_resid_pre", "blocks.1.hook_resid_post", "model.layers.1"])
def test_the_block_comes_from_the_metadata(sae_lens, hook_name, tmp_path):
    random_sae(sae_lens, "StandardSAE", hook_name).save_model(tmp_path)
    assert Direction.from_sae(tmp_path, [3]).blocks == [1]


def test_what_is_refused(sae_lens, tmp_path):
    random_sae(sae_lens, "Transcoder", d_out=WIDTH, apply_b_dec_to_input=False).save_model(tmp_path / "transcoder")
    with pytest.raises(CaftError, match="it is a transcoder"):
        Direction.from_sae(tmp_path / "transcoder", [3])
    random_sae(sae_lens, "MatchingPursuitSAE").save_model(tmp_path / "pursuit")
    assert Direction.from_sae(tmp_path / "pursuit", [3]).blocks == [1]
    with pytest.raises(CaftError, match="its architecture is matching_pursuit"):
        OpenSae(tmp_path / "pursuit", None).encoder()


@pytest.mark.parametrize("changes", [{}, {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": K}}])
def test_its_own_layout_from_before_version_6(sae_lens, changes, tmp_path):
    old_saelens(tmp_path, parts(), **changes)
    assert_same(tmp_path, sae_lens.SAE.load_from_disk(tmp_path))


@pytest.mark.parametrize("signed", [False, True])
def test_sparsify(sae_lens, signed, tmp_path):
    folder = sparsify(tmp_path, parts(), signed=signed).parent
    loader = sae_lens.loading.pretrained_sae_loaders.sparsify_disk_loader
    assert_same(folder, sae_lens.SAE.load_from_disk(folder, dtype="float32", converter=loader))


DICTIONARY_CLASSES = [
    "AutoEncoder",
    "GatedAutoEncoder",
    "AutoEncoderTopK",
    "BatchTopKSAE",
    "MatryoshkaBatchTopKSAE",
    "JumpReluAutoEncoder",
]


@pytest.mark.parametrize(
    ("loader", "repository", "build"),
    [
        ("gemma_2", "google/gemma-scope-2b-pt-res", partial(gemma_scope, folder="layer_1/width_16k/average_l0_71")),
        ("qwen_scope", f"Qwen/SAE-Res-Qwen3-1.7B-Base-W32K-L0_{K}", partial(qwen_scope, folder=".")),
        *[("dictionary_learning_1", "a/b", partial(dictionary_learning, kind=kind)) for kind in DICTIONARY_CLASSES],
    ],
    ids=["Gemma Scope", "Qwen-Scope", *DICTIONARY_CLASSES],
)
def test_what_it_loads_only_from_the_hub(sae_lens, loader, repository, build, tmp_path, monkeypatch):
    """The files are put in a hub cache, which is all that the client reads when it is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / f"models--{repository.replace('/', '--')}", "0" * 40
    file = build(cached / "snapshots" / commit, parts())
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)

    load = sae_lens.loading.pretrained_sae_loaders.NAMED_PRETRAINED_SAE_LOADERS[loader]
    name = (file if loader == "qwen_scope" else file.parent).relative_to(cached / "snapshots" / commit)

    def converter(*_, **__):
        return load(repository, str(name), "cpu", False, {"d_in": WIDTH, "d_sae": LATENTS})[:2]

    theirs = sae_lens.SAE.load_from_disk(file.parent, converter=converter)
    assert theirs.cfg.metadata.hook_name == "blocks.1.hook_resid_post"
    assert_same(file, theirs)
