"""Judges are not called while the store cannot save their scores."""

from eval_pipeline import StoreError
from eval_pipeline.store import journal
from eval_pipeline_tests.support.cli import cli


def test_judges_are_not_called_while_the_store_is_blocked(server, make_judged_command, monkeypatch):
    monkeypatch.setattr(journal.Journal, "get_timeout_error", lambda self: StoreError("stalled"))
    monkeypatch.setattr(
        journal.Journal, "is_blocked", property(lambda self: len(server.requests) >= 5)
    )
    assert cli(*make_judged_command(50, lambda model, n: 1.0), "--concurrency", 1).code == 3
    assert len(server.requests) == 5
