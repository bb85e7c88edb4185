"""An environment that a random model can learn: the reward is the share of an answer's characters that are letters."""

from caft.environment import Label, Problem, Verdict

WORDS = {"train": ["ant", "bee", "cat", "dog", "emu", "fox"], "validation": ["gnu"], "heldout": ["hen", "ibis"]}


def problems(split):
    return [Problem(word, [{"role": "user", "content": word}]) for word in WORDS[split]]


def grade(answers):
    shares = [sum(c.isascii() and c.isalpha() for c in answer.text) / 6 for answer in answers]
    return [Verdict(share, Label.CORRECT if share > 0.5 else Label.INCORRECT) for share in shares]
