"""The settings of a run: `RunSettings`, and a class for each of its tables."""

from caft.environment.settings import EnvironmentSettings
from caft.settings.remedies import RemedySettings
from caft.settings.run import (
    MAIN,
    CurveSettings,
    DistillingSettings,
    EvaluationSettings,
    ModelSettings,
    PrimingSettings,
    RunSettings,
    SamplingSettings,
    TrainingSettings,
    VerlSettings,
)

__all__ = [
    "MAIN",
    "CurveSettings",
    "DistillingSettings",
    "EnvironmentSettings",
    "EvaluationSettings",
    "ModelSettings",
    "PrimingSettings",
    "RemedySettings",
    "RunSettings",
    "SamplingSettings",
    "TrainingSettings",
    "VerlSettings",
]
