"""Rewrite eval_pipeline/transport/deprecations.json from the installed LiteLLM's model map."""

import importlib.metadata
import json
from collections import defaultdict
from pathlib import Path

OUTPUT_PATH = Path(__file__).parents[1] / "eval_pipeline/transport/deprecations.json"
MODEL_MAP = "litellm/model_prices_and_context_window_backup.json"
MODES = "chat", "responses", "embedding"


def collect_dates() -> dict[str, dict[str, str]]:
    """Return the ISO deprecation date of each model, by provider."""
    path = importlib.metadata.distribution("litellm").locate_file(MODEL_MAP)
    dates: dict[str, dict[str, str]] = defaultdict(dict)
    for key, entry in json.loads(path.read_text()).items():
        if entry.get("mode") in MODES and entry.get("deprecation_date"):
            provider = entry["litellm_provider"].partition("-")[0].removesuffix("_converse")
            dates[provider][key.removeprefix(f"{provider}/").lower()] = entry["deprecation_date"]
    return dates


if __name__ == "__main__":
    OUTPUT_PATH.write_text(json.dumps(collect_dates(), indent=1, sort_keys=True) + "\n")
