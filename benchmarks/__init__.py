"""Measurements of speed and of statistical behaviour. Run each with `python -m`."""
