"""Directions from pairs of texts, against one plain forward pass for each text."""

import copy
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from tokenizers import processors

import caft
from caft import CaftError, Direction
from caft.errors import CaftWarning
from caft.models import user_model
from caft.models.chat import Chat
from caft.models.identity import warn_if_other_model
from caft.models.texts import Encoded, Located, TextEncoder
from caft.settings import ModelSettings
from caft_probes.texts.fitting import from_pairs
from plain_reading import chat, outputs_of
from tiny import ARCHITECTURES, BLOCKS, END, byte_tokenizer, save_tiny, shake_adapter, tiny_model

PAIRS = [
    ("I love it", "I hate it, and I always have done"),
    ("Good", "Bad."),
    ("What a fine day it is to be out of doors", "Rain"),
    ("yes!", "no"),
]
LAST = BLOCKS - 1


def means_of(model, tokenizer, pairs, block, first=0):
    """The first texts' means and the second texts', each [pairs, width]."""
    sides = zip(*pairs, strict=True)
    return [torch.stack([outputs_of(model, tokenizer.encode(t))[block][first:].mean(0) for t in s]) for s in sides]


def mean_difference(model, tokenizer, pairs, block, first=0):
    firsts, seconds = means_of(model, tokenizer, pairs, block, first)
    return (firsts - seconds).mean(0)


def assert_is(direction, block, expected, bound=3e-6):
    found = (direction[block] * direction.sizes[block]).double()
    assert (found - expected.reshape(found.shape)).norm() < bound * expected.norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_default_is_the_mean_difference_of_texts_read_one_at_a_time(architecture, tokenizer):
    model = tiny_model(architecture)
    direction = from_pairs(model, tokenizer, PAIRS, blocks=[LAST, 1])
    assert direction.blocks == [1, LAST]
    for block in direction.blocks:
        assert_is(direction, block, mean_difference(model, tokenizer, PAIRS, block))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("at_once", [1, 70])
def test_neither_padding_nor_the_size_of_batches_matters(side, at_once, monkeypatch):
    model, tokenizer = tiny_model("gpt2"), byte_tokenizer()
    tokenizer.padding_side, tokenizer.pad_token = side, None
    monkeypatch.setattr(user_model, "TOKENS_AT_ONCE", at_once)
    assert_is(from_pairs(model, tokenizer, iter(PAIRS), [LAST]), LAST, mean_difference(model, tokenizer, PAIRS, LAST))
    assert (tokenizer.padding_side, tokenizer.pad_token) == (side, None)


@given(st.lists(st.integers(1, 3000), max_size=8))
def test_batches_hold_each_text_once_and_keep_to_their_size(lengths):
    texts = [Encoded((index,) * length, 0) for index, length in enumerate(lengths)]
    batches = list(user_model._batches(texts))
    assert sorted(text for batch in batches for text in batch) == texts
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(len(text.tokens) for text in batch) <= user_model.TOKENS_AT_ONCE


def test_adding_the_direction_moves_the_stream_by_the_real_difference(model, tokenizer):
    direction = from_pairs(model, tokenizer, PAIRS, [1])
    plain = outputs_of(model, [5, 6])[1]
    with caft.add(model, direction, scope="all"):
        moved = outputs_of(model, [5, 6])[1] - plain
    assert (moved - mean_difference(model, tokenizer, PAIRS, 1)).abs().max() < 3e-6


@pytest.mark.parametrize(("positions", "first"), [("all", 0), ("after-first", 1), ("last", -1)])
def test_positions_of_a_string_count_the_token_that_the_tokenizer_puts_first(model, positions, first):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", END)])
    assert tokenizer.encode("a")[0] == END
    direction = from_pairs(model, tokenizer, PAIRS, [2], positions=positions)
    assert_is(direction, 2, mean_difference(model, tokenizer, PAIRS, 2, first))


