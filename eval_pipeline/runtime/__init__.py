"""Process-level concerns: threads, the worker process, garbage collection, limits and exit."""
