"""Evaluate whether a version of an LLM agent is good enough to release."""

import importlib
from typing import TYPE_CHECKING, Any

from eval_pipeline.runtime.version import VERSION

if TYPE_CHECKING:
    from eval_pipeline.agents import Request as Request
    from eval_pipeline.agents import driver as driver
    from eval_pipeline.analysis.calibrate import calibrate as calibrate
    from eval_pipeline.analysis.calibrate import export_sample as export_sample
    from eval_pipeline.analysis.compare import compare as compare
    from eval_pipeline.api import aevaluate as aevaluate
    from eval_pipeline.api import evaluate as evaluate
    from eval_pipeline.api import load as load
    from eval_pipeline.api import rescore as rescore
    from eval_pipeline.engine.evaluated import Evaluated as Evaluated
    from eval_pipeline.metrics import MetricError as MetricError
    from eval_pipeline.metrics import Sample as Sample
    from eval_pipeline.metrics import metric as metric
    from eval_pipeline.model import Check as Check
    from eval_pipeline.model import Endpoint as Endpoint
    from eval_pipeline.model import InputError as InputError
    from eval_pipeline.model import Reply as Reply
    from eval_pipeline.model import Score as Score
    from eval_pipeline.model import StoreError as StoreError
    from eval_pipeline.model import ToolCall as ToolCall
    from eval_pipeline.model import Turn as Turn
    from eval_pipeline.model import Usage as Usage
    from eval_pipeline.transport.errors import CallError as CallError
    from eval_pipeline.transport.secrets import reveal as reveal

__version__ = VERSION

# Imported on first use, so that each command loads only what it needs.
_EXPORTS = {
    "api": ("aevaluate", "evaluate", "load", "rescore"),
    "engine.evaluated": ("Evaluated",),
    "agents": ("Request", "driver"),
    "metrics": ("MetricError", "Sample", "metric"),
    "analysis.compare": ("compare",),
    "analysis.calibrate": ("calibrate", "export_sample"),
    "transport.secrets": ("reveal",),
    "transport.errors": ("CallError",),
    "model": ("Check", "Endpoint", "Reply", "Score", "ToolCall", "Turn", "Usage"),
    "model.errors": ("InputError", "StoreError"),
}
_MODULES_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES_BY_NAME)