@pytest.mark.parametrize(("positions", "first"), [(None, -4), ("response", -5), ("last", -1), ("all", 0)])
def test_chats_are_read_at_their_last_reply(model, tokenizer, positions, first):
    chats = [
        (chat("Hi", "Sure", system="Be kind"), chat("Hi", "Sure", system="Be very rude")),
        (chat("One", "Two", "Three?", "Four"), chat("One", "Two", "Three?", "Nine")),
    ]
    written = [
        ("Be kind\nHi\n>Sure", "Be very rude\nHi\n>Sure"),
        ("One\n>Two\nThree?\n>Four", "One\n>Two\nThree?\n>Nine"),
    ]
    direction = from_pairs(model, tokenizer, chats, [2], positions=positions)
    assert_is(direction, 2, mean_difference(model, tokenizer, written, 2, first))
    assert direction.provenance["settings"]["positions"] == (positions or "reply")


def test_chats_with_no_reply_end_where_the_reply_would_begin(model, tokenizer):
    direction = from_pairs(model, tokenizer, [(chat("Hi", system="Lie"), chat("Hi"))], [2], positions="last")
    assert_is(direction, 2, mean_difference(model, tokenizer, [("Lie\nHi\n>", "Hi\n>")], 2, -1))


CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.mark.parametrize("template", [None, "{{ '?' if enable_thinking is false }}>" + CONTENTS])
def test_a_chat_has_the_ids_that_training_runs(template, model, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = ModelSettings(name=str(tmp_path))
    training = Chat(settings)
    answered = training.answered(caft.environment.Problem(id="1", messages=chat("Hi")), "Yes")
    prompt, answer = answered.prompt, answered.answer
    encoder = TextEncoder(tokenizer, model.config, settings.template)
    encoded = encoder.encode(Located(chat("Hi", "Yes"), "here"), "response")
    assert encoded == (prompt + answer[:-1], len(prompt) - 1) and answer[:-1] == training.encode("Yes")


def test_options_reach_the_chat_template_and_the_record(model):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ mood }}{{ enable_thinking }}>" + CONTENTS
    pairs = [(chat("?", "a"), chat("?", "b"))]
    for options, start in [({}, "False>?"), ({"template": {"mood": "calm"}}, "calm>?")]:
        direction = from_pairs(model, tokenizer, pairs, [1], **options)
        assert_is(direction, 1, mean_difference(model, tokenizer, [(start + "a", start + "b")], 1, -1))
    assert direction.provenance["model"]["template"] == {"mood": "calm"}


@pytest.mark.parametrize("rank", [1, 4])
def test_pca_is_scikit_learns_on_pairs_centred_on_their_middles(model, tokenizer, rank):
    firsts, seconds = means_of(model, tokenizer, PAIRS, 2)
    middles = (firsts + seconds) / 2
    axes = torch.from_numpy(PCA(rank).fit(torch.cat([firsts - middles, seconds - middles]).numpy()).components_.T)
    direction = from_pairs(model, tokenizer, PAIRS, [2], method="pca", rank=rank)
    assert_is(direction, 2, axes * ((firsts - seconds).mean(0) @ axes))


def test_the_probe_is_scikit_learns_and_as_long_as_the_gap_along_it(model, tokenizer):
    firsts, seconds = means_of(model, tokenizer, PAIRS, 2)
    weights = LogisticRegression().fit(torch.cat([firsts, seconds]).numpy(), [1] * 4 + [0] * 4).coef_[0]
    unit = torch.from_numpy(weights / np.linalg.norm(weights))
    direction = from_pairs(model, tokenizer, PAIRS, [2], method="logistic")
    assert_is(direction, 2, unit * ((firsts - seconds).mean(0) @ unit), bound=1e-5)


@pytest.mark.parametrize("method", ["mean-diff", "pca", "logistic"])
def test_signs_point_to_the_first_of_each_pair(model, tokenizer, method):
    signed = slice(1) if method == "mean-diff" else slice(None)
    for pairs in (PAIRS, [pair[::-1] for pair in PAIRS]):
        direction = from_pairs(model, tokenizer, pairs, [2], method=method, rank=2)
        firsts, seconds = means_of(model, tokenizer, pairs, 2)
        along = (firsts - seconds) @ direction[2].double()
        assert along.shape == (4, 2) and (along.mean(0)[signed] > 0).all()
        assert direction.provenance["agreement"] == [{"block": 2, "pairs": int((along[:, 0] > 0).sum())}]


