"""A rescore shows the earlier score and verdict."""

import json
from pathlib import Path

from eval_pipeline_tests.support.cli import cli


def write_cases(*expected):
    rows = [f"Question {n},yes,{value}" for n, value in enumerate(expected)]
    Path("cases.csv").write_text("\n".join(["input,response,expected", *rows]))


def test_rescore_shows_previous_verdict_score_and_difference():
    write_cases("yes", "yes", "yes")
    first = json.loads(cli("run", "cases.csv", "--json").out)
    assert first["previous"] is None
    write_cases("yes", "yes", "no")
    terminal = cli("rescore", "last", "cases.csv", "--output-dir", "out").out
    line = f"Before this rescore: passed, score 1.0000 ({first['evaluation']}); difference -0.3333"
    for text in (terminal, *(Path("out", n).read_text() for n in ("summary.md", "report.html"))):
        assert line in text
    third = json.loads(cli("rescore", "last", "--pass-threshold", "0.5", "--json").out)
    assert third["previous"] == {
        "evaluation": f"{first['evaluation']}-r002",
        "verdict": "failed",
        "score": 2 / 3,
        "threshold": 0.85,
        "difference": 0,
    }
