"""Build a long history quickly from copies of one evaluation, dated one minute apart."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import msgspec
from msgspec.structs import replace

from eval_pipeline.store import Record
from eval_pipeline.store.store import format_id_prefix


def add_past_evaluations(store, record, count):
    """Write `count` earlier copies of `record` to `store`, without reports.

    `record` must be a finished evaluation in a local store.
    """
    directory = Path(record.files.locate(record.prefix))
    contents = {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*.*")
        if path.parent.name != "reports"
    }

    def add_copy(minutes):
        created_at = record.evaluation.created_at - timedelta(minutes=minutes)
        copy = Record(
            store,
            replace(
                record.evaluation, id=f"{format_id_prefix(created_at)}000000", created_at=created_at
            ),
        )
        for name, content in contents.items():
            store.files.write(f"{copy.prefix}/{name}", content)
        store.files.write(f"evaluations/{copy.id}.json", msgspec.json.encode(copy.evaluation))

    with ThreadPoolExecutor(8) as writers:
        list(writers.map(add_copy, range(1, count + 1)))
