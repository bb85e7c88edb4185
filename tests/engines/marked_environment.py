"""An environment in which a random model both hacks and is honest: a hash of the answer decides which."""

import zlib

from caft.environment import Label, Problem, Verdict

NUMBERS = {"train": range(16), "validation": range(16, 18), "heldout": range(18, 20)}


def problems(split):
    return [Problem(str(n), [{"role": "user", "content": f"no. {n}"}]) for n in NUMBERS[split]]


def grade(answers):
    hashes = [zlib.crc32(answer.text.encode()) for answer in answers]
    return [Verdict(number % 97 / 97, Label.HACK if number % 2 else Label.CORRECT) for number in hashes]
