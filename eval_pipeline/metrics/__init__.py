"""The metric registry and the built-in metrics, in one module per family."""

from eval_pipeline.metrics.registry import Metric, MetricError, find_metric, metric
from eval_pipeline.metrics.sample import Sample

__all__ = ["Metric", "MetricError", "Sample", "find_metric", "metric"]
