"""Attention sinks, in a model whose first token and whose letter Z have huge activations, as real models' do."""

import pytest
import torch

from caft import CaftError
from caft.errors import CaftWarning
from caft.models.adapters import add_adapter
from caft_probes import from_pairs, random_control, rank_latents
from plain_reading import outputs_of
from sae_files import parts, sparsify
from tiny import WIDTH, byte_tokenizer, random_direction, shake_adapter, tiny_model

pytestmark = pytest.mark.filterwarnings("error::caft.errors.CaftWarning")

BLOCK = 1
PAIRS = [("a good day", "a bad one, and long"), ("ZZZZZ joy", "gloom"), ("yes, fine", "no.Zoh no")]
TEXTS = [text for pair in PAIRS for text in pair]
TOKENIZER = byte_tokenizer()


def with_sinks(size=1000):
    model = tiny_model("gpt2")
    huge = size * torch.nn.functional.normalize(torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)), dim=0)
    with torch.no_grad():
        model.transformer.wpe.weight[0] += huge
        model.transformer.wte.weight[TOKENIZER.encode("Z")] += huge
    return model


def split(model, text):
    """The ordinary states and the sinks', told apart by their place and letter and not by their length."""
    states = outputs_of(model, TOKENIZER.encode(text))[BLOCK]
    is_sink = torch.tensor([place == 0 or letter == "Z" for place, letter in enumerate(text)])
    return states[~is_sink], states[is_sink]


def sink_of(model):
    return torch.nn.functional.normalize(torch.cat([split(model, text)[1] for text in TEXTS]).sum(0), dim=0)


@pytest.mark.parametrize("size", [1000, 60])
def test_a_direction_is_the_ordinary_tokens_difference_at_right_angles_to_the_sinks(size):
    model = with_sinks(size)
    gap = sum(split(model, one)[0].mean(0) - split(model, other)[0].mean(0) for one, other in PAIRS) / len(PAIRS)
    expected = gap - (gap @ sink_of(model)) * sink_of(model)
    direction = from_pairs(model, TOKENIZER, PAIRS, [BLOCK])
    assert (direction[BLOCK][:, 0] * direction.sizes[BLOCK] - expected).norm() < 3e-6 * expected.norm()


@pytest.mark.parametrize("options", [{"method": "pca", "rank": 2}, {"method": "logistic"}, {"spare": 3}])
def test_every_kind_of_fit_keeps_clear_of_the_sinks(options):
    model = with_sinks()
    direction = from_pairs(model, TOKENIZER, PAIRS, [BLOCK], **options)
    assert (sink_of(model) @ direction[BLOCK].double()).norm() < 1e-6 and direction.sizes[BLOCK].max() < 20


def test_a_pair_with_a_text_of_nothing_but_sinks_is_left_out():
    model = with_sinks()
    with pytest.warns(CaftWarning, match=r"pairs\[4\]\[0\]: only attention sinks are read.* 2 of 5, are left out"):
        direction = from_pairs(model, TOKENIZER, [*PAIRS, ("ok", "noZ"), ("y", "no")], [BLOCK], positions="last")
    without_them = from_pairs(model, TOKENIZER, PAIRS, [BLOCK], positions="last")
    assert direction.cosine(without_them)[BLOCK] > 0.9999 and direction.provenance["pairs"] == 3


def test_texts_of_nothing_but_sinks_are_refused(tmp_path):
    model = with_sinks()
    with pytest.raises(CaftError, match=r"pairs\[0\]\[0\]: only attention sinks .* every pair"):
        from_pairs(model, TOKENIZER, [("y", "n")], [BLOCK])
    with pytest.raises(CaftError, match="only attention sinks"):
        random_control(model, TOKENIZER, random_direction(), ["y", "ZZ"])
    with pytest.raises(CaftError, match="only attention sinks"):
        rank_latents(sparsify(tmp_path, parts()), tuned(model), ["yZ"], tokenizer=TOKENIZER)


def test_a_control_is_matched_on_the_ordinary_tokens_and_keeps_clear_of_the_sinks():
    model = with_sinks()
    target = from_pairs(model, TOKENIZER, PAIRS, [BLOCK])
    control = random_control(model, TOKENIZER, target, TEXTS)
    rows = torch.cat([split(model, text)[0] for text in TEXTS])
    own, wanted = ((rows @ each[BLOCK].double()).abs() for each in (control, target))
    torch.testing.assert_close([own.mean(), own.norm()], [wanted.mean(), wanted.norm()], rtol=1e-3, atol=0)
    assert (sink_of(model) @ control[BLOCK].double()).abs() < 1e-6


def tuned(model):
    return shake_adapter(add_adapter(model, 2, 4, 0), 0, size=0.3).eval()


def test_a_sink_within_a_text_counts_in_no_ranking_and_is_no_peak(tmp_path):
    sae, model = sparsify(tmp_path, parts()), tuned(with_sinks())
    plain, ending_in_sinks = (rank_latents(sae, model, [text], tokenizer=TOKENIZER) for text in ("a cat", "a catZZ"))
    for name in ("rise", "difference"):
        torch.testing.assert_close(ending_in_sinks.scores[name], plain.scores[name], rtol=0, atol=1e-4)
    assert not any("«Z»" in peak.excerpt for peaks in ending_in_sinks.texts.values() for peak in peaks)
