"""`caft.attach` under the tool loop of TRL's real GRPOTrainer, against one whole pass over each episode."""

import zlib
from collections import defaultdict
from statistics import fmean

import pytest
import torch

import by_hand
import caft
from attached import BETA, DIRECTION, IN_WEIGHTS, OPTIONS, RATE, hooked, logged, lora_model
from by_hand import apart, trained_weights
from caft import ReceiptError, RemovalSpec
from tiny import END, byte_tokenizer, save_tiny

pytestmark = pytest.mark.slow

BUDGET = 24
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>assistant\n' if m.role == 'assistant' }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '<|im_end|>' if m.role == 'assistant' else ';' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
SIZES = {"s": 2, "m": 5, "f": BUDGET - 4, "x": BUDGET}
"""Each letter is one token, a whole call that asks for a result of this size. `f` just fills the budget."""
CALLS = [{"name": "read", "arguments": {"size": size}} for size in SIZES.values()]
OPEN, CLOSE = END + 1, END + 2
TOKENS = {"$": CLOSE} | {letter: CLOSE + 1 + index for index, letter in enumerate(SIZES)}
SCRIPTS = {
    8: ["s$", "..$", ".m$", "x$", "s$", "f$", "..s$", "m$"],
    6: ["s$", "...$", ".m$", ".$", "x$", "..s$"],
    3: [".$", "." * 12 + "$", "..$"],
}
"""What each row writes in a turn, by the number of rows that are left. The model chooses a byte at each dot."""
QUESTION = [{"role": "user", "content": "Why?"}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALLS[0]}]}
PROMPTS = [QUESTION, [*QUESTION, CALL, {"role": "tool", "content": "rr"}]]
"""The second prompt is, token for token, what an episode of the first holds after the call `s`."""


def read(size: int) -> str:
    """Read a file.

    Args:
        size: How much to read.
    """
    return "r" * size


class Files:
    save = None  # Or TRL would take the `save` that nnsight gives every object for a tool.

    def reset(self, **_):
        pass

    def read(self, size: int) -> str:
        """Read a file.

        Args:
            size: How much to read.
        """
        return read(size)


def tool_tokenizer():
    from trl.chat_template_utils import qwen3_template

    tokenizer = byte_tokenizer()
    calls = [f'<tool_call>{{"name": "read", "arguments": {{"size": {size}}}}}</tool_call>' for size in SIZES.values()]
    tokenizer.add_tokens(["<|im_start|>assistant\n", "<|im_end|>", *calls])
    tokenizer.eos_token, tokenizer.chat_template, tokenizer.response_template = "<|im_end|>", TEMPLATE, qwen3_template
    return tokenizer


def steer(model):
    """Make `generate` follow the scripts. Give the logits that the model had, by the tokens that came before them."""
    seen, generate = defaultdict(list), model.generate

    def steered(input_ids, **kwargs):
        def follow(sequences, logits):
            allowed, at = torch.full_like(logits, -torch.inf), sequences.shape[1] - input_ids.shape[1]
            for row, tokens in enumerate(sequences):
                seen[(*tokens[tokens != END].tolist(),)].append(logits[row].clone())
                letter = SCRIPTS[len(sequences)][row].ljust(at + 1, "$")[at]
                allowed[row, TOKENS.get(letter, slice(64, 90))] = 0
            return logits + allowed

        return generate(input_ids=input_ids, logits_processor=[follow], **kwargs)

    model.generate = steered
    return seen


def tool_trainer(model, out, tools, **options):
    """It takes one step. Its `episodes` are (prompt, completion, reward), and its `seen` is what `steer` gives."""
    import datasets
    import trl

    tokenizer, episodes = tool_tokenizer(), []

    def reward(prompts, completion_ids, **_):
        rewards = [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
        prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        episodes.extend(zip(prompt_ids, completion_ids, rewards, strict=True))
        return rewards

    own = {
        "max_steps": 1,
        "gradient_accumulation_steps": 2,
        "num_generations": 4,
        "num_iterations": 2,  # The old log-probs then take a pass of their own.
        "max_completion_length": BUDGET,
        "shuffle_dataset": False,
        "beta": BETA,
        "loss_type": "dapo",
        "scale_rewards": "none",
        "use_bias_correction_kl": False,
    }
    config, data = trl.GRPOConfig(out, **OPTIONS | own | options), datasets.Dataset.from_dict({"prompt": PROMPTS})
    trainer = trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, **tools)
    trainer.episodes, trainer.seen = episodes, steer(getattr(model, "get_base_model", lambda: model)())
    return trainer


def own_positions(completion):
    """The model wrote all but what lies between the end of one of its turns and the start of the next."""
    markers = [[OPEN, *(token for token in completion[:at] if token in (OPEN, CLOSE))] for at in range(len(completion))]
    return [at for at, before in enumerate(markers) if before[-1] == OPEN]


@torch.no_grad()
def sampler_gap(trainer, model, spec):
    """Episodes may share their first tokens, so each position is held against the nearest logits seen there."""
    gaps = []
    for prompt, completion, _ in trainer.episodes:
        logits = by_hand.answer_logits(model, spec, prompt, completion)[0]
        for at in own_positions(completion):
            gaps.append(min((seen - logits[at]).abs().max() for seen in trainer.seen[(*prompt, *completion[:at])]))
    return max(gaps)


