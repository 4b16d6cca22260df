import json
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline_tests.formats.lightspeed.support import dump_yaml, make_conversation

GOLDENS = (Path(__file__).parent / "data/goldens.jsonl").read_text("utf-8").splitlines()


@pytest.mark.parametrize(("name", "encode"), [("data.yaml", dump_yaml), ("data.json", json.dumps)])
def test_scores_match_lightspeed_goldens(name, encode):
    goldens, data = [json.loads(line) for line in GOLDENS], []
    for golden in goldens:
        metric, options = golden["metric"], golden["metadata"]
        metric_fields = {"turn_metrics": [metric], "turn_metrics_metadata": {metric: options}}
        data.append(make_conversation(golden["id"], golden["turn"] | metric_fields))
    Path(name).write_text(encode(data), "utf-8")

    scores = {r.trial.case: r.score for r in evaluate(eval_data=name).record.get_chunk(0).results}

    assert len(scores) == 77
    assert scores == pytest.approx({g["id"]: g["score"] for g in goldens}, abs=1e-9, rel=0)
