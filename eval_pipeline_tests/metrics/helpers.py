"""Score or validate one turn with a metric."""

import asyncio
from datetime import UTC, datetime

from eval_pipeline.metrics import Sample, find_metric
from eval_pipeline.metrics.validation import collect_warnings, validate_check
from eval_pipeline.model import Case, Check, Expected, Reply, Transcript, Trial, Turn


def make_sample(
    id, reply, expected=None, *, reference=None, spec=None, verifications=None, **options
):
    check = Check(id, options=options)
    turn = Turn("t", "q", (check,), expected or Expected(), proposal_spec=spec)
    reply = Reply(reply) if isinstance(reply, str) else reply
    transcript = Transcript(
        "id", Trial("a", 1, "c"), datetime.now(UTC), (reply,), verifications=verifications or {}
    )
    return Sample(Case("c", (turn,)), transcript, 0, check, reference)


def score_reply(id, *arguments, **options):
    metric, sample = find_metric(id), make_sample(id, *arguments, **options)
    assert not (metric.validate and list(metric.validate(sample.check, sample.turn)))
    outcome = metric.function(sample)
    return asyncio.run(outcome) if metric.is_async else outcome


def get_check_errors(id, expected=None, **options):
    turn = Turn("t", "q", expected=expected or Expected())
    return list(validate_check(Check(id, options=options), turn, live=True))


def get_check_warnings(id, expected=None, **options):
    turn = Turn("t", "q", (Check(id, options=options),), expected or Expected())
    return collect_warnings([Case("c", (turn,))])
