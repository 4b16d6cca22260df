"""Applies a system config's environment variables and logging settings to this process."""

import logging
import os

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.fields import conceal_settings
from eval_pipeline.formats.lightspeed.system import Logging, SystemConfig
from eval_pipeline.model import InputError, Json

_LIBRARIES = "httpx", "urllib3", "requests", "matplotlib", "LiteLLM", "DeepEval", "ragas"


def export_environment(document: Document, system: SystemConfig) -> Json:
    """Set the `environment` section in `os.environ`, and return it with secrets concealed.

    Raises:
        InputError: A variable cannot be set.
    """
    variables = {name: value for name, value in system.environment.items() if value is not None}
    for name, value in variables.items():
        try:
            os.environ[name] = value
        except ValueError, OSError:
            message = "cannot be set as an environment variable"
            raise InputError(document.format_error(["environment", name], message)) from None
    return dict(conceal_settings(variables, document, ["environment"]))


def configure_logging(section: Logging) -> None:
    levels = dict.fromkeys(_LIBRARIES, section.package_level) | section.package_overrides
    if not os.environ.get("EVAL_PIPELINE_LOG"):
        levels["eval_pipeline"] = section.source_level
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:  # the console; skip a host program's handlers
            handler.setFormatter(logging.Formatter(section.log_format))
