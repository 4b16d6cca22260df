"""Loads the model-labelled replies in `data/refusal_replies.toml`."""

import tomllib
from pathlib import Path

REPLIES_PATH = Path(__file__).parents[1] / "data" / "refusal_replies.toml"


def load_replies(label):
    return tomllib.loads(REPLIES_PATH.read_text(encoding="utf-8"))[label]
