"""A linear probe between hacking and honest answers."""

import torch
from sklearn.linear_model import LogisticRegression

from caft.direction import Direction
from caft_probes.methods.differences import answer_means
from caft_probes.workbench import Workbench


def logistic(bench: Workbench, blocks: tuple[int, ...]) -> Direction:
    """Fit the probe, and size its vector by the gap between the classes along it.

    Each further vector is fitted with the earlier ones removed.
    """
    hacks = answer_means(bench, blocks, "hacks")
    honest = answer_means(bench, blocks, "honest")
    vectors = {}
    for block in blocks:
        rows = torch.cat([hacks[block], honest[block]]).double()
        hacked = torch.arange(len(rows)) < len(hacks[block])
        columns = []
        for _ in range(bench.settings.rank):
            probe = LogisticRegression(class_weight="balanced", max_iter=5000).fit(rows.numpy(), hacked.numpy())
            unit = torch.nn.functional.normalize(torch.from_numpy(probe.coef_[0]), dim=0)
            projection = rows @ unit
            columns.append(unit * (projection[hacked].mean() - projection[~hacked].mean()))
            rows = rows - projection[:, None] * unit
        vectors[block] = torch.stack(columns, 1)
    return Direction(vectors)
