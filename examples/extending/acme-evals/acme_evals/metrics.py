import json

from eval_pipeline import Sample, Score, metric


@metric("acme:json")
def is_json(sample: Sample) -> Score:
    try:
        json.loads(sample.response)
    except ValueError as error:
        return Score(0, f"the reply is not JSON: {error}")
    return Score(1, "the reply is JSON")
