"""A single-value flag that is given twice is an input error."""

import argparse
import importlib
import shlex
from pathlib import Path

import pytest

from eval_pipeline.cli import lightspeed_eval
from eval_pipeline.cli.main import COMMANDS, parse_arguments
from eval_pipeline.cli.parser import set_flag
from eval_pipeline_tests.support.cli import cli

ERROR_MESSAGE = "takes one value, but is given more than once"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_single_value_flag_is_rejected_when_repeated(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"eval_pipeline.cli.{command}").configure_parser(parser)
    for action in parser._actions:
        if action.option_strings and type(action) is argparse._StoreAction:
            value = next(iter(action.choices or ["1" if action.type in (int, float) else "1s"]))
            result = cli(command, action.option_strings[0], value, action.option_strings[-1], value)
            assert result.code == 2 and ERROR_MESSAGE in result.err, action.option_strings


def test_lightspeed_eval_rejects_a_second_dataset(capsys):
    with pytest.raises(SystemExit, match="2"):
        lightspeed_eval.run_command(["--eval-data", "a.yaml", "--eval-d=b.yaml"])
    assert f"--eval-data: {ERROR_MESSAGE}" in capsys.readouterr().err


def test_list_flags_still_accumulate():
    arguments = parse_arguments(
        ["run", "--judge", "a/b", "--judge", "c/d", "--tag", "x", "--tags", "y"]
    )
    assert (arguments.judge, arguments.tags) == (["a/b", "c/d"], ["x", "y"])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run a.csv", "run a.csv --resume NEW"),
        ("run --res --json", "run --resume NEW --json"),
        ("run --resume=old a.csv", "run --resume NEW a.csv"),
        ("run --baseline old --resume old", "run --baseline old --resume NEW"),
        ("run --tags x --resume old a.csv", "run --tags x --resume NEW a.csv"),
        ("run -- a.csv", "run --resume NEW -- a.csv"),
    ],
)
def test_set_flag_replaces_the_existing_occurrence(command, expected):
    assert set_flag(command.split(), "--resume", "NEW") == expected.split()


def test_the_printed_resume_command_is_accepted():
    Path("cases.csv").write_text("input,expected,response\na,b,b\nc,d,\n")
    cli("run", "cases.csv")
    arguments = ["run", "cases.csv", "--only-failed", "last"]
    for _ in range(2):
        result = cli(*arguments)
        assert result.code == 3, result.err
        arguments = shlex.split(result.err.splitlines()[-1])[1:]
        assert arguments.count("--resume") == arguments.count("--only-failed") == 1
        assert "last" not in arguments
