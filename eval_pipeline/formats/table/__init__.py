"""Reads tables of cases: CSV, TSV, XLSX, JSONL, Parquet or a DataFrame."""

from eval_pipeline.formats.table.suite import read_table

__all__ = ["read_table"]
