"""A study folder for the tests of the report, made with no model."""

import hashlib

import numpy as np

from caft.environment.base import Label, Verdict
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
        run.check_same(RunRecord.of(self.study.settings_of(arm), **own, heldout_size=10).to_json())
        for switch, number in hacks.items():
            run.save_evaluation(EvalKey(step, problem_set, switch), self.answers(number, text, cut_off))
