"""An unknown option of a built-in metric is always reported."""

import json
from pathlib import Path

import pytest

from eval_pipeline.metrics.options import find_unknown_options
from eval_pipeline.metrics.registry import _BUILT_IN
from eval_pipeline_tests.support.cli import cli

UNKNOWN_OPTION = "unknown option `case_sensitive`"


@pytest.mark.parametrize("metric_id", " ".join(_BUILT_IN.values()).replace("*", "own").split())
def test_every_built_in_metric_rejects_an_unknown_option(metric_id):
    [error] = find_unknown_options(metric_id, ["threshold", "description", "case_sensitive"])
    assert UNKNOWN_OPTION in error


@pytest.mark.parametrize("level", ["system", "conversation", "turn"])
@pytest.mark.parametrize(("metric_id", "exit_code"), [("custom:keywords_eval", 2), ("nlp:bleu", 0)])
def test_unknown_option_is_error_if_metric_runs_and_warning_otherwise(level, metric_id, exit_code):
    entries = {"system": {"custom:keywords_eval": {}}, "conversation": {}, "turn": {}}
    entries[level][metric_id] = {"case_sensitive": True}
    turn = {
        "turn_id": "t",
        "query": "q",
        "response": "yes",
        "expected_keywords": [["yes"]],
        "turn_metrics": ["custom:keywords_eval"],
        "turn_metrics_metadata": entries["turn"],
    }
    conversation = {
        "conversation_group_id": "c",
        "conversation_metrics_metadata": entries["conversation"],
        "turns": [turn],
    }
    system = {"api": {"enabled": False}, "metrics_metadata": {"turn_level": entries["system"]}}
    Path("system.yaml").write_text(json.dumps(system))
    Path("data.yaml").write_text(json.dumps([conversation]))
    result = cli("run", "--system-config", "system.yaml", "--eval-data", "data.yaml")
    assert result.code == exit_code and UNKNOWN_OPTION in result.err, result.err
    assert ("system.yaml" if level == "system" else "data.yaml") in result.err
