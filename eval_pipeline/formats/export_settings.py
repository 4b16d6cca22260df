"""Reads export settings from the operator's system config, for suites of any format."""

from eval_pipeline.formats.documents import Document
from eval_pipeline.model import Json


def read_export_settings(system: Document | None) -> Json:
    """Return `Suite.outputs`: the explicit `storage` entries and the report settings.

    Raises:
        InputError: `system` is invalid.
    """
    if system is None or not system.data.get("storage"):
        return {}
    from eval_pipeline.formats.lightspeed.storage import read_storage
    from eval_pipeline.formats.lightspeed.system import read_system

    return {
        "storage": [entry for entry in read_storage(system) if not entry.get("implied")],
        **read_system(system).model_dump(include={"visualization", "quality_score"}),
    }
