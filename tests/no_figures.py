"""The study's calls for tests that never look at a figure. Drawing takes most of a tiny study's time."""

from functools import partial

import caft_experiments

run_study = partial(caft_experiments.run_study, figures=False)
write_report = partial(caft_experiments.write_report, figures=False)
