"""Encode a large JSON array or object in batches, with the bytes of `encode_pretty_json`."""

from collections.abc import Collection

import msgspec


class JsonContainerEncoder:
    """Encodes the parts of one container that is nested in `depth` other containers."""

    def __init__(self, brackets: bytes, depth: int) -> None:
        self._brackets, self._depth = brackets, depth
        self._is_empty = True

    def encode_batch(self, items: Collection[object]) -> bytes:
        """Return the next part. `items` is a list for an array, or a dict for an object."""
        if not items:
            return b""
        depth = self._depth
        text = msgspec.json.format(b"[" * depth + msgspec.json.encode(items) + b"]" * depth)
        # Each enclosing level adds a line of one bracket at both ends.
        margin = sum(2 * level + 2 for level in range(depth + 1))
        prefix = self._brackets[:1] if self._is_empty else b","
        self._is_empty = False
        return b"".join([prefix, memoryview(text)[margin - 1 : -margin]])

    def encode_end(self) -> bytes:
        """Return the last part."""
        if self._is_empty:
            return self._brackets
        return b"\n" + b"  " * self._depth + self._brackets[1:]
