"""Processing many independent items in one sensor tick, so that no item blocks the others."""

import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from eval_pipeline.cluster.api import ConflictError
from eval_pipeline.cluster.result import sanitize_message

TICK_BUDGET_SECONDS = 2.0  # items not started by then are left to the next tick
THREAD_COUNT = 8


def process_items[T](items: Iterable[T], process: Callable[[T], None]) -> list[str]:
    """Call `process` on each item concurrently, and return the error messages.

    The order is random, so that items that always fail cannot starve the others.
    """
    shuffled, deadline = list(items), time.monotonic() + TICK_BUDGET_SECONDS
    random.shuffle(shuffled)

    def try_item(item: T) -> str | None:
        try:
            if time.monotonic() < deadline:
                process(item)
        except ConflictError:
            pass  # the next tick reads it again
        except Exception as error:
            return sanitize_message(f"{type(error).__name__}: {error}")
        return None

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return [error for error in executor.map(try_item, shuffled) if error]
