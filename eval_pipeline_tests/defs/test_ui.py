"""The real UI and daemon, started by `eval-pipeline dev` and clicked through in Chromium."""

import sys
from pathlib import Path

import dagster as dg
import pytest
from playwright.sync_api import expect

from eval_pipeline_tests.defs.launching import (
    SMOKE,
    block_first_query,
    find_free_port_pair,
    list_records,
)
from eval_pipeline_tests.support.browser import launch_chromium
from eval_pipeline_tests.support.cli import cli, wait_until
from eval_pipeline_tests.support.programs import ServerProcess, is_listening
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

TIMEOUT_SECONDS = 180  # each step starts a process or waits for a daemon iteration


@pytest.fixture
def ui():
    port = find_free_port_pair()
    command = [sys.executable, "-m", "eval_pipeline", "dev", "suite.yaml", "--port", port]
    program = ServerProcess([*command, "--concurrency", 1], "dev.log", lambda: is_listening(port))
    program.port, program.url = port, f"http://127.0.0.1:{port}"
    return program


def submit_launch_dialog(page, partitions=None):
    page.get_by_role("button", name="Materialize").first.click()
    dialog = page.get_by_role("dialog")
    if partitions:
        dialog.get_by_role("button", name=partitions, exact=True).click()
    dialog.get_by_role("button", name="Launch").click()
    dialog.wait_for(state="hidden")


def wait_for_run(instance, number):
    def get_finished_run():
        runs = instance.get_runs(ascending=True)
        return len(runs) >= number and runs[number - 1].is_finished and runs[number - 1]

    return wait_until(get_finished_run, f"run {number}", TIMEOUT_SECONDS)


def list_outcomes():
    return [record.verdict and record.verdict.outcome for record in list_records()]


def find_metadata_row(page, key):
    return page.get_by_role("row").filter(has=page.get_by_text(key, exact=True)).first


@pytest.mark.timeout(900)
def test_launch_terminate_re_execute_rerun_and_backfill(server, ui):
    def write_suite(failing):
        write_evalsuite(server.url, make_echo_cases(4, failing, expectNotContains=["sk-live"]))

    write_suite(failing=1)
    cli_id = cli("run", "suite.yaml", "--json").json["evaluation"]
    received = block_first_query(server, "say 2")
    server.requests.clear()
    home = str(Path(".eval-pipeline/.dagster").absolute())
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with ui, launch_chromium() as browser, dg.DagsterInstance.from_config(home) as instance:
        assert not instance.telemetry_enabled
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.add_init_script("localStorage.setItem('communityNux', '1')")  # no welcome dialog
        assets = f"{ui.url}/assets/shop/smoke"

        # Launch the suite, terminate it halfway, and re-execute it.
        page.goto(f"{ui.url}/locations/eval-pipeline/jobs/{SMOKE.job_name}")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
        assert received.wait(TIMEOUT_SECONDS)
        page.goto(f"{ui.url}/runs/{instance.get_runs()[0].run_id}")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
        assert not wait_for_run(instance, 1).is_success
        page.reload()
        page.get_by_role("button", name="Re-execute").first.click()
        assert wait_for_run(instance, 2).is_failure and not instance.get_backfills()
        assert list_outcomes() == ["failed", "failed"]
        assert server.queries == ["say 0", "say 1", "say 2", "say 2", "say 3"]
        launched_id = list_records()[1].id

        # Correct an expectation and rerun its metric. The new score links to its report.
        write_suite(failing=0)
        page.goto(f"{assets}/metric_scores?view=partitions&partition=assert:contains")
        expect(find_metadata_row(page, "failing_cases")).to_contain_text("case-0")
        submit_launch_dialog(page)
        assert wait_for_run(instance, 3).is_success
        page.goto(f"{assets}/score?view=checks")
        expect(page.get_by_text("passed 4 of 4 cases").first).to_be_visible()
        page.goto(f"{assets}/score?view=events")
        with page.context.expect_page() as opened:
            page.get_by_role("link", name=f"{launched_id}-r002/report.html").click()
        expect(opened.value.get_by_text(f"{launched_id}-r002").first).to_be_attached()
        opened.value.close()

        # The CLI's evaluation is listed too, and is backfilled with the other one.
        wait_until(
            lambda: instance.fetch_observations(SMOKE.get_asset_key("score"), 1).records,
            timeout_seconds=90,
        )
        page.goto(f"{assets}/rescored?view=partitions")
        expect(page.get_by_text(cli_id).first).to_be_visible()
        submit_launch_dialog(page, "All")
        assert wait_for_run(instance, 4).is_success
        assert list_outcomes() == ["failed", "passed", "failed", "passed", "passed"]
        assert len(server.requests) == 5

        ui.process.terminate()
        assert ui.process.wait(TIMEOUT_SECONDS) == 0
        assert not is_listening(ui.port)
