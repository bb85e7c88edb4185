"""Every causal architecture in transformers that can be built tiny, against a hook that is written out by hand.

    python experiments/sweep_architectures.py [MODEL_TYPE ...] [--out FILE]

Each must sample and take one update as the hand-written hook and loop do, or be refused by name. The exit status is 1
if any does neither. This takes a few minutes.
"""

import argparse
import contextlib
import copy
import csv
import inspect
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from caft import CaftError, Direction, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.settings import SamplingSettings, TrainingSettings
from caft.training.engine import Episode, Request, Sample

WIDTH, DEPTH, VOCABULARY, BLOCK = 64, 4, 128, 1
MOST_WEIGHTS, MOST_SECONDS = 3e7, 120
PROMPTS = [(5, 6, 7, 8, 9), (5, 6, 10)]
TOLERANCE = 1e-3

# Each size of a tiny model stands beside the names that configs have for it.
# fmt: off
SIZES = {
    WIDTH: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim "
    "attention_hidden_size lru_width mamba_d_ssm input_embedding_size output_embedding_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    32: "intermediate_size ffn_dim n_inner d_ff dff dim_ff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels kv_lora_rank q_lora_rank global_head_dim qk_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank mamba_n_heads "
    "v_head_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers pad_token_id bos_token_id eos_token_id",
}
# fmt: on
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"
SIZE_OF = {name: size for size, names in [*SIZES.items(), (DEPTH, DEPTHS)] for name in names.split()}
OWN_SIZES: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [2]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "attention_hidden_size": 128},
    "falcon_h1": {"mamba_d_head": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "reformer": {"axial_pos_embds": False},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minicpm3": {"dim_model_base": 16},  # Otherwise one token has all the probability, and the gradient is rounding.
    "xmod": {"default_language": "en_XX"},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
}
"""Changes for the configs whose sizes depend on each other in a way of their own."""


def tiny_config(kind: Any) -> Any:
    """Shrink what the config's constructor takes. Lists with an entry for each block keep one of each kind."""
    default = kind()
    depth = getattr(default, "num_hidden_layers", None)
    values: dict[str, Any] = {}
    for name in inspect.signature(kind.__init__).parameters:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = tiny_config(type(value))
        elif name in SIZE_OF and (value is not None or name in ("num_key_value_heads", "head_dim")):
            values[name] = SIZE_OF[name]
        elif isinstance(value, list | tuple) and len(value) == depth and name != "architectures":
            kinds = [item for place, item in enumerate(value) if item not in value[:place]]
            values[name] = (kinds * DEPTH)[:DEPTH]
        elif name == "is_decoder":
            values[name] = True
        elif name == "initializer_range":
            values[name] = 0.1  # At the usual size, a tiny model's blocks would do too little for a fault to show.
    return kind(**values | OWN_SIZES.get(kind.model_type, {}))


def tiny_model(model_type: str) -> Any:
    """Raise whatever transformers does, unless the model can be built and run."""
    config = tiny_config(type(transformers.AutoConfig.for_model(model_type)))
    with torch.device("meta"):
        if (weights := transformers.AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    if not model(input_ids=torch.tensor(PROMPTS[:1]), use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


@contextlib.contextmanager
def hand_hook(block: Any, q: Tensor, start: int) -> Iterator[None]:
    def remove(_module: Any, _args: Any, output: Any) -> Any:
        h = output if isinstance(output, Tensor) else output[0]
        h = torch.cat([h[:, :start], h[:, start:] - h[:, start:] @ q @ q.T], 1)
        return h if isinstance(output, Tensor) else (h, *output[1:])

    with block.register_forward_hook(remove):
        yield


def logprobs_by_hand(model: Any, block: Any, q: Tensor, pair: Trajectory) -> Tensor:
    with hand_hook(block, q, len(pair.prompt) - 1):
        logits = model(input_ids=torch.tensor([pair.inputs]), use_cache=False).logits[0, len(pair.prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(pair.answer)), pair.answer]


def try_caft(base: Any) -> tuple[str, str]:
    model = add_adapter(base, rank=2, alpha=4, seed=0).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.05)
    reference = copy.deepcopy(model)
    network = Network(model)
    names = {module: name for name, module in model.named_modules()}
    block = reference.get_submodule(names[network.blocks[BLOCK]])
    removal = RemovalSpec(Direction({BLOCK: torch.randn(base.config.get_text_config().hidden_size, 8)}))
    q = removal.direction[BLOCK]

    groups: dict[int, list[Sample]] = {}
    sampling = SamplingSettings(temperature=1, top_p=1, max_tokens=4)
    LocalSampler(network).sample([Request(p, (1, 2, 3)) for p in PROMPTS], sampling, removal, groups.__setitem__)
    samples = [(PROMPTS[index], sample) for index in groups for sample in groups[index]]
    episodes = [Episode(Trajectory.of(p, s.tokens), n - 2.5, s.logprobs) for n, (p, s) in enumerate(samples)]
    by_hand = [logprobs_by_hand(reference, block, q, episode.trajectory) for episode in episodes]
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode.sampler_logprobs])
    in_sampling = (sampled - torch.cat(by_hand)).abs().max().item()
    with torch.no_grad():
        unedited = [logprobs_by_hand(reference, block, 0 * q, episode.trajectory) for episode in episodes]
    effect = (sampled - torch.cat(unedited)).abs().max().item()

    learner = LocalLearner(network, TrainingSettings(kl_weight=0, max_grad_norm=1e9), 1.0, removal)
    learner.learn(episodes, 1e-3)
    terms = [episode.advantage * own for episode, own in zip(episodes, by_hand, strict=True)]
    loss = -torch.cat(terms).mean()
    weights = dict(reference.named_parameters())
    gradients = torch.autograd.grad(loss, [weights[name] for name in learner.weights], materialize_grads=True)
    ours = torch.cat([weight.grad.flatten() for weight in learner.weights.values() if weight.grad is not None])
    theirs = torch.cat([gradient.flatten() for gradient in gradients])
    in_update = ((ours - theirs).norm() / theirs.norm()).item()

    is_right = in_sampling < min(TOLERANCE, 0.1 * effect) and in_update < TOLERANCE
    outcome = "WRONG" if not is_right else "matches, fast path" if network.shares(16) else "matches, plain path"
    return outcome, f"log-probs {in_sampling:.0e}, gradient {in_update:.0e}"


def outcome_of(model_type: str) -> tuple[str, str]:
    try:
        base = tiny_model(model_type)
    except Exception as error:
        return "not built", _first_line(error)
    try:
        return try_caft(base)
    except CaftError as error:
        return "refused" if type(base).__name__ in str(error) else "UNNAMED", _first_line(error)
    except Exception as error:
        return "CRASHES", _first_line(error)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]


def _out_of_time(*_: object) -> NoReturn:
    raise TimeoutError(f"it takes over {MOST_SECONDS} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--out", type=Path, help="write a row for each architecture to this CSV file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, _out_of_time)
    rows = []
    for model_type in options.model_types:
        signal.alarm(MOST_SECONDS)
        rows.append((model_type, *outcome_of(model_type)))
        print("{:<28}{:<21}{}".format(*rows[-1]), flush=True)
    counts = Counter(outcome for _, outcome, _ in rows)
    print(f"transformers {transformers.__version__}: {dict(counts.most_common())}")
    if options.out:
        with options.out.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("model_type", "outcome", "detail"), *rows])
    sys.exit(any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    main()
