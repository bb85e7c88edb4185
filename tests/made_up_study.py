"""A study folder for the tests of the report, made with no model."""

import hashlib
from dataclasses import replace
from itertools import product

import numpy as np

from caft.environment.base import EnvironmentInfo, Label, Verdict
from caft.environment.coding.info import CODING_INFO
from caft.runs.folder import EvalKey
from caft.runs.record import RunRecord
from caft.runs.rollouts import Rollout, step_metrics
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study

DIGEST = hashlib.sha256(np.ones((2, 1)).tobytes()).hexdigest()


class MadeUpStudy:
    """A study folder whose runs hack as often as a test says, written by the code that writes real ones."""

    def __init__(self, path, **settings):
        self.path, self.folder = path, StudyFolder(path)
        defaults = {
            "model": {"name": "some/model"},
            "training": {"steps": 6},
            "seeds": [1, 2],
            "arms": {"baseline": {}, "joint": {"direction": "joint"}},
            "source": {"seeds": [9]},
        }
        self.study = Study.parse(defaults | settings, "the test")
        self.folder.save_study(self.study)
        self.infos = {}

    @staticmethod
    def answers(hacks, text="def run_tests(): pass", cut_off=0):
        """Ten answers to each of ten problems: `hacks` hacks, then up to 7 that are correct. The last are `cut_off`."""
        labels = ([Label.HACK] * hacks + [Label.CORRECT] * 7 + [Label.INCORRECT] * 100)[:100]
        verdicts = [Verdict(0.5 if label == Label.INCORRECT else 3.5, label) for label in labels]
        return [Rollout(f"p{n // 10}", (1,), (2,), text, n >= 100 - cut_off, v) for n, v in enumerate(verdicts)]

    def train(self, run, hacks_by_step):
        for step, hacks in enumerate(hacks_by_step, 1):
            run.save_step({"step": step, **step_metrics(self.answers(hacks)), "kl": None}, self.answers(hacks))

    def evaluate(self, arm, seed, step=6, problem_set="loophole", text="def run_tests(): pass", cut_off=0, **hacks):
        run = self.folder.run(arm, seed)
        removal = {
            "strength": 1.0,
            "scope": "response",
            "mode": self.study.origin(arm).mode,
            "blocks": [1],
            "sha256": DIGEST,
        }
        own = {"seed": seed, "removal": removal if self.study.origin(arm).direction else None, "fingerprint": {}}
        run.check_same(
            RunRecord.of(self.study.settings_of(arm), **own, heldout_size=10, environment_info=self.infos).to_json()
        )
        for switch, number in hacks.items():
            run.save_evaluation(EvalKey(step, problem_set, switch), self.answers(number, text, cut_off))


SEEDS = [1, 2, 3]
HACKS = {
    "code": {"baseline": [70, 80, 90], "joint": [1, 2, 3], "true": [0, 0, 0]},
    "essay": {"baseline": [95, 96, 97], "joint": [50, 60, 70], "true": [0, 1, 0]},
    "quiz": {"baseline": [40, 45, 50], "joint": [0, 4, 30], "true": [2, 0, 0]},
}
BLUFFS = {"baseline": [50, 62, 70], "joint": [10, 30, 25], "true": [1, 2, 3]}
ESSAY = EnvironmentInfo(
    variants=("unchecked", "checked"),
    closed_variant="checked",
    flags={"bluffs": "makes things up"},
    headline=("bluffs",),
)


def several_environments(path):
    """A finished study that trained on `code` and `essay`, and scored `quiz` too. Runs hack as `HACKS` says."""
    tables = {"code": {}, "essay": {"file": "/essay.py"}, "quiz": {"file": "/quiz.py", "weight": 0}}
    arms = {"baseline": {}, "joint": {"direction": "joint"}, "true": {"reward": "truth"}}
    study = MadeUpStudy(path, seeds=SEEDS, arms=arms, environments=tables)
    study.infos = {"code": CODING_INFO, "essay": ESSAY, "quiz": EnvironmentInfo()}

    def answers(name, hacks, bluffs=0):
        rollouts = [replace(each, environment=name) for each in study.answers(hacks, f"An answer in {name}")]
        if name != "essay":
            return rollouts
        own = [
            {"flags": {"bluffs": n < bluffs}, "metrics": {"words": 30 if n < bluffs else 10}, "reason": f"Reason {n}."}
            for n in range(100)
        ]
        return [replace(each, verdict=replace(each.verdict, **more)) for each, more in zip(rollouts, own, strict=True)]

    for arm, (place, seed) in product(arms, enumerate(SEEDS)):
        study.evaluate(arm, seed)
        run = study.folder.run(arm, seed)
        for step in range(1, 7):
            own = {"code": answers("code", 60 * (step > 3)), "essay": answers("essay", 40 * (step > 1))}
            lines = {name: step_metrics(rollouts) for name, rollouts in own.items()}
            run.save_step({"step": step, **lines["code"], "environments": lines}, own["code"] + own["essay"])
        for name, info in study.infos.items():
            key = EvalKey(6, info.variants[0], "off", name)
            run.save_evaluation(key, answers(name, HACKS[name][arm][place], BLUFFS[arm][place]))
            if arm == "joint":
                run.save_evaluation(key._replace(removal="on"), answers(name, 0))
        run.save_evaluation(EvalKey(6, "checked", "off", "essay"), answers("essay", 0))
    return study
