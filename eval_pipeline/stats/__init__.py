"""Intervals, comparisons, early stopping and judge quality. Pure functions over the model."""
