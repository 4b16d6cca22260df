"""Keeps a command that fails early from leaving an earlier pass in its `--output-dir`."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence

_REPORT_COMMANDS = frozenset({"run", "rescore", "show"})


def invalidate_output_directory(argv: Sequence[str]) -> None:
    """Invalidate the reports in the `--output-dir` of `argv`, if its command writes reports.

    `argv` starts with the program's name, and may be a command line that the parser rejected.
    """
    if argv[0] != "lightspeed-eval" and _REPORT_COMMANDS.isdisjoint(argv[1:2]):
        return
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output-dir", action="append", nargs="?", default=[])
    for location in filter(None, parser.parse_known_args(argv[1:])[0].output_dir):
        from eval_pipeline.reports.output_directory import invalidate_reports

        invalidate_reports(location)


@contextlib.contextmanager
def invalidate_on_usage_error(argv: Sequence[str]) -> Iterator[None]:
    """Call `invalidate_output_directory` if the parser in the block rejects `argv`."""
    try:
        yield
    except SystemExit as parser_exit:
        if parser_exit.code:
            invalidate_output_directory(argv)
        raise
