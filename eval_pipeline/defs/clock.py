"""The clock that runs and sensors take as a parameter, so that tests can control time."""

import time
from typing import Protocol


class Clock(Protocol):
    """The functions of the `time` module that timeouts depend on."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


SYSTEM_CLOCK: Clock = time
