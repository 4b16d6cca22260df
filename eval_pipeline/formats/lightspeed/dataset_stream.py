"""Reads an evaluation data file as a sequence of datasets of bounded size."""

from collections.abc import Iterator

from eval_pipeline.formats.lightspeed.dataset import (
    Conversation,
    Dataset,
    DatasetMetadata,
    read_dataset,
)
from eval_pipeline.formats.list_stream import ListStream
from eval_pipeline.formats.validation import MAX_CASES, ErrorCollector, validate_items
from eval_pipeline.model import InputError


class DatasetStream:
    """The evaluation data file at `path`. `metadata` is set once `iter_batches` is exhausted."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.metadata: DatasetMetadata | None = None

    def iter_batches(self) -> Iterator[Dataset]:
        """Yield consecutive batches of conversations, up to the first with an invalid one.

        Raises:
            InputError: The file is invalid. It is raised after the whole file has been read.
        """
        stream, errors, count = ListStream(self._path, "conversations"), ErrorCollector(), 0
        for document in stream.iter_batches():
            if (count := count + len(document.data)) > MAX_CASES:
                raise InputError(f"{self._path}: more than the limit of {MAX_CASES:,} cases")
            conversations = validate_items(document, document.data.items(), Conversation, errors)
            if not errors:
                yield Dataset(document, conversations)
        remainder = read_dataset(stream.envelope)
        errors.raise_if_any()
        self.metadata = remainder.metadata
        if remainder.conversations:  # the list is an alias, or is merged from another mapping
            yield remainder
