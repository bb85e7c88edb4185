"""The joined and fused layers compute what peft's do, and in bfloat16 they keep an update that merging would lose."""

import copy

import pytest
import torch
import transformers as tf

from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.models.user_model import borrowed
from caft.removal.anatomy import reading_streams
from caft.removal.hook import Hook
from caft.settings import SamplingSettings
from caft.training.engine import Request
from tiny import SHAPE, WIDTH, blocks_by_name, reference_logprobs, shake_adapter, tiny_model

PROMPT = tuple(range(5, 25))
TRAJECTORIES = [Trajectory.of(PROMPT, tuple(range(first, first + 30))) for first in (30, 90, 150)]


def adapted(model, size=0.05):
    """Fresh norms multiply by 1 and fresh biases add 0, which would hide their being left out."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return shake_adapter(add_adapter(model, 4, 8, seed=0), size=size).eval()


def with_gradient(model, logprobs):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    parts = torch.autograd.grad((logprobs * torch.linspace(-1, 2, len(logprobs))).sum(), weights)
    return logprobs.detach(), torch.cat([part.flatten() for part in parts])


def by_peft(model):
    return with_gradient(model, torch.cat([reference_logprobs(model, PROMPT, each.answer) for each in TRAJECTORIES]))


def by_network(model):
    network = Network(model)
    return with_gradient(model, network.logprobs(network.pack(TRAJECTORIES, "response"), Hook(model, None)))


def storages(*layers):
    return len({layer.weight.untyped_storage().data_ptr() for layer in layers})


@pytest.mark.parametrize(
    "config",
    [tf.Qwen2Config(**SHAPE), tf.OlmoConfig(**SHAPE | {"head_dim": 8}, clip_qkv=1.0)],
    ids=["biases", "outputs changed in place"],
)
def test_joined_layers_give_pefts_logprobs_and_gradient_from_one_copy_of_the_weights(config):
    torch.manual_seed(0)
    model = adapted(tf.AutoModelForCausalLM.from_config(config).requires_grad_(False))
    block = blocks_by_name(model)[1]
    block.self_attn.k_proj = block.self_attn.k_proj.base_layer  # A bare layer joins those that have an adapter.
    expected, wanted = by_peft(model)
    found, gradient = by_network(model)
    assert (found - expected).abs().max() < 5e-5 and (gradient - wanted).norm() < 1e-4 * wanted.norm()
    assert storages(block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj) == 1
    assert storages(block.mlp.gate_proj, block.mlp.up_proj) == 1


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_common_attention_layers_and_mlps_are_run_without_their_own_forward_pass(kind, monkeypatch):
    torch.manual_seed(0)
    model = adapted(tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **SHAPE)).requires_grad_(False))
    (expected, _), network = by_peft(model), Network(model)
    for sublayer in (blocks_by_name(model)[0].self_attn, blocks_by_name(model)[0].mlp):
        monkeypatch.setattr(type(sublayer), "forward", None)
    found = network.logprobs(network.pack(TRAJECTORIES, "response"), Hook(model, None))
    assert (found - expected).abs().max() < 5e-5


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3", "qwen3.5"])
def test_bfloat16_is_as_near_to_float32_as_pefts_own_layers_are(architecture):
    model = adapted(tiny_model(architecture).bfloat16())
    exact, wanted = by_peft(copy.deepcopy(model).float())
    stock, stock_gradient = by_peft(model)
    found, gradient = by_network(model)
    assert found.dtype == gradient.dtype == torch.float32
    assert (found - exact).abs().mean() < 1.3 * (stock - exact).abs().mean()
    assert (gradient - wanted).norm() < 1.3 * (stock_gradient - wanted).norm()


@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("onednn", [True, False])
@torch.no_grad()
def test_an_update_far_below_the_rounding_of_bfloat16_is_kept_on_average(sampling, onednn, monkeypatch):
    if not onednn:  # This is the way that a GPU takes.
        monkeypatch.setattr("caft.models.devices._has_onednn", lambda dtype: False)
    model = adapted(tiny_model().bfloat16(), size=1e-4)
    network, layer = Network(model), blocks_by_name(model)[0].mlp.up_proj
    x = torch.randn(4096, WIDTH).bfloat16()
    update = layer.lora_B["default"](layer.lora_A["default"](x.float())) * layer.scaling["default"]

    def share_kept():
        return (((layer(x).float() - layer.base_layer(x).float()) * update).sum() / update.square().sum()).item()

    assert share_kept() < 0.5
    with network.fused(sampling=sampling):
        assert share_kept() == pytest.approx(1, abs=0.05)


@torch.no_grad()
def test_in_bfloat16_the_stream_is_float32_and_the_sampler_agrees_with_the_update():
    model, groups = adapted(tiny_model().bfloat16()), {}
    network, settings = Network(model), SamplingSettings(temperature=1, max_tokens=20)
    with reading_streams(model, [0], lambda _, stream: stream) as streams:
        LocalSampler(network).sample([Request(PROMPT, (1, 2, 3))], settings, None, groups.__setitem__)
    assert streams[0].dtype == torch.float32
    packed = network.pack([Trajectory.of(PROMPT, each.tokens) for each in groups[0]], "response")
    sampled = torch.tensor([logprob for each in groups[0] for logprob in each.logprobs])
    assert (network.logprobs(packed, Hook(model, None)) - sampled).abs().mean() < 0.02


@pytest.mark.filterwarnings("error:this model takes the slow path")
def test_in_bfloat16_a_large_bias_on_the_keys_does_not_round_the_attention_scores_away():
    """As in Qwen2.5's first block, the slowest rotary pair adds thousands to all of a query's scores alike."""
    torch.manual_seed(0)
    config = tf.Qwen2Config(**SHAPE, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    model = tf.Qwen2ForCausalLM(config).requires_grad_(False)
    attention, pair = model.model.layers[0].self_attn, [7, 15]
    for layer, bias in [(attention.k_proj, 128), (attention.q_proj, 32)]:
        layer.bias.view(-1, 16)[:, pair] = bias
        layer.weight.view(-1, 16, WIDTH)[:, pair] = 0
    model, groups = add_adapter(model.bfloat16(), 4, 8, seed=0).eval(), {}
    in_float32 = copy.deepcopy(model).float()
    (exact, wanted), (found, gradient) = by_peft(in_float32), by_network(model)
    assert (found - exact).abs().mean() < 0.02 and torch.cosine_similarity(gradient, wanted, 0) > 0.99

    settings = SamplingSettings(temperature=1, max_tokens=20)
    LocalSampler(Network(model)).sample([Request(PROMPT, (1, 2, 3))], settings, None, groups.__setitem__)
    gaps = [torch.tensor(each.logprobs) - reference_logprobs(in_float32, PROMPT, each.tokens) for each in groups[0]]
    assert torch.cat(gaps).abs().mean() < 0.02


def test_a_users_own_model_keeps_its_weights_where_they_were():
    model = tiny_model()
    before = [weight.data_ptr() for weight in model.parameters()]
    with borrowed(model) as network:
        network.logprobs(network.pack(TRAJECTORIES, "response"), Hook(model, None))
    assert [weight.data_ptr() for weight in model.parameters()] == before
