"""`eval-pipeline gate`."""

import argparse
import json
import os
import sys
from dataclasses import asdict

from eval_pipeline.cli import request
from eval_pipeline.cli.main import FAILED, INCONCLUSIVE, PASSED
from eval_pipeline.cli.options import add_json
from eval_pipeline.cluster.api import KubernetesApi, get_namespaced_name
from eval_pipeline.cluster.gate import check_status, wait_for_decision
from eval_pipeline.model import InputError
from eval_pipeline.model.text import sanitize_line


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--max-age",
        type=request.parse_duration_flag,
        default="25h",
        help="oldest acceptable responses (default: 25h)",
    )
    add("--fresh", action="store_true", help="request a run, and wait for it up to --timeout")
    request.configure_parser(parser)
    add(
        "--reports-bucket",
        metavar="NAME",
        default=os.environ.get("EVAL_PIPELINE_REPORTS_BUCKET"),
        help="where the suite's manifest is (default: the bucket of its last report)",
    )
    add_json(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    api, title = KubernetesApi(), "/".join(arguments.suite)
    if arguments.fresh:
        eval_request = request.create_request(api, arguments)
        print(
            f"Waiting for EvalRequest {'/'.join(get_namespaced_name(eval_request.resource))}",
            file=sys.stderr,
        )
        decision = wait_for_decision(api, eval_request, arguments.timeout, arguments.max_age)
    elif arguments.candidate is not None or arguments.api:
        raise InputError("--candidate needs --fresh: the suite's status covers only the gateway")
    else:
        decision = check_status(api, arguments.suite, arguments.max_age, arguments.reports_bucket)
    if arguments.json:
        print(json.dumps({"suite": title, **asdict(decision)}))
    else:
        evaluation = f" (evaluation {decision.evaluation})" if decision.evaluation else ""
        print(sanitize_line(f"{title} {decision.verdict.upper()}: {decision.reason}{evaluation}"))
    return {"passed": PASSED, "failed": FAILED, "inconclusive": INCONCLUSIVE}[decision.verdict]
