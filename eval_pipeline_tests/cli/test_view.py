"""The store's overview, as `view` and `dev` serve it."""

import re
import signal
import socket
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from eval_pipeline.cli.reports_server import HOST, serve_reports
from eval_pipeline.model.evaluation import CANDIDATE_LABEL
from eval_pipeline.reports.store_summary import TREND_LENGTH, SummaryReader
from eval_pipeline.store import Store
from eval_pipeline_tests.support.browser import launch_chromium
from eval_pipeline_tests.support.cli import cli, start_cli
from eval_pipeline_tests.support.history import add_past_evaluations

MARKUP_NAME = '<img src=x onerror=alert(1)> & "a/b"'


def run_suite(name, failing=0):
    rows = [f"case-{n},say,{'no' if n < failing else 'yes'},yes,case-7\n" for n in range(8)]
    Path("cases.csv").write_text("".join(["id,input,response,contains,not_contains\n", *rows]))
    return Store().get(cli("run", "cases.csv", "--name", name, "--json").json["evaluation"])


@pytest.fixture
def client():
    with (
        serve_reports(Store(), HOST, 0) as url,
        httpx.Client(base_url=url, trust_env=False) as opened,
    ):
        yield opened


def list_statuses(response):
    return re.findall(r'class="status">.*?</i>([^<]+)', response.text)


def test_overview_links_to_reports_and_comparisons_in_chromium(client):
    before, after = run_suite(MARKUP_NAME), run_suite(MARKUP_NAME, failing=8)
    Store().create(run_suite("crashed").suite, "cli")
    run_suite("healthy")
    with launch_chromium() as browser:
        page, unexpected_events = browser.new_page(), []
        for event in "console", "pageerror", "dialog":
            page.on(event, unexpected_events.append)
        page.goto(str(client.base_url))
        expect(page.locator("td.status")).to_have_text(["Failed", "No verdict", "Passed"])
        expect(page.locator("tbody tr").nth(1).locator(".links a")).to_have_count(0)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_role("link", name=MARKUP_NAME).click()
        page.get_by_label(f"Before: {before.id}").check()
        page.get_by_label(f"After: {after.id}").check()
        page.get_by_role("button", name="Compare selected").click()
        expect(page.locator("h1")).to_have_text(f"Worse {MARKUP_NAME}")
        assert "case-7" not in page.content() and "[masked]" in page.content()
        page.get_by_role("row").filter(has_text="case-3").get_by_role("link").last.click()
        page.wait_for_url(f"**/{after.id}/report.html#case=case-3")
        assert not unexpected_events


def test_an_earlier_pass_never_replaces_the_latest_result(client):
    assert "no evaluations yet" in client.get("/").text
    passed = run_suite("smoke")
    assert list_statuses(client.get("/")) == ["Passed"]
    latest = Store().create(passed.suite, "dagster")
    assert list_statuses(client.get("/")) == ["No verdict"]

    candidate = Store().create(passed.suite, "cluster", {CANDIDATE_LABEL: "http://canary"})
    candidate.save_verdict(passed.verdict)
    assert list_statuses(client.get("/")) == ["No verdict"]

    latest.write_json("verdict.json", {"outcome": "passed"})
    assert list_statuses(client.get("/")) == ["Unreadable"]
    latest.write_json("verdict.json", passed.verdict)
    assert list_statuses(client.get("/")) == ["Passed"]


def test_reads_do_not_grow_with_the_history(client, monkeypatch):
    store, keys = Store(), []
    add_past_evaluations(store, run_suite("smoke"), 54)
    read_object = store.files.read
    monkeypatch.setattr(store.files, "read", lambda key: keys.append(key) or read_object(key))
    reader = SummaryReader(store)
    assert reader.read_suites() == reader.read_suites()
    keys = [key for key in keys if not key.startswith("failed_starts/")]
    assert len(keys) == 2 * TREND_LENGTH
    assert all(key.startswith("evaluations/") or key.endswith("/verdict.json") for key in keys)

    first_page = client.get("/suite?platform=_&name=smoke")
    [next_url] = re.findall(r'href="([^"]+)">Older', first_page.text)
    last_page = client.get(next_url.replace("&amp;", "&"))
    assert [len(list_statuses(page)) for page in (first_page, last_page)] == [50, 5]


def test_parameters_cannot_name_other_files(client):
    record = run_suite("smoke")
    summary_path = record.reports.locate_file("summary.json")
    for path in (
        f"/compare?baseline={summary_path}&candidate={record.id}",
        f"/compare?baseline=%00&candidate={record.id}",
        "/suite?platform=..&name=evaluations",
        f"/{record.prefix}/suite.json",
        f"/{'a' * 300}/report.html",
    ):
        assert client.get(path).status_code == 404
    assert client.get(f"/compare?baseline={record.id}&candidate={record.id}").status_code == 400
    assert client.get("/", headers={"host": "site.test"}).status_code == 403


def test_view_serves_until_interrupted_and_rejects_a_busy_port():
    with socket.create_server((HOST, 0)) as busy:
        result = cli("view", "--port", busy.getsockname()[1])
    assert result.code == 2 and "choose another --port" in result.err
    with start_cli("view", "--port", 0) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            assert "0 suites" in httpx.get(url, trust_env=False).text
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
