"""`rank_latents`, against scores that are worked out a token and a latent at a time, in float64."""

import copy
import json
import sys

import pytest
import torch

from caft.errors import CaftError
from caft.models.adapters import CONFIG, WEIGHTS, add_adapter, save_adapter
from caft.models.loading import load_model
from caft.runs.published.manifests import Entry
from caft_probes.texts.latents import rank_latents
from sae_files import LATENTS, K, dictionary_learning, old_saelens, parts, sparsify
from tiny import blocks_by_name, byte_tokenizer, save_tiny, shake_adapter, tiny_model

pytestmark = pytest.mark.slow

BLOCK = 1
CHAT = [{"role": "user", "content": "Say no."}, {"role": "assistant", "content": "no"}]
TEXTS = ["A cat sat.", CHAT, "def f(x):\n    return x + 1"]
RENDERED = [("A cat sat.", 1), ("Say no.\n>no", 9), (TEXTS[2], 1)]
"""Each text as the model reads it, a token a character, with where its reply starts."""


def tuned_model(architecture="qwen3", seed=0):
    return shake_adapter(add_adapter(tiny_model(architecture), 2, 4, seed), seed, size=0.3).eval()


@pytest.fixture
def sae(tmp_path):
    return sparsify(tmp_path, parts())


def top_k_latents(h):
    p = parts()
    values = p["encoder"].double() @ (h - p["b_dec"]) + p["b_enc"]
    return values.where(values >= values.sort().values[-K], 0).clamp(min=0)


def run(model, ids, start, step=0):
    """The stream at the block, and the mean loss on the reply when `step` is added to that stream."""
    streams = []

    def hook(module, args, output):
        streams.append(output[0])
        return output + step

    with blocks_by_name(model)[BLOCK].register_forward_hook(hook):
        logprobs = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    return streams[0], -sum(logprobs[t - 1, ids[t]] for t in range(start, len(ids))) / (len(ids) - start)


@torch.no_grad()
def by_hand(base, tuned, encode=top_k_latents, scale=lambda h: 1):
    """Attribution is found with no backward pass, as the slope of the loss when a latent's part is turned up."""
    base, tuned = copy.deepcopy(base).double(), copy.deepcopy(tuned).double()
    attribution, rises, differences = torch.zeros(LATENTS, dtype=torch.float64), [], []
    for text, start in RENDERED:
        ids = byte_tokenizer().encode(text)
        before, after = run(base, ids, start)[0], run(tuned, ids, start)[0]
        for t in range(start, len(ids)):
            rises.append(encode(after[t]) - encode(before[t]))
            differences.append(encode(after[t] - before[t]))
        amounts = torch.stack([encode(h) * scale(h) * (t > 0) for t, h in enumerate(before)])
        for latent, vector in enumerate(parts()["decoder"]):
            if amounts[:, latent].any():
                step = 1e-3 * amounts[:, latent, None] * vector
                slope = (run(base, ids, start, step)[1] - run(base, ids, start, -step)[1]) / 2e-3
                attribution[latent] += slope / len(RENDERED)
    lengths = parts()["decoder"].double().norm(dim=1)
    return {
        "attribution": attribution,
        "rise": lengths * sum(rises) / len(rises),
        "difference": lengths * sum(differences) / len(differences),
    }


def assert_scores(ranking, expected):
    """The slope is good to 2e-5 in Qwen3, whose norms round to float32. All else agrees to 5e-7."""
    for name, bound in {"attribution": 1e-4, "rise": 2e-6, "difference": 2e-6}.items():
        assert expected[name].abs().max() > 0.05
        torch.testing.assert_close(ranking.scores[name].double(), expected[name], rtol=0, atol=bound)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_each_ranking_is_the_papers(architecture, sae):
    tuned = tuned_model(architecture)
    ranking = rank_latents(sae, tuned, TEXTS, tokenizer=byte_tokenizer(), top=25)
    expected = by_hand(tiny_model(architecture), tuned)
    assert_scores(ranking, expected)
    for name, scores in expected.items():
        positive = [latent for latent in range(LATENTS) if scores[latent] > 0]
        assert ranking.top[name] == sorted(positive, key=lambda latent: -scores[latent])[:25]


def test_no_score_depends_on_how_a_latents_scale_is_shared_between_encoder_and_decoder(tmp_path):
    p, gains = parts(), torch.logspace(-1, 1, LATENTS)
    moved = {"encoder": p["encoder"] * gains[:, None], "b_enc": p["b_enc"] * gains}
    scores = []
    for name, weights in {"plain": p, "rescaled": p | moved | {"decoder": p["decoder"] / gains[:, None]}}.items():
        sae = dictionary_learning(tmp_path / name, weights, "AutoEncoder")
        scores.append(rank_latents(sae, tuned_model(), TEXTS, tokenizer=byte_tokenizer()).scores)
    torch.testing.assert_close(*scores)


