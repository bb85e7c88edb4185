"""The public names for finding a checkpoint, ours or published. The code is in `caft.runs.finding`."""

from caft.runs.finding import Checkpoint, find_checkpoint, find_rollouts

__all__ = ["Checkpoint", "find_checkpoint", "find_rollouts"]