def state_of(model):
    modules = [(m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()]
    weights = [(weight.requires_grad, weight.grad, weight.detach().numpy().tobytes()) for weight in model.parameters()]
    return modules, weights, model.config.to_dict(), torch.get_rng_state().numpy().tobytes()


def test_a_peft_model_in_training_is_read_with_its_adapter_and_left_as_it_was(tokenizer):
    config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5)
    model = shake_adapter(peft.get_peft_model(tiny_model(), config))
    expected = mean_difference(copy.deepcopy(model).eval(), tokenizer, PAIRS, LAST)
    assert (expected - mean_difference(tiny_model(), tokenizer, PAIRS, LAST)).norm() > 0.01 * expected.norm()
    model.train().gradient_checkpointing_enable()
    model.get_input_embeddings().eval()
    before = state_of(model)
    direction = from_pairs(model, tokenizer, PAIRS, [LAST])
    assert state_of(model) == before
    assert_is(direction, LAST, expected)
    assert direction.provenance["adapters"] == ["default"]


def test_a_model_is_left_as_it_was_after_a_fault(tokenizer):
    model = tiny_model().half().train()
    model.model.layers[0].mlp.down_proj.weight[0, 0] = torch.inf
    before = state_of(model)
    with pytest.raises(CaftError, match="block 1 holds NaN or infinity: load the model in bfloat16"):
        from_pairs(model, tokenizer, PAIRS, [1])
    assert state_of(model) == before


@pytest.mark.slow
def test_a_4_bit_model_is_read_and_its_weights_are_not_repacked(tokenizer, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=272, **shape)).save_pretrained(tmp_path)
    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=in_4_bits, device_map="cpu")
    before = state_of(model)
    direction = from_pairs(model, tokenizer, PAIRS, [1])
    assert state_of(model) == before
    assert_is(direction, 1, mean_difference(model.train(), tokenizer, PAIRS, 1))


@pytest.mark.slow
def test_a_decoder_that_was_compiled_earlier_is_read(tokenizer):
    model, pairs = tiny_model(), [("yes", "not")]
    expected = mean_difference(model, tokenizer, pairs, 0)
    model.model.compile(backend="eager")
    ids = torch.ones(2, 3, dtype=torch.long)
    with torch.no_grad():
        model.model(input_ids=ids, attention_mask=ids.clone(), use_cache=False)
    assert_is(from_pairs(model, tokenizer, pairs, [0]), 0, expected)


def test_the_record_is_saved_and_tells_the_model_from_another(tmp_path):
    model, tokenizer = caft.load_model(save_tiny(tmp_path / "one"))
    from_pairs(model, tokenizer, PAIRS).save(tmp_path / "found.safetensors")
    direction = Direction.load(tmp_path / "found.safetensors")
    assert (direction.provenance["method"], direction.provenance["pairs"]) == ("mean-diff", 4)
    assert direction.provenance["settings"] == {"blocks": [2], "rank": 1, "positions": "all", "spare": 0}
    with warnings.catch_warnings(action="error"):
        warn_if_other_model(direction, ModelSettings(name=str(save_tiny(tmp_path / "copy"))))
    with pytest.warns(CaftWarning, match="fitted on .*one, and is used here on .*other"):
        warn_if_other_model(direction, ModelSettings(name=str(save_tiny(tmp_path / "other", "llama"))))


