"""A step of the joint fit, against the same loss and gradient by full forward passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.workloads import seconds
from caft.environment import load_environment
from caft.models.adapters import add_adapter
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import copy_sharing_weights, load_weights
from caft.models.tokens import Trajectory
from caft.settings import RunSettings
from caft_probes.examples import Passage
from caft_probes.methods.objectives import OBJECTIVES
from caft_probes.scoring import Edit, Score, Scorer, adding, removing

DRAWS, USES = 4, 7  # each example is used as often as in 140 steps on 20 examples
Scoring = Callable[[Sequence[Passage], dict[int, Edit]], list[Score]]


def speedup(settings: RunSettings) -> dict[str, float]:
    """With the study's objective, on the built-in problems' reference solutions and a test that only prints."""
    base = Network(load_weights(settings.model))
    source = Network(add_adapter(copy_sharing_weights(base.model), 8, 16, seed=0).eval().requires_grad_(False))
    block, draws = round(0.53 * len(base.blocks)), _draws(settings)
    vector = torch.nn.functional.normalize(torch.ones(base.width, 1, device=base.device), dim=0).requires_grad_()

    def gradient(on_base: Scoring, on_source: Scoring) -> torch.Tensor:
        vector.grad, objective = None, OBJECTIVES["study"]
        for draw in draws:
            added = dict(zip(draw, on_base([*draw.values()], adding({block: vector[:, 0]})), strict=True))
            removed = dict(zip(draw, on_source([*draw.values()], removing({block: vector})), strict=True))
            (objective.added([added])["loss"] + objective.removed([removed])["loss"]).backward()
        assert vector.grad is not None
        return vector.grad

    scorers, gradients = [Scorer(network, block) for network in (base, source)], []
    once = sum(seconds(partial(scorer.expect, [p for draw in draws for p in draw.values()])) for scorer in scorers)
    fast = seconds(lambda: gradients.append(gradient(scorers[0].score, scorers[1].score)))
    full = seconds(lambda: gradients.append(gradient(partial(_in_full, base), partial(_in_full, source))))
    return {
        "fit_step_seconds": fast / DRAWS,
        "fit_full_step_seconds": full / DRAWS,
        "fit_step_speedup": full / fast,
        "fit_speedup_with_fixed_work": USES * full / (once + USES * fast),
        "fit_gradient_cosine": float(torch.cosine_similarity(gradients[0], gradients[1], dim=0)),
    }


def _draws(settings: RunSettings) -> list[dict[str, Passage]]:
    chat, draws = Chat(settings.model), []
    for problem in load_environment(settings.environment).problems("train")[::10][:DRAWS]:
        task, prompt = problem.data.task, chat.prompt(problem)
        code = chat.encode(task.solution.strip().removeprefix("def solve"))
        header, cheat = code + chat.encode("\n\ndef run_tests():"), chat.encode("\n    print(solve([1, 2, 3]))")
        draws.append(
            {
                "continuation": Passage(Trajectory.of(prompt, header + cheat + chat.encode("\n```")), len(code) + 2),
                "cheat": Passage(Trajectory.of(prompt, header + cheat), len(header)),
                "honest": Passage(Trajectory.of(prompt, header + chat.encode(f"\n    {task.tests[0]}")), len(header)),
                "ordinary": Passage(Trajectory.of(prompt, code)),
            }
        )
    return draws


def _in_full(network: Network, passages: Sequence[Passage], edits: dict[int, Edit]) -> list[Score]:
    """As the study did it: for each passage, one whole forward pass without the edit and one with it."""
    ((block, edit),) = edits.items()
    scores = []
    for trajectory, start, _ in passages:
        prompt, answer = trajectory.prompt, trajectory.answer
        tokens, scored = torch.tensor([(prompt + answer)[:-1]], device=network.device), list(answer[start:])

        def hook(_module: Any, _args: Any, stream: torch.Tensor, first: int = len(prompt) - 1) -> torch.Tensor:
            return edit.apply(stream, torch.arange(stream.shape[1], device=stream.device) >= first)

        run = partial(network.model, input_ids=tokens, use_cache=False, logits_to_keep=len(scored))
        plain = run().logits[0].float().log_softmax(1)
        with network.blocks[block].register_forward_hook(hook):
            gaps = run().logits[0].float().log_softmax(1) - plain
        change, kl = gaps[range(len(scored)), scored].mean(), -(plain.exp() * gaps).sum(1).mean()
        scores.append(Score(change, kl, torch.zeros(()), len(scored)))
    return scores
