"""`eval-pipeline compare`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from eval_pipeline.analysis.compare import Compared, compare
from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_json, add_store
from eval_pipeline.cli.verdict_output import get_exit_code
from eval_pipeline.model import InputError
from eval_pipeline.model.statistics import ALPHA
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.stats.comparison import get_gate_outcome
from eval_pipeline.stats.formatting import describe_changes, format_p_value, format_table
from eval_pipeline.store.object_store import LocalObjectStore


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "baseline",
        metavar="A",
        help="the baseline: an id, `last`, a report directory or a summary file",
    )
    add("candidate", metavar="B", help="the evaluation, directory or file to test against it")
    add("--margin", type=float, metavar="X", help="pass only if B is at most X below A")
    add(
        "--max-regressions",
        type=int,
        metavar="N",
        help="fail only if more cases than this regressed",
    )
    add("--alpha", type=float, default=ALPHA, help="significance level (default: 0.05)")
    add("--output", "-o", metavar="FILE", help="also write the JSON here")
    add("--report-only", action="store_true", help="write no file, even with --output")
    add("--quiet", "-q", action="store_true", help="print the finding only")
    add("--verbose", "-v", action="store_true", help="list every case whose outcome changed")
    add("--exit-zero", action="store_true", help="exit 0 whatever the finding")
    add_store(parser)
    add_json(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    sources = [Path(name).resolve() for name in (arguments.baseline, arguments.candidate)]
    if arguments.output and Path(arguments.output).resolve() in sources:
        raise InputError(f"--output: {arguments.output} is being compared; choose another file")
    compared = compare(
        arguments.baseline,
        arguments.candidate,
        margin=arguments.margin,
        max_regressions=arguments.max_regressions,
        alpha=arguments.alpha,
        store=arguments.store,
    )
    if arguments.json:
        print(json.dumps(compared.summary()))
    else:
        lines = list(_describe_comparison(compared, every_case=arguments.verbose))
        print(*map(sanitize_line, lines[:1] if arguments.quiet else lines), sep="\n")
    if arguments.output and not arguments.report_only:
        path = Path(arguments.output)
        LocalObjectStore(path.parent).write(
            path.name, json.dumps(compared.summary(), indent=2).encode()
        )
    return PASSED if arguments.exit_zero else get_exit_code([get_gate_outcome(compared.details)])


def _describe_comparison(compared: Compared, every_case: bool) -> Iterator[str]:
    details = compared.details
    yield f"{compared.finding.upper()}  {compared.reason}"
    yield f"  before  {details.baseline}"
    yield f"  after   {compared.candidate}"
    yield ""
    has_multiple_agents = len({difference.agent for difference in details.differences}) > 1
    header = "", "cases", "before", "after", "change", "95% interval", "corrected", "finding"
    rows = [
        (
            f"{d.agent}/{d.measure}" if has_multiple_agents else d.measure,
            str(d.cases),
            f"{d.before:.3f}",
            f"{d.after:.3f}",
            f"{d.change:+z.3f}",
            str(d.interval or "-"),
            format_p_value(d.p_value),
            d.finding,
        )
        for d in details.differences
    ]
    yield from format_table([header, *rows])
    if changes := list(describe_changes(details, every_case=every_case)):
        yield from ("", *changes)
