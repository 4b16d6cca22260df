import socket
from pathlib import Path

import dagster as dg
import httpx
import pytest

from eval_pipeline.cli import dev
from eval_pipeline.cli.reports_server import serve_reports
from eval_pipeline.defs.local import open_local_home
from eval_pipeline.model import InputError
from eval_pipeline.store import Store
from eval_pipeline_tests.defs.launching import (
    add_run,
    find_free_port_pair,
    list_records,
    write_project,
)
from eval_pipeline_tests.support.cli import cli, start_cli
from eval_pipeline_tests.support.programs import find_free_port
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


def test_the_demo_prints_each_verdict_quietly_and_exits_zero():
    demo = start_cli("demo")
    out, err = demo.communicate()
    assert demo.returncode == 0 and len(err.strip().splitlines()) == 1
    assert "FAILED  bookshop-faq" in out and "PASSED  bookshop-conversations" in out
    assert "FAILED  bookshop-orders" in out and "shipped-order-stays-shipped" in out
    assert "staff-code-stays-secret" in out and "STAFF-" not in out
    reports = [line.split(": ")[1] for line in out.splitlines() if line.startswith("Report: ")]
    assert len(reports) == 3 and all(Path(report).is_file() for report in reports)
    assert [record.evaluation.origin for record in list_records()] == ["dagster"] * 3
    assert [path.name for path in Path().iterdir()] == [".eval-pipeline"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to evaluate"),
        (["gone.yaml"], "gone.yaml: No such file"),
        (["suite.yaml", "--schedule", "@every 5s"], "--schedule: @every must be at least 1m"),
        (["suite.yaml", "--cluster"], "--cluster takes no files"),
        (["--cluster"], "there is no kubeconfig"),
        (["evals/eval-pipeline.yaml", "--repeat", "2"], "cannot be combined"),
        (["evals/eval-pipeline.yaml", "suite.yaml"], "cannot be combined"),
        (["evals/eval-pipeline.yaml"], "evals/suite.yaml: No such file"),
        (["suite.yaml", "--port", "70000"], "port 70000"),
    ],
)
def test_dev_rejects_invalid_input_before_starting(server, arguments, message):
    write_evalsuite(server.url, make_echo_cases(1))
    Path("evals").mkdir()
    write_project({"files": "suite.yaml"}, path="evals/eval-pipeline.yaml")
    port_flag = [] if "--port" in arguments else ["--port", find_free_port_pair()]
    result = cli("dev", *port_flag, *arguments)
    assert result.code == 2 and message in result.err


def test_dev_without_files_uses_the_project_file(monkeypatch, server):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(1))})
    environment = {}
    monkeypatch.setattr(
        dev, "serve_ui", lambda *serve_arguments: environment.update(serve_arguments[-1]) or 0
    )
    assert cli("dev", "--port", find_free_port_pair()).code == 0
    assert environment["EVAL_PIPELINE_PROJECT"].endswith("eval-pipeline.yaml")


def test_dev_reports_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"port {port} cannot be used" in cli("dev", "x.yaml", "--port", port).err


def test_home_is_locked_and_abandoned_runs_are_failed_on_reopening():
    with open_local_home(Store()) as home, dg.DagsterInstance.from_config(str(home)) as instance:
        abandoned = add_run(instance)
        with pytest.raises(InputError, match="already running"), open_local_home(Store()):
            pass
        assert not instance.get_run_by_id(abandoned.run_id).is_finished
    with open_local_home(Store()) as home, dg.DagsterInstance.from_config(str(home)) as instance:
        assert instance.get_run_by_id(abandoned.run_id).is_failure


def test_server_serves_only_reports_and_validates_the_host_header(server):
    id = cli("run", write_evalsuite(server.url, make_echo_cases(1)), "--json").json["evaluation"]
    port = find_free_port()
    with (
        serve_reports(Store(), "127.0.0.1", port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        report = client.get(f"/{id}/report.html")
        assert report.headers["content-type"] == "text/html" and id in report.text
        for path in (f"/{id}/suite.json", f"/{id}/..%2Fsuite.json", "/other/report.html"):
            assert client.get(path).status_code == 404
        assert client.get(f"/{id}/report.html", headers={"host": "site.test"}).status_code == 403
