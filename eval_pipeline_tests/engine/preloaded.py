"""Import every module that a run needs, so that the forked test processes start quickly."""

import importlib

from eval_pipeline.reports import load_writers
from eval_pipeline.transport.prices import load_price_list

for name in (
    "cli.run",
    "transport.http",
    "formats.lightspeed",
    "agents.lightspeed",
    "metrics.judged",
):
    importlib.import_module(f"eval_pipeline.{name}")
load_price_list()
load_writers()
