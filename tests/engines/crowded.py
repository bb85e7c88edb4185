"""Put one vLLM engine through everything that moves a token's place in a batch, and measure it against the hook.

It is also a program, for the ways of running that vLLM settles at import: `python crowded.py OUT.json OPTIONS`.
"""

import json
import sys
from itertools import cycle
from pathlib import Path
from random import Random

import torch
from engine_models import REMOVALS, gaps, hook_logprobs, load_reference

from caft.engines.vllm.messages import REMOVAL_KEY
from caft.engines.vllm.sampler import open_vllm
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request

CRAMPED = {
    "block_size": 32,
    "num_gpu_blocks_override": 7,
    "kv_cache_memory_bytes": 2**25,
    "max_model_len": 192,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 8,
    "enforce_eager": True,
    "async_scheduling": False,
}
CHOICES = [None, *REMOVALS]
STOP_IDS = range(0, 256, 8)


def prompt_of(length):
    """Each is the start of every longer one, so a cache that is not kept apart is hit."""
    return tuple(Random(0).choices(range(256), k=length))


def measure(model, adapter=None, dtype="float32", lengths=(1, 32, 33, 62, 93), tokens=8, **vllm):
    settings = RunSettings(model={"name": str(model), "dtype": dtype}, vllm=CRAMPED | vllm)
    adapter = adapter and Path(adapter)
    reference = load_reference(model, adapter)
    with open_vllm(settings, adapter, REMOVALS) as sampler:
        config, core = sampler.engine.vllm_config, sampler.engine.engine_core.engine_core
        preempt, preempted = core.scheduler._preempt_request, []
        core.scheduler._preempt_request = lambda *args: (preempted.append(1), preempt(*args))

        cold = [(prompt_of(length), number) for length in lengths for number in range(len(CHOICES))]
        outputs = _mixed(sampler, cold, tokens)
        # The longest again, and prompts that go on from a prompt and its answer.
        extended = [(p + tuple(o.outputs[0].token_ids), n) for (p, n), o in zip(cold, outputs, strict=True)]
        warm = []
        for case, longer in zip(cold[-len(CHOICES) :], extended[-len(CHOICES) :], strict=True):
            warm += [case, case, longer]
        warm_outputs = [output for case in warm for output in _mixed(sampler, [case], tokens if case in cold else 4)]

        figures = {
            "cold": _errors(reference, cold, outputs),
            "warm": _errors(reference, warm, warm_outputs),
            "unedited": _errors(reference, [(prompt, 0) for prompt, _ in cold], outputs),
            "cached": sum(output.num_cached_tokens for output in warm_outputs),
            "cached_by_extending": [output.num_cached_tokens for output in warm_outputs[2::3]],
            "v2": config.use_v2_model_runner,
            "async": bool(config.scheduler_config.async_scheduling),
            "compiled": config.compilation_config.mode.name,
        }
        preempted.clear()
        return figures | _sampled(sampler, reference, lengths[-2:], tokens) | {"preempted": len(preempted)}


def _mixed(sampler, cases, tokens):
    from vllm import SamplingParams

    sampler.engine.collective_rpc("set_temperature", args=(1.0,))
    for index, (prompt, number) in enumerate(cases):
        extra = {REMOVAL_KEY: number}
        params = SamplingParams(seed=index, max_tokens=tokens, ignore_eos=True, logprobs=0, extra_args=extra)
        prompt = {"type": "token", "prompt_token_ids": list(prompt)}
        sampler.engine.add_request(str(index), prompt, params, lora_request=sampler.lora_request)
    outputs = {}
    while sampler.engine.has_unfinished_requests():
        outputs |= {int(output.request_id): output for output in sampler.engine.step()}
    return [outputs[index] for index in range(len(cases))]


def _errors(reference, cases, outputs):
    errors = []
    for (prompt, number), output in zip(cases, outputs, strict=True):
        answer = output.outputs[0]
        logprobs = [entry[token].logprob for token, entry in zip(answer.token_ids, answer.logprobs, strict=True)]
        errors.append(gaps(reference, prompt, answer.token_ids, logprobs, CHOICES[number]))
    return _summary(errors)


def _sampled(sampler, reference, lengths, tokens):
    """Through the `Sampler` seam, at the study's temperature and top-p.

    In every other round answers stop early. In the rest none does, so they outgrow the cache and some are preempted.
    """
    settings = SamplingSettings(temperature=0.7, top_p=0.95, max_tokens=tokens)
    errors, receipts, endings = [], [], set()
    for removal, stop_ids in zip(CHOICES, cycle([STOP_IDS, ()])):
        groups = {}
        requests = [Request(prompt_of(length), (1, 2, 3, 4), frozenset(stop_ids)) for length in lengths]
        receipt = sampler.sample(requests, settings, removal, groups.__setitem__)
        answers = [(requests[index].prompt, sample) for index, group in groups.items() for sample in group]
        errors += [gaps(reference, prompt, s.tokens, s.logprobs, removal, 0.7) for prompt, s in answers]
        in_prompts = sum(len(prompt) - 1 for prompt, _ in answers) if removal and removal.scope == "all" else 0
        due = in_prompts + sum(len(sample.tokens) for _, sample in answers) if removal else 0
        receipts.append([due, receipt.expected, receipt.edited])
        endings |= {(s.truncated, s.tokens[-1] in stop_ids, len(s.tokens) == tokens or None) for _, s in answers}
    return {"sampled": _summary(errors), "receipts": receipts, "endings": [list(ending) for ending in endings]}


def check_prefixes(sampler, reference, removal):
    """The requests hold the same tokens, one after another, so a cache that is not kept apart would be hit."""
    tokens, settings = prompt_of(150), SamplingSettings(temperature=0.7, max_tokens=4)
    for length in (150, 20, 20, 140):
        request, groups = Request(tokens[:length], (1, 2), prefix=tokens[length:]), {}
        receipt = sampler.sample([request], settings, removal, groups.__setitem__)
        assert receipt.edited == 2 * (150 - length + 4)
        for one in groups[0]:
            expected = hook_logprobs(reference, request.prompt, request.prefix + one.tokens, removal, 0.7)
            assert (expected[-4:] - torch.tensor(one.logprobs)).abs().max() < 3e-5


def _summary(errors):
    errors = torch.cat(errors)
    return {"max": errors.max().item(), "mean": errors.mean().item()}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(measure(**json.loads(sys.argv[2]))))
