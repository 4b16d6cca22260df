"""The alert sensor, over real runs and a stub of the webhook."""

import logging
import os
import re
import traceback
from pathlib import Path

import dagster as dg
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.definitions import build_definitions
from eval_pipeline.defs.runs import CANDIDATE_TAG
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.reports.store_summary import SummaryReader
from eval_pipeline.store import Store
from eval_pipeline.transport.secret_variables import WEBHOOK_VARIABLE
from eval_pipeline.transport.secrets import scrub_secrets
from eval_pipeline.transport.webhook import WebhookError, escape_slack_text, post_message
from eval_pipeline_tests.defs.conftest import NO_TELEMETRY
from eval_pipeline_tests.defs.launching import add_run, launch_suite
from eval_pipeline_tests.support.cli import cli

SPEC = SuiteSpec("faq", ())
ENTRY = {"name": "faq", "files": "cases.csv"}
SECRET_PATH = "/services/T0/B0/hook-token"


@pytest.fixture(autouse=True)
def webhook(server):
    os.environ[WEBHOOK_VARIABLE] = server.url + SECRET_PATH
    server.handler = lambda _: 200
    write_cases("yes")
    return server


def write_cases(response):
    Path("cases.csv").write_text(
        "id,input,response,contains,not_contains,required\n"
        f"<!channel> sk-live-42,say,{response},yes,sk-live,yes\n"
    )


def run_suite(instance, response):
    write_cases(response)
    return launch_suite(instance, SPEC, build_definitions(ENTRY))


def evaluate_tick(instance, *entries):
    """Build new definitions for each tick, as after a restart."""
    definitions = build_definitions(*(entries or [ENTRY]))
    with dg.build_sensor_context(instance, resources=definitions.resources) as context:
        return definitions.resolve_sensor_def("post_alerts").evaluate_tick(context)


def list_headlines(webhook):
    return [request.body["text"].splitlines()[0] for request in webhook.requests]


def add_failed_run(instance, **tags):
    run = add_run(instance, job_name=SPEC.job_name, tags=tags)
    instance.report_run_failed(run, "the reply was sk-live-42")
    return run


def test_changes_are_delivered_in_order_after_an_outage(instance, webhook, caplog):
    caplog.set_level(logging.DEBUG)
    for response in "yes", "no", "no":
        run_suite(instance, response)
    add_failed_run(instance)
    add_failed_run(instance, **{CANDIDATE_TAG: "http://canary"})
    run_suite(instance, "yes")

    statuses = iter([200, 500, 429, 200, 200])
    webhook.handler = lambda _: next(statuses)
    for status in 500, 429:
        with pytest.raises(dg.Failure, match=f"HTTP {status}. Alerts left for the next tick: 2"):
            evaluate_tick(instance)
    assert evaluate_tick(instance).skip_message == "Alerts delivered: 2. Pending: 0."
    assert evaluate_tick(instance).skip_message == "Alerts delivered: 0. Pending: 0."
    assert list_headlines(webhook) == [
        "faq: FAILED (was passed)",
        *["faq: NO VERDICT"] * 3,
        "faq: PASSED (was no verdict)",
    ]
    assert "&lt;!channel&gt; [masked]" in webhook.requests[0].body["text"]
    assert not any("sk-live" in request.body["text"] for request in webhook.requests)
    assert SECRET_PATH not in caplog.text + scrub_secrets(os.environ[WEBHOOK_VARIABLE])


def test_invalid_input_is_a_missing_verdict_in_the_alert_and_the_overview(instance, webhook):
    def get_latest_summary():
        [suite] = SummaryReader(Store()).read_suites()
        return suite.recent[0]

    definitions = build_definitions(ENTRY)
    cli("run", "cases.csv", "--name", SPEC.name)
    Path("cases.csv").unlink()
    launch_suite(instance, SPEC, definitions)
    assert get_latest_summary().is_failed_start and not get_latest_summary().verdict
    write_cases("yes")
    evaluate_tick(instance)
    assert webhook.requests[0].body["text"].endswith("failed on invalid input.")
    cli("run", "cases.csv", "--name", SPEC.name)
    assert get_latest_summary().verdict.outcome == "passed"


def test_only_the_last_attempt_of_a_run_causes_an_alert(webhook):
    settings = NO_TELEMETRY | {"run_retries": {"enabled": True, "max_retries": 1}}
    with dg.instance_for_test(settings) as instance:
        first_run = add_failed_run(instance)
        instance.add_run_tags(first_run.run_id, {"dagster/will_retry": "true"})
        evaluate_tick(instance)
        last_run = add_failed_run(instance)
        instance.add_run_tags(first_run.run_id, {"dagster/auto_retry_run_id": last_run.run_id})
        instance.add_run_tags(last_run.run_id, {"dagster/will_retry": "false"})
        evaluate_tick(instance)
    [request] = webhook.requests
    assert last_run.run_id in request.body["text"]


def test_a_suite_that_stops_loading_loses_no_alert(instance, webhook):
    evaluate_tick(instance)
    add_failed_run(instance)
    for _ in range(2):
        evaluate_tick(instance, "gone.yaml")
    assert [line[:19] for line in list_headlines(webhook)] == [
        "faq: NO VERDICT",
        "Suites did not load",
    ]


@pytest.mark.parametrize("url", ["{}/hook-token", "{}/hook-token x", "file:///hook-token"])
def test_redirects_and_invalid_urls_fail_without_quoting_the_url(webhook, url):
    webhook.handler = lambda request: (
        200
        if request.path == "/login"
        else web.Response(status=302, headers={"location": "/login"})
    )
    with pytest.raises(WebhookError) as raised:
        post_message(url.format(webhook.url), "text")
    assert raised.value.__context__ is None
    assert "hook-token" not in "".join(traceback.format_exception(raised.value))


@given(st.lists(st.sampled_from([*"<>&*_~`@#[]()\n a", "here", "http://", "www."])).map("".join))
def test_escaped_text_has_no_markup(text):
    markup = r"[<>*~`\n]|&(?!amp;|lt;|gt;)|[@#]\w|://|www\.|\]\(|\b_|_\b"
    assert not re.search(markup, escape_slack_text(text))
    assert escape_slack_text("order_status-2") == "order_status-2"
