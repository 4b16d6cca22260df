"""`eval-pipeline export`."""

import argparse
import sys

from msgspec.structs import replace

from eval_pipeline.cli.main import INCONCLUSIVE, PASSED
from eval_pipeline.cli.options import add_store
from eval_pipeline.engine.exporting import export_stored_results
from eval_pipeline.formats.documents import read_document
from eval_pipeline.formats.export_settings import read_export_settings
from eval_pipeline.formats.lightspeed.environment import export_environment
from eval_pipeline.formats.lightspeed.storage import FileBackend
from eval_pipeline.formats.lightspeed.system import read_system
from eval_pipeline.model import InputError, Json
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.store import Store
from eval_pipeline.store.revisions import get_latest_attempt
from eval_pipeline.transport import secrets


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the evaluation, or `last`")
    parser.add_argument(
        "--system-config",
        metavar="FILE",
        help="read `storage` from this file (default: the stored settings, without passwords)",
    )
    parser.add_argument("--output-dir", metavar="DIR", help="write the files here")
    add_store(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    requested = Store(arguments.store).find(arguments.id)
    # An earlier attempt's ERROR rows must not replace the results of a later resume.
    record = get_latest_attempt(requested)
    if record.id != requested.id:
        print(f"{requested.id} was resumed, so {record.id} is exported", file=sys.stderr)
    secrets.export_environment(record.suite.environment)
    outputs = record.suite.outputs | _read_export_settings(arguments.system_config)
    storage = outputs.get("storage", [])
    if arguments.output_dir and not any(entry["type"] == "file" for entry in storage):
        storage = [*storage, FileBackend().model_dump()]
    if not storage:
        hint = "give --output-dir, or a --system-config with a `storage` section"
        raise InputError(f"evaluation {record.id} has nowhere to be exported to; {hint}")
    record.suite = replace(record.suite, outputs=outputs | {"storage": storage})
    exported = export_stored_results(record, arguments.output_dir)
    for name in exported.delivered:
        print(f"Exported {record.id} to {sanitize_line(name)}")
    return INCONCLUSIVE if exported.failures else PASSED


def _read_export_settings(path: str | None) -> Json:
    if not path:
        return {}
    document = read_document(path)
    export_environment(document, read_system(document))
    return read_export_settings(document)
