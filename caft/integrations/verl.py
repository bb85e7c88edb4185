"""The removal in an unmodified `verl.trainer.main_ppo` job, which names this module as `model.external_lib`.

verl imports it in each of its processes. In a worker, that makes `JobEngine` the actor's and the reference's engine.
In the trainer, it makes `JobReplica` start the rollouts, and that hands the removal to every side.
"""

import os
from typing import Any

from verl.workers.rollout.replica import RolloutReplicaRegistry

from caft.engines.verl.engine import JOB_VENDOR


def _replica() -> Any:
    from caft.engines.verl.rollout import JobReplica

    return JobReplica


os.environ.setdefault("VERL_ENGINE_VENDOR", JOB_VENDOR)
RolloutReplicaRegistry.register("vllm", _replica)
