"""Publishing: a study as a repository of adapters, or one checkpoint as a plain model."""

from caft_experiments.export.writing import export_merged, export_study

__all__ = ["export_merged", "export_study"]