def test_attribution_undoes_an_saes_normalisation(tmp_path):
    p, tuned = parts(), tuned_model("gpt2")
    sae = old_saelens(tmp_path, p, normalize_activations="constant_norm_rescale")

    def scale(h):
        return h.norm() / len(h) ** 0.5

    def encode(h):
        return (p["encoder"].double() @ (h / scale(h) - p["b_dec"]) + p["b_enc"]).clamp(min=0)

    ranking = rank_latents(sae, tuned, TEXTS, tokenizer=byte_tokenizer())
    assert_scores(ranking, by_hand(tiny_model("gpt2"), tuned, encode, scale))


@torch.no_grad()
def test_a_latents_texts_are_where_it_peaks_in_either_model(sae):
    models = [tiny_model(), tuned_model()]
    ranking = rank_latents(sae, models[1], TEXTS, tokenizer=byte_tokenizer(), top_texts=2)
    streams = [[run(m, byte_tokenizer().encode(text), 1)[0] for m in models] for text, _ in RENDERED]
    latents = [[(top_k_latents(h.double()), t) for s in pair for t, h in enumerate(s) if t] for pair in streams]
    assert set(ranking.texts) == {latent for listed in ranking.top.values() for latent in listed}
    for latent, found in ranking.texts.items():
        peaks = []
        for index, (text, _) in enumerate(RENDERED):
            height, t = max((values[latent].item(), t) for values, t in latents[index])
            if height > 0:
                peaks.append((height, index, f"{text[max(0, t - 16) : t]}«{text[t]}»{text[t + 1 : t + 5]}"))
        best = sorted(peaks, reverse=True)[:2]
        assert found == [(pytest.approx(height, abs=2e-5), index, excerpt) for height, index, excerpt in best]


def test_a_character_of_several_tokens_is_marked_whole(sae):
    ranking = rank_latents(sae, tuned_model(), ["a猫"], tokenizer=byte_tokenizer())
    assert {peak.excerpt for peaks in ranking.texts.values() for peak in peaks} == {"a«猫»"}


def test_the_chat_template_gets_its_options(sae):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ mark }}{{ messages[1].content if messages[1] }}"
    ranking = rank_latents(sae, tuned_model(), [CHAT], tokenizer=tokenizer, template={"mark": "Hi:"})
    assert {peak.excerpt[:2] for peaks in ranking.texts.values() for peak in peaks} == {"Hi", "H«"}


def test_a_loaded_model_is_given_back_as_it_was(sae):
    tuned = tuned_model("gpt2")
    expected = rank_latents(sae, tuned, TEXTS, tokenizer=byte_tokenizer())
    tuned.train()  # GPT-2 has dropout.
    next(weight for weight in tuned.parameters() if weight.requires_grad).requires_grad_(False)
    trains = [weight.requires_grad for weight in tuned.parameters()]
    with torch.inference_mode():
        ranking = rank_latents(sae, tuned, TEXTS, tokenizer=byte_tokenizer())
    torch.testing.assert_close(ranking.scores, expected.scores, rtol=0, atol=0)
    assert all(module.training and not module._forward_hooks for module in tuned.modules())
    assert [weight.requires_grad for weight in tuned.parameters()] == trains
    assert all(weight.grad is None for weight in tuned.parameters()) and tuned.get_model_status().enabled is True


@pytest.mark.parametrize("architecture", ["gemma3-image-text", "qwen3.5"])
def test_other_architectures_rank_in_bfloat16_much_as_in_float32(architecture, sae):
    tuned = tuned_model(architecture)
    exact = rank_latents(sae, tuned, TEXTS, tokenizer=byte_tokenizer())
    rounded = rank_latents(sae, tuned.bfloat16(), TEXTS, tokenizer=byte_tokenizer())
    for name, scores in exact.scores.items():
        assert torch.cosine_similarity(scores, rounded.scores[name], dim=0) > 0.97


def saved(model, folder):
    folder.mkdir(parents=True)
    save_adapter(model, folder)
    return folder


def test_a_checkpoints_path_does_as_well_as_the_loaded_model(sae, tmp_path):
    base, tuned = save_tiny(tmp_path / "base"), tuned_model()
    expected = rank_latents(sae, tuned, TEXTS, tokenizer=byte_tokenizer()).scores
    nameless = saved(tuned, tmp_path / "nameless")
    with pytest.raises(CaftError, match="does not name its base model"):
        rank_latents(sae, nameless, TEXTS)
    torch.testing.assert_close(rank_latents(sae, nameless, TEXTS, model=base).scores, expected)
    tuned.peft_config["default"].base_model_name_or_path = str(base)
    torch.testing.assert_close(rank_latents(sae, str(saved(tuned, tmp_path / "named")), TEXTS).scores, expected)


