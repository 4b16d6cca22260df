"""Decisions over stored evaluations: baselines, comparison, calibration and cost estimates."""
