"""Helpers that build finished evaluations from fixed replies and judge scores, without calls."""

import asyncio
import io
import secrets
from datetime import UTC, datetime

from eval_pipeline.engine.stages import aggregate_results, finalize_evaluation, score_metrics
from eval_pipeline.model import (
    Agent,
    Case,
    Check,
    Failure,
    Judge,
    Judgement,
    Panel,
    Reply,
    Suite,
    Transcript,
    Turn,
)
from eval_pipeline.reports import Report
from eval_pipeline.reports.terminal import print_summary
from eval_pipeline.store import Store

JUDGED = "custom:answer_correctness"


def make_contains_check(*values):
    return Check("assert:contains", options={"values": list(values)})


def make_case(name, *checks, tags=(), **turn):
    turn = Turn(
        "1", turn.pop("query", f"ask {name}"), checks or (make_contains_check("yes"),), **turn
    )
    return Case(name, (turn,), tags=tags)


def make_suite(cases, agents=("helper",), judges=(), driver="openai", **options):
    panel = Panel(tuple(Judge(id, "openai", id) for id in judges), "average")
    agents = tuple(Agent(name, driver) for name in agents)
    return Suite(options.pop("name", "smoke"), tuple(cases), agents, panel=panel, **options)


def build_report(suite, answer, grade=None, store=None):
    """Store and score an evaluation of `suite`, and return its report.

    `answer(trial, turn)` returns text, a Reply or a Failure. `grade(trial, turn, judge_id)` returns
    a Score or a Failure.
    """
    record = Store(store).create(suite, "api")
    for chunk in record.iter_chunks():
        add_rows(chunk, answer, grade)
        chunk.work_log.journal.flush()
    rules = [metric for metric in suite.get_metric_ids() if metric != JUDGED]
    asyncio.run(score_metrics(record, rules))
    aggregate_results(record)
    finalize_evaluation(record)
    return Report.from_record(record)


def add_rows(chunk, answer, grade):
    for trial, _, planned in chunk.suite.get_trials():
        id, replies, failure = secrets.token_hex(8), [], None
        for turn in planned.turns:
            reply = answer(trial, turn)
            if isinstance(reply, Failure):
                failure = reply
                break
            replies.append(Reply(reply, latency=0.2) if isinstance(reply, str) else reply)
            if any(check.metric == JUDGED for check in turn.checks):
                for judge in chunk.suite.panel.judges:
                    outcome = grade(trial, turn, judge.id)
                    chunk.work_log.add_row(Judgement(id, turn.id, JUDGED, outcome, judge.id))
        chunk.work_log.add_row(Transcript(id, trial, datetime.now(UTC), tuple(replies), failure))


def build_outcome_report(store=None, **by_name):
    """Return a report whose named cases pass (True), fail (False) or are unknown (None)."""
    replies = {True: "yes", False: "no", None: Failure("Network", "connection refused")}
    suite = make_suite(map(make_case, by_name))
    return build_report(suite, lambda trial, _: replies[by_name[trial.case]], store=store)


def render_terminal(report, **options):
    stream = io.StringIO()
    print_summary(report, stream, **options)
    return stream.getvalue()