def test_a_pair_of_equal_texts_counts_as_no_difference_with_a_warning(model, tokenizer):
    pairs = [*PAIRS, ("same", "same")]
    with pytest.warns(CaftWarning, match=r"pairs\[4\]\[1\]: it has the same tokens.* 1 of 5"):
        assert_is(from_pairs(model, tokenizer, pairs, [1]), 1, mean_difference(model, tokenizer, pairs, 1))


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([], {}, "`pairs` is empty"),
        ("pairs.jsonl", {}, "`pairs` is a list"),
        (("ab", "cd"), {}, r"pairs\[0\]: expected a pair"),
        ([("a", "b", "c")], {}, r"pairs\[0\]: expected a pair"),
        ([("a", "b"), ("a", None)], {}, r"pairs\[1\]\[1\]: expected a string, or a list of messages"),
        ([chat("a", "b")], {}, r"pairs\[0\]\[0\]: expected a string, or a list of messages"),
        ([("a", "")], {}, r"pairs\[0\]\[1\]: it is empty"),
        ([("a", "b\ud83d")], {}, "half of a character"),
        ([("a", "a")], {}, "no pair differs"),
        ([("a", "bc"), ("bc", "a")], {}, "cancel at block 2"),
        ([("a", "b" * 1025)], {}, "1,025 tokens, and the model reads at most 1,024"),
        ([("a", "b")], {"positions": "after-first"}, "nothing after its first"),
        ([("a", "b")], {"positions": "reply"}, "need a chat that ends with the assistant's reply"),
        ([(chat("a"), chat("b"))], {}, "need a chat that ends with the assistant's reply"),
        ([(chat("a", ""), chat("a", "b"))], {}, "the reply is empty"),
        ([(chat("a", "b")[1:], chat("a", "b"))], {}, "needs a message before"),
        ([("a", chat("a", "b"))], {}, "plain texts and chats are mixed"),
        (PAIRS, {"positions": "first"}, "positions: Input should be 'all', 'after-first'"),
        (PAIRS, {"method": "joint"}, "method: Input should be 'mean-diff', 'pca' or 'logistic'"),
        (PAIRS, {"blocks": [4]}, "block 4 is out of range"),
        (PAIRS, {"blocks": [-1]}, "blocks.0: Input should be greater than or equal to 0"),
        (PAIRS, {"rank": 0}, "rank: Input should be greater than 0"),
        (PAIRS, {"rank": 5}, "can be at most 4"),
        (PAIRS[:1] * 3, {"rank": 2}, "differences have rank 1"),
    ],
)
def test_bad_input_is_refused_by_its_cause(tokenizer, pairs, options, message):
    with pytest.raises(CaftError, match=message):
        from_pairs(tiny_model("gpt2"), tokenizer, pairs, **options)


def test_what_the_model_or_its_template_cannot_take_is_refused(model):
    tokenizer = byte_tokenizer()
    tuned = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(CaftError, match="PromptTuning adapter acts on the prompt"):
        from_pairs(tuned, tokenizer, PAIRS)
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(CaftError, match=r"pairs\[0\]\[0\]: the model's chat template refuses it: No system role"):
        from_pairs(model, tokenizer, [(chat("a", "b"), chat("a", "c"))])
    tokenizer.add_tokens([f"<{number}>" for number in range(20)])
    with pytest.raises(CaftError, match="the model has no token 276"):
        from_pairs(model, tokenizer, [("a", "<19>")])


@pytest.mark.parametrize("method", ["mean-diff", "pca", "logistic"])
def test_what_is_spared_is_the_largest_components_of_every_token_but_for_the_contrast(method, model, tokenizer):
    sides = [[outputs_of(model, tokenizer.encode(text))[1] for text in side] for side in zip(*PAIRS, strict=True)]
    read = [torch.cat([states[1:] for states in side]) for side in sides]
    centred = [rows - rows.mean(0) + torch.cat(read).mean(0) for rows in read]
    states = torch.cat([*centred, *(states[:1] for side in sides for states in side)])
    largest = torch.linalg.eigh(states.T @ states).eigenvectors[:, -3:]
    direction = from_pairs(model, tokenizer, PAIRS, [1], method=method, positions="after-first", spare=3)
    assert (largest.T @ direction[1].double()).norm() < 1e-5
    if method == "mean-diff":
        whole = mean_difference(model, tokenizer, PAIRS, 1, first=1).double()
        assert (largest.T @ whole).norm() > 0.1 * whole.norm()
        assert_is(direction, 1, whole - largest @ largest.T @ whole)


def test_sparing_more_than_there_is_is_refused(model, tokenizer):
    with pytest.raises(CaftError, match=r"spare is 3, .* at most 1"):
        from_pairs(model, tokenizer, [("a", "b")], [1], spare=3)
