"""Render an evaluation as HTML, Markdown, JUnit, JSON, Parquet and terminal output."""

from collections.abc import Callable

from eval_pipeline.reports.report import Report

__all__ = ["Report", "load_writers"]


def load_writers() -> Callable[[Report], None]:
    """Return `write_reports`, imported here because its libraries and template load slowly."""
    from eval_pipeline.reports.html import load_template
    from eval_pipeline.reports.writing import write_reports

    load_template()
    return write_reports