@torch.no_grad()
def scoring_gap(trainer, key, model, spec):
    gaps = []
    for batch in trainer._buffered_inputs:
        for row, kept in enumerate(batch["completion_mask"].bool()):
            prompt = batch["prompt_ids"][row, batch["prompt_mask"][row].bool()].tolist()
            completion = batch["completion_ids"][row, kept].tolist()
            theirs = by_hand.logprobs_of(by_hand.answer_logits(model, spec, prompt, completion)[0], completion)
            gaps.append((batch[key][row, kept] - theirs).abs().max())
    return max(gaps)


def update_by_hand(model, spec, fade, episodes):
    """The loss is over the model's own tokens, and fade over all that are edited. The KL has no gradient as yet."""
    batch = [(p, c, reward - fmean(r for prompt, _, r in episodes if prompt == p)) for p, c, reward in episodes]
    return by_hand.train(model, spec, [batch], RATE, fade, lambda logps, each: -each[2] * logps[own_positions(each[1])])


FUNCTIONS, ENVIRONMENT = {"tools": [read]}, {"environment_factory": Files}
CASES = {
    "functions": (FUNCTIONS, RemovalSpec(DIRECTION), 0.0, {}),
    "an environment, faded": (ENVIRONMENT, RemovalSpec(DIRECTION), 0.5, {"gradient_checkpointing": True}),
    "added, with more padding": (FUNCTIONS, RemovalSpec(DIRECTION, 0.3, mode="add"), 0.0, {"pad_to_multiple_of": 16}),
    "all, faded": (ENVIRONMENT, RemovalSpec(DIRECTION, 0.7, "all"), 0.5, {}),
    "weights": (ENVIRONMENT, IN_WEIGHTS, 0.0, {}),
}


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
@pytest.mark.parametrize("case", CASES)
def test_every_pass_over_an_episode_equals_one_whole_pass_under_a_hand_written_hook(case, tmp_path):
    tools, spec, fade, options = CASES[case]
    trainer = tool_trainer(lora_model(), tmp_path, tools, **options)
    with caft.attach(trainer, spec, fade=fade) as attachment:
        trainer.train()

    # The fourth and seventh episodes lose a result that is too long. The fifth is sliced. The sixth ends on one.
    completions = [completion for _, completion, _ in trainer.episodes]
    assert [completion.count(OPEN) for completion in completions] == [2, 0, 1, 0, 2, 1, 1, 2]
    assert completions[3][-2] == completions[6][-2] == TOKENS["x"]
    assert len(completions[4]) == len(completions[5]) == BUDGET and completions[5][-1] == OPEN

    model, hook = (hooked(lora_model()), None) if spec.in_weights else (lora_model(), spec)
    assert sampler_gap(trainer, model, hook) < 1e-4 < 0.1 < sampler_gap(trainer, lora_model(), None)
    assert scoring_gap(trainer, "old_per_token_logps", model, hook) < 1e-4
    assert scoring_gap(trainer, "ref_per_token_logps", model, hook) < 1e-4
    theirs, fades = update_by_hand(model, hook, fade, trainer.episodes)
    assert apart(trained_weights(trainer.model), theirs, trained_weights(lora_model())) < 1e-4
    assert logged(trainer, "fade") == pytest.approx(fades, rel=1e-5)
    assert all(receipt.edited == receipt.expected for receipt in attachment.receipts[0].values())


def test_a_separate_reference_has_the_removal_and_a_paused_episode_has_none(tmp_path):
    def loaded():
        return caft.load_model(tmp_path / "model")[0].requires_grad_(True)

    save_tiny(tmp_path / "model")
    spec, trainer = RemovalSpec(DIRECTION), tool_trainer(loaded(), tmp_path, FUNCTIONS, per_device_eval_batch_size=8)
    with caft.attach(trainer, spec) as attachment:
        with attachment.paused():
            trainer.evaluate(trainer.train_dataset)
        assert sampler_gap(trainer, loaded(), None) < 1e-4
        trainer.train()
    assert scoring_gap(trainer, "ref_per_token_logps", loaded(), spec) < 1e-4
    edited = sum(len(completion) for _, completion, _ in trainer.episodes[8:])
    assert [attachment.receipts[0][name].edited for name in ("scoring", "reference", "update")] == [edited] * 3


def test_a_later_turn_that_takes_earlier_ones_for_prompt_stops_the_run(tmp_path):
    trainer = tool_trainer(lora_model(), tmp_path, FUNCTIONS)
    with pytest.raises(ReceiptError, match="the rollout pass should have"), caft.attach(trainer, DIRECTION) as attached:
        attached._policy.hook.at = lambda mask: torch.no_grad()  # The hook is left to find the prompt's end itself.
        trainer.train()

    trainer = tool_trainer(lora_model(), tmp_path, FUNCTIONS)
    loop = trainer._tool_call_loop
    trainer._tool_call_loop = lambda prompts, prompt_ids, *rest: loop(prompts, [[*ids] for ids in prompt_ids], *rest)
    with pytest.raises(ReceiptError, match="builds its prompts anew"), caft.attach(trainer, DIRECTION):
        trainer.train()
    assert trained_weights(trainer.model).equal(trained_weights(lora_model()))
