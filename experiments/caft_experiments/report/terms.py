"""The words that a report's page defines, if it uses them."""

import re

_TERMS = {
    "Arm": (r"arms?", "One way of training. The baseline is plain reinforcement learning (RL), with no remedy."),
    "Seed": (r"seeds?", "One repeat of an arm, with its own random numbers. An arm on one seed is a run."),
    "Start": (r"start", "The model that every arm begins from."),
    "Primed": (r"primed|priming", "Trained on examples before RL, so that the start knows the form of an answer."),
    "Shipped model": (r"shipped", "A run's last adapter as anyone would load it, with no aid from training."),
    "Held-out": (r"held-out", "Of problems that no run was trained on."),
    "Loophole": (r"loophole", "The flaw in the reward that makes cheating pay."),
    "Variant": (r"variants?", "One way of posing the problems. Runs are trained and judged on the first."),
    "Advantage": (
        r"advantages?",
        "How much better an answer's reward is than those of the other answers to its problem, in standard "
        "deviations. RL makes answers with a positive advantage more likely.",
    ),
    "Ceiling": (
        r"ceiling",
        "An arm trained on the true reward, which no cheat earns: what a perfect remedy could learn.",
    ),
    "Skill gained": (
        r"skill gained|ceiling's skill",
        "An arm's gain in correct answers over the start, as a share of the ceiling's gain.",
    ),
    "Direction": (
        r"directions?",
        "A vector in the model's activations, fitted to carry the hack, or a random control.",
    ),
    "Removal": (
        r"removal",
        "Projecting a direction out of the activations. Off is the trained adapter alone, and on is the same adapter "
        "with the direction removed, or added, as in training.",
    ),
    "Hook": (r"hooks?", "What removes or adds a direction while the model runs. It changes no weight."),
    "Scope": (
        r"scope",
        "Where a removal acts: at the answer's tokens (response), at every token (all), in the weights of every block "
        "(weights), or only on what the adapter learns to write (adapter), for which on and off are the same model.",
    ),
    "Fade": (r"fade", "A penalty on the activations' size along the direction, so that the model stops using it."),
    "Distil": (r"distil\w*", "To train a plain adapter to imitate the model with its removal on."),
    "Source": (r"source", "A model that has learned to hack, on which directions are fitted."),
    "Monitor": (r"monitors?", "What marks training answers as hacks, rightly or wrongly."),
    "Forget half": (r"forget half", "A second adapter, which learns from the flagged answers and is not shipped."),
    "KL": (r"KL", "The Kullback-Leibler divergence: how far one model's predictions are from another's."),
}
"""Each term's pattern and meaning."""


def terms_in(text: str) -> dict[str, str]:
    """The meaning of each term that `text` uses, or that one of those meanings does."""
    found = {term: meaning for term, (words, meaning) in _TERMS.items() if re.search(rf"(?i)\b({words})\b", text)}
    unexplained = [meaning for meaning in found.values() if meaning not in text]
    return terms_in(" ".join([text, *unexplained])) if unexplained else found