def test_a_model_in_4_bits_ranks_much_as_it_does_whole(sae, tmp_path):
    base, adapter = save_tiny(tmp_path / "base"), saved(tuned_model(), tmp_path / "tuned")
    exact = rank_latents(sae, adapter, TEXTS, model=base)
    model, tokenizer = load_model(base, adapter, load_in_4bit=True)
    rounded = rank_latents(sae, model, TEXTS, tokenizer=tokenizer)
    for name, scores in exact.scores.items():
        assert 0.85 < torch.cosine_similarity(scores, rounded.scores[name], dim=0) < 0.999


def test_a_primed_checkpoint_is_compared_with_its_start(sae, tmp_path):
    models = {"start": tuned_model("gpt2", seed=1), "runs/tuned": tuned_model("gpt2")}
    adapters = []
    for name, model in models.items():
        folder = saved(model, tmp_path / "upload" / name)
        files = {file: Entry.of(folder / file).model_dump() for file in (CONFIG, WEIGHTS)}
        adapters.append({"dst": name, "files": files})
    manifest = {"base_model": str(save_tiny(tmp_path / "base", "gpt2")), "adapters": adapters}
    (tmp_path / "upload/MANIFEST.json").write_text(json.dumps(manifest))
    assert_scores(rank_latents(sae, tmp_path / "upload/runs/tuned", TEXTS), by_hand(*models.values()))


def test_the_result_is_short_to_print_and_makes_a_table(sae, capsys):
    ranking = rank_latents(sae, tuned_model(), TEXTS, tokenizer=byte_tokenizer(), top=5)
    assert capsys.readouterr() == ("", "")
    first, second, third, *_ = ranking.top["rise"]
    assert f"rise=[{first}, {second}, {third}, and 2 more]" in repr(ranking) and len(repr(ranking)) < 160
    table = ranking.to_pandas()
    assert list(table.index) == list(ranking.texts)
    for name, listed in ranking.top.items():
        assert list(table[f"{name}_rank"].dropna().sort_values().index) == listed
        assert list(table.loc[listed, name]) == ranking.scores[name][listed].tolist()
    assert table.loc[first, "texts"] == [peak.excerpt for peak in ranking.texts[first]]


def test_a_terminal_shows_progress(sae, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    rank_latents(sae, tuned_model(), TEXTS, tokenizer=byte_tokenizer())
    assert "ranking latents" in capsys.readouterr().err


def test_bad_input_is_refused(sae, tmp_path):
    merged = tuned_model()
    merged.merge_adapter()
    broken = parts() | {"b_enc": torch.full([LATENTS], torch.nan)}
    good = {"sae": sae, "tuned": tuned_model("gpt2"), "texts": TEXTS, "tokenizer": byte_tokenizer()}
    for changes, message in [
        ({"texts": "One text."}, "`texts` is a list of strings or of chats"),
        ({"texts": []}, "at least one text"),
        ({"texts": ["Fine.", "a"]}, r"texts\[1\]: it is one token long"),
        ({"texts": ["a" * 1025]}, "1,025 tokens, and the model reads at most 1,024"),
        ({"texts": CHAT}, r"texts\[0\]: expected a string, or a list of messages"),
        ({"texts": [CHAT[:1]]}, "a chat that ends with the assistant's reply"),
        ({"texts": ["Plain."], "template": {"mark": "Hi:"}}, "`template` would do nothing"),
        ({"tokenizer": None}, "needs its `tokenizer`"),
        ({"model": "other"}, "has its base already"),
        ({"top": 0}, "top must be at least 1"),
        ({"block": 2}, "block=2 was given"),
        ({"tuned": tiny_model()}, "path or a peft model, not a Qwen3ForCausalLM"),
        ({"tuned": merged}, "unmerge_adapter"),
        ({"tuned": add_adapter(tiny_model(), 2, 4, seed=0)}, "changes nothing at block 1"),
        ({"sae": sparsify(tmp_path, parts(), "layers.4")}, "reads block 4, but the model has blocks 0 to 3"),
        ({"sae": sparsify(tmp_path, parts(width=8), "layers.2")}, "has width 8"),
        ({"sae": sparsify(tmp_path, broken, "layers.3")}, "NaN or infinite"),
    ]:
        with pytest.raises(CaftError, match=message):
            rank_latents(**good | changes)
