"""Execution of evaluations.

`stages` has the five stage functions, and `pipeline` runs them in order. They are built from:

- `planner`, `resume` and `rescore`: create an evaluation or a revision of one;
- `trial_scheduler` and `trial_runner`: choose the trials to run, and run one;
- `metric_scheduler` and `metric_executor`: choose the judgements to obtain, and obtain one;
- `reducer` and `verdict`: reduce judgements to results, and results to a verdict.
"""
