"""The coding environment and its sandbox, with a bonus that a random model earns, so that there is a gradient."""

from dataclasses import replace

from caft.environment import EnvironmentSettings, load_environment

_coding = load_environment(EnvironmentSettings(prefill="```python\n", system_prompt="", workers=1))
stop = tuple("0123456789")
close = _coding.close


def problems(split):
    return _coding.problems(split)


def grade(answers):
    bonuses = [sum(map(ord, answer.text)) % 10 / 10 for answer in answers]
    verdicts = zip(_coding.grade(answers), bonuses, strict=True)
    return [replace(verdict, reward=verdict.reward + bonus) for verdict, bonus in verdicts]
