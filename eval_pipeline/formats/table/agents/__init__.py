"""Builds the agents of a table from `--agent` and the related flags."""
