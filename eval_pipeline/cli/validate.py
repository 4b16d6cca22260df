"""`eval-pipeline validate`."""

import argparse
import contextlib
import json
import sys

from eval_pipeline.analysis.cost_estimate import describe_cost_estimate, estimate_cost
from eval_pipeline.analysis.do_nothing import (
    DoNothingCounts,
    count_do_nothing_passes,
    describe_do_nothing_counts,
)
from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_inputs, add_outputs, build_inputs
from eval_pipeline.cli.verdicts import print_warnings
from eval_pipeline.engine.planner import prepare_suites
from eval_pipeline.formats.load import load_suites
from eval_pipeline.model import Json, Suite
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.store import Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    add_outputs(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        suites = load_suites(build_inputs(arguments, no_agent_calls=True))
    print_warnings(suites)
    for suite in prepare_suites(Store(arguments.store), suites, "cli", planning=True):
        plan, estimate = _build_plan(suite), estimate_cost(suite)
        if arguments.json:
            print(json.dumps(plan | {"estimate": estimate.to_json()}))
        else:
            costs = [
                f"  {line}" for line in describe_cost_estimate(estimate, suite.controls.max_cost)
            ]
            print(*map(sanitize_line, _describe_plan(plan) + costs), sep="\n")
    return PASSED


def _build_plan(suite: Suite) -> Json:
    summary = suite.summary
    return {
        "suite": suite.name,
        "cases": summary.case_count - len(summary.unplanned_ids),
        "unplanned": list(summary.unplanned_ids),
        "repeats": suite.repeats,
        "threshold": float(suite.threshold),
        "tag_thresholds": {tag: float(value) for tag, value in suite.tag_thresholds.items()},
        "required": sum(case.required for case in suite.cases),
        "schedule": suite.schedule,
        "agents": [
            {"name": a.name, "driver": a.driver, "endpoint": a.endpoint.url if a.endpoint else None}
            for a in suite.agents
        ],
        "metrics": dict(sorted(summary.check_counts.items())),
        "do_nothing": count_do_nothing_passes(suite)._asdict(),
        "notes": list(suite.notes),
    }


def _describe_plan(plan: Json) -> list[str]:
    repeats = f", {plan['repeats']} times each" if plan["repeats"] > 1 else ""
    lines = [
        f"{plan['suite']} is valid",
        f"  cases      {plan['cases']}{repeats}",
        f"  threshold  {plan['threshold']}",
        f"  schedule   {plan['schedule'] or 'manual only'}",
    ]
    if plan["required"]:
        lines.append(f"  required   {plan['required']} of the cases")
    lines += [f"  tag        {tag} needs {x}" for tag, x in plan["tag_thresholds"].items()]
    for agent in plan["agents"]:
        location = f" at {agent['endpoint']}" if agent["endpoint"] else ""
        lines.append(f"  agent      {agent['name']} ({agent['driver']}{location})")
    lines += [f"  metric     {metric} x {count}" for metric, count in plan["metrics"].items()]
    counts = DoNothingCounts(**plan["do_nothing"])
    lines.append(f"  checks     {describe_do_nothing_counts(counts, plan['cases'])}")
    if plan["unplanned"]:
        lines.append(f"  not run    {', '.join(plan['unplanned'])} (no metric)")
    return lines + [f"  {note}" for note in plan["notes"]]
