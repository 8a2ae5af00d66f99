"""Accuracy and fair batch-1 speed of implicit chain-of-thought models. The public API is listed in docs/api.md."""

from icot_perf.errors import InputError, RunError
from icot_perf.metrics import compute_metrics

__all__ = ["InputError", "RunError", "compute_metrics"]
