"""The base of every stored type."""

import os
from typing import Any

import msgspec

Json = dict[str, Any]
Location = str | os.PathLike[str]


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value. Defaults are not stored, so a default is part of the stored format."""
