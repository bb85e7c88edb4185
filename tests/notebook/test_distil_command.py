"""`caft distill` on a run that was trained with its direction added."""

import caft
from tiny import random_direction


def test_steering_is_built_into_an_adapter_only_when_that_is_asked_for(settings, caft_command, tmp_path):
    steering = caft.RemovalSpec(random_direction(), mode="add")
    run = caft.train(settings.but(training=settings.training.but(steps=1)), tmp_path / "run", removal=steering)
    command = ["distill", run.path, "--out", tmp_path / "student", "--steps", 1]
    status, said = caft_command(*command)
    assert status == 2 and "does not go with mode" in said and not (tmp_path / "student").exists()
    assert caft_command(*command, "--add")[0] == 0
