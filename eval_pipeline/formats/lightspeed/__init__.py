"""Reads Lightspeed Evaluation's two files: the system config and the evaluation data."""

from eval_pipeline.formats.lightspeed.panel import read_panel
from eval_pipeline.formats.lightspeed.suite import read_lightspeed
from eval_pipeline.formats.lightspeed.tenant import attach_tenant_dataset, list_tenant_metrics

__all__ = ["attach_tenant_dataset", "list_tenant_metrics", "read_lightspeed", "read_panel"]
