"""Binary search in a JSONL file whose lines are sorted arrays that start with a string key."""

import os
from bisect import bisect_right
from typing import IO

BLOCK_BYTES = 32 * 2**10
_KEY_END = b'",'


class SortedSegment:
    """Finds a line by key with one block read, and caches only the first key of each block."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._block_count = -(-file.seek(0, os.SEEK_END) // BLOCK_BYTES)
        self._block_starts: dict[int, tuple[bytes, int]] = {}

    def find_line(self, key: str) -> bytes | None:
        """Return the line whose first element is the alphanumeric `key`, or None."""
        prefix = b'["' + key.encode() + _KEY_END
        next_block = bisect_right(
            range(self._block_count), prefix, key=lambda block: self._get_block_start(block)[0]
        )
        if next_block == 0:
            return None
        start, end = (self._get_block_start(block)[1] for block in (next_block - 1, next_block))
        self.file.seek(start)
        content = b"\n" + self.file.read(end - start)
        if (index := content.find(b"\n" + prefix)) < 0:
            return None
        return content[index + 1 :].partition(b"\n")[0]

    def _get_block_start(self, block: int) -> tuple[bytes, int]:
        """Return the key prefix and offset of the first line that starts in or after `block`."""
        if block not in self._block_starts:
            self.file.seek(max(block * BLOCK_BYTES - 1, 0))
            if block:
                self.file.readline()
            offset = self.file.tell()
            head, separator, _ = self.file.readline().partition(_KEY_END)
            self._block_starts[block] = (head + separator if separator else b"\xff"), offset
        return self._block_starts[block]
