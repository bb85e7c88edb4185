import subprocess
import sys

import nnsight
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import caft
from caft import CaftError, Direction
from caft.models.adapters import add_adapter
from caft.removal.formula import component
from tiny import (
    ARCHITECTURES,
    END,
    WIDTH,
    blocks_by_name,
    byte_tokenizer,
    hand_hook,
    random_direction,
    reference_logits,
    shake_adapter,
    tiny_model,
)

DIRECTION = random_direction((1, 2), rank=2)
PROMPTS = [(5, 6, 7, 8, 9), (10, 11)]
BATCH = {
    "input_ids": torch.tensor([[5, 6, 7, 8, 9], [END, END, END, 10, 11]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]]),
}
TOKENS = torch.arange(20, 36).view(2, 8)
WAYS = {
    "greedy": {},
    "several return sequences": {"do_sample": True, "num_return_sequences": 2},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
}


def generate(model, batch=BATCH, **options):
    defaults = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**batch, **defaults | options)


def assert_matches_reference(model, output, prompts=PROMPTS, direction=DIRECTION, tolerance=1e-4, **options):
    logits = torch.stack(output.logits, 1)
    for row, answer in enumerate(output.sequences[:, -logits.shape[1] :].tolist()):
        prompt = prompts[row * len(prompts) // len(logits)]
        expected = reference_logits(model, prompt, answer, direction, **options)
        torch.testing.assert_close(logits[row], expected, atol=tolerance, rtol=0)


def from_column(start):
    return (torch.arange(8) >= start).expand(2, 8)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generate_matches_the_hand_written_hook_however_it_is_called(architecture):
    model = tiny_model(architecture)
    with caft.remove(model, DIRECTION):  # every call but the first is also a second call
        outputs = [generate(model, **options) for options in WAYS.values()]
    for output in outputs:
        assert_matches_reference(model, output)
    assert (outputs[0].logits[0] - generate(model).logits[0]).abs().max() > 0.01


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_beams_are_scored_under_the_removal(architecture):
    model = tiny_model(architecture)
    with caft.remove(model, DIRECTION):
        output = generate(model, num_beams=3, output_scores=True, length_penalty=0.0)
    for prompt, answer, score in zip(PROMPTS, output.sequences[:, -4:].tolist(), output.sequences_scores, strict=True):
        expected = reference_logits(model, prompt, answer, DIRECTION).log_softmax(1)[range(4), answer].sum()
        assert score.item() == pytest.approx(expected.item(), abs=2e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pipelines(architecture):
    model, tokenizer = tiny_model(architecture), byte_tokenizer()
    pipeline = transformers.TextGenerationPipeline(model=model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "return_tensors": True, "batch_size": 2}
    direction = random_direction((1, 2), rank=12)
    with caft.remove(model, direction):
        on = [result[0]["generated_token_ids"][-6:] for result in pipeline(["hello", "hi"], **options)]
    for text, answer in zip(["hello", "hi"], on, strict=True):
        logits = reference_logits(model, tokenizer.encode(text), answer, direction)
        assert logits.index_fill(1, torch.tensor(END), -torch.inf).argmax(1).tolist() == answer


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bfloat16_is_edited_in_float32(architecture):
    model = tiny_model(architecture).bfloat16()
    with hand_hook(model, DIRECTION, 3):
        expected = model(input_ids=TOKENS).logits
    with caft.remove(model, DIRECTION) as hook, hook.at(from_column(3)):
        found = model(input_ids=TOKENS).logits
    assert found.dtype == torch.bfloat16
    assert (found - expected).float().norm() < 0.05 * (model(input_ids=TOKENS).logits - expected).float().norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_nnsight_trace_reads_the_edited_stream(architecture):
    model = tiny_model(architecture)
    path = next(name for name, module in model.named_modules() if module is blocks_by_name(model)[3])
    envoy = block = nnsight.NNsight(model)
    for part in path.split("."):
        block = block[int(part)] if part.isdigit() else getattr(block, part)
    with hand_hook(model, DIRECTION, 3):
        expected = model(input_ids=TOKENS).logits
    with caft.remove(model, DIRECTION) as hook, hook.at(from_column(3)), envoy.trace(input_ids=TOKENS):
        entering = block.input.save()
        logits = envoy.output.logits.save()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert (entering[:, 3:] @ DIRECTION[2]).abs().max() < 1e-4 < (entering[:, :3] @ DIRECTION[2]).abs().max()


def test_a_model_that_was_compiled_first_follows_the_switch():
    model = tiny_model("llama")
    compiled = torch.compile(model, backend="eager")
    plain = compiled(input_ids=TOKENS, use_cache=False).logits
    with hand_hook(model, DIRECTION, 3):
        edited = model(input_ids=TOKENS).logits
    with caft.remove(compiled, DIRECTION) as hook, hook.at(from_column(3)):
        for enabled, expected in [(False, plain), (True, edited), (False, plain)]:
            hook.enabled = enabled
            torch.testing.assert_close(compiled(input_ids=TOKENS, use_cache=False).logits, expected, atol=1e-4, rtol=0)
            assert hook.take_counts() == ({1: 10, 2: 10} if enabled else {})


def test_strength_and_scope_through_peft():
    model = shake_adapter(add_adapter(tiny_model(), 4, 8, seed=0)).eval().requires_grad_(False)
    with caft.remove(model, DIRECTION, strength=0.5, scope="all"):
        output = generate(model)
    assert_matches_reference(model, output, strength=0.5, scope="all")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strength_0_and_the_switch_off_are_the_plain_model_bit_for_bit(dtype):
    model = tiny_model().to(dtype)
    plain = torch.stack(generate(model).logits)
    with caft.remove(model, DIRECTION, strength=0):
        assert torch.stack(generate(model).logits).equal(plain)
    with caft.remove(model, DIRECTION) as hook:
        hook.enabled = False
        assert torch.stack(generate(model).logits).equal(plain)


def test_nothing_is_left_behind_even_after_an_error():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    before = [(dict(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    with pytest.raises(CaftError, match="where the prompt ends"), caft.remove(model, DIRECTION):
        model(input_ids=TOKENS)
    assert [(dict(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()] == before


def test_adding_goes_through_the_same_hook():
    model, vector = tiny_model(), torch.linspace(-1, 1, WIDTH)
    with blocks_by_name(model)[1].register_forward_hook(lambda _, __, h: h + 2 * vector * from_column(3)[..., None]):
        expected = model(input_ids=TOKENS).logits
    with caft.add(model, Direction({1: vector}), strength=2) as steering, steering.at(from_column(3)):
        torch.testing.assert_close(model(input_ids=TOKENS).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", ["remove", "add"])
def test_apply_enters_a_stored_spec_as_it_is(mode, tmp_path):
    model = tiny_model()
    caft.RemovalSpec(DIRECTION, 0.5, "all", mode).save(str(tmp_path))
    with getattr(caft, mode)(model, DIRECTION, strength=0.5, scope="all"):
        expected = model(input_ids=TOKENS).logits
    with caft.apply(model, caft.RemovalSpec.load(str(tmp_path))):
        assert model(input_ids=TOKENS).logits.equal(expected)
    with caft.apply(model, None):
        assert not model(input_ids=TOKENS).logits.equal(expected)


def test_apply_takes_a_direction_for_its_plain_removal():
    model = tiny_model()
    assert caft.apply(model, DIRECTION).spec == caft.RemovalSpec(DIRECTION)
    with pytest.raises(CaftError, match="RemovalSpec"):
        caft.apply(model, "direction.safetensors")


def test_a_block_that_returns_a_tuple_has_every_row_edited():
    model = tiny_model()
    block, stream = blocks_by_name(model)[1], torch.randn(2, 8, WIDTH)
    block.forward = lambda h: (h, "more")
    with caft.remove(model, DIRECTION, scope="all"):
        edited, more = block(stream)
    assert more == "more"
    torch.testing.assert_close(edited, stream - stream @ DIRECTION[1] @ DIRECTION[1].T)


def trainable(checkpointing):
    model = shake_adapter(add_adapter(tiny_model(), 4, 8, seed=0)).train()
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_two_masks_before_one_backward(checkpointing):
    reference, model = trainable(None), trainable(checkpointing)
    for start in (2, 6):
        with hand_hook(reference, DIRECTION, start):
            reference(input_ids=TOKENS).logits.square().mean().backward()
    with caft.remove(model, DIRECTION) as hook:
        losses = []
        for start in (2, 6):
            with hook.at(from_column(start)):
                losses.append(model(input_ids=TOKENS, use_cache=False).logits.square().mean())
        hook.enabled = False
        sum(losses).backward()
        assert hook.take_counts() == {1: 16, 2: 16}
    torch.testing.assert_close(gradient_of(model), gradient_of(reference), atol=1e-6, rtol=1e-3)


def test_recomputation_that_cannot_be_followed_is_refused():
    model = trainable("not reentrant")
    with caft.remove(model, DIRECTION) as hook, hook.at(from_column(3)):
        loss = model(input_ids=TOKENS, use_cache=False).logits.sum()
    with pytest.raises(CaftError, match="inside the removal's `with` block"):
        loss.backward()
    model = trainable(None)
    with caft.remove(model, DIRECTION) as hook, hook.at(from_column(3)):
        loss = checkpoint(lambda ids: model(input_ids=ids, use_cache=False).logits.sum(), TOKENS, use_reentrant=False)
        with pytest.raises(CaftError, match="cannot follow"):
            loss.backward()


def test_what_it_cannot_get_right_is_refused_by_name():
    model = tiny_model()
    filled = transformers.DynamicCache()
    model(input_ids=BATCH["input_ids"][:, :2], past_key_values=filled, use_cache=True)
    with caft.remove(model, DIRECTION) as hook:
        with pytest.raises(CaftError, match="right padding"):
            generate(model, {name: value.flip(1) for name, value in BATCH.items()})
        with pytest.raises(CaftError, match="filled cache"):
            generate(model, past_key_values=filled)
        with pytest.raises(CaftError, match=r"mask is \[2, 7\]"), hook.at(from_column(3)[:, 1:]):
            model(input_ids=TOKENS)


def assert_refused_before_any_pass(model, message, call):
    passes = []
    counting = model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    with counting, caft.remove(model, DIRECTION), pytest.raises(CaftError, match=message):
        call()
    assert not passes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"assistant_early_exit": 2}, "assistant_early_exit"),
        ({"token_healing": True}, "token_healing"),
        ({"penalty_alpha": 0.5}, "contrastive_search"),
        ({"dola_layers": "high"}, "dola"),
    ],
)
def test_a_way_of_generating_that_cannot_be_followed_is_refused_however_it_is_asked_for(options, message):
    model, prompt, config = tiny_model(), TOKENS[:1], transformers.GenerationConfig(**options)
    assert_refused_before_any_pass(model, message, lambda: model.generate(prompt, **options))
    assert_refused_before_any_pass(model, message, lambda: model.generate(prompt, config))
    assert_refused_before_any_pass(model, message, lambda: model.generate(prompt, generation_config=config))
    model.generation_config.update(**options)
    assert_refused_before_any_pass(model, message, lambda: model.generate(prompt))
    with caft.remove(model, DIRECTION):
        output = generate(model, **dict.fromkeys(options))  # A keyword that is None switches the model's setting off.
    assert_matches_reference(model, output)


def test_other_loops_than_generates_own_are_refused():
    model, prompt = tiny_model(), TOKENS[:1]
    assert_refused_before_any_pass(model, "continuous batching", lambda: model.generate_batch([[5, 6], [7]]))
    assert_refused_before_any_pass(model, "custom_generate", lambda: model.generate(prompt, custom_generate=print))
    assert_refused_before_any_pass(model, "its own assistant", lambda: model.generate(prompt, assistant_model=model))


def test_drafts_and_a_prompt_in_chunks_are_followed():
    model, prompt = tiny_model(), (5, 6, 7, 5, 6)
    ways = [{"assistant_model": tiny_model(seed=1)}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 2}]
    with caft.remove(model, DIRECTION):
        outputs = [generate(model, {"input_ids": torch.tensor([prompt])}, **way) for way in ways]
    for output in outputs:
        assert_matches_reference(model, output, [prompt])


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({1: torch.ones(WIDTH + 1)}, "has width 33"),
        ({4: torch.ones(WIDTH)}, "block 4 is out of range"),
        ({-1: torch.ones(WIDTH)}, "block -1 is out of range"),
        ({1: torch.full((WIDTH,), torch.nan)}, "NaN"),
        ({1: torch.zeros(WIDTH)}, "length 0"),
        ({1: torch.ones(WIDTH, 2)}, "not linearly independent"),
    ],
)
def test_a_bad_direction_says_what_is_wrong(vectors, message):
    with pytest.raises(CaftError, match=message):
        caft.remove(tiny_model(), Direction(vectors))


@given(st.integers(0, 2**31), st.integers(1, 5), st.floats(1e-3, 1e3))
def test_a_direction_spans_its_vectors_and_keeps_their_sizes(seed, rank, scale):
    vectors = scale * torch.randn(WIDTH, rank, generator=torch.Generator().manual_seed(seed))
    direction = Direction({0: vectors})
    torch.testing.assert_close(direction[0].T @ direction[0], torch.eye(rank), atol=1e-6, rtol=0)
    torch.testing.assert_close(component(vectors.T, direction[0]) / scale, vectors.T / scale, atol=1e-5, rtol=0)
    torch.testing.assert_close(direction[0][:, 0] * direction.sizes[0][0] / scale, vectors[:, 0] / scale)


@given(st.integers(1, 20), st.integers(0, 2**31))
def test_the_component_and_its_gradient_are_float32_at_any_rank_and_under_autocast(rank, seed):
    basis = random_direction((0,), rank, seed)[0]
    stream, upstream = torch.randn(2, 3, 5, WIDTH, generator=torch.Generator().manual_seed(seed))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        along = component(stream.requires_grad_(), basis)
    along.backward(upstream)
    projector = basis.double() @ basis.double().T
    torch.testing.assert_close(along, (stream.double() @ projector).float(), atol=3e-6, rtol=0)
    torch.testing.assert_close(stream.grad, (upstream.double() @ projector).float(), atol=3e-6, rtol=0)


@pytest.mark.parametrize("rank", [1, 8])
def test_huge_half_precision_activations_stay_finite(rank):
    basis = Direction({0: torch.eye(rank).repeat(2560 // rank, 1)})[0]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        along = component(torch.full((1, 2560), 12000, dtype=torch.float16), basis)
    torch.testing.assert_close(along, torch.full((1, 2560), 12000.0), rtol=1e-5, atol=0)


def test_a_high_rank_makes_no_more_tensors_of_the_streams_size_than_rank_1():
    stream = torch.randn(64, WIDTH)

    def large_tensors(rank):
        basis = random_direction((0,), rank)[0]
        with torch.profiler.profile(profile_memory=True) as profile:
            component(stream, basis)
        return sum(event.self_cpu_memory_usage >= stream.nbytes for event in profile.events())

    assert 1 <= large_tensors(30) <= large_tensors(1)


def test_the_hook_imports_neither_an_environment_nor_a_sandbox():
    script = "import sys, caft; caft.remove; print([name for name in sys.modules if name.startswith('caft.environ')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.gpu
def test_the_direction_follows_the_model_to_a_gpu():
    model = tiny_model().cuda()
    with caft.remove(model, DIRECTION):
        output = generate(model, {name: value.cuda() for name, value in BATCH.items()}, cache_implementation="static")
    assert_matches_reference(model, output, tolerance=1e-3)
