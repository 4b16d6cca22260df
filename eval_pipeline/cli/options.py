"""The flags that several commands share."""

import argparse
import dataclasses
import functools
from typing import Any

from eval_pipeline.cli.parser import NamedValuesAction
from eval_pipeline.formats.inputs import API_KEY_VARIABLE, Inputs
from eval_pipeline.model import InputError


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store",
        metavar="DIR|s3://...",
        help="where evaluations are kept (default: $EVAL_PIPELINE_STORE, else .eval-pipeline)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON lines and nothing else")


def add_outputs(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_json(parser)
    parser.add_argument("--output-dir", metavar="DIR", help="also put the reports here")
    parser.add_argument("--exit-zero", action="store_true", help="exit 0 whatever the verdict")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    list_options: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a table, EvalSuites, traces or a project file",
    )
    parser.add_argument("--system-config", metavar="FILE", help="judges, prices and other settings")
    parser.add_argument(
        "--plugin", action="append", metavar="FILE.py", help="load your own metrics and drivers"
    )

    add = parser.add_argument_group("EvalSuite files").add_argument
    add("--suite", metavar="NAME", help="run only the suite with this name")
    add("--manifest", metavar="FILE", help="take the cases from this JSON manifest")
    add("--endpoint", metavar="URL", help="the route's base URL, in place of the gateway's")

    add = parser.add_argument_group("agent URLs, for tables and EvalSuite files").add_argument
    add_named = functools.partial(add, action=NamedValuesAction)
    add_named(
        "--api",
        metavar="FORMAT",
        help="OpenAI, Anthropic, Responses, A2A or, for a table, Lightspeed",
    )
    add_named("--route", "--model", metavar="NAME", help="the route or model to send in requests")
    add_named(
        "--api-key-env", metavar="NAME", help=f"variable with the key (default: {API_KEY_VARIABLE})"
    )
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="limit on each reply (default: 1024, or 9216 for a reasoning model)",
    )

    add = parser.add_argument_group("Lightspeed files").add_argument
    add("--eval-data", metavar="FILE", help="the conversations")
    add("--conv-ids", metavar="ID", help="only these conversations", **list_options)

    add = parser.add_argument_group("tables").add_argument
    add(
        "--agent",
        action="append",
        metavar="[NAME=]SPEC",
        help="the agent: a URL, FILE.py:FUNCTION or FILE.yaml; repeat to compare several, "
        "each with its own --api, --model and --api-key-env as NAME=VALUE",
    )
    add(
        "--column",
        action="append",
        type=_parse_column_mapping,
        metavar="FIELD=HEADER",
        help="read this column as this field; FIELD= leaves the field unmapped",
    )
    add("--sheet", metavar="NAME", help="the worksheet to read")

    add = parser.add_argument_group("traces").add_argument
    add(
        "--traces",
        action="append",
        metavar="PATH",
        help="a trace file, directory or S3 prefix; with `dev`, evaluated daily",
    )
    add("--day", metavar="YYYY-MM-DD|yesterday", help="only this UTC day's conversations")
    add("--sample", type=int, metavar="N", help="only this many conversations, chosen at random")

    add = parser.add_argument_group("selecting cases, metrics and judges").add_argument
    add("--tags", "--tag", metavar="TAG", help="only cases with one of these tags", **list_options)
    add("--metrics", metavar="ID", help="run only these metrics", **list_options)
    add("--judge", action="append", metavar="PROVIDER/MODEL", help="a judge; repeat for a panel")
    add("--cache-warmup", action="store_true", help="call the judges again; reuse no judgement")

    add = parser.add_argument_group("checks for every case").add_argument
    add("--rubric", metavar="TEXT", help="a judge must find that the conversation meets this")
    add(
        "--write-tools",
        metavar="NAME",
        help="tools that change state; a successful call not in expected_tool_calls fails",
        **list_options,
    )
    add("--forbidden-tools", metavar="NAME", help="tools that must not be called", **list_options)
    add("--max-tool-calls", type=int, metavar="N", help="limit on each case's tool calls")
    add("--max-latency-ms", type=int, metavar="N", help="limit on each reply's latency")
    add("--max-cost-usd", metavar="USD", help="limit on the agent's cost for each case")

    add = parser.add_argument_group("any format").add_argument
    add("--name", help="the suite's name in the store")
    add(
        "--agent-python",
        metavar="PATH",
        help="the interpreter of a function agent (default: the active virtual environment's)",
    )
    add(
        "--simulator",
        metavar="PROVIDER/MODEL",
        help="the model that plays simulated users (default: the first judge)",
    )
    add(
        "--state",
        metavar="FILE.py:FUNCTION",
        help="a function from a conversation id to its final state",
    )
    add("--pass-threshold", metavar="X", help="fraction of cases that must pass (default: 0.85)")
    add(
        "--concurrency",
        type=int,
        metavar="N",
        help="maximum concurrent conversations (default: adaptive)",
    )
    add("--workers", type=int, metavar="N", help="split the cases among this many processes")
    add("--timeout", type=float, metavar="SECONDS", help="timeout for each call to the agent")
    add("--repeat", type=int, metavar="N", help="run each case this many times")
    add(
        "--tag-threshold",
        action="append",
        metavar="TAG=X",
        help="fraction of the cases with this tag that must pass; repeatable",
    )
    add(
        "--baseline",
        metavar="ID|last-passed|DIR",
        help="fail on a regression from this evaluation or report directory",
    )
    add(
        "--max-regressions",
        type=int,
        metavar="N",
        help="allow this many regressed cases, instead of testing significance",
    )
    add("--margin", type=float, metavar="X", help="largest acceptable drop from the baseline")
    add("--stop-early", action="store_true", help="stop once a random sample decides the verdict")
    add("--seed", type=int, metavar="N", help="seed of --sample and of the --stop-early order")
    add("--max-cost", metavar="USD", help="cost limit for the whole evaluation")


def build_inputs(arguments: argparse.Namespace, **overrides: Any) -> Inputs:
    """Build `Inputs` from parsed flags. Raises InputError for conflicting `--column` flags."""
    names = (field.name for field in dataclasses.fields(Inputs))
    values = {
        name: value for name in names if (value := getattr(arguments, name, None)) is not None
    }
    if len(values.get("agent", ())) == 1:
        values["agent"] = values["agent"][0]
    if pairs := values.get("column"):
        values["column"] = dict(pairs)
        if dropped := [field for field, header in pairs if values["column"][field] != header]:
            raise InputError(f"--column: {dropped[0]} is given twice, but only one column is read")
    return Inputs(**values | overrides)


def _parse_column_mapping(text: str) -> tuple[str, str]:
    field, equals, header = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected FIELD=HEADER, such as input=Prompt")
    return field.strip(), header.strip()
