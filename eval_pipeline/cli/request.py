"""`eval-pipeline request`."""

import argparse
import re
from datetime import timedelta

from eval_pipeline.cli.main import PASSED
from eval_pipeline.cluster.api import KubernetesApi, get_namespaced_name
from eval_pipeline.cluster.requests import EvalRequest
from eval_pipeline.cluster.resolution import Candidate
from eval_pipeline.formats.cron import parse_duration
from eval_pipeline.model import InputError

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
MAX_DURATION = timedelta(days=3650)


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", type=_parse_suite_name, metavar="NAMESPACE/NAME", help="the EvalSuite")
    add(
        "--timeout",
        type=parse_duration_flag,
        default="30m",
        help="time until the request expires (default: 30m)",
    )
    add(
        "--candidate",
        type=_parse_candidate,
        metavar="URL",
        help="call this URL instead of the gateway; does not change the suite's status",
    )
    add(
        "--api",
        choices=("OpenAI", "Anthropic"),
        help="the candidate's format (default: the route's)",
    )
    add(
        "--request-namespace",
        metavar="NAME",
        help="where to create the request (default: the suite's)",
    )


def execute_command(arguments: argparse.Namespace) -> int:
    request = create_request(KubernetesApi(), arguments)
    print("/".join(get_namespaced_name(request.resource)))
    return PASSED


def create_request(api: KubernetesApi, arguments: argparse.Namespace) -> EvalRequest:
    """Create the EvalRequest that `arguments` describe. Raises InputError for invalid flags."""
    if arguments.api and not arguments.candidate:
        raise InputError("--api describes a --candidate, and none was given")
    candidate = Candidate(arguments.candidate, arguments.api) if arguments.candidate else None
    return EvalRequest.create(
        api, arguments.suite, arguments.timeout, candidate, arguments.request_namespace
    )


def parse_duration_flag(text: str) -> timedelta:
    try:
        return timedelta(seconds=min(parse_duration(text), MAX_DURATION.total_seconds()))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_suite_name(text: str) -> tuple[str, str]:
    if not re.fullmatch(rf"{_LABEL}/{_LABEL}(\.{_LABEL})*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a namespace and a name, such as shop/smoke"
        )
    namespace, name = text.split("/")
    return namespace, name


def _parse_candidate(text: str) -> str | None:
    """Reject an empty URL, so that an unset shell variable does not select the gateway."""
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty; give a URL, or `none` for the gateway")
    return None if text == "none" else text
